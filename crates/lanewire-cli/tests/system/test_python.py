"""The Python package under each launcher, and the README's lines for it."""

import os
from pathlib import Path

import readme
import test_mpi_launchers as mpi
import test_slurm as slurm
from cluster import ROOT, Case, Running, ring_lines
from test_torchrun import TORCHRUN

BIN = Path(os.environ["LAUNCH_PYTHON"]) / "bin"


class Python(Case):
    def test_the_readmes_lines(self):
        self.assertTrue(readme.is_quoted_from("python", "examples/ring.py"))
        job = readme.start("ring.py", ROOT, PATH=f"{BIN}:{os.environ['PATH']}")
        self.assertEqual(job.lines(), ring_lines(4))

    def check(self, launcher):
        with self.subTest(launcher):
            job = Running([*launcher, BIN / "python", ROOT / "examples/ring.py"])
            self.assertEqual(job.lines(), ring_lines(2))

    def test_each_launcher(self):
        self.check([*TORCHRUN, "--standalone", "--nproc-per-node=2"])
        for kind in (mpi.Hydra, mpi.OpenMpi4, mpi.OpenMpi5):
            self.check(kind().launcher(2))
        # Last, as Open MPI 4 does not start once loopback has Slurm's second address.
        slurm.setUpModule()
        for kind in (slurm.Pmi2, slurm.Pmix):
            self.check(kind().launcher(2))
