"""Byte streams and gRPC on tokio, by `streams.rs`, against a Unix socket and against rustls over TCP."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cases import KIB, MIB, Bound, Case
from networks import DEFAULTS, PORT, Host, hosts
from programs import Failure, Measure, Words, built, named_figure, next_line, run

SECONDS = 0.3
# The bytes of a call's message, and of a write.
SIZES = {"grpc": 8, "bytes": 64 * KIB}
# What a tuned rival gets the best of: a size as above, and that of its sockets' buffers, where 0 leaves it to the kernel.
TUNINGS = {
    "grpc": [(8, 4 * MIB)],
    "bytes": [
        (size, buffer) for size in (64 * KIB, 256 * KIB) for buffer in (0, MIB, 4 * MIB)
    ],
}
CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    " -addext subjectAltName=DNS:bench -addext basicConstraints=CA:FALSE"
)


@dataclass(frozen=True)
class Trial:
    """One test, on one host or between two."""

    test: str
    is_remote: bool

    def run(self, carrier: str, size: int, *buffer: int) -> str:
        """Each side has one core."""
        with hosts(2) as (near, far), tempfile.TemporaryDirectory() as folder:
            identity = Path(folder) / "identity.pem"
            if carrier == "tls":
                run([*CERTIFY.split(), "-keyout", identity, "-out", identity])
            if self.is_remote:
                near.link(far, 0)
            address = "10.0.0.2" if self.is_remote else "127.0.0.1"
            place = f"{folder}/socket" if carrier == "unix" else f"{address}:{PORT}"
            words = [self.test, carrier, place, *map(str, [size, SECONDS, *buffer])]
            settings = DEFAULTS | {"STREAMS_IDENTITY": str(identity)}
            server: Host = far if self.is_remote else near
            line = next_line(server.start([*pinned(1), "serve", *words], **settings))
            if not line.startswith("listening"):
                raise Failure(f"the server did not start: {line}")
            return near.run([*pinned(0), "run", *words], **settings)

    def ours(self) -> float:
        """The figure counts only on the lane that it is meant for."""
        output = self.run("lanewire", SIZES[self.test])
        lane = "tcp/link0 encrypted" if self.is_remote else "shm/memory clear"
        if f"lane {lane}" not in output:
            raise Failure(f"the stream did not use {lane}:\n{output}")
        return named_figure(output, self.test)

    def rival(self, is_tuned: bool) -> Measure:
        carrier = "tls" if self.is_remote else "unix"
        best = min if self.test == "grpc" else max
        tunings = TUNINGS[self.test] if is_tuned else [(SIZES[self.test],)]
        return lambda: best(
            named_figure(self.run(carrier, *tuning), self.test) for tuning in tunings
        )


def pinned(nth: int) -> Words:
    core = sorted(os.sched_getaffinity(0))[nth]
    return ["taskset", "--cpu-list", str(core), built() / "examples" / "streams"]


def rows(name: str, trial: Trial, unit: str, bound: Bound, target: float) -> list[Case]:
    rival = "rustls over TCP" if trial.is_remote else "a Unix socket"
    return [
        Case(
            f"streams/{name}/{setting}",
            unit,
            bound,
            target,
            trial.ours,
            trial.rival(setting == "tuned"),
            f"{rival}, {words}",
        )
        for setting, words in (("defaults", "at its defaults"), ("tuned", "tuned"))
    ]


CASES = [
    *rows("shm/grpc/8", Trial("grpc", False), "us", "at most", 0.6),
    *rows("shm/bytes/64k", Trial("bytes", False), "MiB/s", "at least", 2),
    *rows("hosts/bytes/64k", Trial("bytes", True), "MiB/s", "at least", 1),
]
