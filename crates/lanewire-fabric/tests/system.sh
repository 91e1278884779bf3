#!/bin/bash
# `lanewire fabric` against OpenSM on a simulated subnet, and its map in a browser. Arguments go to unittest.
# FABRIC_COMMAND names a built `lanewire` to test instead of this tree's.
set -euo pipefail
cd "$(dirname "$0")/../../.."

scripts/install-packages chromium ibsim-utils infiniband-diags iproute2 libumad2sim0 opensm python3
if [[ -z ${FABRIC_COMMAND-} ]]; then
    # The features of a test run, so that after one there is nothing to build.
    cargo test --locked --workspace --no-run --quiet
    export FABRIC_COMMAND=${CARGO_TARGET_DIR:-target}/debug/lanewire
fi
exec python3 -m unittest discover --start-directory crates/lanewire-fabric/tests/system --verbose "$@"
