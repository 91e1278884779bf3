"""The programs that are compared: how each is installed, built and asked for one figure."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewire-peers"
)
PEERS = CACHE / "env" / "bin"
SECONDS = 0.2
# UCX puts no cap on unmatched data, so every program runs with its memory limited.
LIMITS = ["prlimit", f"--as={4 << 30}", "timeout", "--kill-after=2", "60"]
PERFTEST_PORT = 13337
EXAMPLES = ["all_to_all", "flood", "request_reply"]
# Flags for mpirun.
OPEN_MPI_SHM = "--mca pml ob1 --mca btl self,sm"
UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self -x UCX_NET_DEVICES"
TUNED_UCX = {
    "shm": f"{UCX} -x UCX_TLS=posix,self",
    "tcp": f"{UCX} -x UCX_TLS=tcp,self -x UCX_TCP_TX_SEG_SIZE=256k -x UCX_TCP_RX_SEG_SIZE=256k",
}

Measure = Callable[[], float]
Words = Sequence[str | Path]


class Failure(Exception):
    """A program did not give its figure."""


def cargo(*arguments: str) -> bytes:
    return subprocess.check_output(["cargo", *arguments], cwd=HERE.parent)


@cache
def built() -> Path:
    """Where Cargo puts the release build."""
    return (
        Path(
            json.loads(cargo("metadata", "--no-deps", "--format-version=1"))[
                "target_directory"
            ]
        )
        / "release"
    )


def prepare() -> None:
    """Install and build everything. This is the only step that needs the network."""
    if len(os.sched_getaffinity(0)) < 2:
        raise Failure("the comparison needs two cores")
    if not all((PEERS / name).exists() for name in ("ucx_perftest", "mpirun")):
        install: Words = [
            "micromamba",
            "create",
            "-qy",
            "-p",
            PEERS.parent,
            "-c",
            "conda-forge",
            "ucx",
            "libfabric",
            "openmpi",
        ]
        subprocess.run(install, check=True, stdout=sys.stderr)
    examples = (f"--example={name}" for name in EXAMPLES)
    cargo("build", "--release", "--lib", "--bins", *examples)
    for compiler, name in (("cc", "floors"), (str(PEERS / "mpicc"), "mpi_bench")):
        command: Words = [compiler, "-O2", "-o", built() / name, HERE / f"{name}.c"]
        subprocess.run(command, check=True, env={**os.environ, "OMPI_CC": "cc"})


def isolate(is_isolated: bool) -> None:
    """Start this program again with `--isolated`, unless it has that: on two cores, with no network but its own loopback."""
    if not is_isolated:
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        program = [sys.executable, sys.argv[0], "--isolated", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--net", *user, *program])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except (Failure, subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def environment(**settings: str) -> dict[str, str]:
    """The caller's environment, without the variables that would tune one side."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("UCX_", "OMPI_", "LANEWIRE_"))
    }
    return {**kept, "UCX_NET_DEVICES": "lo", "LANEWIRE_DEVICES": "lo", **settings}


