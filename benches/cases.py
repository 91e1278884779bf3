"""The table of comparisons and their targets."""

import math
from dataclasses import dataclass
from typing import Literal

import mpi
import networks
from programs import (
    Measure,
    floor,
    job_seconds,
    lanewire,
    lanewire_among,
    open_mpi_shm,
    perftest,
    request_reply,
    tuned_ucx,
)

KIB, MIB = 1 << 10, 1 << 20
SIZES = {
    "0": 0,
    "8": 8,
    "1k": KIB,
    "4k": 4 * KIB,
    "32k": 32 * KIB,
    "64k": 64 * KIB,
    "1m": MIB,
    "64m": 64 * MIB,
}
UNITS = {"rate": "Mmsg/s", "bw": "MiB/s"}
MPI_BANDWIDTHS = ["bw_64k", "bw_1m", "bw_64m"]

Bound = Literal["at most", "at least", "under"]


@dataclass(frozen=True)
class Case:
    """One comparison. The target bounds the ratio of ours to `theirs` or, without that, our own figure."""

    name: str
    unit: str
    bound: Bound
    target: float
    ours: Measure
    theirs: Measure | None = None
    against: str = ""
    max_runs: int | None = None

    def is_met(self, score: float) -> bool:
        verdicts = {
            "at most": score <= self.target,
            "at least": score >= self.target,
            "under": score < self.target,
        }
        return verdicts[self.bound]


def unit_of(test: str) -> str:
    return UNITS.get(test.rpartition("-")[2], "us")


def speed(
    what: str, peer: str, against: str, theirs: Measure, target: float, flags: str = ""
) -> Case:
    """`what` is a transport, a test of `lanewire bench` and a size."""
    transport, test, size = what.split()
    bound: Bound = "at most" if unit_of(test) == "us" else "at least"
    ours = lanewire(transport, test, SIZES[size], flags)
    return Case(
        f"{transport}/{test}/{size}/{peer}",
        unit_of(test),
        bound,
        target,
        ours,
        theirs,
        against,
    )


def versus_ucx(
    what: str, their_test: str, count: int, target: float, remark: str = ""
) -> Case:
    """`ucx_perftest` keeps 32 messages in flight, all from one buffer and into one."""
    transport, test, size = what.split()
    theirs = perftest(transport, their_test, SIZES[size], count, unit_of(test))
    return speed(
        what,
        "ucx",
        f"ucx_perftest{remark}",
        theirs,
        target,
        "--window 32 --buffers one",
    )


def versus_floor(what: str, name: str, target: float) -> Case:
    """Compares with `floors.c`, which uses no library and streams from one buffer into one."""
    return speed(what, "floor", "the floor", floor(name), target, "--buffers one")


def versus_tuned(what: str, name: str, window: int) -> Case:
    """`mpi_bench` gives each message of a window its own buffer, and waits for an answer after each window."""
    flags = f"--window {window} --buffers per-slot --lockstep"
    return speed(what, "tuned", "tuned UCX", tuned_ucx(what.split()[0], name), 1, flags)


def deep_matching(queue: str, masks: int) -> Case:
    run = "match --transports shm --seconds 0.1"
    deep = lanewire_among(run, queue=queue, depth=16384, masks=masks)
    shallow = lanewire_among(run, queue=queue, depth=1)
    return Case(
        f"shm/match/16384-{queue}/{masks}-masks",
        "Mmsg/s",
        "at least",
        0.5,
        deep,
        shallow,
        "depth 1",
    )


def scattered(transport: str) -> Case:
    """Both figures move the same bytes between the same regions."""
    run = f"scatter --transports {transport} --seconds 0.2"
    blocks, whole = (lanewire_among(run, scattered=flag) for flag in (True, False))
    name = f"{transport}/scatter/20000x4k/contiguous"
    return Case(name, "MiB/s", "at least", 0.7, blocks, whole, "one contiguous put")


def versus_open_mpi(what: str, names: str, speedup: float) -> Case:
    """Where `mpi_bench` has several ways to do the work, the fastest counts."""
    ways = [open_mpi_shm(name) for name in names.split()]
    target = math.floor(1000 / speedup) / 1000
    return speed(
        what, "open-mpi", "Open MPI sm", lambda: min(way() for way in ways), target
    )


