"""libfabric's own programs: fi_info, fi_pingpong and fabtests."""

import re
import shlex

import install
import sandbox
from sandbox import Finished, Settings, SuiteResults, Words

# Starts the server, then the client once the server listens on its control port, and prints both statuses.
PAIR = """
eval "$1" & server=$!
while kill -0 $server 2>/dev/null && [ -z "$(ss -Hltn sport $3)" ]; do sleep 0.02; done
eval "$2"; client=$?
[ $client = 0 ] || { sleep 0.2; kill $server 2>/dev/null; }
wait $server; echo "statuses: $? $client"
"""

# By a pattern for the command line of the test. All the others must pass.
NOT_OFFERED = {
    r"-e (msg|dgram)|^fi_(msg|dgram|cm_data)": "not an RDM test",
    r"^fi_(shared_ctx|scalable_ep)": "shared contexts and scalable endpoints",
    r"^fi_(multi_mr|rdm_rma_event|rdm_rma_trigger)": "FI_RMA_EVENT and FI_TRIGGER",
    r"^fi_rdm_shared_av": "FI_SHARED_AV",
    r"^fi_av_test": "addresses made from host names",
}
QUICK_SET_PASSES = 54


def run_pair(
    server: Words, client: Words, port: int, settings: Settings
) -> tuple[Finished, list[int]]:
    commands = [shlex.join(map(str, words)) for words in (server, client)]
    finished = sandbox.run(["sh", "-c", PAIR, "sh", *commands, str(port)], settings)
    statuses = re.search(r"statuses: (\d+) (\d+)", finished.output)
    return finished, [int(status) for status in statuses.groups()] if statuses else []


def utilities(results: SuiteResults, _is_slice: bool) -> None:
    """Debian's programs run on its libfabric 1.17, and on conda-forge's 2.x in its place."""
    install.debian("libfabric-bin")
    for version, libraries in (("1.17", ""), ("2.", str(install.mpich() / "lib"))):
        settings = {**sandbox.provider(results.transport), "LD_LIBRARY_PATH": libraries}
        finished = sandbox.run(
            ["sh", "-c", "fi_info --version && fi_info --verbose"], settings
        )
        if f"libfabric: {version}" in finished.output and re.findall(
            r"prov_name: (\S+)", finished.output
        ) == ["lanewire"]:
            results.passed += 1
        else:
            results.fail(f"fi_info under libfabric {version}", finished)
        for mode in ("msg", "tagged"):
            command = [
                "fi_pingpong",
                "-p",
                "lanewire",
                "-e",
                "rdm",
                "-m",
                mode,
                "-c",
                "-I",
                "3",
            ]
            finished, statuses = run_pair(
                command, [*command, "127.0.0.1"], 47592, settings
            )
            results.judge(
                f"fi_pingpong -m {mode} under libfabric {version}",
                finished,
                statuses == [0, 0],
                1 << 20,
            )
    under_valgrind(results)


def under_valgrind(results: SuiteResults) -> None:
    """MPI programs are debugged there. It hides the kernel's vDSO, which a long wait must not need."""
    install.debian("valgrind")
    command = ["fi_pingpong", "-p", "lanewire", "-e", "rdm", "-S", "8", "-I", "50"]
    watched = ["valgrind", "-q", "--tool=none", *command]
    finished, statuses = run_pair(
        watched, [*watched, "127.0.0.1"], 47592, sandbox.provider(results.transport)
    )
    results.judge("fi_pingpong under valgrind", finished, statuses == [0, 0])


def listed(kind: str) -> list[str]:
    """A list of runfabtests.sh. That script itself is not used: it ends every process whose name is like its tests'."""
    script = (install.fabtests() / "bin/runfabtests.sh").read_text()
    return shlex.split(script.partition(f"\n{kind}_tests=(")[2].partition(")")[0])


def fabtests(results: SuiteResults, _is_slice: bool) -> None:
    """The quick set. Addresses go over the tests' control socket (-E), as a host's name gives none."""
    settings = sandbox.provider(results.transport)
    for kind in ("unit", "functional", "short"):
        for test in listed(kind):
            program, *arguments = (
                re.sub(r" -s SERVER_ADDR( GOOD_ADDR)?", "", test)
                .replace("GOOD_ADDR", "127.0.0.1")
                .split()
            )
            command: Words = [
                install.fabtests() / "bin" / program,
                *arguments,
                "-p",
                "lanewire",
            ]
            reason = next(
                (
                    why
                    for pattern, why in NOT_OFFERED.items()
                    if re.search(pattern, test)
                ),
                None,
            )
            if reason:
                results.excluded[reason] += 1
            elif kind != "unit":
                finished, statuses = run_pair(
                    [*command, "-E"], [*command, "-E", "127.0.0.1"], 3000, settings
                )
                results.judge(test, finished, statuses == [0, 0])
            elif (finished := sandbox.run(command, settings)).status == 0:
                results.passed += 1
            else:
                results.fail(test, finished)
    results.require(QUICK_SET_PASSES)
