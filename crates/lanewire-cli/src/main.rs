//! The `lanewire` command.

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    let mut words = env::args_os();
    let name = words.next();
    // Without `/proc`, fall back on `argv[0]`.
    let program = env::current_exe().map(Into::into).ok().or(name);
    lanewire_cli::main(program.into_iter().collect(), None, words).into()
}
