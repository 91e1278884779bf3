"""The table of comparisons and their targets."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import applications
import mpi
import networks
import shared_memory
from mpi_jobs import mpi_bench
from programs import (
    OPEN_MPI_SHM,
    TUNED_UCX,
    Measure,
    floor,
    job_seconds,
    lanewire,
    lanewire_among,
    perftest,
    request_reply,
)

KIB, MIB = 1 << 10, 1 << 20
SIZES = {
    "0": 0,
    "8": 8,
    "1k": KIB,
    "4k": 4 * KIB,
    "32k": 32 * KIB,
    "64k": 64 * KIB,
    "256k": 256 * KIB,
    "1m": MIB,
    "16m": 16 * MIB,
    "64m": 64 * MIB,
}
UNITS = {"rate": "Mmsg/s", "bw": "MiB/s"}
MPI_BANDWIDTHS = ["bw_64k", "bw_1m", "bw_64m"]
# For each long message: the window of `mpi_bench`, and how many messages `ucx_perftest` sends on shm.
WINDOWS = {"64k": 16, "1m": 4, "64m": 1}
COUNTS = {"64k": 20_000, "1m": 1_000, "64m": 10}
# `ucx_perftest` keeps 32 operations in flight on each side, all from one buffer and into one.
AS_PERFTEST = "--window 32 --buffers one"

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
    # Whether the table also gives the range of our own figure.
    shows_range: bool = False

    def is_met(self, score: float) -> bool:
        verdicts = {
            "at most": score <= self.target,
            "at least": score >= self.target,
            "under": score < self.target,
        }
        return verdicts[self.bound]


def unit_of(test: str) -> str:
    return UNITS.get(test.rpartition("-")[2], "us")


def bound_of(unit: str) -> Bound:
    return "at most" if unit in ("us", "s") else "at least"


def speed(
    what: str,
    peer: str,
    against: str,
    theirs: Measure,
    target: float,
    flags: str = "",
    /,
    **settings: str,
) -> Case:
    """`what` is a transport, a test of `lanewire bench` and a size."""
    transport, test, size = what.split()
    unit, ours = (
        unit_of(test),
        lanewire(transport, test, SIZES[size], flags, **settings),
    )
    name = f"{transport}/{test}/{size}/{peer}"
    return Case(name, unit, bound_of(unit), target, ours, theirs, against)


def versus_ucx(
    what: str,
    their_test: str,
    count: int,
    target: float,
    remark: str = "",
    peer: str = "ucx",
    flags: str = AS_PERFTEST,
) -> Case:
    transport, test, size = what.split()
    theirs = perftest(transport, their_test, SIZES[size], count, unit_of(test))
    return speed(what, peer, f"ucx_perftest{remark}", theirs, target, flags)


def versus_floor(what: str, name: str, target: float) -> Case:
    """Compares with `floors.c`, which uses no library and streams from one buffer into one."""
    return speed(what, "floor", "the floor", floor(name), target, "--buffers one")


def as_mpi_bench(window: int) -> str:
    """`mpi_bench` gives each message of a window its own buffer, and waits for an answer after each window."""
    return f"--window {window} --buffers per-slot --lockstep"


def versus_tuned(transport: str, size: str) -> Case:
    """Tuned UCX is measured only through MPI, whose window bounds what the receiver must hold."""
    theirs = mpi_bench(TUNED_UCX[transport], f"bw:{SIZES[size]}:{WINDOWS[size]}")
    flags = as_mpi_bench(WINDOWS[size])
    return speed(f"{transport} tag-bw {size}", "tuned", "tuned UCX", theirs, 1, flags)


def in_message_buffers(size: str) -> list[Case]:
    what, flags = f"shm tag-bw {size}", f"{AS_PERFTEST} --allocated"
    against = "the floor: one copy between mapped buffers, half by each core"
    return [
        versus_ucx(what, "tag_bw", COUNTS[size], 3, peer="allocated-ucx", flags=flags),
        speed(
            what,
            "allocated-floor",
            against,
            floor(f"mapped_both_cores_{size}"),
            0.85,
            flags,
        ),
    ]


def versus_one_core(size: str) -> Case:
    """The default must not lose to either way that is open to a receiver that copies alone."""
    kernel = floor(f"kernel_one_core_{size}")
    ring = lanewire(
        "shm", "tag-bw", SIZES[size], AS_PERFTEST, LANEWIRE_SINGLE_COPY="off"
    )
    against = "the faster of the ring and one core's copy by the kernel"
    return speed(
        f"shm tag-bw {size}",
        "one-core",
        against,
        lambda: max(ring(), kernel()),
        0.9,
        AS_PERFTEST,
    )


def rewritten(size: str) -> Case:
    """Both sides write every byte before its send, and read it after its receive."""
    theirs = mpi.best_rival("shm", "all", f"rewrite:{SIZES[size]}:{WINDOWS[size]}")
    against = "the best of Open MPI's transports, at their defaults and tuned"
    flags = f"{as_mpi_bench(WINDOWS[size])} --rewrite"
    return speed(f"shm tag-bw {size}", "rewritten", against, theirs, 1, flags)


def encrypted(test: str, size: str, target: float) -> Case:
    clear = lanewire("tcp", test, SIZES[size])
    what, against = f"tcp {test} {size}", "the same in the clear"
    return speed(what, "encrypted", against, clear, target, LANEWIRE_ENCRYPT="1")


def two_hosts(test: str, size: str, their_test: str, count: int) -> Case:
    unit = unit_of(test)
    return Case(
        f"two-hosts/{test}/{size}/ucx",
        unit,
        bound_of(unit),
        1,
        networks.at_defaults(test, SIZES[size], AS_PERFTEST),
        networks.perftest_at_defaults(their_test, SIZES[size], count, unit),
        "ucx_perftest, which does not encrypt as Lanewire does",
    )


def memory_a_rank(ranks: int, single_copy: str) -> Case:
    ours = shared_memory.mebibytes_a_rank(ranks, LANEWIRE_SINGLE_COPY=single_copy)
    name = f"shm/rank-memory/{ranks}-ranks/single-copy-{single_copy}"
    return Case(name, "MiB", "at most", 4, ours, max_runs=1)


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
    ways = [mpi_bench(OPEN_MPI_SHM, name) for name in names.split()]
    target = math.floor(1000 / speedup) / 1000
    return speed(
        what, "open-mpi", "Open MPI sm", lambda: min(way() for way in ways), target
    )


def mpi_unit(name: str) -> str:
    return {"lat": "us", "bw": "MiB/s"}.get(name.partition("_")[0], "Mmsg/s")


def through_mpi(
    transport: str, name: str, target: float, rivals: str = "all", route: str = "ofi"
) -> Case:
    """The same MPI program on both sides. In each pair, the best of the rivals counts."""
    unit = mpi_unit(name)
    return Case(
        f"{'mpi' if route == 'ofi' else 'mpi-ucp'}/{transport}/{name}/{rivals}",
        unit,
        bound_of(unit),
        target,
        {"ofi": mpi.provider, "ucp": mpi.drop_in}[route](transport, name),
        mpi.best_rival(transport, rivals, name),
        f"the best of Open MPI's other transports ({rivals})",
    )


def mpi_on_two_hosts(name: str) -> Case:
    return Case(
        f"mpi-ucp/two-hosts/{name}/all",
        mpi_unit(name),
        bound_of(mpi_unit(name)),
        1,
        networks.mpi_at_defaults(name),
        networks.best_mpi_rival(name),
        "the same, which do not encrypt as Lanewire does",
    )


def application(program: str, name: str, unit: str) -> Case:
    return Case(
        f"application/{program}/{name}",
        unit,
        bound_of(unit),
        1,
        applications.on_lanewire(name),
        applications.best_rival(name, bound_of(unit) == "at most"),
        "the best of Open MPI's other transports (all)",
    )


def through_perftest(test: str, count: int, unit: str, target: float) -> Case:
    ours = perftest("shm", test, 8, count, unit, is_on_lanewire=True)
    theirs = perftest("shm", test, 8, count, unit)
    return Case(
        f"perftest/shm/{test}/8",
        unit,
        bound_of(unit),
        target,
        ours,
        theirs,
        "the same program on UCX",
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
        networks.udp_bandwidth(as_mpi_bench(4)),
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
    encrypted("tag-lat", "8", 1.05),
    encrypted("tag-bw", "1m", 0.7),
    two_hosts("tag-lat", "8", "tag_lat", 10_000),
    two_hosts("tag-bw", "1m", "tag_bw", 140),
]

CASES = [
    versus_ucx("shm tag-lat 8", "tag_lat", 500_000, 0.9),
    versus_ucx("shm am-lat 8", "ucp_am_lat", 500_000, 0.9),
    versus_ucx("shm window-rate 8", "tag_bw", 2_500_000, 2),
    versus_ucx(
        "shm window-rate 8",
        "tag_bw",
        2_500_000,
        2,
        peer="requests-ucx",
        flags="--window 32 --buffers per-slot",
    ),
    replace(versus_ucx("shm am-rate 8", "ucp_am_bw", 2_500_000, 2.5), shows_range=True),
    versus_ucx("shm tag-bw 64k", "tag_bw", COUNTS["64k"], 1.1),
    versus_ucx("shm tag-bw 1m", "tag_bw", COUNTS["1m"], 2.5),
    versus_ucx("shm tag-bw 64m", "tag_bw", COUNTS["64m"], 1.8),
    *(case for size in WINDOWS for case in in_message_buffers(size)),
    *map(versus_one_core, WINDOWS),
    *map(rewritten, WINDOWS),
    versus_ucx("tcp tag-lat 8", "tag_lat", 10_000, 0.85),
    versus_ucx(
        "tcp window-rate 8",
        "tag_bw",
        20_000,
        30,
        ", which does not batch as Lanewire does",
    ),
    versus_ucx("tcp tag-bw 1m", "tag_bw", 140, 4),
    versus_floor("shm tag-lat 8", "shm_lat_8", 1.15),
    versus_floor("shm am-lat 8", "shm_lat_8", 1.15),
    versus_floor("shm tag-bw 64m", "shm_pipeline_64m", 0.85),
    versus_floor("tcp tag-lat 8", "tcp_lat_8", 1.1),
    versus_floor("tcp tag-bw 1m", "tcp_bw_1m", 0.9),
    *(versus_tuned("shm", size) for size in WINDOWS),
    versus_tuned("tcp", "1m"),
    versus_ucx("shm put-lat 8", "ucp_put_lat", 500_000, 1),
    versus_ucx("shm fadd-lat 8", "ucp_fadd", 4_000_000, 0.5),
    versus_ucx("tcp fadd-lat 8", "ucp_fadd", 10_000, 0.85),
    versus_floor("shm put-bw 1m", "memcpy_1m", 0.9),
    versus_floor("shm get-bw 1m", "memcpy_1m", 0.9),
    versus_floor("tcp put-bw 1m", "tcp_bw_1m", 0.9),
    scattered("shm"),
    scattered("tcp"),
    versus_open_mpi("shm halo 4k", "typed_halo_4k packed_halo_4k", speedup=1.5),
    versus_open_mpi("shm halo 32k", "typed_halo_32k packed_halo_32k", speedup=1.5),
    versus_open_mpi("shm allreduce 8", "allreduce_8", speedup=1.2),
    *(
        speed(
            f"shm allreduce {size}",
            "open-mpi",
            "the best of Open MPI's transports and components",
            mpi.best_allreduce(f"allreduce_{size}"),
            0.6,
        )
        for size in ("256k", "16m")
    ),
    Case(
        "two-hosts/allreduce/16m/8-ranks",
        "%",
        "at least",
        85,
        networks.allreduce_share,
        max_runs=3,
    ),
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
    *(memory_a_rank(ranks, way) for way in ("auto", "off") for ranks in (32, 64)),
    all_to_all("shm"),
    all_to_all("tcp"),
    versus_tokio("shm", 0.2),
    versus_tokio("tcp", 1.1),
    *NETWORK_CASES,
    through_mpi("shm", "lat_8", 0.9, route="ucp"),
    through_mpi("shm", "rate_8", 1.2, route="ucp"),
    through_mpi("shm", "bw_1m", 2, "defaults", route="ucp"),
    through_mpi("shm", "bw_1m", 1, "tuned", route="ucp"),
    through_mpi("shm", "match_16k_posted", 1.2, route="ucp"),
    through_mpi("tcp", "lat_8", 0.9, route="ucp"),
    through_mpi("tcp", "rate_8", 10, route="ucp"),
    through_mpi("tcp", "bw_1m", 1, route="ucp"),
    *map(mpi_on_two_hosts, ["lat_8", "rate_8", "bw_1m"]),
    *(application("hpcc", name, unit) for name, (_, unit) in applications.HPCC.items()),
    application("lammps", "melt", "s"),
    through_perftest("tag_lat", 500_000, "us", 0.85),
    through_perftest("tag_bw", 2_500_000, "Mmsg/s", 1.5),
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
