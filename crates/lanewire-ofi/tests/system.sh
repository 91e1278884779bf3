#!/bin/bash
# The slice of the outside suites that CI runs. `suites/run.py` alone runs all of them.
set -euo pipefail
# The developer's own files of settings must not reach the tests.
export LANEWIRE_SITE_FILE=/dev/null LANEWIRE_USER_FILE=/dev/null
cd "$(dirname "$0")"

# The runner would install these too, but one call to apt is much quicker than its several.
../../../scripts/install-packages debian-archive-keyring libfabric-bin libfabric-dev netpipe-openmpi openmpi-bin \
    python3-venv valgrind xz-utils
exec suites/run.py --slice --profile dev
