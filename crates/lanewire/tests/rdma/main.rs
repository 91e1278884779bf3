//! Tests of the verbs transport, beyond the conformance suite. `scripts/rdma-tests` runs them, one at a time.
//!
//! Those in `work` run on any port. The others pull the emulated guest's cables.

#[macro_use]
#[path = "../support/mod.rs"]
#[allow(unused_macros, reason = "these tests run on one transport")]
mod support;

mod cables;
mod guest;
mod refusals;
mod work;
