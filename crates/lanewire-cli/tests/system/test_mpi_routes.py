"""MPI programs on two hosts, by each route, in the environment that `lanewire mpi-env` gives.

Each host has six container bridges. The launchers use the cable `wire`, and the ranks may also use `fast`, which tests cut.
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from cluster import (
    FAR,
    HERE,
    LANEWIRE,
    NEAR,
    ON_FAR,
    WATCHDOG,
    Case,
    Running,
    add_far_host,
)

TWO_HOSTS = f"--allow-run-as-root --bind-to none --host {NEAR},{FAR}"
COARRAYS = "/usr/lib/*/open-coarrays/openmpi/bin/*-tests/alloc_comp_get_convert_nums"
ROUTES = ["ucp", "ofi"]


def shell(script, host=()):
    subprocess.run([*host, "sh", "-ec", script], check=True, timeout=WATCHDOG)


class Mpi:
    def __init__(self, place, prefix, suffix, flags):
        self.path = f"{place}:{prefix}/bin:{os.environ['PATH']}"
        self.flags, self.program = flags, place / "exchange"
        place.mkdir()
        if suffix:
            for name, real in [("mpirun", f"mpirun{suffix}"), ("ompi_info",) * 2]:
                (place / name).symlink_to(shutil.which(real))
        compiler = [
            f"{prefix}/bin/mpicc{suffix}",
            HERE / "exchange.c",
            f"-Wl,-rpath,{prefix}/lib",
        ]
        Running([*compiler, "-o", self.program], OMPI_CC="cc", MPICH_CC="cc").success()

    def start(self, route, *program, **settings):
        """The settings are exported after the README's first line, as users do."""
        exports = "".join(f"export {name}='{it}'; " for name, it in settings.items())
        script = f"""variables=$({LANEWIRE} mpi-env --route {route}); eval "$variables"; {exports}
            exec mpirun {self.flags} -n 2 "$@" """
        words = ["sh", "-ec", script, "sh", *(program or [self.program])]
        return Running(words, PATH=self.path, REMOTE_FORGETS=1)

    def start_until_gone(self, route, file, **settings):
        job = self.start(route, self.program, file, LANEWIRE_DEVICES="fast", **settings)
        deadline = time.monotonic() + WATCHDOG
        while not file.exists():
            assert job.process.poll() is None, job.finish()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return job


def setUpModule():
    global OPEN_MPI_4, OPEN_MPI_5, MPICH
    add_far_host()
    shell("ip link add name fast type veth peer name fast netns far")
    for number, host in enumerate([(), ON_FAR], 1):
        script = f"""for n in 1 2 3 4 5 6; do
                ip link add br$n type bridge; ip link add v$n type veth peer name c$n; ip link set v$n master br$n
                ip address add 172.2$n.0.1/16 dev br$n; for device in br$n v$n c$n; do ip link set $device up; done
            done
            ip address add 10.1.0.{number}/24 dev fast; ip link set fast up; ip route add default via 10.0.0.254"""
        shell(script, host)
    place = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
    remote = HERE / "remote"
    flags = f"{TWO_HOSTS} --mca plm_rsh_agent {remote} --mca oob_tcp_if_include wire"
    OPEN_MPI_4 = Mpi(place / "4", "/usr", ".openmpi", flags)
    flags = (
        f"{TWO_HOSTS} --prtemca plm_ssh_agent {remote} --prtemca prte_if_include wire"
    )
    OPEN_MPI_5 = Mpi(place / "5", os.environ["LAUNCH_OPEN_MPI_5"], "", flags)
    flags = f"-launcher ssh -launcher-exec {remote} -iface wire -hosts {NEAR},{FAR}"
    MPICH = Mpi(place / "mpich", os.environ["LAUNCH_MPICH"], "", flags)


