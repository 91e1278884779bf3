//! `LANEWIRE_LOG`.

use std::{env, io};

use tracing_subscriber::{filter::Targets, prelude::*};

/// Prints the events that `LANEWIRE_LOG` selects on standard error. A second call changes nothing.
pub fn start_logging() -> Result<(), String> {
    let filter = env::var("LANEWIRE_LOG").unwrap_or_default().replace(char::is_whitespace, "");
    if !filter.is_empty() {
        let targets: Targets = filter.parse().map_err(|why| format!("LANEWIRE_LOG={filter:?}: {why}"))?;
        let printer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        // Keep any subscriber that the calling program has installed.
        let _ = tracing_subscriber::registry().with(printer).with(targets).try_init();
    }
    Ok(())
}
