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
            ucp_program(results, "device.c", scratch)
        # Only a peer that is reached by shared memory maps anything.
        if results.route == "ucp" and results.transport == "shm":
            ucp_program(results, "device_stopped.c", scratch)
        # Open MPI's own support for CUDA needs more of the driver. Without it, the program's pointers reach Lanewire as they are.
        settings = {**driver, "OMPI_MCA_accelerator": "null"}
        versions = {
            4: mpi.debian_mpi(results, "libopenmpi-dev"),
            5: mpi.Mpi.on_lanewire(install.open_mpi_5(), results),
        }
        for version, open_mpi in versions.items():
            prefix, program = open_mpi.prefix, Path(scratch) / f"device_mpi_{version}"
            flags = ["-o", str(program), f"-Wl,-rpath,{prefix}/lib"]
            install.step(
                prefix / "bin/mpicc", PROGRAMS / "device_mpi.c", *flags, OMPI_CC="cc"
            )
            # Open MPI 5's libraries may start CUDA by themselves.
            for words in ([], ["late"]) if version == 4 else ([],):
                finished = open_mpi.changed(settings).run(2, [program, *words], 60)
                is_right = "all arrived" in finished.output
                results.judge(f"{program.name} {words}", finished, is_right, 1 << 20)


def ucp_program(results: SuiteResults, name: str, scratch: str) -> None:
    source = PROGRAMS / name
    settings = {**ucx.on_lanewire(results), "LD_LIBRARY_PATH": scratch}
    finished = sandbox.run([ucx.compiled(source, scratch)], settings, 30)
    is_whole = finished.output.count("passed: ") == source.read_text().count(" RUN(")
    results.judge(name, finished, is_whole, 1 << 20)
