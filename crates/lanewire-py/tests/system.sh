#!/bin/bash
# Installs the package with pip, from a git URL, by the README's line and from a wheel, and tests each from outside the checkout.
# Arguments go to pytest.
set -euo pipefail
# The developer's own files of settings must not reach the tests.
export LANEWIRE_SITE_FILE=/dev/null LANEWIRE_USER_FILE=/dev/null
cd "$(dirname "$0")/../../.."
root=$PWD
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")

scripts/install-packages git iproute2 openmpi-bin python3-venv
tools=$(scripts/python-env)
work=$(mktemp --directory)
trap 'wait; rm -rf "$work"' EXIT
export LANEWIRE_DEVICES=lo PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
unset PYTHONPATH
# With this variable set, Python writes a line in pieces, and those of several ranks get mixed.
unset PYTHONUNBUFFERED

step() {
    echo "== [${SECONDS}s] $1"
}

# A repository of the files as they are now, so that changes are tested before they are committed.
snapshot=(git --git-dir "$work/repository.git" --work-tree "$root" -c user.name=test -c user.email=test@localhost)
git init --quiet --bare "$work/repository.git"
"${snapshot[@]}" add --all
"${snapshot[@]}" commit --quiet --no-verify --no-gpg-sign --message snapshot
url=git+file://$work/repository.git@$("${snapshot[@]}" rev-parse HEAD)
cd "$work"

step "pip install of the git URL"
"$tools/bin/python" -m venv --without-pip --system-site-packages from-git
# Dependencies that `cargo test` has compiled are reused. A new clone rebuilds this project, without debug information.
options="--profile dev --locked"
for package in lanewire{,-cli,-fabric,-ffi,-ofi,-py,-ucp} pyo3{,-ffi}; do
    for setting in debug=0 incremental=false; do
        options+=" --config profile.dev.package.$package.$setting"
    done
done
printf '#!/bin/sh\nexec "%s" -m pip "$@"\n' "$work/from-git/bin/python" >from-git/bin/pip
chmod +x from-git/bin/pip
building=(timeout 1800 env -u PIP_NO_CACHE_DIR PIP_CACHE_DIR="$work/cache" PATH="$work/from-git/bin:$PATH"
    CARGO_TARGET_DIR="$target" MATURIN_PEP517_ARGS="$options")
"${building[@]}" pip install "$url"
ring=$(timeout 120 from-git/bin/lanewire run -n 3 from-git/bin/python "$root/examples/ring.py")
diff <(sort <<<"$ring") <(printf 'rank %d heard from rank %d\n' 0 2 1 0 2 1)

step "the README's pip line"
# With the same interpreter, Cargo reuses the build of the clone for the checkout, as the checkout has older files.
line=$(grep --only-matching --perl-regexp '(?<=`)pip install [^`]+' "$root/README.md")
from-git/bin/pip uninstall --yes lanewire
(cd "$root" && "${building[@]}" bash -ec "$line")

step "pip install of the wheel, on another Python and with no other package"
# pip keeps the wheel that it has built for a commit, so nothing is compiled twice.
wheel=$(find cache -name 'lanewire-*-cp311-abi3-*.whl')
python3 -m venv --without-pip from-wheel
pip=("$tools/bin/python" -m pip --python from-wheel/bin/python install --no-compile)
"${pip[@]}" --no-index "$wheel"
timeout 120 from-wheel/bin/lanewire bench tag-lat --transports shm --size 8 --seconds 0.05 --json | grep '"lane":"shm/memory"'
mpi_env=(env PATH=/usr/bin "$work/from-wheel/bin/lanewire" mpi-env --route)
"${mpi_env[@]}" ofi | grep "FI_PROVIDER_PATH='$work/from-wheel/.*/lanewire'"
"${mpi_env[@]}" ucp | grep "LD_PRELOAD='$work/from-wheel/.*/lanewire/liblanewire_ucp.so'"
(eval "$(from-wheel/bin/lanewire ucx-env)" && python3 -c 'import ctypes; ctypes.CDLL("libucp.so.0").ucs_log_dispatch')
status=0
from-wheel/bin/lanewire no-such-command 2>/dev/null || status=$?
((status == 2))

step "the benchmark"
timeout 120 from-git/bin/lanewire run -n 2 from-git/bin/python "$root/benches/python_bench.py" lanewire lat_8 --seconds 0 |
    grep '^lat_8 .* us$'

step "the tests, and beside them the stubs against the module, and the launchers"
{
    "${pip[@]}" --constraint "$root/.ci/requirements.txt" mypy
    from-wheel/bin/python -m mypy.stubtest lanewire._native
    LAUNCH_PYTHON=$work/from-git "$root/crates/lanewire-cli/tests/system.sh" python
} >beside.log 2>&1 &
beside=$!
status=0
from-git/bin/pip install --constraint "$root/.ci/requirements.txt" expecttest
# The environment has no bytecode, and each of Dask's processes would take seconds to compile its modules.
env -u PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX="$work/bytecode" \
    from-git/bin/python -m pytest --quiet -p no:cacheprovider "$root/crates/lanewire-py/tests" "$@" || status=1
wait $beside || status=1
cat beside.log
step "done"
exit $status
