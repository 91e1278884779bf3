//! Wireup: which paths lead to a peer, which of them answer, and why the others were not taken.

mod dial;
mod explain;
mod guest;
mod line;
mod listeners;
mod noise;
mod select;
mod site;
mod switchboard;
mod terms;
#[cfg(all(test, not(loom)))]
mod tests;

pub use dial::{DialName, Goal};
pub use explain::{Choice, Explanation, Role};
pub use select::{Candidate, Path, Plan, select, select_host, select_rails};
pub use site::Site;
pub use switchboard::{Connection, Event, Medium, Switchboard, Token};
pub use terms::Terms;
