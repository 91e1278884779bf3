//! The arguments of the active messages that carry byte streams.

/// The handler of the streams that are opened on a port. Users' ids have 16 bits, so they cannot name it.
pub const HANDLER: u32 = 0x1_0100;
/// What a stream's writer may send before its first grant.
#[cfg(feature = "tokio")]
pub const FIRST_WINDOW: usize = 128 << 10;

/// One message of a byte stream.
#[derive(Clone, Copy)]
pub struct StreamMessage {
    /// The stream's number at the message's receiver.
    pub number: u64,
    pub kind: StreamKind,
    pub value: u64,
}

/// What a message does, and what its value is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamKind {
    /// The payload belongs at this position.
    Data,
    /// The sender's direction ends after this many bytes.
    End,
    /// As `Data`, and it uses up the window.
    LastData,
    /// The receiver may write up to this position.
    Grant,
    /// A call that opens the stream on this port.
    Open,
    /// The sender has dropped the stream, after it read this many bytes.
    Close,
}

impl StreamMessage {
    pub fn encode(self) -> [u64; 3] {
        [self.number, self.kind as u64, self.value]
    }

    /// A number alone is short for data, in a stream whose positions are not checked.
    pub fn decode(args: &[u64]) -> Option<Self> {
        use StreamKind::*;
        let (number, kind, value) = match *args {
            [number] => (number, 0, 0),
            [number, kind, value] => (number, kind, value),
            _ => return None,
        };
        let kind = [Data, End, LastData, Grant, Open, Close].into_iter().find(|&it| it as u64 == kind)?;
        Some(Self { number, kind, value })
    }
}

/// The only argument of the reply to `Open`.
#[cfg(feature = "tokio")]
#[derive(Clone, Copy)]
pub enum OpenReply {
    Opened,
    NoListener,
    BacklogFull,
}

#[cfg(feature = "tokio")]
impl OpenReply {
    pub fn decode(args: &[u64]) -> Self {
        [Self::Opened, Self::BacklogFull]
            .into_iter()
            .find(|&it| args == [it as u64])
            .unwrap_or(Self::NoListener)
    }
}
