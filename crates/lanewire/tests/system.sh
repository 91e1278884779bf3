#!/bin/bash
# The slice of the RDMA tests that CI runs.
exec scripts/rdma-tests --slice
