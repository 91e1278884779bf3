"""Running one outside program, and proving from its counters that Lanewire carried its bytes."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import install

Words = Sequence[str | Path]
Settings = Mapping[str, str]

MEMORY_CAP = 8 << 30
# The program gets only loopback, and whatever it has started ends with it.
NAMESPACES = [
    "unshare",
    "--net",
    "--ipc",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
# MPICH names its files in /dev/shm after process ids, which repeat from one namespace to the next.
SETUP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"'


@dataclass(frozen=True)
class Finished:
    """How a program ended. `status` is None if it timed out."""

    status: int | None
    output: str

    def bytes_by_lane(self) -> Counter[str]:
        sums: Counter[str] = Counter()
        for lane, sent in re.findall(
            r"lanewire: pid=\d+ worker=\w+ lane=(\S+) .*?bytes_sent=(\d+)", self.output
        ):
            sums[lane] += int(sent)
        return sums


def provider(transport: str) -> dict[str, str]:
    return {
        "FI_PROVIDER": "lanewire",
        "FI_PROVIDER_PATH": str(install.lanewire()),
        **counted_on(transport),
    }


def counted_on(transport: str) -> dict[str, str]:
    return {
        "LANEWIRE_TRANSPORTS": f"self,{transport}",
        "LANEWIRE_DEVICES": "lo",
        "LANEWIRE_STATS": "1",
    }


def run(
    command: Words, settings: Settings, seconds: int = 120, where: Path | None = None
) -> Finished:
    install.debian("iproute2", "mount", "util-linux")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [
                "prlimit",
                f"--as={MEMORY_CAP}",
                "--core=0",
                *NAMESPACES,
                "sh",
                "-c",
                SETUP,
                "sh",
                *command,
            ],
            env={
                "PATH": os.environ["PATH"],
                "LANEWIRE_SITE_FILE": os.devnull,
                "LANEWIRE_USER_FILE": os.devnull,
                "HOME": scratch,
                "TMPDIR": scratch,
                **settings,
            },
            cwd=where or scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # In a session of their own, ranks that yield give the core to each other, not to other programs.
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        return Finished(status, log.read().decode(errors="replace"))


@dataclass
class SuiteResults:
    """The results of one suite on one transport and one route."""

    transport: str
    route: str
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    excluded: Counter[str] = field(default_factory=Counter)
    carried: int = 0

    def fail(self, name: str, finished: Finished | None = None) -> None:
        self.failures.append(name)
        how = (
            ""
            if finished is None
            else " (timed out)"
            if finished.status is None
            else f" (status {finished.status})"
        )
        print(
            f"FAILED {name}{how}\n{finished.output[-3000:] if finished else ''}",
            flush=True,
        )

    def check_lanes(self, name: str, finished: Finished) -> None:
        """The program must have closed one of Lanewire's workers, and used no other lane."""
        lanes = finished.bytes_by_lane()
        del lanes["self/memory"]
        self.carried += sum(lanes.values())
        if "lanewire: pid=" not in finished.output or any(
            not lane.startswith(f"{self.transport}/") for lane in lanes
        ):
            self.fail(f"{name} did not run on {self.transport}", finished)

    def judge(
        self, name: str, finished: Finished, is_right: bool, least_bytes: int = 0
    ) -> None:
        before = self.carried
        if finished.status != 0 or not is_right:
            self.fail(name, finished)
            return
        self.passed += 1
        self.check_lanes(name, finished)
        if self.carried - before < least_bytes:
            self.fail(
                f"{name} sent under {least_bytes} bytes through Lanewire", finished
            )

    def require(self, count: int) -> None:
        """Pins a count, so that a test which stops running is noticed."""
        if self.passed != count:
            self.fail(f"{self.passed} passed, not {count}")
