"""C programs that pass device memory, on the stand-in for NVIDIA's driver."""

import tempfile
from pathlib import Path

import install
import mpi
import sandbox
import ucx
from sandbox import SuiteResults

STAND_IN = install.ROOT / "crates/lanewire/tests/device/stand_in.c"
PROGRAMS = ucx.CONTRACTS.parent


def programs(results: SuiteResults, _is_slice: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        install.step(
            "cc", "-shared", "-fPIC", STAND_IN, "-o", f"{scratch}/libcuda.so.1"
        )
        driver = {"LD_LIBRARY_PATH": scratch}
        if results.route == "ucp":
            source = PROGRAMS / "device.c"
            finished = sandbox.run(
                [ucx.compiled(source, scratch)],
                {**ucx.on_lanewire(results), **driver},
                30,
            )
            is_whole = finished.output.count("passed: ") == source.read_text().count(
                " RUN("
            )
            results.judge(source.name, finished, is_whole, 1 << 20)
        # Open MPI's own support for CUDA needs more of the driver. Without it, the program's pointers reach Lanewire as they are.
        prefix, program = install.open_mpi_5(), Path(scratch) / "device_mpi"
        flags = ["-o", str(program), f"-Wl,-rpath,{prefix}/lib"]
        install.step(
            prefix / "bin/mpicc", PROGRAMS / "device_mpi.c", *flags, OMPI_CC="cc"
        )
        settings = {**driver, "OMPI_MCA_accelerator": "null"}
        finished = (
            mpi.Mpi.on_lanewire(prefix, results).changed(settings).run(2, [program], 60)
        )
        results.judge(program.name, finished, "all arrived" in finished.output, 1 << 20)
