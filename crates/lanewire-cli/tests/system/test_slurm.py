"""srun, on a cluster of one node."""

import os
import tempfile
import unittest
from pathlib import Path

from cluster import RANK, RING, AnyLauncher, Case, Running, ring_lines, work_lines

MPICH = Path(os.environ["LAUNCH_MPICH"])
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={place}
SlurmdSpoolDir={place}
SlurmctldPidFile={place}/slurmctld.pid
SlurmdPidFile={place}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 State=IDLE
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def setUpModule():
    place = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
    (place / "slurm.conf").write_text(CONFIGURATION.format(place=place))
    os.environ["SLURM_CONF"] = str(place / "slurm.conf")
    # Slurm resolves no name on a host that has only 127.0.0.1.
    Running(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"]).success()
    for daemon in ("slurmctld", "slurmd"):
        running = Running([f"/usr/sbin/{daemon}", "-D"])
        unittest.addModuleCleanup(running.finish)
        unittest.addModuleCleanup(running.process.kill)
    Running(["sh", "-c", "until srun true; do sleep 0.2; done"]).success()


class Pmi2(AnyLauncher, Case):
    def launcher(self, size):
        return ["srun", "--mpi=pmi2", "--kill-on-bad-exit", "-n", size]

    def test_an_mpi_that_has_started_shares_the_socket(self):
        init = f"mpi-init={MPICH}/lib/libmpi.so.12"
        job = self.launch(2, RANK, init, "join", "work", "close", "mpi-finalize")
        self.assertEqual(job.lines(), work_lines(*["shm/memory"] * 2))


class Pmix(AnyLauncher, Case):
    def launcher(self, size):
        return ["srun", "--mpi=pmix", "--kill-on-bad-exit", "-n", size]


class WithoutAnExchange(Case):
    def test_plain_srun_says_what_to_change(self):
        Running(["srun", "-n", "2", RING]).fails_with("`srun --mpi=pmix`")

    def test_one_task_and_a_batch_script_are_jobs_of_one(self):
        self.assertEqual(Running(["srun", "-n", "1", RING]).lines(), ring_lines(1))
        output = self.scratch() / "output"
        Running(["sbatch", "--wait", "-n", "4", "-o", output, "--wrap", RING]).success()
        self.assertEqual(output.read_text().splitlines(), ring_lines(1))

    def test_mpiexec_in_an_allocation(self):
        job = Running(["salloc", "-n", "3", MPICH / "bin/mpiexec", "-n", "3", RING])
        self.assertEqual(job.lines(), ring_lines(3))