def through_mpi(transport: str, name: str, target: float, rivals: str = "all") -> Case:
    """The same MPI program on both sides. In each pair, the best of the rivals counts."""
    unit = {"lat": "us", "bw": "MiB/s"}.get(name.partition("_")[0], "Mmsg/s")
    return Case(
        f"mpi/{transport}/{name}/{rivals}",
        unit,
        "at most" if unit == "us" else "at least",
        target,
        mpi.provider(transport, name),
        mpi.best_rival(transport, rivals, name),
        f"the best of Open MPI's other transports ({rivals})",
    )


def versus_tokio(transport: str, target: float) -> Case:
    """Each process has one core, and one tokio thread on it."""
    return Case(
        f"async/{transport}/request-reply/8",
        "us",
        "at most",
        target,
        request_reply("lanewire", LANEWIRE_TRANSPORTS=transport),
        request_reply("tcp-stream"),
        "a tokio `TcpStream`",
    )


def beside_idle(transport: str) -> Case:
    with_idle, alone = (
        lanewire(transport, "tag-lat", 8, flags) for flags in ("--idle 1000", "")
    )
    return Case(
        f"{transport}/tag-lat/8/1000-idle",
        "us",
        "under",
        1.1,
        with_idle,
        alone,
        "no idle endpoints",
    )


def memory(transport: str, test: str, size: str, kib: int) -> Case:
    """Memory hardly varies from run to run."""
    ours = lanewire_among(
        "--memory --idle 1000", test=test, transport=transport, size=SIZES[size]
    )
    return Case(f"{transport}/{test}/{size}", "KiB", "under", kib, ours, max_runs=3)


def all_to_all(transport: str) -> Case:
    ours = job_seconds(transport, 64, "all_to_all")
    return Case(f"{transport}/all-to-all/64-ranks", "s", "at most", 5, ours, max_runs=5)


def under_loss(link: str, megabits: int | None) -> Case:
    lossy, clean = (networks.lossy(percent, megabits) for percent in (1, 0))
    name = f"udp/loss-1%/{link}"
    return Case(name, "MiB/s", "at least", 0.6, lossy, clean, "the link without loss")


def shaped(name: str, unit: str, bound: Bound, target: float, ours: Measure) -> Case:
    """A shaped link's rate is known, and the machine's noise hardly shows on it."""
    return Case(name, unit, bound, target, ours, max_runs=5)


NETWORK_CASES = [
    versus_floor("udp tag-lat 8", "udp_lat_8", 1.3),
    Case(
        "udp/tag-bw/1m/floor",
        "MiB/s",
        "at least",
        0.4,
        networks.udp_bandwidth("--buffers one"),
        networks.gso_floor(),
        "the floor with GSO, MTU 1500",
    ),
    Case(
        "udp/tag-bw/1m/rxd",
        "MiB/s",
        "at least",
        10,
        networks.udp_bandwidth("--window 4 --buffers per-slot --lockstep"),
        networks.rxd(),
        "libfabric's `udp;ofi_rxd`, MTU 1500",
    ),
    under_loss("unshaped", None),
    under_loss("1gbit", 1000),
    shaped(
        "udp/eight-senders/total",
        "Mbit/s",
        "at least",
        0.85 * networks.SHARED_LINK,
        lambda: networks.incast()[0],
    ),
    shaped(
        "udp/eight-senders/slowest",
        "shares",
        "at least",
        0.25,
        lambda: networks.incast()[1],
    ),
    *(
        shaped(
            f"{transport}/rails/200+400",
            "Mbit/s",
            "at least",
            0.9 * sum(networks.RAILS),
            networks.rails(transport),
        )
        for transport in ("tcp", "udp")
    ),
    *(
        shaped(
            f"{transport}/rails/pause-after-cut",
            "s",
            "under",
            1,
            networks.pause_after_cut(transport),
        )
        for transport in ("tcp", "udp")
    ),
    Case(
        "tcp/tag-bw/1m/encrypted",
        "MiB/s",
        "at least",
        0.5,
        lanewire("tcp", "tag-bw", MIB, LANEWIRE_ENCRYPT="1"),
        lanewire("tcp", "tag-bw", MIB),
        "the same in the clear",
    ),
]

