"""torchrun. Each start imports PyTorch, which takes seconds, so each test shows several things."""

import os
from pathlib import Path

from cluster import (
    HERE,
    LANEWIRE,
    NEAR,
    ON_FAR,
    RANK,
    RING,
    Case,
    Running,
    add_far_host,
    ring_lines,
    work_lines,
)

PREFIX = Path(os.environ["LAUNCH_TORCH"])
TORCHRUN = [PREFIX / "bin/torchrun", "--no-python"]


class Torchrun(Case):
    def test_two_hosts_with_a_secret_inside_another_launcher(self):
        add_far_host()
        nodes = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={NEAR}"]
        outer = [LANEWIRE, "run", "-n", "1", "env", "LANEWIRE_SECRET=sesame"]
        program = [RANK, "join", "work", "close"]
        hosts = [
            Running([*place, *outer, *TORCHRUN, *nodes, f"--node-rank={n}", *program])
            for n, place in enumerate([[], ON_FAR])
        ]
        lines = [line for host in hosts for line in host.lines()]
        self.assertEqual(lines, work_lines(*["shm/memory", "tcp/wire"] * 2))

    def test_restarts_after_a_whole_exchange_and_after_a_missing_rank(self):
        script = """case $TORCHELASTIC_RESTART_COUNT/$RANK in
            0/0) "$0" >/dev/null; exit 1;;
            0/*) exec "$0" >/dev/null;;
            1/1) exec sleep 200;;
            1/*) LANEWIRE_CONNECT_TIMEOUT=4s exec "$0";;
            2/0) sleep 0.5; exec "$0";;
            2/*) exec "$0";;
        esac"""
        flags = ["--standalone", "--nproc-per-node=3", "--max-restarts=2"]
        job = Running([*TORCHRUN, *flags, "sh", "-c", script, RING])
        self.assertEqual(job.lines(), ring_lines(3))
        self.assertIn("TimedOut: rank 1 did not join the job within 4s", job.stderr)

    def test_before_and_after_torch_distributed_with_and_without_the_agents_store(self):
        for unshared in (0, 1):
            with self.subTest(unshared=unshared):
                program = [PREFIX / "bin/python", HERE / "beside_torch.py", RING]
                job = Running(
                    [*TORCHRUN, "--standalone", "--nproc-per-node=2", *program],
                    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=unshared,
                    LANEWIRE_SECRET="sesame" if unshared else "",
                )
                seen = f"agent: {not unshared}, addresses in the clear: False"
                lines = [line for line in job.lines() if not line.startswith("[Gloo]")]
                self.assertEqual(lines, sorted([seen, *ring_lines(2) * 2]))
