"""`status` on MPI jobs that hang on two hosts, `top` in a terminal, and `metrics` under Prometheus."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import test_mpi_routes as routes
from cluster import BUILD, HERE, LANEWIRE, WATCHDOG, Case, Running
from test_ordinary_user import AS_USER

STUCK = BUILD / "examples/stuck"


def setUpModule():
    routes.setUpModule()


def until(look):
    deadline = time.monotonic() + WATCHDOG
    while not (seen := look()):
        assert time.monotonic() < deadline, Running(
            [LANEWIRE, "status", "--job"]
        ).success()
        time.sleep(0.2)
    return seen


def status(*flags):
    return json.loads(Running([LANEWIRE, "status", "--json", *flags]).success())


def finding(kind):
    """The workers that it concerns, on both hosts."""
    return [
        it
        for it in status("--job")
        if any(found["kind"] == kind for found in it["findings"])
    ]


def text_of(kind, worker):
    return next(found["text"] for found in worker["findings"] if found["kind"] == kind)


class Status(Case):
    def end(self, job):
        """This module has a PID namespace of its own, so these are the ranks that it has started."""
        ranks = subprocess.run(
            ["pidof", "stuck"], capture_output=True, text=True, check=False
        ).stdout
        for pid in [job.process.pid, *map(int, ranks.split())]:
            subprocess.run(
                ["kill", "-KILL", str(pid)], capture_output=True, check=False
            )
        job.finish()
        until(lambda: not status())

    def native(self, way, program=STUCK, prefix=(), launcher=LANEWIRE):
        job = Running([*prefix, launcher, "run", "-n", 2, program, way])
        self.addCleanup(self.end, job)

    def hang(self, mpi, route, way):
        place = self.scratch()
        prefix = mpi.path.split(":")[1].removesuffix("/bin")
        compiler = [f"{prefix}/bin/mpicc", HERE / "stuck.c", f"-Wl,-rpath,{prefix}/lib"]
        Running(
            [*compiler, "-o", place / "stuck"], OMPI_CC="cc", MPICH_CC="cc"
        ).success()
        job = mpi.start(route, place / "stuck", way, place / "ready")
        self.addCleanup(self.end, job)
        until((place / "ready").exists)

    def test_each_hang_of_an_mpi_job_is_named_across_hosts(self):
        for mpi in (routes.OPEN_MPI_5, routes.MPICH):
            for route in routes.ROUTES:
                with self.subTest(mpi.path, route=route):
                    self.hang(mpi, route, "tag")
                    waits = {
                        it["rank"]: it["waits"][0]
                        for it in until(lambda: finding("cycle"))
                    }
                    for rank in (0, 1):
                        self.assertEqual(
                            (waits[rank]["ranks"], waits[rank]["tag"]), ([1 - rank], 7)
                        )
                    self.assertEqual({it["rank"] for it in status()}, {0})
                    [worker] = until(lambda: finding("tag_mismatch"))
                    self.assertIn(
                        "has tag 8 from rank 1", text_of("tag_mismatch", worker)
                    )
                    self.doCleanups()
                    self.hang(mpi, route, "absent")
                    text = text_of(
                        "not_entered", until(lambda: finding("not_entered"))[0]
                    )
                    self.assertRegex(
                        text, "^rank 1 .* has not entered an MPI collective"
                    )
                    self.doCleanups()

    def test_ranks_in_different_collectives_are_named(self):
        self.hang(routes.OPEN_MPI_5, "ucp", "mixed")
        text = text_of("not_entered", until(lambda: finding("not_entered"))[0])
        self.assertIn("which waits in another MPI collective", text)

    def test_a_cycle_is_seen_from_another_pid_namespace(self):
        self.native("cycle")
        look = ["unshare", "--pid", "--fork", "--mount-proc", LANEWIRE, "status"]
        until(lambda: "a cycle of waits" in Running(look).success())

    def test_a_stopped_rank_and_a_lane_that_is_down_are_named(self):
        self.hang(routes.OPEN_MPI_5, "ucp", "cycle")
        pids = {it["rank"]: it["pid"] for it in until(lambda: finding("cycle"))}
        for rank, kind, text in [
            (0, "stopped", "^rank 0 .* is stopped"),
            (1, "unresponsive", f":{pids[1]}.* does not answer"),
        ]:
            os.kill(pids[rank], signal.SIGSTOP)
            self.assertRegex(
                text_of(kind, until(lambda kind=kind: finding(kind))[0]), text
            )
            os.kill(pids[rank], signal.SIGCONT)
        self.doCleanups()
        place = self.scratch()
        job = routes.OPEN_MPI_5.start(
            "ucp",
            routes.OPEN_MPI_5.program,
            place / "ready",
            LANEWIRE_DEVICES="fast,wire",
        )
        until(
            lambda: (
                any(len(it["lanes"]) > 1 for it in status())
                and (place / "ready").exists()
            )
        )
        routes.Routes.cut(self)
        self.assertIn(
            "/fast from rank",
            text_of("lane_down", until(lambda: finding("lane_down"))[0]),
        )
        (place / "ready").unlink()
        job.success()

    def test_a_wait_has_its_age_before_the_first_look(self):
        self.hang(routes.OPEN_MPI_5, "ucp", "cycle")
        self.native("cycle")
        until(
            lambda: Path("/proc/net/unix").read_text().count("@lanewire/status/") >= 3
        )
        time.sleep(5)
        ages = [wait["seconds"] for it in status() for wait in it["waits"]]
        self.assertEqual(len(ages), 3)
        self.assertGreater(min(ages), 0)

    def test_only_the_same_user_and_root_may_look(self):
        place = self.scratch()
        place.chmod(0o755)
        for program in (LANEWIRE, STUCK):
            shutil.copy(program, place)
        self.native("cycle", place / "stuck", AS_USER, place / "lanewire")
        pid = until(lambda: finding("cycle"))[0]["pid"]
        look, other = (
            [place / "lanewire", "status", pid],
            [it.replace("54321", "54322") for it in AS_USER],
        )
        self.assertIn("cycle", Running([*AS_USER, *look]).success())
        Running([*other, *look]).fails_with("belongs to another user")
        # The process itself refuses, whatever the client does.
        name = next(
            it
            for it in Path("/proc/net/unix").read_text().split()
            if it.startswith(f"@lanewire/status/{pid}/")
        )
        client = f"""import socket