class Routes(Case):
    def cut(self):
        """Drops all packets on `fast` in silence."""
        chain = "chain input { type filter hook input priority 0; iifname fast drop; }"
        for host in [(), ON_FAR]:
            shell(f"nft 'table inet cut {{ {chain}; }}'", host)
            self.addCleanup(shell, "nft flush ruleset", host)

    def assert_carried(self, job):
        carried = re.findall(
            r"pid=(\d+) .* lane=tcp/\S+ messages_sent=[1-9]", job.stderr
        )
        self.assertEqual(len(set(carried)), 2, job)

    def assert_cause_printed_once(self, job, cause):
        job.finish(60)
        self.assertNotEqual(job.status, 0, job)
        lines = re.findall(r"lanewire: pid=(\d+): .*" + cause, job.stderr)
        self.assertTrue(lines and len(lines) == len(set(lines)), job)

    def test_the_route_and_later_settings_reach_the_other_host(self):
        for mpi in (OPEN_MPI_4, OPEN_MPI_5, MPICH):
            for route in ROUTES:
                with self.subTest(mpi.path, route=route):
                    job = mpi.start(route, LANEWIRE_STATS=1, LANEWIRE_LOG="info")
                    self.assertEqual(job.lines(), ["done"] * 2)
                    self.assert_carried(job)
                    connected = re.findall(r"connected peer=\"worker (\w+)", job.stderr)
                    self.assertGreaterEqual(len(set(connected)), 2, job)

    def test_open_mpi_4_still_takes_its_own_flags_for_variables(self):
        words = ["-x", "MINE=1", "printenv", "MINE", "LANEWIRE_SPIN"]
        job = OPEN_MPI_4.start("ucp", *words, LANEWIRE_SPIN="5us")
        self.assertEqual(job.lines(), ["1", "1", "5us", "5us"])

    def test_a_peer_that_cannot_be_reached_prints_its_cause(self):
        self.cut()
        settings = {"LANEWIRE_DEVICES": "fast", "LANEWIRE_CONNECT_TIMEOUT": "2s"}
        jobs = [OPEN_MPI_5.start(route, **settings) for route in ROUTES]
        jobs += [OPEN_MPI_5.start("ucp", OMPI_PROBES=1, **settings)]
        for job in jobs:
            self.assert_cause_printed_once(job, "cannot be reached")
            self.assertIn("tcp/fast -> 10.1.0.", job.stderr)

    def test_an_outage_of_a_minute_is_outlived_unless_the_timeout_is_shorter(self):
        place = self.scratch()
        patient = [
            OPEN_MPI_5.start_until_gone(route, place / route, LANEWIRE_STATS=1)
            for route in ROUTES
        ]
        impatient = [
            OPEN_MPI_5.start_until_gone(
                route, place / route.upper(), LANEWIRE_PEER_TIMEOUT="5s"
            )
            for route in ROUTES
        ]
        self.cut()
        end = time.monotonic() + 60
        for job in impatient:
            self.assert_cause_printed_once(job, "lost")
        time.sleep(max(end - time.monotonic(), 0))
        for host in [(), ON_FAR]:
            shell("nft flush ruleset", host)
        for route, job in zip(ROUTES, patient, strict=True):
            (place / route).unlink()
            self.assertEqual(job.lines(), ["done"] * 2)
            self.assert_carried(job)

    def test_a_job_with_a_rank_on_ucx_itself_fails_with_that_reason(self):
        script = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || { unset LD_PRELOAD; export UCX_TLS=tcp,self UCX_NET_DEVICES=wire; }; exec "$0"'
        job = OPEN_MPI_5.start("ucp", "sh", "-c", script, OPEN_MPI_5.program)
        job.fails_with("probably runs on UCX itself")

    def test_coarrays_on_open_mpi_4(self):
        (program,) = Path("/").glob(COARRAYS[1:])
        for route in ROUTES:
            with self.subTest(route):
                job = OPEN_MPI_4.start(route, program, LANEWIRE_STATS=1)
                self.assertIn("Test passed", job.success(60))
                self.assert_carried(job)
