"""One MPI program, `mpi_bench.c`, by each of Lanewire's routes and on each of Open MPI's other transports."""

from functools import cache
from statistics import median

from mpi_jobs import mpi_bench
from programs import OPEN_MPI_SHM, TUNED_UCX, UCX, Measure, built, preloaded

LIBFABRIC = (
    "--mca pml cm --mca mtl ofi --mca btl self --mca opal_common_ofi_provider_include"
)
DEFAULTS = {
    "shm": {"Open MPI sm": OPEN_MPI_SHM, "UCX": f"{UCX} -x UCX_TLS=sm,self"},
    "tcp": {
        "Open MPI tcp": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
        "UCX": f"{UCX} -x UCX_TLS=tcp,self",
        "libfabric tcp": f"{LIBFABRIC} tcp;ofi_rxm",
    },
    "udp": {"libfabric rxd": f"{LIBFABRIC} udp;ofi_rxd"},
}
TUNED = {
    "shm": {
        "tuned Open MPI sm": f"{OPEN_MPI_SHM} --mca smsc ^cma",
        "tuned UCX": TUNED_UCX["shm"],
    },
    "tcp": {"tuned UCX": TUNED_UCX["tcp"]},
    "udp": {},
}

FORCED = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm"
# Beside the default choice: the ring, Rabenseifner's algorithm, and the components for shared memory and for UCC.
ALLREDUCES = [
    *(
        f"{flags} {algorithm}"
        for flags in (DEFAULTS["shm"] | TUNED["shm"]).values()
        for algorithm in ("", f"{FORCED} 4", f"{FORCED} 6")
    ),
    f"{OPEN_MPI_SHM} --mca coll_sm_priority 100",
    f"{TUNED_UCX['shm']} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100",
]


@cache
def fastest_allreduce(name: str) -> str:
    """It is chosen once, by medians. The best of so many in each pair would be whichever had luck with its cores."""
    rounds = [
        [mpi_bench(flags, name, 0.03)() for flags in ALLREDUCES] for _ in range(5)
    ]
    return min(zip(map(median, zip(*rounds)), ALLREDUCES))[1]


def best_allreduce(name: str) -> Measure:
    return lambda: mpi_bench(fastest_allreduce(name), name)()


def provider(transport: str, name: str) -> Measure:
    """Open MPI fails rather than fall back, if the provider is missing or cannot use the transport."""
    return lambda: mpi_bench(
        f"{LIBFABRIC} lanewire",
        name,
        FI_PROVIDER_PATH=str(built()),
        LANEWIRE_TRANSPORTS=f"self,{transport}",
    )()


def drop_in(transport: str, name: str) -> Measure:
    return lambda: mpi_bench(
        UCX, name, **preloaded(), LANEWIRE_TRANSPORTS=f"self,{transport}"
    )()


def best_rival(transport: str, rivals: str, name: str) -> Measure:
    """`rivals` is `defaults`, `tuned` or `all`."""
    defaults, tuned = DEFAULTS[transport], TUNED[transport]
    chosen = {"defaults": defaults, "tuned": tuned, "all": defaults | tuned}[rivals]
    best = min if name.startswith("lat_") else max
    return lambda: best(mpi_bench(flags, name)() for flags in chosen.values())
