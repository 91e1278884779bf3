//! Data and notes on verbs lanes, from a sender to a receiver.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Item, PURPOSE, Receiver, Sender};
use crate::{
    memory::{Source, Span},
    os::{self, socket::Socket},
    transport::{
        cipher::Secret,
        stream::{CHUNK, Outbox},
    },
    wire::record::{INLINE, MAX_SEALED},
};

const NOTES: [&[u8]; 2] = [b"the note of one lane", b"the note of another"];

/// A Unix socket holds what was written once the write returns, so nothing here waits.
fn sockets() -> (Arc<Socket>, Arc<Socket>) {
    let name = format!("lanewire-test/{}", os::random_id().unwrap());
    let listener = Socket::listen_unix(&name).unwrap();
    (Socket::dial_unix(&name).unwrap().into(), listener.accept().unwrap().into())
}

fn sent(secret: Option<&Secret>) -> Vec<u8> {
    let ((near, far), mut bytes) = (sockets(), vec![0; 1000]);
    let mut sender = Sender::new(near, secret.map(|secret| secret.cipher(PURPOSE)));
    (0..).zip(NOTES).for_each(|(lane, note)| sender.queue_note(lane, note));
    sender.flush_pending(&Outbox::default()).unwrap();
    let len = far.read(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

/// The notes in these bytes if they come `step` at a time, or `None` for a forgery.
fn received(secret: Option<&Secret>, bytes: &[u8], step: usize) -> Option<Vec<Vec<u8>>> {
    let ((near, far), mut notes) = (sockets(), Vec::new());
    let mut receiver = Receiver::new(far, secret.map(|secret| secret.cipher(PURPOSE)));
    for part in bytes.chunks(step) {
        near.write(part).unwrap();
        receiver.fill().unwrap();
        while let Some(item) = receiver.next().unwrap() {
            match item {
                Item::Note(note) => notes.push(note.to_vec()),
                Item::Forgery => return None,
                _ => panic!("only notes were sent"),
            }
        }
    }
    Some(notes)
}

#[test]
fn notes_arrive_however_they_are_cut_and_are_readable_only_without_encryption() {
    for secret in [None, Some(&Secret::new(b"a key"))] {
        let bytes = sent(secret);
        assert_eq!(bytes.windows(NOTES[0].len()).any(|part| part == NOTES[0]), secret.is_none());
        (1..=bytes.len()).for_each(|step| assert_eq!(received(secret, &bytes, step).unwrap(), NOTES));
    }
}

#[test]
fn no_change_to_an_encrypted_note_passes() {
    let secret = Secret::new(b"a key");
    let bytes = sent(Some(&secret));
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert_eq!(received(Some(&secret), &changed, 7), None);
    }
}

/// Sends all of an outbox with requests for reports, and returns what arrives.
fn carried(secret: Option<&Secret>, outbox: &Outbox) -> Vec<u8> {
    let ((near, far), cipher) = (sockets(), || secret.map(|secret| secret.cipher(PURPOSE)));
    let (mut sender, mut receiver) = (Sender::new(near, cipher()), Receiver::new(far, cipher()));
    let (mut sent, mut starts, mut arrived) = (0, 0, Vec::new());
    while arrived.len() < outbox.unsent() {
        if !sender.has_backlog() && sent < outbox.unsent() {
            sent += sender.start(outbox, sent as u64, outbox.unsent() - sent, true).unwrap();
            starts += 1;
        }
        sender.flush_pending(outbox).unwrap();
        assert_ne!(receiver.fill().unwrap(), 0);
        while let Some(item) = receiver.next().unwrap() {
            let Item::Data { position, bytes } = item else { panic!("only data was sent") };
            assert_eq!(position, arrived.len() as u64);
            arrived.extend(bytes);
        }
    }
    assert_eq!(receiver.take_asks(), Some(starts));
    arrived
}

#[test]
fn data_of_any_length_arrives_from_the_outbox_and_from_lent_memory() {
    let bytes: Vec<u8> = (0..3 * CHUNK).map(|at| (at % 251) as u8).collect();
    // SAFETY: the bytes outlive the outboxes, and do not change.
    let private = unsafe { Span::new(bytes.as_ptr(), bytes.len()) };
    for len in [9, INLINE, INLINE + 1, 511, 512, 20_000, MAX_SEALED, MAX_SEALED + 1, CHUNK + 24, 3 * CHUNK] {
        for secret in [None, Some(&Secret::new(b"a key"))] {
            for span in [private.clone(), private.clone().in_region()] {
                let (mut outbox, half) = (Outbox::default(), (len - 8) / 2);
                outbox.append(0, &[], Source::of(&bytes[..half]));
                outbox.lend(&span, half, len - 8 - half, 1);
                assert!(carried(secret, &outbox) == [&[0; 8], &bytes[..len - 8]].concat(), "{len} bytes");
            }
        }
    }
}
