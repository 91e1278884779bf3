//! A scan of a fake subnet. For each request, the input gives a status byte and the attribute's 64 bytes.

use std::{collections::VecDeque, time::Duration};

use crate::{
    Error, PathRecord, Result, Snapshot, SubnetOptions,
    live::{
        exchange::{Arrival, Exchange, PERFORMANCE, Packet, Recipient, Wire, put, u16_at},
        scan::scan,
    },
    questions,
};

pub const MARK: &[u8] = b"\0MAD";
const REPLY_LEN: usize = 65;
/// A switch can claim half a million blocks of keys. The port fails after so many requests, which keeps a run short.
const MOST_REQUESTS: usize = 2000;

struct Subnet<F> {
    reply_to: F,
    requests: usize,
    arrivals: VecDeque<Arrival>,
}

impl<F: FnMut(&Packet) -> Option<[u8; REPLY_LEN]>> Wire for Subnet<F> {
    fn send(&mut self, _: Recipient, request: &Packet, _: Duration) -> Result<()> {
        assert_eq!(request[3], 1, "only Get may be sent");
        self.requests += 1;
        if self.requests > MOST_REQUESTS {
            return Err(Error::Subnet("the port has failed".into()));
        }
        let (mut packet, reply) = (*request, (self.reply_to)(request));
        if let Some([status, data @ ..]) = reply {
            packet[5] = status;
            put(&mut packet, 64, data);
            // Extended error counters lie beyond the first 64 bytes.
            put(&mut packet, 136, data);
        }
        self.arrivals.push_back(Arrival { packet, is_returned: reply.is_none() });
        Ok(())
    }

    fn receive(&mut self, _: Duration) -> Result<Option<Arrival>> {
        Ok(self.arrivals.pop_front())
    }
}

fn scan_with(reply_to: impl FnMut(&Packet) -> Option<[u8; REPLY_LEN]>) -> Result<Snapshot> {
    let options = SubnetOptions { timeout: Duration::ZERO, retries: 0, ..SubnetOptions::default() };
    scan(
        &mut Exchange::new(Subnet { reply_to, requests: 0, arrivals: VecDeque::new() }, options),
        &mut |_| {},
    )
}

pub fn check(bytes: &[u8]) {
    let mut replies = bytes.as_chunks().0.iter().copied();
    match scan_with(|_| replies.next()) {
        Ok(snapshot) => questions::ask_all(&snapshot),
        Err(error) => questions::assert_harmless(&error.to_string()),
    }
    if let Some(record) = bytes.first_chunk().map(PathRecord::decode) {
        assert!(record.service_level < 16 && record.mtu.is_none_or(|mtu| (256..=4096).contains(&mtu)));
        questions::assert_harmless(&record.to_string());
    }
}

/// The replies of a host and two switches that have two cables between them, and what the scan makes of those.
pub fn seed() -> (Vec<u8>, Snapshot) {
    let mut replies = MARK.to_vec();
    let snapshot = scan_with(|request| {
        let follow = |(node, _), &port: &u8| match (node, port) {
            (0, _) => Some((1, 1)),
            (1, 1) => Some((0, 1)),
            (2, 1) => None,
            _ => Some((3 - node, port)),
        };
        let mut reply = [0; REPLY_LEN];
        match request[129..][..request[7].into()].iter().try_fold((0, 1), follow) {
            _ if request[1] == PERFORMANCE => put(&mut reply, 1, [0, 1, 2, 0, 0, 20, 3, 0xff]),
            Some((node, port)) => attribute(&mut reply[1..], u16_at(request, 16), node, port),
            None => reply[0] = 4,
        }
        replies.extend(reply);
        Some(reply)
    });
    (replies, snapshot.unwrap())
}

fn attribute(data: &mut [u8], attribute: u16, node: u8, port: u8) {
    match attribute {
        0x10 => put(data, 0, [b'n', b'0' + node]),
        0x11 => {
            put(data, 2, if node == 0 { [1, 1] } else { [2, 3] });
            (data[19], data[27], data[36]) = (node + 1, node + 1, port);
            put(data, 28, [0, 8, 0x10, 0x03]);
        }
        0x12 => data[15] = 8,
        0x15 => {
            put(data, 16, [0, node + 1, 0, 1]);
            put(data, 29, [3, 3, 2, 0x74, 0x50, 0, 0x47]);
        }
        0x16 => put(data, 0, [0xff, 0xff, 0x80, 0x10]),
        _ => data[15] = 1,
    }
}
