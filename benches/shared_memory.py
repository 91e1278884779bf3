"""The shared memory that a job holds after one all-to-all of 1 MiB blocks."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from programs import LIMITS, Failure, Measure, Words, built, environment, next_line


def held_bytes(processes: list[int]) -> int:
    """The pages of every memfd that a process maps or has open, each file counted once.

    Resident sizes would count a page once for each process that has touched it, and miss those that none maps now.
    """
    blocks = {}
    for process in processes:
        for folder in ("map_files", "fd"):
            for link in Path(f"/proc/{process}/{folder}").iterdir():
                with suppress(FileNotFoundError):
                    if os.readlink(link).startswith("/memfd:"):
                        status = link.stat()
                        blocks[status.st_ino] = status.st_blocks
    if not blocks:
        raise Failure("the ranks hold no memfd")
    return 512 * sum(blocks.values())


def mebibytes_a_rank(ranks: int, **settings: str) -> Measure:
    def measure() -> float:
        if Path("/proc/self/uid_map").read_text().split()[2] == "1":
            raise Failure("counting shared memory needs root, not a user namespace")
        program = built() / "examples" / "blocks"
        command: Words = [built() / "lanewire", "run", "-n", str(ranks), program]
        with subprocess.Popen(
            [*LIMITS, *command],
            env=environment(LANEWIRE_TRANSPORTS="shm", **settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as job:
            held = held_bytes(json.loads(next_line(job)))
        if job.returncode != 0:
            raise Failure(f"{program} exited with status {job.returncode}")
        return held / ranks / (1 << 20)

    return measure
