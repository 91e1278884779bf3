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
ON_UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# Runs the arguments as a server, and as its client once it listens. Each has its own variable of further words.
# `END=kill` ends a server that would go on.
SERVER_AND_CLIENT = """"$@" $SERVER & until ss -Hltn "sport = 13337" | grep -q .; do sleep 0.02; done
    "$@" $CLIENT && ${END:-wait} $!"""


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
    """With an argument, the program's workers are for one thread, which leaves out the test of threads."""
    count = CONTRACTS.read_text().count(" RUN(")
    with tempfile.TemporaryDirectory() as scratch:
        program = compiled(CONTRACTS, scratch)
        for words in ([], ["single"]):
            name = f"the contracts {words}"
            ours = sandbox.run([program, *words], on_lanewire(results), 30)
            is_whole = ours.output.count("passed: ") == count - len(words)
            results.judge(name, ours, is_whole, 1 << 20)
            theirs = sandbox.run([program, *words], ON_UCX, 30)
            if theirs.status != 0 or theirs.bytes_by_lane():
                results.fail(f"{name} on UCX", theirs)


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
        program = compiled(source.with_stem("ucp_client_server"), scratch)
        for kind in ("am", "tag", "stream"):
            finished = server_and_client(
                ["stdbuf", "-oL", program, "-c", kind, "-s", "100000"],
                "-a 127.0.0.1",
                {**on_lanewire(results), "END": "kill"},
            )
            is_right = "UCX data message was received" in finished.output
            results.judge(f"ucp_client_server {kind}", finished, is_right)


def python_program(results: SuiteResults, name: str) -> None:
    python, program = install.nixl_and_ucxx() / "bin/python", CONTRACTS.with_name(name)
    finished = sandbox.run([python, program], on_lanewire(results), 60)
    results.judge(name, finished, "arrived" in finished.output, 1 << 20)


def nixl(results: SuiteResults, _is_slice: bool) -> None:
    python_program(results, "nixl_transfer.py")


def ucxx(results: SuiteResults, _is_slice: bool) -> None:
    python_program(results, "ucxx_transfer.py")
