//! Keeps the reader of a stream of messages from following right behind its writer.
//!
//! A reader that has caught up polls the very cache line that the writer is about to fill, and takes it away again and
//! again. That slows the writer to one message for each trip of a line between the cores, so the reader stays caught up
//! for good. If it pauses once, the writer fills many lines undisturbed, and both sides fetch lines in parallel again.

use std::mem;

/// So many frames with no answer between them count as a stream. Requests with replies never wait for a pause.
const STREAM: u64 = 256;
/// A pause lasts this many spins, about a microsecond, in which a writer fills a small part of the ring.
const PAUSE: u32 = 48;
/// A pause after which fewer frames come has not paid, and ends the stream.
const LEAST_GAIN: u64 = 16;

/// Watches one ring's counts of frames, at the times when its reader finds it empty.
#[derive(Default)]
pub struct Pace {
    read: u64,
    written: u64,
    /// The frames that were read since the last answer, or since a pause did not pay.
    unanswered: u64,
}

impl Pace {
    /// For how many spins a reader that has found the ring empty leaves it alone. It takes the frames that the link has
    /// read and written so far.
    #[inline]
    pub fn pause(&mut self, read: u64, written: u64) -> u32 {
        // A new session counts from zero again.
        let gain = read.saturating_sub(mem::replace(&mut self.read, read));
        let has_answered = mem::replace(&mut self.written, written) != written;
        self.unanswered = match self.unanswered {
            // The reader of a stream writes too, as it renews the writer's credit.
            STREAM.. if gain >= LEAST_GAIN => STREAM,
            STREAM.. => 0,
            _ if has_answered || gain == 0 => gain,
            earlier => earlier + gain,
        };
        if self.unanswered >= STREAM { PAUSE } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,024 waits pause, if so many frames are read and written between two of them.
    fn pauses(read: u64, written: u64) -> usize {
        let mut pace = Pace::default();
        (1..=1024).filter(|wait| pace.pause(wait * read, wait * written) != 0).count()
    }

    #[test]
    fn requests_and_windows_with_replies_never_pause() {
        assert_eq!([pauses(1, 1), pauses(64, 1), pauses(0, 0)], [0; 3]);
    }

    #[test]
    fn single_messages_without_replies_pause_rarely() {
        assert_eq!(pauses(1, 0), 3);
    }

    #[test]
    fn a_stream_pauses_until_it_ends_though_credit_is_renewed() {
        let mut pace = Pace::default();
        assert_eq!(pace.pause(STREAM, 0), PAUSE);
        assert_eq!(pace.pause(STREAM + LEAST_GAIN, 1), PAUSE);
        assert_eq!(pace.pause(STREAM + LEAST_GAIN + 1, 1), 0);
    }
}
