//! The `lanewire` command and the examples, run as a user runs them.

mod bench;
mod credentials;
mod examples;
mod files;
mod help;
mod info;
mod launchers;
mod mpi_env;
mod ping;
mod run;
mod status;
mod support;
