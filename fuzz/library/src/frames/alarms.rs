//! The alarms that a group's members send each other.

use crate::wire::collective::{Alarm, Call, Cause, News, Position, Record, Signature};

pub fn check(bytes: &[u8]) {
    if let Ok(alarm) = Alarm::from_bytes(bytes) {
        assert_eq!(Alarm::from_bytes(&alarm.to_bytes()), Ok(alarm));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let call = Call { signature: Signature::new(3, 0, 0, 77), len: 8, detail: 8 };
    let news = News { cause: Cause::Lost, number: 4, from: 4, culprit: 2, text: "rank 2 is lost".into() };
    let failure = Alarm::Failure(news, Position { started: 5, is_waiting: true });
    vec![Alarm::Inquiry(vec![Record { number: 4, digest: 9, call }; 2]).to_bytes(), failure.to_bytes()]
}
