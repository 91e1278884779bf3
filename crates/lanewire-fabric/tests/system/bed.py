"""Running the command, alone or as a host of a simulated subnet."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
LANEWIRE = str(Path(os.environ["FABRIC_COMMAND"]).resolve())
WATCHDOG = 120
MEMORY_CAP = ["prlimit", f"--as={8 << 30}"]

# Runs each command that it is sent inside the subnet's namespaces.
AGENT = f"""
import json, subprocess, sys
for line in sys.stdin:
    done = subprocess.run(json.loads(line), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout={WATCHDOG})
    print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
"""


def fat_tree(spines, leaves, hosts_per_leaf):
    arguments = [HERE / "fat-tree", str(spines), str(leaves), str(hosts_per_leaf)]
    return subprocess.check_output(arguments, text=True, timeout=WATCHDOG)


class Case(unittest.TestCase):
    """Tests that share a scratch folder."""

    maxDiff = 2000

    @classmethod
    def setUpClass(cls):
        # Each program on a simulated host writes a sysfs tree here, which is slow on a disk.
        folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)

    def offline(self, *arguments):
        command = [LANEWIRE, "fabric", *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=WATCHDOG,
            check=False,
        )

    def answer(self, *arguments, status=0):
        done = self.offline(*arguments, "--json")
        self.assertEqual(done.returncode, status, done)
        return json.loads(done.stdout)


class Subnet:
    """ibsim and OpenSM. Commands run on the topology's first adapter."""

    def __init__(self, folder, topology, partitions=None):
        self.folder = folder
        (folder / "net").write_text(topology)
        (folder / "partitions.conf").write_text(
            partitions or (HERE / "partitions.conf").read_text()
        )
        bed = [HERE / "ib-subnet", "--net", "net", "--partitions", "partitions.conf"]
        self.process = subprocess.Popen(
            [*MEMORY_CAP, *bed, sys.executable, "-c", AGENT],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=WATCHDOG)

    def run(self, *command):
        print(json.dumps(list(map(str, command))), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 2 * WATCHDOG)[0], (
            "the subnet does not answer"
        )
        reply = self.process.stdout.readline()
        assert reply, "the subnet has ended"
        return subprocess.CompletedProcess(command, *json.loads(reply))

    def output(self, *command):
        done = self.run(*command)
        assert done.returncode == 0, done
        return done.stdout

    def fabric(self, *arguments):
        return self.run(LANEWIRE, "fabric", *arguments)

    def answer(self, *arguments):
        return json.loads(self.output(LANEWIRE, "fabric", *arguments, "--json"))

    def scan(self, name, *options):
        self.output(LANEWIRE, "fabric", "scan", "-o", name, *options)
        return json.loads((self.folder / name).read_text())

    def console(self, command):
        self.output("sh", "-c", 'echo "$0" >"$IB_SUBNET_DIR/console"', command)

    def scan_until(self, name, condition, *options):
        """Scans until the condition holds, as the simulator applies its commands a moment later."""
        deadline = time.monotonic() + WATCHDOG
        while not condition(snapshot := self.scan(name, *options)):
            assert time.monotonic() < deadline, "the subnet never changed"
            time.sleep(0.05)
        return snapshot
