"""MPI programs and suites, each in the environment that `lanewire mpi-env` gives, with all traffic on Lanewire."""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import install
import sandbox
from sandbox import Finished, Settings, SuiteResults, Words

# Open MPI refuses root, and more ranks than cores. The names are those of versions 4 and 5.
PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# The suites run on one host, where MPICH would otherwise use its own shared memory and not Lanewire.
NO_SHORTCUT = {"MPIR_CVAR_NOLOCAL": "1"}
# libfabric's own tcp provider. It cannot serve Open MPI's one-sided component, so that gets Open MPI's TCP.
STOCK_PROVIDER = {
    "FI_PROVIDER": "tcp,ofi_rxm",
    "OMPI_MCA_mtl_ofi_provider_include": "tcp;ofi_rxm",
    "OMPI_MCA_btl_ofi_provider_include": "tcp;ofi_rxm",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}
STOCK = {
    "ofi": STOCK_PROVIDER,
    "ucp": {"LD_PRELOAD": "", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"},
}
SLICE_OF_MPI4PY = ["test_p2p_buf", "test_p2p_obj_matched", "test_cco_buf", "test_rma"]
ALSO_ON_STOCK = "fails on the tcp of libfabric or UCX too"


@dataclass(frozen=True)
class Mpi:
    prefix: Path
    settings: Settings

    @staticmethod
    def on_lanewire(prefix: Path, results: SuiteResults) -> "Mpi":
        path = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        printed = subprocess.check_output(
            [
                install.lanewire() / "lanewire",
                "mpi-env",
                "--json",
                f"--route={results.route}",
            ],
            env={"HOME": str(Path.home()), **path},
        )
        return Mpi(
            prefix,
            {
                **path,
                **PERMISSIONS,
                **NO_SHORTCUT,
                **json.loads(printed),
                **sandbox.counted_on(results.transport),
            },
        )

    def changed(self, settings: Settings) -> "Mpi":
        return Mpi(self.prefix, {**self.settings, **settings})

    def run(
        self, ranks: int, command: Words, seconds: int = 120, where: Path | None = None
    ) -> Finished:
        return sandbox.run(
            [self.prefix / "bin/mpirun", "-n", str(ranks), *command],
            self.settings,
            seconds,
            where,
        )


def debian_mpi(results: SuiteResults, *packages: str) -> Mpi:
    install.debian("openmpi-bin", *packages)
    return Mpi.on_lanewire(Path("/usr"), results)


def netpipe(results: SuiteResults, _is_slice: bool) -> None:
    programs = {"NPopenmpi": debian_mpi(results, "netpipe-openmpi")}
    if results.route == "ucp":
        install.debian("netpipe-mpich2")
        programs["NPmpich2"] = Mpi.on_lanewire(install.debian_mpich(), results)
    for program, mpi in programs.items():
        finished = mpi.run(2, [program, "-i", "-n", "20", "-u", "1048576"])
        is_right = finished.output.count("Integrity check passed") == 36
        results.judge(program, finished, is_right, 1 << 20)


def intel(results: SuiteResults, _is_slice: bool) -> None:
    """Intel's benchmarks, on Intel MPI with its own libfabric and without its own shared memory."""
    prefix = install.intel_mpi()
    mpi = Mpi.on_lanewire(prefix, results).changed(
        {
            "I_MPI_ROOT": str(prefix),
            "I_MPI_FABRICS": "ofi",
            "LD_LIBRARY_PATH": str(prefix / "lib"),
        }
    )
    for program in ("IMB-MPI1", "IMB-NBC", "IMB-RMA"):
        finished = mpi.run(2, [program, "-msglog", "17:18", "-iter", "2"])
        is_right = "All processes entering MPI_Finalize" in finished.output
        results.judge(program, finished, is_right, 1 << 20)


def ucc(results: SuiteResults, _is_slice: bool) -> None:
    """Open MPI's own messages go by its tcp here, so all that Lanewire carries is UCC's."""
    settings = {
        "OMPI_MCA_coll_ucc_enable": "1",
        "OMPI_MCA_coll_ucc_priority": "100",
        "UCC_TLS": "ucp,self",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo",
    }
    modules = ["test_cco_buf", "test_cco_nb_buf", "test_cco_vec", "test_cco_nb_vec"]
    # UCC's MPI_Ireduce_scatter crashes by chance, on UCX too.
    left_out = ["-x", "test_cco_nb_buf.*.testReduceScatter"]
    mpi4py_modules(results, install.open_mpi_5(), modules, left_out, settings)


def open_shmem(results: SuiteResults, _is_slice: bool) -> None:
    expected = {
        "hello_oshmem_c": "I am 1 of 2",
        "ring_oshmem_c": "decremented value: 0",
        "oshmem_circular_shift": "Process 1 exiting",
        "oshmem_max_reduction": "1/2 dst = 1 2 3",
        "oshmem_shmalloc": "",
        "oshmem_strided_puts": "target on PE 1 is 1 3 5 7 9",
        "oshmem_symmetric_data": "14 \t15",
    }
    install.debian("libopenmpi-dev", "openmpi-bin")
    for prefix in (Path("/usr"), install.open_mpi_5()):
        # With its hooks on memory, Debian's crashes as it exits, on UCX too.
        mpi = Mpi.on_lanewire(prefix, results).changed({"OMPI_MCA_memory": "^patcher"})
        for name, text in expected.items():
            with tempfile.TemporaryDirectory() as scratch:
                source = install.open_mpi_source() / f"examples/{name}.c"
                flags = ["-o", f"{scratch}/{name}", f"-Wl,-rpath,{prefix}/lib"]
                install.step(prefix / "bin/oshcc", source, *flags, OSHMEM_CC="cc")
                finished = mpi.run(2, [f"{scratch}/{name}"], 60)
            results.judge(f"{name} of {prefix}", finished, text in finished.output)


def lammps(results: SuiteResults, _is_slice: bool) -> None:
    mpi = debian_mpi(results, "lammps", "lammps-examples")
    command = ["lmp", "-in", "/usr/share/lammps/examples/melt/in.melt"]
    ours = mpi.run(2, command)
    theirs = mpi.changed({"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}).run(
        2, command
    )
    last_steps = [
        re.findall(r"^ +250 .*", finished.output, re.MULTILINE)
        for finished in (ours, theirs)
    ]
    is_same = (
        len(last_steps[0]) == 1
        and last_steps[0] == last_steps[1]
        and not theirs.bytes_by_lane()
    )
    results.judge(f"LAMMPS, whose last steps are {last_steps}", ours, is_same, 1 << 20)


def hpcc(results: SuiteResults, _is_slice: bool) -> None:
    mpi = debian_mpi(results, "hpcc")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(
            "/usr/share/doc/hpcc/examples/_hpccinf.txt", f"{scratch}/hpccinf.txt"
        )
        finished = mpi.run(4, ["hpcc"], 600, Path(scratch))
        hpcc_output = "".join(
            path.read_text() for path in Path(scratch).glob("hpccoutf.txt")
        )
    results.judge(
        "hpcc",
        finished,
        "\nSuccess=1\n" in hpcc_output and "FAILED" not in hpcc_output,
        1 << 20,
    )


def failed_cases(finished: Finished) -> set[str]:
    return set(re.findall(r"(?:FAIL|ERROR): \w+ \(([\w.]+)\)", finished.output))


def mpi4py(
    results: SuiteResults, prefix: Path, is_slice: bool, left_out: Words = ()
) -> None:
    """Each module runs on its own, so that a crash or a hang takes no other with it.

    Those of the slice share one run, as starting MPI takes most of their time.
    """
    tests = install.mpi4py() / "source/test"
    modules = sorted(path.stem for path in tests.glob("test_*.py"))
    if prefix == install.open_mpi_5() and results.route == "ucp":
        # Open MPI uses a freed request of partitioned sends as it finalizes, and may then crash.
        modules.remove("test_p2p_buf_part")
    chosen = [" ".join(SLICE_OF_MPI4PY)] if is_slice else modules
    mpi4py_modules(results, prefix, chosen, left_out)


def mpi4py_modules(
    results: SuiteResults,
    prefix: Path,
    modules: list[str],
    left_out: Words = (),
    settings: Settings | None = None,
) -> None:
    tests = install.mpi4py() / "source/test"
    libraries = {
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        # It would otherwise prefer the system's Open MPI to Debian's MPICH.
        "MPI4PY_LIBMPI": str(min(prefix.glob("lib/libmpi.so.[0-9][0-9]"))),
    }
    mpi = Mpi.on_lanewire(prefix, results).changed({**libraries, **(settings or {})})
    for module in modules:
        command: Words = [
            install.mpi4py() / "bin/python",
            tests / "main.py",
            "--no-numpy",
            "--no-builddir",
            *left_out,
            *module.split(),
        ]
        finished = mpi.run(2, command, 600)
        counts, failed = (
            re.findall(r"Ran (\d+) tests? in", finished.output),
            failed_cases(finished),
        )
        is_whole = len(counts) == 2 and (finished.status == 0 or failed)
        if failed or not is_whole:
            stock = mpi.changed(STOCK[results.route]).run(2, command, 600)
            print(
                f"{module}: {finished.status} {sorted(failed)}; without Lanewire: {stock.status}",
                flush=True,
            )
            if not is_whole or not failed <= failed_cases(stock):
                results.fail(
                    f"{module} {sorted(failed - failed_cases(stock))}", finished
                )
                continue
        skipped = max(
            map(int, re.findall(r"skipped=(\d+)", finished.output)), default=0
        )
        results.excluded.update({ALSO_ON_STOCK: len(failed), "skips itself": skipped})
        results.passed += max(int(counts[0]) - skipped - len(failed), 0)
        if not failed:
            results.check_lanes(module, finished)


def mpi4py_on_open_mpi(results: SuiteResults, is_slice: bool) -> None:
    mpi4py(results, install.open_mpi_5(), is_slice)


def mpi4py_on_mpich(results: SuiteResults, is_slice: bool) -> None:
    # MPICH's MPI_Dist_graph_create probes any source and then receives from any source, which may be another.
    # On every provider, the test then hangs, fails or passes by chance.
    mpi4py(results, install.mpich(), is_slice, ["-x", "*.testDistgraphcomm"])


def mpi4py_on_debian_mpich(results: SuiteResults, is_slice: bool) -> None:
    # MPICH 4.0 crashes as it splits an intercommunicator by type, on UCX too.
    left_out = ["*.testDistgraphcomm", "test_comm_inter.*.testSplitTypeShared"]
    words = [word for pattern in left_out for word in ("-x", pattern)]
    mpi4py(results, install.debian_mpich(), is_slice, words)


def mpich_folder(
    results: SuiteResults,
    name: str,
    listing: str = "testlist",
    sample: str = "",
    is_debian: bool = False,
) -> None:
    tests = install.debian_mpich_tests() if is_debian else install.mpich_tests()
    prefix = install.debian_mpich() if is_debian else install.mpich()
    folder, mpi = tests / "test/mpi" / name, Mpi.on_lanewire(prefix, results)
    lines = (
        line.partition("#")[0].split()
        for line in (folder / listing).read_text().splitlines()
    )
    for program, ranks, *words in filter(None, lines):
        options = [word.partition("=")[::2] for word in words]
        if "xfail" in dict(options):
            results.excluded["MPICH expects it to fail"] += 1
            continue
        if not re.search(sample, " ".join(words)):
            results.excluded["outside the sample of types and counts"] += 1
            continue
        settings = dict(
            value.partition("=")[::2] for option, value in options if option == "env"
        )
        command: Words = [
            folder / program,
            *(value for option, value in options if option == "arg"),
        ]
        # MPICH's time limits assume one core per rank.
        ranks_per_core = math.ceil(int(ranks) / len(os.sched_getaffinity(0)))
        seconds = ranks_per_core * int(dict(options).get("timeLimit", 180))
        test = " ".join([program, ranks, *words])
        finished = mpi.changed(settings).run(int(ranks), command, seconds, folder)
        stock = mpi.changed({**settings, **STOCK[results.route]})
        if not is_clean(finished) and fails_alike(
            finished, stock.run(int(ranks), command, seconds, folder)
        ):
            results.excluded[f"`{test}` {ALSO_ON_STOCK}"] += 1
        else:
            results.judge(test, finished, is_clean(finished))


def fails_alike(ours: Finished, stock: Finished) -> bool:
    """Whether the stock library fails with the same status. Its time-out does not excuse our crash."""
    return not is_clean(stock) and stock.status == ours.status


def is_clean(finished: Finished) -> bool:
    return finished.status == 0 and "No Errors" in finished.output


def mpich_pt2pt(results: SuiteResults, _is_slice: bool) -> None:
    mpich_folder(results, "pt2pt")


def mpich_rma(results: SuiteResults, _is_slice: bool) -> None:
    mpich_folder(results, "rma")


def debian_mpich_pt2pt(results: SuiteResults, _is_slice: bool) -> None:
    mpich_folder(results, "pt2pt", is_debian=True)


def debian_mpich_rma(results: SuiteResults, _is_slice: bool) -> None:
    mpich_folder(results, "rma", is_debian=True)


def mpich_datatypes(results: SuiteResults, _is_slice: bool) -> None:
    """Of both folders' tests with generated datatypes, those with one mixed type and a middling count."""
    sample = r"-type=MPI_INT:4\+MPI_DOUBLE:8 arg=-(count|sendcnt)=512 "
    for name in ("pt2pt", "rma"):
        mpich_folder(results, name, "testlist.dtp", sample)
