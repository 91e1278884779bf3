//! Wireup: which paths lead to a peer, which of them answer, and why the others were not taken.

mod dial;
mod explain;
mod guest;
mod line;
mod listeners;
mod locality;
mod noise;
mod pairing;
#[cfg(all(test, not(loom)))]
mod port_tests;
mod ports;
mod select;
mod site;
mod switchboard;
mod terms;
#[cfg(all(test, not(loom)))]
mod tests;

pub use dial::{DialName, Goal};
pub use explain::{Choice, Explanation, Role};
pub use pairing::{Pairing, forecast_verbs, pair, plan_lanes};
pub use ports::Port;
pub use select::{Candidate, Path, Plan, select, select_host, select_rails};
pub use site::Site;
pub use switchboard::{Connection, Event, Medium, Switchboard, Token};
pub use terms::Terms;