with socket.socket(socket.AF_UNIX) as it:
    it.connect('\\0{name[1:]}')
    try:
        it.send(b'\\1')
        print(len(it.recv(99)))
    except ConnectionError:
        print(0)"""
        for user, is_refused in [(other, True), (AS_USER, False)]:
            got = Running([*user, "/usr/bin/python3", "-c", client], place).success()
            self.assertEqual(got == "0\n", is_refused)

    def test_top_shows_rates_and_waits_and_puts_the_terminal_back(self):
        self.native("work")
        self.native("tag")

        def tmux(*words):
            return subprocess.check_output(
                ["tmux", *words], text=True, timeout=WATCHDOG
            )

        def shows(*patterns):
            screen = tmux("capture-pane", "-p")
            return all(re.search(it, screen, re.MULTILINE) for it in patterns)

        script = f"before=$(stty -g); {LANEWIRE} top --interval 0.3; echo status $?; [ $before = $(stty -g) ] && echo restored; sleep 600"
        tmux("new-session", "-d", "-x", "120", "-y", "30", script)
        self.addCleanup(tmux, "kill-server")
        rows = [
            r"^stuck +\w+ +\d+ +0 +[1-9]",
            r"^shm/memory +rank 1 +\d+ +0 +[1-9]",
            r"receive \(tag 7\) +rank 1",
            "^! rank 0 .* waits in receive",
        ]
        until(lambda: shows("4 processes", *rows))
        tmux("resize-window", "-x", "30", "-y", "6")
        until(lambda: shows(r"\Alanewire top", "and 4 more"))
        tmux("send-keys", "q")
        until(lambda: shows("status 0", "restored") and not shows("processes"))

    def test_prometheus_accepts_and_scrapes_the_metrics(self):
        place = self.scratch()
        # A program's name is the user's text.
        (place / 'a"b\\c').symlink_to(STUCK)
        job = Running([LANEWIRE, "run", "-n", 2, place / 'a"b\\c', "cycle"])
        until(lambda: finding("cycle"))
        page = Running([LANEWIRE, "metrics", "--once"]).success()
        subprocess.run(
            ["promtool", "check", "metrics"], input=page, text=True, check=True
        )
        scrape = {
            "job_name": "lanewire",
            "scrape_interval": "3s",
            "static_configs": [{"targets": ["127.0.0.1:9464"]}],
        }
        (place / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:9090",
        ]
        for server in [
            job,
            Running([LANEWIRE, "metrics"]),
            Running(["prometheus", *flags], place),
        ]:
            self.addCleanup(server.finish)
            self.addCleanup(server.process.terminate)

        def stored():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                with opener.open(
                    "http://127.0.0.1:9090/api/v1/query?query=lanewire_findings"
                ) as answer:
                    return json.load(answer)["data"]["result"]
            except urllib.error.URLError:
                return None

        labels = [it["metric"] for it in until(stored)]
        self.assertEqual(
            {(it["rank"], it["kind"], it["program"]) for it in labels},
            {(rank, "cycle", 'a"b\\c') for rank in "01"},
        )
