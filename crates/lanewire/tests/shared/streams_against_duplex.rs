//! Seeded scripts of calls, which run on a byte stream and on `tokio::io::duplex`, and must give the same results.
//!
//! The two differ in how much a write takes at once, so a script moves whole amounts. They differ on purpose after a drop
//! without a shutdown, where `duplex` gives an end of file and a stream an error.

use std::io::{self, ErrorKind, IoSlice};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};

use crate::{
    rig::{Rig, within_polls},
    streams::{PORT, open, settle},
    support::{KIB, Random, pattern},
};

on_every_rig!(a_stream_behaves_as_duplex_does);

const SCRIPTS: u64 = 40;
const STEPS: usize = 40;
/// A stream's writer may always be this far ahead of its reader.
const AHEAD: usize = 64 * KIB;

#[derive(Clone, Copy, Debug)]
enum Call {
    /// So many bytes, in slices of this length.
    Write(usize, usize),
    Read(usize),
    /// Writes so many bytes while the other side reads them, and those that were unread.
    Transfer(usize, usize),
    /// A read that is dropped if it has to wait. No bytes are unread.
    TryRead,
    Flush,
    Shutdown,
    Drop,
}

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    Done,
    Waits,
    Failed(ErrorKind),
}

/// What a script has done to one side.
#[derive(Clone, Copy, Default)]
struct Side {
    /// What it has written, and the other has not read.
    unread: usize,
    is_shut_down: bool,
    is_dropped: bool,
}

/// Calls that never wait for ever, each with its side, and whether it is a read past a drop without a shutdown.
fn script(seed: u64) -> Vec<(usize, Call, bool)> {
    let (mut random, mut sides, mut calls) = (Random(seed), [Side::default(); 2], Vec::new());
    for _ in 0..STEPS {
        let at = random.below(2);
        let (own, other, len) = (sides[at], sides[1 - at], 1 + random.length(17));
        let (can_write, has_ended) =
            (!own.is_shut_down && !other.is_dropped, other.is_shut_down || other.is_dropped);
        let call = match random.below(40) {
            _ if own.is_dropped => continue,
            0..14 if own.unread < AHEAD => Call::Write(len.min(AHEAD - own.unread), 1 + random.length(14)),
            14..26 if has_ended => Call::Read(len),
            14..26 if other.unread != 0 => Call::Read(len.min(other.unread)),
            26..30 if can_write => Call::Transfer(4 * len, own.unread),
            30..35 if other.unread == 0 => Call::TryRead,
            35..37 => Call::Flush,
            37..39 if !other.is_dropped => Call::Shutdown,
            39 => Call::Drop,
            _ => continue,
        };
        let passes_end =
            matches!(call, Call::TryRead) || matches!(call, Call::Read(len) if len > other.unread);
        match call {
            Call::Write(len, _) if can_write => sides[at].unread += len,
            Call::Read(len) => sides[1 - at].unread -= len.min(other.unread),
            Call::Transfer(..) => sides[at].unread = 0,
            Call::Shutdown => sides[at].is_shut_down = true,
            Call::Drop => sides[at].is_dropped = true,
            _ => {}
        }
        calls.push((at, call, passes_end && other.is_dropped && !other.is_shut_down));
    }
    calls
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), mut bytes: &[u8], slice_len: usize) -> io::Result<()> {
    while !bytes.is_empty() {
        let slices: Vec<_> = bytes.chunks(slice_len).take(64).map(IoSlice::new).collect();
        bytes = &bytes[stream.write_vectored(&slices).await?..];
    }
    Ok(())
}

/// The bytes that were read, and how the call ended.
async fn perform<S: AsyncRead + AsyncWrite + Unpin>(
    ends: &mut [Option<S>; 2],
    (at, call): (usize, Call),
    seed: u64,
) -> (Vec<u8>, Outcome) {
    let ([own, other], mut bytes) = (ends.get_disjoint_mut([at, 1 - at]).unwrap(), Vec::new());
    let stream = own.as_mut().unwrap();
    let result = match call {
        Call::Write(len, slice_len) => write(stream, &pattern(seed, len), slice_len).await,
        Call::Read(len) => stream.take(len as u64).read_to_end(&mut bytes).await.map(drop),
        Call::Transfer(len, unread) => {
            let (written, mut reader) =
                (pattern(seed, len), other.as_mut().unwrap().take((unread + len) as u64));
            tokio::try_join!(stream.write_all(&written), reader.read_to_end(&mut bytes)).map(drop)
        }
        Call::TryRead => match within_polls(3, stream.read_buf(&mut bytes)).await {
            Some(result) => result.map(drop),
            None => return (bytes, Outcome::Waits),
        },
        Call::Flush => stream.flush().await,
        Call::Shutdown => stream.shutdown().await,
        Call::Drop => {
            *own = None;
            Ok(())
        }
    };
    (bytes, result.map_or_else(|error| Outcome::Failed(error.kind()), |()| Outcome::Done))
}

async fn a_stream_behaves_as_duplex_does(rig: Rig) {
    let pair = rig.pair().await;
    let (mut listener, mut seen) = (pair.far.listen_for_streams(PORT).unwrap(), Vec::new());
    for seed in 0..SCRIPTS {
        let mut ours = <[_; 2]>::from(open(&pair, &mut listener).await).map(Some);
        let mut model = <[_; 2]>::from(duplex(AHEAD)).map(Some);
        for (step, (at, call, is_reset)) in (0..).zip(script(seed)) {
            // tokio's budget would make `duplex` wait for no reason of its own.
            let (bytes, outcome) = tokio::task::unconstrained(perform(&mut model, (at, call), step)).await;
            let outcome = if is_reset && outcome == Outcome::Done {
                Outcome::Failed(ErrorKind::ConnectionReset)
            } else {
                outcome
            };
            let (got_bytes, got) = perform(&mut ours, (at, call), step).await;
            assert!(got_bytes == bytes, "seed {seed}, step {step}: {call:?} gave other bytes");
            assert_eq!(got, outcome, "seed {seed}, step {step}: {call:?}");
            seen.push(got);
            if matches!(call, Call::Shutdown | Call::Drop) {
                settle(&pair).await;
            }
        }
    }
    let failures = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].map(Outcome::Failed);
    assert!(failures.iter().chain(&[Outcome::Waits]).all(|outcome| seen.contains(outcome)));
}
