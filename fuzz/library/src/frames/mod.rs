//! What travels on a connection. The first byte picks the parser.

mod control_messages;
mod messages;
mod stream;

use crate::input::{Input, seed};

pub fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.u8() % 4 {
        0 => stream::check_frames(input),
        1 => stream::check_records(input),
        2 => messages::check(input),
        _ => control_messages::check(input.0),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let groups =
        [stream::frame_seeds(), stream::record_seeds(), messages::seeds(), control_messages::seeds()];
    (0..)
        .zip(groups)
        .flat_map(|(choice, group)| group.into_iter().map(move |bytes| seed(choice, bytes)))
        .collect()
}
