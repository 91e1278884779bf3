"""Programs that call UCP themselves, in the environment that `lanewire ucx-env` gives."""

import json
import subprocess
import tempfile
from pathlib import Path

import install
import sandbox
from sandbox import Finished, Settings, SuiteResults, Words

CONTRACTS = install.ROOT / "crates/lanewire-ucp/tests/contracts.c"
PERFTESTS = [
    *("tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw", "ucp_am_lat", "ucp_am_bw"),
    *("ucp_put_lat", "ucp_put_bw", "ucp_get", "stream_lat", "stream_bw"),
]
ATOMIC_PERFTESTS = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
# Runs the arguments as a server, and as its client once it listens. Each has its own variable of further words.
SERVER_AND_CLIENT = """"$@" $SERVER & until ss -Hltn "sport = 13337" | grep -q .; do sleep 0.02; done
    "$@" $CLIENT && wait $!"""


def on_lanewire(results: SuiteResults) -> Settings:
    printed = subprocess.check_output(
        [install.lanewire() / "lanewire", "ucx-env", "--json"]
    )
    return {
        **json.loads(printed),
        **sandbox.counted_on(results.transport),
        "LANEWIRE_SECRET": "a secret for the tests",
    }


def compiled(source: Path, folder: str) -> Path:
    ucx, program = install.open_mpi_5(), Path(folder) / source.stem
    flags = [f"-I{ucx}/include", f"-L{ucx}/lib", f"-Wl,-rpath,{ucx}/lib", "-pthread"]
    install.step("cc", source, "-o", program, *flags, "-lucp", "-lucs")
    return program


def contracts(results: SuiteResults, _is_slice: bool) -> None:
    count = CONTRACTS.read_text().count("    RUN(")
    with tempfile.TemporaryDirectory() as scratch:
        program = compiled(CONTRACTS, scratch)
        ours = sandbox.run([program], on_lanewire(results))
        theirs = sandbox.run([program], {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"})
    results.judge(
        "the contracts", ours, ours.output.count("passed: ") == count, 1 << 20
    )
    if theirs.status != 0 or theirs.bytes_by_lane():
        results.fail("the contracts on UCX", theirs)


def server_and_client(command: Words, client: str, settings: Settings) -> Finished:
    script = ["sh", "-c", SERVER_AND_CLIENT, "sh"]
    return sandbox.run([*script, *command], {**settings, "CLIENT": client}, 60)


def perftest(results: SuiteResults, is_slice: bool) -> None:
    cases = [(test, 8) for test in PERFTESTS + ATOMIC_PERFTESTS]
    cases += [(test, 1 << 20) for test in PERFTESTS]
    for test, size in cases[::5] if is_slice else cases:
        client = f"127.0.0.1 -t {test} -s {size} -n 100 -w 10"
        finished = server_and_client(
            [install.open_mpi_5() / "bin/ucx_perftest"], client, on_lanewire(results)
        )
        results.judge(client, finished, "Final:" in finished.output)


def examples(results: SuiteResults, _is_slice: bool) -> None:
    source = install.open_mpi_5() / "share/ucx/examples/ucp_hello_world.c"
    with tempfile.TemporaryDirectory() as scratch:
        program = compiled(source, scratch)
        for waiting in ("-b", "-w", "-f"):
            finished = server_and_client(
                [program, waiting], "-n 127.0.0.1", on_lanewire(results)
            )
            results.judge(
                f"ucp_hello_world {waiting}",
                finished,
                "UCP TEST SUCCESS" in finished.output,
            )