def run(command: Words, **settings: str) -> str:
    ended = subprocess.run(
        [*LIMITS, *command],
        env=environment(**settings),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode != 0:
        words = " ".join(map(str, command))
        raise Failure(
            f"`{words}` exited with status {ended.returncode}:\n{ended.stdout}{ended.stderr}"
        )
    return ended.stdout


def bench_rows(arguments: str, **settings: str) -> list[dict[str, Any]]:
    command: Words = [built() / "lanewire", "bench", "--json", *arguments.split()]
    output = run(command, **settings)
    return [json.loads(line) for line in output.splitlines()]


# The runs that give several figures at once. It is cleared before each round.
shared_bench_rows = cache(bench_rows)


def pick(rows: list[dict[str, Any]], fields: dict[str, object]) -> float:
    values = [row["value"] for row in rows if fields.items() <= row.items()]
    if len(values) != 1:
        raise Failure(f"`lanewire bench` gave {len(values)} figures for {fields}")
    return float(values[0])


def lanewire(
    transport: str, test: str, size: int, flags: str = "", **settings: str
) -> Measure:
    arguments = (
        f"{test} --transports {transport} --size {size} --seconds {SECONDS} {flags}"
    )
    return lambda: pick(
        bench_rows(arguments, **settings),
        {"test": test, "transport": transport, "size": size},
    )


def lanewire_among(arguments: str, **fields: object) -> Measure:
    """One figure of a run that gives several."""
    return lambda: pick(shared_bench_rows(arguments), fields)


def job_seconds(transport: str, ranks: int, example: str) -> Measure:
    def measure() -> float:
        command: Words = [
            built() / "lanewire",
            "run",
            "-n",
            str(ranks),
            built() / "examples" / example,
        ]
        start = time.monotonic()
        run(command, LANEWIRE_TRANSPORTS=transport)
        return time.monotonic() - start

    return measure


def named_figure(output: str, name: str) -> float:
    """Read the `name value unit` line that the C programs print."""
    for line in output.splitlines():
        if line.startswith(f"{name} "):
            return float(line.split()[1])
    raise Failure(f"no figure for {name} in:\n{output}")


def request_reply(mode: str, **settings: str) -> Measure:
    """The time of an async round trip between two processes."""

    def measure() -> float:
        program = built() / "examples" / "request_reply"
        output = run([program, mode, str(SECONDS)], **settings)
        return named_figure(output, "round_trip")

    return measure


def floor(name: str) -> Measure:
    return lambda: named_figure(run([built() / "floors", name]), name)


def mpi_figures(flags: str, names: Sequence[str], **settings: str) -> list[float]:
    words = f"--allow-run-as-root -n 2 --bind-to core {flags}".split()
    output = run([PEERS / "mpirun", *words, built() / "mpi_bench", *names], **settings)
    return [named_figure(output, name) for name in names]


def mpi_bench(flags: str, name: str, **settings: str) -> Measure:
    return lambda: mpi_figures(flags, [name], **settings)[0]


def tuned_ucx(transport: str, name: str) -> Measure:
    """Tuned UCX is measured only through MPI, whose window bounds what the receiver must hold."""
    return mpi_bench(TUNED_UCX[transport], name)


def open_mpi_shm(name: str) -> Measure:
    """Open MPI on its own shared memory, at its defaults."""
    return mpi_bench(OPEN_MPI_SHM, name)


def is_listening(port: int) -> bool:
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def perftest_figures(
    transport: str, test: str, counts: dict[int, int], unit: str
) -> list[float]:
    """`ucx_perftest` at its defaults, on the cores that `lanewire bench` takes. `counts` has the messages of each size."""
    allowed = {"shm": "sm,self", "tcp": "tcp"}[transport]
    sender, receiver = map(str, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.NamedTemporaryFile("w") as batch:
        for size, count in counts.items():
            print(
                f"{size}B -t {test} -s {size} -n {count} -w {count // 10 + 1}",
                file=batch,
                flush=True,
            )
        program: Words = [
            PEERS / "ucx_perftest",
            "-p",
            str(PERFTEST_PORT),
            "-b",
            batch.name,
            "-c",
        ]
        with subprocess.Popen(
            [*LIMITS, *program, receiver],
            env=environment(UCX_TLS=allowed),
            stdout=subprocess.DEVNULL,
        ) as server:
            try:
                while server.poll() is None and not is_listening(PERFTEST_PORT):
                    time.sleep(0.005)
                output = run([*program, sender, "127.0.0.1", "-f"], UCX_TLS=allowed)
                server.wait()
            finally:
                server.terminate()
    rates = [float(line.split()[-1]) for line in output.splitlines()[-len(counts) :]]
    bandwidths = [
        float(line.split()[-3]) for line in output.splitlines()[-len(counts) :]
    ]
    # Each column is rounded, so each figure comes from the one with the most digits.
    rates = [
        rate if rate > 100 * bandwidth else bandwidth * (1 << 20) / size
        for size, rate, bandwidth in zip(counts, rates, bandwidths, strict=True)
    ]
    return [
        {"us": 1e6 / rate, "MiB/s": rate * size / (1 << 20), "Mmsg/s": rate / 1e6}[unit]
        for size, rate in zip(counts, rates, strict=True)
    ]


def perftest(transport: str, test: str, size: int, count: int, unit: str) -> Measure:
    return lambda: perftest_figures(transport, test, {size: count}, unit)[0]