CASES = [
    versus_ucx("shm tag-lat 8", "tag_lat", 800_000, 0.9),
    versus_ucx("shm am-lat 8", "ucp_am_lat", 800_000, 0.9),
    versus_ucx("shm tag-rate 8", "tag_bw", 4_000_000, 3),
    versus_ucx("shm am-rate 8", "ucp_am_bw", 4_000_000, 3),
    versus_ucx("shm tag-bw 64k", "tag_bw", 30_000, 2.5),
    versus_ucx("shm tag-bw 1m", "tag_bw", 2_000, 2.5),
    versus_ucx("shm tag-bw 64m", "tag_bw", 20, 2),
    versus_ucx("tcp tag-lat 8", "tag_lat", 20_000, 0.85),
    versus_ucx(
        "tcp tag-rate 8",
        "tag_bw",
        40_000,
        30,
        ", which does not batch as Lanewire does",
    ),
    versus_ucx("tcp tag-bw 1m", "tag_bw", 280, 4),
    versus_floor("shm tag-lat 8", "shm_lat_8", 1.15),
    versus_floor("shm am-lat 8", "shm_lat_8", 1.15),
    versus_floor("shm tag-bw 64m", "shm_pipeline_64m", 0.85),
    versus_floor("tcp tag-lat 8", "tcp_lat_8", 1.1),
    versus_floor("tcp tag-bw 1m", "tcp_bw_1m", 0.9),
    versus_tuned("shm tag-bw 64k", "bw_64k", window=16),
    versus_tuned("shm tag-bw 1m", "bw_1m", window=4),
    versus_tuned("shm tag-bw 64m", "bw_64m", window=1),
    versus_tuned("tcp tag-bw 1m", "bw_1m", window=4),
    versus_ucx("shm put-lat 8", "ucp_put_lat", 800_000, 1),
    versus_ucx("shm fadd-lat 8", "ucp_fadd", 4_000_000, 0.5),
    versus_ucx("tcp fadd-lat 8", "ucp_fadd", 20_000, 0.85),
    versus_floor("shm put-bw 1m", "memcpy_1m", 0.9),
    versus_floor("shm get-bw 1m", "memcpy_1m", 0.9),
    versus_floor("tcp put-bw 1m", "tcp_bw_1m", 0.9),
    scattered("shm"),
    scattered("tcp"),
    versus_open_mpi("shm halo 4k", "typed_halo_4k packed_halo_4k", speedup=1.5),
    versus_open_mpi("shm halo 32k", "typed_halo_32k packed_halo_32k", speedup=1.5),
    versus_open_mpi("shm allreduce 8", "allreduce_8", speedup=1.2),
    versus_open_mpi("shm barrier 0", "barrier", speedup=1.2),
    deep_matching("posted", masks=1),
    deep_matching("posted", masks=8),
    deep_matching("unmatched", masks=1),
    deep_matching("unmatched", masks=8),
    beside_idle("shm"),
    beside_idle("tcp"),
    memory("shm", "idle-memory", "8", 16),
    memory("tcp", "idle-memory", "8", 16),
    memory("shm", "pair-memory", "1k", 256),
    memory("shm", "pair-memory", "1m", 2048),
    all_to_all("shm"),
    all_to_all("tcp"),
    versus_tokio("shm", 0.2),
    versus_tokio("tcp", 1.1),
    *NETWORK_CASES,
    through_mpi("shm", "lat_8", 1.05),
    through_mpi("shm", "rate_8", 1.2),
    *(through_mpi("shm", name, 2, "defaults") for name in MPI_BANDWIDTHS),
    *(through_mpi("shm", name, 1, "tuned") for name in MPI_BANDWIDTHS),
    through_mpi("shm", "match_16k_posted", 1.2),
    through_mpi("tcp", "lat_8", 0.95),
    through_mpi("tcp", "rate_8", 5),
    *(through_mpi("tcp", name, 1) for name in MPI_BANDWIDTHS),
    through_mpi("tcp", "match_16k_posted", 5),
]
