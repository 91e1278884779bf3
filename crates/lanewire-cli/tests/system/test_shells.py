"""`mpi-env` and `ucx-env` in the real tcsh, fish and Environment Modules."""

import json
import sys

from cluster import HERE, LANEWIRE, Case, Running

AWKWARD = "it's  a \"name\" $HOME `id` (id) [pwd] {a,b} } !! !x * ? ~ # ; & é \\' \\"
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
# Each runs `lanewire $COMMAND` as the docs say, and shows its environment if that succeeds.
SCRIPTS = {
    "sh": 'eval "$(lanewire $COMMAND)" && show',
    "tcsh": 'eval "`lanewire $COMMAND --shell csh`" && show',
    "fish": "lanewire $COMMAND --shell fish | source; and show",
}
MODULES = 'module() { eval "$(modulecmd bash "$@")"; }; '


class Shells(Case):
    def setUp(self):
        self.home = self.scratch()
        (self.home / "show").write_text(f"#!{sys.executable}\n{SHOW}\n")
        (self.home / "show").chmod(0o755)
        for program in ("mpirun", "ompi_info"):
            (self.home / program).symlink_to(HERE.parent / "command/answer.sh")

    def install(self, name, mpi="5.0.11", components="mca:mtl:ofi:"):
        """Stands in for an Open MPI, and puts the command and its libraries in a directory of this name."""
        (self.home / "mpirun.answer").write_text(f"mpirun (Open MPI) {mpi}\n")
        (self.home / "ompi_info.answer").write_text(f"{components}\n")
        self.libraries = self.home / name
        self.libraries.mkdir(exist_ok=True)
        for library in ("liblanewire_fi.so", "liblanewire_ucp.so"):
            (self.libraries / library).touch()
        wrapper = self.home / "lanewire"
        wrapper.write_text(f'#!/bin/sh\nexec "{LANEWIRE}" "$@" --provider "$PLACE"\n')
        wrapper.chmod(0o755)

    def start(self, shell, script, **settings):
        usual = {"HOME": self.home, "PLACE": self.libraries, "LANG": "C.UTF-8"}
        path = f"{self.home}:/usr/bin:/bin"
        return Running([shell, "-c", script], self.home, PATH=path, **usual, **settings)

    def expected(self, **settings):
        printed = self.start("sh", "lanewire $COMMAND --json", **settings).success()
        return json.loads(printed)

    def assert_sets(self, shell, script, **settings):
        found = json.loads(self.start(shell, script, **settings).success())
        expected = self.expected(**settings)
        self.assertIn(str(self.libraries), "".join(expected.values()))
        self.assertEqual({name: found.get(name) for name in expected}, expected)
        return found

    def save_module(self, **settings):
        script = "lanewire $COMMAND --shell modulefile >saved"
        return self.start("sh", script, **settings).finish()

    def test_text_stays_text_in_each_shell(self):
        for mpi in ("4.1.4", "5.0.11"):
            self.install(AWKWARD, mpi)
            for shell, script in SCRIPTS.items():
                with self.subTest(mpi=mpi, shell=shell):
                    before = {"FI_PROVIDER_PATH": f"/{AWKWARD}/old"}
                    self.assert_sets(shell, script, COMMAND="mpi-env", **before)

    def test_ucx_env_works_in_each_shell_and_as_a_module(self):
        self.install("it's![x]")
        self.assertEqual(self.save_module(COMMAND="ucx-env").status, 0)
        scripts = {**SCRIPTS, "bash": f"{MODULES}module load ./saved && show"}
        for shell, script in scripts.items():
            with self.subTest(shell=shell):
                self.assert_sets(shell, script, COMMAND="ucx-env")

    def test_a_line_break_is_kept_or_refused(self):
        self.install("two\nlines")
        for shell in ("sh", "fish"):
            self.assert_sets(shell, SCRIPTS[shell], COMMAND="mpi-env")
        self.start("tcsh", SCRIPTS["tcsh"], COMMAND="mpi-env").fails_with("line break")

    def test_a_refusal_fails_in_each_shell_and_as_a_module(self):
        self.install("libraries", components="mca:pml:ob1:")
        for shell, script in SCRIPTS.items():
            with self.subTest(shell=shell):
                self.start(shell, script, COMMAND="mpi-env").fails_with("no route")
        self.assertEqual(self.save_module(COMMAND="mpi-env").status, 1)
        loading = self.start("bash", f"{MODULES}module load ./saved")
        loading.fails_with("lanewire failed to write this modulefile")

    def test_a_module_builds_on_its_users_environment_and_not_its_authors(self):
        author = {"FI_PROVIDER_PATH": "/author", "LANEWIRE_LOG": "author=warn"}
        user = {"FI_PROVIDER_PATH": "/user", "LANEWIRE_SPIN": "1ms"}
        for mpi in ("4.1.4", "5.0.11"):
            with self.subTest(mpi=mpi):
                self.install(AWKWARD, mpi)
                self.assertEqual(
                    self.save_module(COMMAND="mpi-env", **author).status, 0
                )
                script = f"{MODULES}module load ./saved && show"
                found = self.assert_sets("bash", script, COMMAND="mpi-env", **user)
                self.assertEqual(found["LANEWIRE_SPIN"], "1ms")

                script = (
                    f"{MODULES}module load ./saved && module unload ./saved && show"
                )
                found = json.loads(self.start("bash", script, **user).success())
                self.assertEqual({name: found[name] for name in user}, user)
                self.assertNotIn("OMPI_MCA_pml", found)
