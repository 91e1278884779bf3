"""Where the outside programs and suites come from. Each is installed once, into the user's cache."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewire-suites"
)
MPI4PY = "mpi4py==4.1.2"


def step(*command: str | Path, where: Path = ROOT, **settings: str) -> None:
    finished = subprocess.run(
        command,
        cwd=where,
        env={**os.environ, **settings},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if finished.returncode != 0:
        sys.exit(f"{finished.stdout[-4000:]}\n`{' '.join(map(str, command))}` failed")


def once(make: Callable[[Path], None]) -> Callable[[], Path]:
    """Gives the directory that `make` fills. An install that was interrupted starts afresh."""

    @wraps(make)
    def directory() -> Path:
        place = CACHE / make.__name__
        if not (place / ".complete").exists():
            print(f"installing {make.__name__} into {place}", flush=True)
            shutil.rmtree(place, ignore_errors=True)
            CACHE.mkdir(parents=True, exist_ok=True)
            make(place)
            (place / ".complete").touch()
        return place

    return directory


@cache
def debian(*packages: str) -> None:
    step(ROOT / "scripts/install-packages", *packages)


@dataclass
class Build:
    """Which of Cargo's profiles is tested."""

    profile: str = "release"


BUILD = Build()


@cache
def lanewire() -> Path:
    """The directory of the build."""
    # With the examples, dependencies get the features that `cargo test --workspace` has built them with.
    targets = ["--lib", "--bins", "--examples"] if BUILD.profile == "dev" else []
    step(
        "cargo",
        "build",
        "--locked",
        "--workspace",
        f"--profile={BUILD.profile}",
        *targets,
    )
    metadata = subprocess.check_output(
        ["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT
    )
    folder = "debug" if BUILD.profile == "dev" else BUILD.profile
    return Path(json.loads(metadata)["target_directory"]) / folder


def conda(place: Path, *packages: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit(
            "Open MPI 5, MPICH and libfabric 2 come from conda-forge: install micromamba first"
        )
    step("micromamba", "create", "-qy", "-p", place, "-c", "conda-forge", *packages)


@once
def open_mpi_5(place: Path) -> None:
    conda(place, "openmpi=5.0", "libfabric=2", "ucx=1.22")


@once
def mpich(place: Path) -> None:
    conda(place, "mpich=5.0", "libfabric=2")


@once
def intel_mpi(place: Path) -> None:
    conda(place, "impi_rt")


@once
def debian_mpich(place: Path) -> None:
    """A prefix with Debian's MPICH under the usual names. Debian gives those to Open MPI."""
    debian("mpich", "libmpich-dev")
    for folder in ("bin", "lib"):
        (place / folder).mkdir(parents=True)
    for name in ("mpirun", "mpiexec", "mpicc"):
        (place / "bin" / name).symlink_to(f"/usr/bin/{name}.mpich")
    for name in ("mpichversion", "hydra_pmi_proxy"):
        (place / "bin" / name).symlink_to(f"/usr/bin/{name}")
    library = next(Path("/usr/lib").glob("*/libmpich.so.12"))
    (place / "lib/libmpi.so.12").symlink_to(library)


@once
def nixl_and_ucxx(place: Path) -> None:
    """Their dependencies are gigabytes of CUDA, which transfers of host memory do not need."""
    debian("python3-venv")
    step(sys.executable, "-m", "venv", place)
    step(place / "bin/pip", "install", "numpy", "cuda-core")
    wheels = ["nixl-cu12==1.6.0", "ucxx-cu12==0.52.0", "libucxx-cu12==0.52.0"]
    step(place / "bin/pip", "install", "--no-deps", *wheels)


def unpack(archive: Path, place: Path) -> None:
    place.mkdir(parents=True, exist_ok=True)
    step(
        "tar",
        "--extract",
        "--no-same-owner",
        "--file",
        archive,
        "--directory",
        place,
        "--strip-components=1",
    )


@once
def mpi4py(place: Path) -> None:
    """The wheel runs on either MPI. The tests are in the source distribution."""
    debian("python3-venv")
    step(sys.executable, "-m", "venv", place)
    step(
        place / "bin/pip",
        "install",
        "--only-binary=mpi4py",
        MPI4PY,
        "setuptools",
        "wheel",
    )
    source_only = ["--no-deps", "--no-binary=mpi4py", "--no-build-isolation"]
    step(place / "bin/pip", "download", *source_only, "--dest", place, MPI4PY)
    unpack(next(place.glob("mpi4py-*.tar.gz")), place / "source")


def debian_source(package: str, release: str, place: Path) -> None:
    """Unpacks a package's upstream source, with lists of apt's own that leave the system's alone."""
    debian("debian-archive-keyring", "xz-utils")
    configured = [
        "apt-get",
        "indextargets",
        "--no-release-info",
        "--format=$(REPO_URI) $(RELEASE)",
    ]
    lines = subprocess.check_output(configured, text=True).splitlines()
    mirrors = [
        line.split()[0] for line in lines if line.split()[0].endswith("/debian/")
    ]
    if not mirrors:
        sys.exit(
            f"the source of {package} comes from Debian, and apt has no Debian mirror here"
        )
    work = place / "apt"
    for partial in ("lists/partial", "archives/partial"):
        (work / partial).mkdir(parents=True)
    keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
    (work / "sources.list").write_text(
        f"deb-src [{keys}] {mirrors[0]} {release} main\n"
    )
    places = {
        "Etc::SourceList": work / "sources.list",
        "Etc::SourceParts": "-",
        "State::Lists": work / "lists",
        "Cache": work,
    }
    apt = ["apt-get", *(f"-oDir::{name}={value}" for name, value in places.items())]
    step(*apt, "update")
    step(*apt, "source", "--download-only", "--tar-only", package, where=work)
    unpack(next(work.glob("*.orig.tar.*z")), place)
    shutil.rmtree(work)


@once
def libfabric_source(place: Path) -> None:
    """It has the headers of libfabric 2, which conda-forge's package lacks, and fabtests."""
    debian_source("libfabric", "trixie", place)


@once
def fabtests(place: Path) -> None:
    debian("autoconf", "automake", "libtool", "make")
    source, libraries = place / "source", mpich() / "lib"
    shutil.copytree(libfabric_source() / "fabtests", source)
    # The rest of libfabric's include directory would hide headers of fabtests.
    shutil.copytree(libfabric_source() / "include/rdma", place / "include/rdma")
    (place / "libfabric.so").symlink_to(libraries / "libfabric.so.1")
    flags = [
        "CFLAGS=-O1",
        f"CPPFLAGS=-I{place}/include",
        f"LDFLAGS=-L{place} -L{libraries} -Wl,-rpath,{libraries}",
    ]
    step("./autogen.sh", where=source)
    step("./configure", f"--prefix={place}", *flags, where=source)
    step("make", "-j2", "install", where=source)


@once
def open_mpi_source(place: Path) -> None:
    """It has OpenSHMEM's examples."""
    debian_source("openmpi", "bookworm", place)


@once
def mpich_tests(place: Path) -> None:
    build_mpich_tests(place, mpich())


@once
def debian_mpich_tests(place: Path) -> None:
    build_mpich_tests(place, debian_mpich())


def build_mpich_tests(place: Path, mpi: Path) -> None:
    debian("make")
    debian_source("mpich", "bookworm", place)
    tests = place / "test/mpi"
    flags = [
        f"--with-mpi={mpi}",
        f"CC={mpi}/bin/mpicc",
        "CFLAGS=-O1",
        f"LDFLAGS=-Wl,-rpath,{mpi}/lib",
    ]
    left_out = [f"--disable-{part}" for part in ("fortran", "cxx", "spawn", "romio")]
    step("./configure", *flags, *left_out, where=tests, MPICH_CC="cc")
    for folder in ("dtpools", "util", "pt2pt", "rma"):
        step("make", "-j2", "-C", folder, where=tests, MPICH_CC="cc")
