//! The messages of the handshake, and those about verbs lanes. The first byte picks the decoder.

use std::fmt::Debug;

use crate::{
    addresses,
    input::{Input, seed},
    wire::{Malformed, Partition, decode, encode, handshake::*, verbs::*},
};

pub fn check(mut input: Input<'_>) {
    let (choice, bytes) = (input.u8(), input.0);
    match choice % 9 {
        0 => {
            if let Ok(Some(Head::Ours { step, len })) = read_head(bytes) {
                assert!(len <= MAX_BODY);
                assert_eq!(envelope(step, &vec![0; len])[..HEAD_LEN], bytes[..HEAD_LEN]);
            }
        }
        1 => round_trips(bytes, decode::<Request>, encode),
        2 => round_trips(bytes, decode::<Refusal>, encode),
        3 => round_trips(bytes, decode::<PeerInfo>, encode),
        4 => round_trips(bytes, decode::<Commit>, encode),
        5 => round_trips(bytes, decode::<Reply>, encode),
        6 => round_trips(bytes, decode::<CommitReply>, encode),
        7 => round_trips(bytes, Note::decode, Note::encode),
        _ => assert!(cut_send(bytes).ok().is_none_or(|(at, rest, credit)| {
            bytes.starts_with(&[&send_head(at, rest.len() as u16, credit), rest].concat())
        })),
    }
}

fn round_trips<T: Debug + PartialEq>(
    bytes: &[u8],
    decode: fn(&[u8]) -> Result<T, Malformed>,
    encode: fn(&T) -> Vec<u8>,
) {
    if let Ok(message) = decode(bytes) {
        assert_eq!(decode(&encode(&message)), Ok(message));
    }
}

fn info() -> PeerInfo {
    let address = addresses::example();
    let device = DeviceOffer { name: "eth0".into(), ip: [10, 0, 0, 1].into() };
    let gids = vec![Gid { value: 1.into(), kind: GidKind::RoceV2, prefix: 64, pkey: 0xffff }];
    let port = PortOffer { name: "mlx5_0:1".into(), latency_nanos: 900, megabytes_per_second: 1, gids };
    PeerInfo {
        address,
        name: "node1:4711".into(),
        rank: Some(3),
        transports: 4,
        encryption: Encryption::Always,
        partition: Partition(0xffff),
        devices: vec![device; 2],
        ports: vec![port],
        verbs_refusal: "é".repeat(200),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let session_position = SessionPosition {
        session: 7,
        epoch: 1,
        received: 99,
        credit: 1 << 15,
        adds_rail: true,
        udp_port: 9,
        locality: 5,
    };
    let qp_info = QueuePairInfo {
        pair: 17,
        first_packet: 5,
        lid: 4,
        mtu: 5,
        reads_answered: 16,
        needs_global_route: true,
        max_message: 1 << 30,
        credit: 16,
        flush_address: 4096,
        flush_key: 3,
    };
    let (end, mut crowded) = (End { port: 0, gid: 1 }, info());
    crowded.devices = vec![crowded.devices[0].clone(); 64];
    crowded.ports = vec![crowded.ports[0].clone(); MAX_PORTS];
    let event = [
        LaneEvent::Connect { from: end, to: end, qp_info },
        LaneEvent::Accept(qp_info),
        LaneEvent::Down(Some("cut".into())),
    ];
    let mut seeds = vec![
        seed(0, envelope(HandshakeStep::Request, b"body")),
        seed(1, encode(&Request { worker: 7, noise: [1; 48] })),
        seed(2, encode(&Refusal::Limit("too many peers".into()))),
        seed(3, encode(&info())),
        seed(3, encode(&crowded)),
        seed(4, encode(&Commit { session_position, listener_port: Some(80), info: info() })),
        seed(5, encode(&Reply { listener_port: None, info: info() })),
        seed(6, encode(&CommitReply::Accepted(session_position))),
        seed(8, send_head(64, 8, 4).repeat(2)),
    ];
    seeds.extend(event.map(|event| seed(7, Note { lane: 1, attempt: 2, event }.encode())));
    seeds
}
