"""Jobs of a user other than root, whom the kernel allows only so many descriptors in flight."""

import re
import shutil

from cluster import BUILD, LANEWIRE, Case, Running

AS_USER = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]


class OrdinaryUser(Case):
    def test_a_first_all_to_all_stays_on_shm(self) -> None:
        place = self.scratch()
        place.chmod(0o755)
        for program in (LANEWIRE, BUILD / "examples/all_to_all"):
            shutil.copy(program, place)
        # In the second case, simultaneous connects also exhaust a rank's own descriptors for a while.
        for ranks, limit in [(128, 1024), (64, 128)]:
            with self.subTest(ranks=ranks):
                limited = ["prlimit", f"--nofile={limit}", *AS_USER]
                job = Running(
                    [*limited, "./lanewire", "run", "-n", ranks, "./all_to_all"],
                    place,
                    LANEWIRE_STATS=1,
                )
                self.assertIn(f"{ranks} ranks exchanged", job.success())
                lanes = set(re.findall(r" lane=(\S+)", job.stderr))
                self.assertEqual(lanes, {"self/memory", "shm/memory"})
