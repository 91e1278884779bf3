//! Verified traffic between processes that are killed, stopped and cut off. `scripts/soak` runs it for longer.
//!
//! A run is a series of acts. In each, every member talks to every other and to itself while faults strike.
//! Then all come to rest, where each operation must have ended and no message may be left over.

mod cast;
mod conductor;
mod conversation;
#[allow(dead_code, reason = "the other test binaries use the rest")]
#[path = "../../support/data.rs"]
mod data;
mod faults;
mod footprint;
mod handle;
mod member;
mod network;
mod record;
mod rounds;
#[allow(dead_code, reason = "the field cases use the rest")]
#[path = "../../support/usage.rs"]
mod usage;

use std::{env, str::FromStr, time::Duration};

use conductor::Conductor;

const TEST: &str = "soak::nothing_is_lost_repeated_or_leaked";
/// Anything that takes this long hangs. Faults hold an operation up for a third of it.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_ACT: Duration = Duration::from_secs(30);

fn setting<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

#[test]
fn nothing_is_lost_repeated_or_leaked() {
    let is_verbs = setting("SOAK_VERBS").unwrap_or(false);
    let cast = if is_verbs { cast::ON_VERBS } else { cast::ON_SOCKETS };
    if let Some(part) = setting::<usize>(member::PART) {
        return member::play(&cast.parts[part], cast.load);
    }
    let length = Duration::from_secs(setting("SOAK_SECONDS").unwrap_or(8));
    let network = if is_verbs { network::Network::of_guest() } else { network::Network::of_namespaces() };
    let mut conductor = Conductor::new(cast, network, setting("SOAK_SEED").unwrap_or(1));

    conductor.perform((length / 4).min(LONGEST_ACT));
    let before = conductor.baseline();
    conductor.perform(length);
    conductor.conclude(&before);
}
