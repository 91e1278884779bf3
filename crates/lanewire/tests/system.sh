#!/bin/bash
# The RDMA tests that CI runs: those on the stand-in for libibverbs, and a slice of those on Soft-RoCE.
set -euo pipefail
RUST_TEST_THREADS=${RUST_TEST_THREADS:-4} cargo test --locked --workspace --test stand_in_verbs
exec scripts/rdma-tests --slice
