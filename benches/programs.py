"""The programs that are compared: how each is installed, built and asked for one figure."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewire-peers"
)
PEERS = CACHE / "env" / "bin"
SECONDS = 0.1
TIME_LIMIT = 60
# UCX puts no cap on unmatched data, so every program runs with its memory limited.
MEMORY_LIMIT = ["prlimit", f"--as={4 << 30}"]
LIMITS = [*MEMORY_LIMIT, "timeout", "--kill-after=2", str(TIME_LIMIT)]
PERFTEST_PORT = 13337
EXAMPLES = [
    "all_to_all",
    "blocks",
    "collectives",
    "flood",
    "long_allreduce",
    "request_reply",
    "streams",
]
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


# The folder that `--programs` names.
prebuilt: Path | None = None


@cache
def release_folder() -> Path:
    metadata = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
    return Path(metadata["target_directory"]) / "release"


def built() -> Path:
    """Where the programs are. It is known only once the command line has been parsed."""
    return prebuilt or release_folder()


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the flags that the comparison and the sweep share, and parse the command line."""
    global prebuilt
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="also draw it")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FILE.json",
        help="add the figures to this file as they come, and report on all that it holds",
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="measure nothing, and only report on the file of --keep",
    )
    parser.add_argument(
        "--programs",
        type=Path,
        metavar="FOLDER",
        help="use Lanewire's programs in this folder, such as target/release, and the Python package as last installed",
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    for path in filter(None, [arguments.plot, arguments.keep]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write to {path}")
    if arguments.report and not (arguments.keep and arguments.keep.exists()):
        parser.error("--report needs --keep with a file that exists")
    if arguments.programs:
        prebuilt = arguments.programs.resolve()
        if not (built() / "lanewire").is_file():
            parser.error(f"{arguments.programs} holds no `lanewire`")
    return arguments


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
    if not prebuilt:
        examples = (f"--example={name}" for name in EXAMPLES)
        cargo("build", "--release", "--lib", "--bins", *examples)
    for compiler, name, source in (
        ("cc", "floors", "floors.c"),
        (str(PEERS / "mpicc"), "mpi_bench", "mpi_bench.c"),
        (str(PEERS / "mpicc"), "mpi_collectives", "collectives.c"),
    ):
        command: Words = [compiler, "-O2", "-o", built() / name, HERE / source]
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
    kept |= {"LANEWIRE_SITE_FILE": os.devnull, "LANEWIRE_USER_FILE": os.devnull}
    return {**kept, "UCX_NET_DEVICES": "lo", "LANEWIRE_DEVICES": "lo", **settings}


def preloaded() -> dict[str, str]:
    """Puts a UCP program on Lanewire. The loader only warns of a missing file, and would go on with UCX."""
    return {"LD_PRELOAD": str((built() / "liblanewire_ucp.so").resolve(strict=True))}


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


def next_line(process: subprocess.Popen[str]) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise Failure(f"{process.args!r} ended early")
    return line.strip()


def timing(size: int, seconds: float = SECONDS) -> str:
    """The flags for the times of `lanewire bench`.

    Every program warms up for a third of its time. Lanewire also needs some tens of long messages to choose how to
    move them.
    """
    return f"--seconds {seconds} --warm-up {max(seconds / 3, size * 4e-9):.3g}"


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
    transport: str,
    test: str,
    size: int,
    flags: str = "",
    seconds: float = SECONDS,
    /,
    **settings: str,
) -> Measure:
    arguments = (
        f"{test} --transports {transport} --size {size} {timing(size, seconds)} {flags}"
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


def is_listening(process: int, port: int) -> bool:
    """Whether anything listens on the port, in that process's network namespace."""
    sockets = Path(f"/proc/{process}/net/tcp").read_text()
    return f":{port:04X} 00000000:0000 0A" in sockets


@dataclass(frozen=True)
class Route:
    """The commands that enter each side's host, the device that joins them, and the server's address."""

    client: Words = ()
    server: Words = ()
    device: str = "lo"
    address: str = "127.0.0.1"


LOOPBACK = Route()


def perftest(
    transport: str,
    test: str,
    size: int,
    count: int,
    unit: str,
    route: Route = LOOPBACK,
    is_on_lanewire: bool = False,
) -> Measure:
    """`ucx_perftest` at its defaults, for `count` messages, on the cores that `lanewire bench` takes."""
    allowed = {"shm": "sm,self", "tcp": "tcp"}[transport]
    flags = f"-p {PERFTEST_PORT} -t {test} -s {size} -n {count} -w {count // 3 + 1} -f"
    program: Words = [PEERS / "ucx_perftest", *flags.split(), "-c"]

    def measure() -> float:
        settings = {"UCX_TLS": allowed, "UCX_NET_DEVICES": route.device}
        settings |= preloaded() if is_on_lanewire else {}
        sender, receiver = map(str, sorted(os.sched_getaffinity(0))[:2])
        with subprocess.Popen(
            [*route.server, *LIMITS, *program, receiver],
            env=environment(**settings),
            stdout=subprocess.DEVNULL,
        ) as server:
            try:
                while server.poll() is None and not is_listening(
                    server.pid, PERFTEST_PORT
                ):
                    time.sleep(0.002)
                output = run(
                    [*route.client, *program, sender, route.address], **settings
                )
                server.wait()
            finally:
                server.terminate()
        try:
            bandwidth, _, rate = map(float, output.split()[-3:])
        except ValueError:
            raise Failure(f"`ucx_perftest {flags}` gave no figure:\n{output}") from None
        # Each column is rounded, so the figure comes from the one with the most digits.
        if rate < 100 * bandwidth:
            rate = bandwidth * (1 << 20) / size
        return {
            "us": 1e6 / rate,
            "MiB/s": rate * size / (1 << 20),
            "Mmsg/s": rate / 1e6,
        }[unit]

    return measure
