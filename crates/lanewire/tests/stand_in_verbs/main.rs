//! Tests of the verbs transport on a stand-in for libibverbs, for what Soft-RoCE cannot show. They need root and
//! libibverbs' header. `system.sh` runs them.

#[macro_use]
#[path = "../support/mod.rs"]
#[allow(unused_macros, reason = "these tests run on one transport")]
mod support;

mod adapter;
mod discovery;
mod failures;
mod flow_control;
mod host;
mod library;
mod requests;
mod stress;
mod traffic;
