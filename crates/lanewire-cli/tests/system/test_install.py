"""Installing with cargo, and the README's lines for Rust and MPI.

All builds are unoptimised, and start from the dependencies that `cargo test` has compiled.
"""

import json
import os
import re
import shutil
import tarfile
import tempfile
import unittest
from pathlib import Path

import readme
from cluster import BUILD, ROOT, Case, Running, ring_lines

CRATES = [
    "lanewire",
    "lanewire-cli",
    "lanewire-fabric",
    "lanewire-ffi",
    "lanewire-ofi",
    "lanewire-ucp",
]
BUILD_WATCHDOG = 1200
PROGRAM = """
#include <stdio.h>
int MPI_Init(int *, char ***), MPI_Barrier(void *), MPI_Finalize(void);
extern char ompi_mpi_comm_world;
int main(void) { return MPI_Init(0, 0) || MPI_Barrier(&ompi_mpi_comm_world) || MPI_Finalize() || puts("done") < 0; }
"""


def borrow_dependencies(target):
    """Puts the compiled dependencies into a new target directory, so that no build here replaces a file of the real one."""
    own = shutil.ignore_patterns("*lanewire*")
    for part, copy in [
        ("deps", os.link),
        ("build", shutil.copy2),
        (".fingerprint", shutil.copy2),
    ]:
        old, new = BUILD / part, target / "debug" / part
        shutil.copytree(old, new, ignore=own, copy_function=copy)


class Install(Case):
    @classmethod
    def setUpClass(cls):
        cls.target = Path(
            unittest.enterModuleContext(tempfile.TemporaryDirectory(dir=BUILD.parent))
        )
        borrow_dependencies(cls.target)

    def setUp(self):
        self.place = self.scratch()
        self.lanewire = self.place / "bin/lanewire"
        unoptimised = " ".join(
            f"--config profile.dev.package.{crate}.{setting}"
            for crate in CRATES
            for setting in ("opt-level=0", "debug=false", "incremental=false")
        )
        cargo = self.place / "bin/cargo"
        cargo.parent.mkdir()
        cargo.write_text(
            f'#!/bin/sh\n[ "$1" = install ] && debug=--debug\nexec "$REAL_CARGO" "$@" $debug {unoptimised}\n'
        )
        cargo.chmod(0o755)
        self.settings = {
            "PATH": f"{cargo.parent}:{os.environ['PATH']}",
            "REAL_CARGO": shutil.which("cargo"),
            "CARGO_INSTALL_ROOT": self.place,
            "CARGO_TARGET_DIR": self.target,
        }

    def step(self, *command, where=None):
        running = Running(command, where or self.place, **self.settings)
        return running.success(BUILD_WATCHDOG)

    def configure_cargo(self, more=""):
        """With another profile than the repository's, every dependency would be compiled again."""
        manifest = (ROOT / "Cargo.toml").read_text()
        profile = re.findall(r"^\[profile\.dev.*\n(?:\w.*\n)*", manifest, re.MULTILINE)
        (self.place / ".cargo").mkdir()
        (self.place / ".cargo/config.toml").write_text("".join(profile) + more)

    def check_benchmark(self):
        flags = ["--size=8", "--transports=shm", "--seconds=0.05", "--json"]
        row = json.loads(self.step(self.lanewire, "bench", "tag-lat", *flags))
        self.assertEqual(row["lane"], "shm/memory")
        self.assertGreater(row["iterations"], 0)

    def check_mpi(self):
        (self.place / "program.c").write_text(PROGRAM)
        self.step("cc", "program.c", "-o", "program", "-l:libmpi.so.40")
        (self.place / "bin/mpirun").symlink_to(shutil.which("mpirun.openmpi"))
        job = readme.start(
            "mpi-env",
            self.place,
            PATH=self.settings["PATH"],
            LANEWIRE_STATS=1,
            OMPI_ALLOW_RUN_AS_ROOT=1,
            OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1,
            OMPI_MCA_rmaps_base_oversubscribe=1,
        )
        self.assertEqual(job.lines(), ["done"] * 4)
        carried = r"pid=(\d+) .* lane=shm/memory messages_sent=[1-9]"
        self.assertEqual(len(set(re.findall(carried, job.stderr))), 4, job)

    def test_the_readmes_lines(self):
        self.step(*readme.shell("cargo install"), where=ROOT)
        self.check_mpi()

        self.assertTrue(readme.is_quoted_from("rust", "examples/ring.rs"))
        # The real cargo, in the checkout, where `cargo test` has built the example.
        (self.place / "bin/cargo").unlink()
        job = Running(readme.shell("--example ring"), ROOT, PATH=self.settings["PATH"])
        lines = job.success(BUILD_WATCHDOG).splitlines()
        self.assertEqual(sorted(lines), ring_lines(4))

    def test_the_command_and_the_library_from_a_git_url(self):
        # It holds the files as they are now, so that changes are tested before they are committed.
        repository = self.place / f"{self.place.name}.git"
        git = ["git", "--git-dir", repository, "--work-tree", ROOT]
        git += ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        self.step("git", "init", "--bare", repository)
        self.step(*git, "add", "--all", where=ROOT)
        self.step(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=now")
        # Cargo reuses this build for a later one of the same files, whose provider then comes from its checkout.
        self.addClassCleanup(self.forget_checkouts)

        url = repository.as_uri()
        self.step("cargo", "install", "--locked", "--git", url, "lanewire-cli")
        self.check_benchmark()

        crate = self.place / "ring"
        self.configure_cargo()
        Running(["cargo", "new", "--vcs=none", crate]).success()
        shutil.copy(ROOT / "examples/ring.rs", crate / "src/main.rs")
        shutil.copy(ROOT / "Cargo.lock", crate)
        self.step("cargo", "add", "lanewire", "--git", url, where=crate)
        self.step("cargo", "build", where=crate)
        text = self.step(self.lanewire, "run", "-n", "3", self.target / "debug/ring")
        self.assertEqual(sorted(text.splitlines()), ring_lines(3))

    def forget_checkouts(self):
        home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
        for copy in home.glob(f"git/*/{self.place.name}-*"):
            shutil.rmtree(copy)

    def test_the_archives(self):
        packages = [f"--package={crate}" for crate in CRATES]
        flags = ["--locked", "--offline", "--allow-dirty", "--no-verify"]
        self.step("cargo", "package", *flags, *packages, where=ROOT)
        unpacked = {}
        for archive in self.target.glob("package/*.crate"):
            with tarfile.open(archive) as files:
                files.extractall(self.place, filter="data")
            unpacked[archive.stem.rpartition("-")[0]] = self.place / archive.stem
        self.assertEqual(sorted(unpacked), CRATES)
        for source in unpacked.values():
            for name in ("LICENSE-APACHE", "LICENSE-MIT", "README.md"):
                self.assertEqual((source / name).read_text(), (ROOT / name).read_text())

        paths = [
            f'{c}.path = "{unpacked[c]}"'
            for c in ("lanewire", "lanewire-fabric", "lanewire-ffi")
        ]
        self.configure_cargo("\n".join(["[patch.crates-io]", *paths]))
        command = unpacked["lanewire-cli"]
        self.step("cargo", "update", "--offline", "--workspace", where=command)
        self.step("cargo", "install", "--locked", "--offline", "--path", command)
        self.check_benchmark()

        Running([self.lanewire, "mpi-env"]).fails_with("`lanewire install-provider`")
        self.settings["CARGO_NET_OFFLINE"] = "true"
        source = unpacked["lanewire-ofi"]
        self.step(self.lanewire, "install-provider", "--source", source)
        self.check_mpi()
