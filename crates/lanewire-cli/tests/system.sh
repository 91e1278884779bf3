#!/bin/bash
# Real launchers, and installing with cargo. Arguments name the modules of system/ to run, such as `slurm`.
# The module `python` runs only when it is named, on the environment with the package that LAUNCH_PYTHON names.
set -euo pipefail
# The developer's own files of settings must not reach the tests.
export LANEWIRE_SITE_FILE=/dev/null LANEWIRE_USER_FILE=/dev/null
cd "$(dirname "$0")/../../.."
root=$PWD

modules=("$@")
((${#modules[@]})) || modules=(install torchrun mpi_launchers mpi_routes status slurm ordinary_user shells)
# The features of a test run, so that after one there is nothing to build.
cargo build --locked --workspace --lib --bins --examples --quiet
LAUNCH_TARGET=$(realpath "${CARGO_TARGET_DIR:-target}")
export LAUNCH_TARGET
# With it, Python writes a line in pieces, and those of several ranks get mixed.
unset PYTHONUNBUFFERED

logs=$(mktemp --directory)
trap 'wait; rm -rf "$logs"' EXIT
declare -A running
start() {
    local module=$1
    shift
    [[ " ${modules[*]} " == *" $module "* ]] || return 0
    (cd "$root/crates/lanewire-cli/tests/system" && "$@" python3 -m unittest --verbose "test_$module") >"$logs/$module" 2>&1 &
    running[$module]=$!
}

scripts/install-packages git hostname iproute2 libfabric1 mount openmpi-bin python3 util-linux
# Its many ranks would starve the tests that have time-outs. The loop below takes its status.
start ordinary_user ./isolated
for early in "${running[@]}"; do wait "$early" || true; done
# Compiling goes on while the other launchers are installed, and while their tests wait for time-outs.
start install env LANEWIRE_DEVICES=lo

scripts/install-packages environment-modules fish tcsh
start shells ./isolated

from_conda() {
    PYTHONPATH=crates/lanewire-ofi/tests/suites python3 -c "import install; print(install.$1())" | tail -n 1
}
LAUNCH_MPICH=$(from_conda mpich)
LAUNCH_OPEN_MPI_5=$(from_conda open_mpi_5)
export LAUNCH_MPICH LAUNCH_OPEN_MPI_5
start mpi_launchers ./isolated

scripts/install-packages libcoarrays-openmpi-dev libopenmpi-dev nftables
start mpi_routes ./isolated

scripts/install-packages procps prometheus tmux
start status ./isolated

scripts/install-packages libpmix-dev slurm-client slurmctld slurmd
start slurm ./isolated

LAUNCH_TORCH=$(scripts/python-env)
export LAUNCH_TORCH
start torchrun ./isolated
start python ./isolated

status=0
for module in "${modules[@]}"; do
    wait "${running[$module]?there is no such module}" || status=1
    echo "== [${SECONDS}s] $module"
    cat "$logs/$module"
done
exit $status
