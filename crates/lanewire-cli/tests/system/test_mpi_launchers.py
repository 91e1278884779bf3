"""MPICH's mpiexec, and the mpirun of Open MPI 4 and 5."""

import os
from pathlib import Path

from cluster import (
    FAR,
    HERE,
    LANEWIRE,
    NEAR,
    RANK,
    RING,
    AnyLauncher,
    Case,
    Running,
    add_far_host,
    ring_lines,
    work_lines,
)

MPICH = Path(os.environ["LAUNCH_MPICH"])
OPEN_MPI_5 = Path(os.environ["LAUNCH_OPEN_MPI_5"])
OVERSUBSCRIBED = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def setUpModule():
    add_far_host()


class MpiLauncher(AnyLauncher):
    """A subclass also gives its MPI's `library`, and `two_hosts`, which puts two ranks on each."""

    orders = (
        "mpi-init join work close mpi-finalize",
        "join mpi-init work mpi-finalize close",
    )

    def test_an_mpi_in_the_same_process_starts_and_ends_before_or_after(self):
        for steps in self.orders:
            with self.subTest(steps):
                words = steps.replace("mpi-init", f"mpi-init={self.library}").split()
                job = self.launch(2, RANK, *words)
                self.assertEqual(job.lines(), work_lines(*["shm/memory"] * 2))

    def test_inside_lanewire_run_it_starts_a_job_of_its_own(self):
        job = Running([LANEWIRE, "run", "-n", "1", *self.launcher(3), RING])
        self.assertEqual(job.lines(), ring_lines(3))

    def test_a_rank_that_panics_ends_the_job(self):
        self.launch(2, RANK, "join", "panic=1", "sleep").fails_with("panicked")

    def test_two_hosts(self):
        job = self.launch(4, *self.two_hosts, RANK, "join", "work", "close")
        self.assertEqual(job.lines(), work_lines(*["shm/memory", "tcp/wire"] * 2))

    def test_a_rank_that_never_arrives_on_another_host_is_named(self):
        script = """[ "${PMI_RANK-$PMIX_RANK}" = 2 ] && exec sleep 200
            LANEWIRE_CONNECT_TIMEOUT=4s exec "$0" """
        job = self.launch(4, *self.two_hosts, "sh", "-c", script, RING)
        job.fails_with("TimedOut: rank 2 did not join")


class Hydra(MpiLauncher, Case):
    library = MPICH / "lib/libmpi.so.12"
    two_hosts = (
        *("-launcher", "ssh", "-launcher-exec", HERE / "remote", "-iface", "wire"),
        *("-hosts", f"{NEAR}:2,{FAR}:2"),
    )

    def launcher(self, size):
        return [MPICH / "bin/mpiexec", "-n", size]

    def test_pmi_on_a_port_is_refused(self):
        self.launch(2, "-pmi-port", RING).fails_with("without -pmi-port")


class OpenMpi4(MpiLauncher, Case):
    library = "libmpi.so.40"
    two_hosts = (
        *("--mca", "plm_rsh_agent", HERE / "remote"),
        *("--host", f"{NEAR}:2,{FAR}:2"),
    )

    def launcher(self, size):
        return ["mpirun.openmpi", *OVERSUBSCRIBED, "--mca", "pml", "ob1", "-n", size]


class OpenMpi5(MpiLauncher, Case):
    library = OPEN_MPI_5 / "lib/libmpi.so.40"
    # Its MPI_Init fails in any process that is a client of PMIx already.
    orders = (
        "mpi-init join work close mpi-finalize",
        "mpi-init join work mpi-finalize close",
    )
    two_hosts = (
        *("--prtemca", "plm_ssh_agent", HERE / "remote"),
        *("--host", f"{NEAR}:2,{FAR}:2"),
    )

    def launcher(self, size):
        return [
            OPEN_MPI_5 / "bin/mpirun",
            *OVERSUBSCRIBED,
            "--mca",
            "pml",
            "ob1",
            "-n",
            size,
        ]
