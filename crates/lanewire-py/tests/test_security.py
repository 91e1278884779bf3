"""Encryption, misspelt settings, and credentials in the wrong place."""

from collections.abc import Callable

import lanewire
import pytest


@pytest.mark.parametrize(
    ("encrypt", "shown", "is_encrypted"),
    [
        (None, "auto", False),
        ("auto", "auto", False),
        (True, "1", True),
        (False, "0", False),
    ],
)
def test_explain_says_whether_a_lane_is_encrypted(
    encrypt: bool | str | None, shown: str, is_encrypted: bool
) -> None:
    context = lanewire.Context(transports="tcp", secret="test", encrypt=encrypt)
    assert context.settings["LANEWIRE_ENCRYPT"] == shown
    with context.worker() as server, context.worker() as client:
        peer = client.dial(f"127.0.0.1:{server.listen('127.0.0.1:0')}", timeout=30)
        wanted = "], encrypted: " if is_encrypted else "], not encrypted: "
        assert wanted in client.explain(peer)


def test_a_near_miss_suggests_the_setting(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(lanewire.ConfigError, match='did you mean "encrypt"'):
        lanewire.Context(encryption=True)
    monkeypatch.setenv("LANEWIRE_ENCRYPTION", "1")
    with pytest.raises(lanewire.ConfigError, match=r"did you mean LANEWIRE_ENCRYPT\?"):
        lanewire.Context()


def test_no_error_or_repr_repeats_a_credential() -> None:
    context = lanewire.Context(secret="open sesame")
    with context.worker() as worker:
        address, region = worker.address, context.allocate(8)
        key, peer = region.key(), worker.connect(address)
        mistakes: list[Callable[[], object]] = [
            lambda: worker.dial(str(address), timeout=1),
            lambda: worker.dial(str(bytes(address)), timeout=1),
            lambda: worker.dial("open sesame", timeout=1),
            lambda: worker.listen(str(address)),
            lambda: worker.send(peer, 0, b"", level=str(address)),
            lambda: lanewire.Address(f"{address}!"),
            lambda: lanewire.Context(devices=address),
            lambda: lanewire.Context(partition=int(key)),
            lambda: lanewire.Context(secret="open sesame", transports="open sesame"),
        ]
        shown = repr([context, context.settings, worker, address, region, key])
        worker.send(peer, 1, b"", data=int(key))
        shown += repr(worker.recv_payload(1, timeout=30))
        for mistake in mistakes:
            with pytest.raises(lanewire.Error) as raised:
                mistake()
            shown += repr(raised.value)
        for part in (str(address)[16:30], str(int(key)), "sesame", "\\x01"):
            assert part.lower() not in shown.lower()
