//! Wireup: which paths lead to a peer, which of them answer, and why the others were not taken.

mod devices;
mod dial;
mod explain;
mod handshake_socket;
mod incoming;
mod listeners;
mod locality;
mod manager;
mod noise;
mod pairing;
#[cfg(all(test, not(loom)))]
mod port_tests;
mod ports;
mod resources;
mod select;
mod terms;
#[cfg(all(test, not(loom)))]
mod tests;

pub use dial::{DialId, Goal};
pub use explain::{Choice, Explanation, Role};
pub use manager::{Connection, ConnectionManager, Event, Medium, Token};
pub use pairing::{Pairing, forecast_verbs, pair, plan_lanes};
pub use resources::LocalResources;
pub use select::{Candidate, DialPlan, Path, select, select_host, select_rails};
pub use terms::Terms;
