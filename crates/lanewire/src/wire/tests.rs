//! The decoders: encoded values round-trip, and no input makes them panic.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{Index, select},
};

use super::{
    VERSION,
    address::Address,
    decode, encode,
    frame::{self, Cut, DecodedFrame, Frame, FramePayload, Head, Header, Kind, Mode},
    handshake::{
        self, Commit, CommitReply, DeviceOffer, Encryption, HandshakeStep, PeerInfo, Refusal, Reply, Request,
        SessionPosition,
    },
    verbs::*,
};
use crate::{memory::Source, message::Endpoint, os::seeded, wire::Partition};

const GID_KINDS: &[GidKind] = &[GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2, GidKind::Unknown];
const PEER: Endpoint = Endpoint::new(0, 0);

fn ips() -> impl Strategy<Value = IpAddr> {
    prop_oneof![
        Just(Ipv4Addr::LOCALHOST.into()),
        Just(Ipv6Addr::LOCALHOST.into()),
        any::<[u8; 4]>().prop_map(IpAddr::from),
        any::<[u8; 16]>().prop_map(IpAddr::from),
    ]
}

prop_compose! {
    fn addresses()(
        (worker, ips) in (1..u64::MAX, vec(ips(), 0..12)),
        (secret, host, offers_shm, port) in any::<([u8; 16], u32, bool, u16)>(),
    ) -> Address {
        Address { worker, secret, host, offers_shm, port, ips }
    }
}

prop_compose! {
    fn infos()(
        address in addresses(),
        (name, verbs_refusal) in ("[ -~é]{0,40}", "[a-z]{0,9}"),
        (rank, transports) in any::<(Option<u32>, u16)>(),
        encryption in select(&[Encryption::Never, Encryption::BetweenHosts, Encryption::Always][..]),
        partition in any::<u16>().prop_map(Partition),
        devices in vec(("[a-z0-9]{0,15}", ips()).prop_map(|(name, ip)| DeviceOffer { name, ip }), 0..5),
        ports in vec(port_offers(), 0..3),
    ) -> PeerInfo {
        PeerInfo {
            address, name, rank, transports, encryption, partition, devices, ports,
            verbs_refusal,
        }
    }
}

prop_compose! {
    fn port_offers()(
        name in "[a-z0-9_:]{0,20}",
        (pkey, latency_nanos, megabytes_per_second) in any::<(u16, u32, u32)>(),
        gids in vec((any::<u128>(), select(GID_KINDS), 0..=128u8), 0..=MAX_GIDS),
    ) -> PortOffer {
        let gids = gids.into_iter().map(|(bits, kind, prefix)| Gid { value: bits.into(), kind, prefix, pkey }).collect();
        PortOffer { name, latency_nanos, megabytes_per_second, gids }
    }
}

prop_compose! {
    fn queue_pairs()(
        (pair, first_packet, mtu, max_message) in (0..1u32 << 24, 0..1u32 << 24, 1..=5u8, 256..u32::MAX),
        credit in LEAST_CREDIT as u16..,
        (lid, reads_answered, needs_global_route, flush_address, flush_key) in any::<(u16, u8, bool, u64, u32)>(),
    ) -> QueuePairInfo {
        QueuePairInfo {
            pair, first_packet, lid, mtu, reads_answered, needs_global_route, max_message, credit, flush_address, flush_key,
        }
    }
}

fn notes() -> impl Strategy<Value = Note> {
    let ends = || any::<(u8, u8)>().prop_map(|(port, gid)| End { port, gid });
    let connect = |(from, to, qp_info)| LaneEvent::Connect { from, to, qp_info };
    let event = prop_oneof![
        (ends(), ends(), queue_pairs()).prop_map(connect),
        queue_pairs().prop_map(LaneEvent::Accept),
        option::of("[ -~]{1,400}").prop_map(LaneEvent::Down),
        "[ -~]{1,400}".prop_map(LaneEvent::Reset),
    ];
    (0..MAX_PAIRS as u8, any::<u32>(), event).prop_map(|(lane, attempt, event)| Note { lane, attempt, event })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn notes_and_windows_come_back_whole_and_damaged_ones_do_not_panic(
        note in notes(),
        (len, rights, address_low_byte, atomic_port) in any::<(u64, u8, u8, Option<u8>)>(),
        keys in vec(any::<(u8, Option<u32>, u64, u32)>(), 0..=MAX_PAIRS),
        (at, flip) in any::<(usize, u8)>(),
    ) {
        let remote_keys = keys.into_iter().map(|(number, attempt, address, key)| {
            let scope = attempt.map_or(Scope::Port(number), |attempt| Scope::Pair { number, attempt });
            RemoteKey { scope, address, key }
        });
        let window = Window { len, rights, address_low_byte, atomic_port, remote_keys: remote_keys.collect() };
        prop_assert!(note.encode().len() <= MAX_NOTE);
        prop_assert_eq!(Note::decode(&note.encode()), Ok(note.clone()));
        prop_assert_eq!(Window::decode(&window.encode()), Ok(window.clone()));
        for mut bytes in [note.encode(), window.encode()] {
            let at = at % bytes.len();
            bytes[at] ^= flip;
            for bytes in [&bytes[..], &bytes[..at]] {
                let _ = (Note::decode(bytes), Window::decode(bytes), cut_send(bytes));
            }
        }
    }
}

prop_compose! {
    fn commits()(
        (session, epoch, received, credit, adds_rail, udp_port, locality) in any::<(u64, u32, u64, u64, bool, u16, u128)>(),
        listener_port in any::<Option<u16>>(),
        info in infos(),
    ) -> Commit {
        let session_position = SessionPosition { session, epoch, received, credit, adds_rail, udp_port, locality };
        Commit { session_position, listener_port, info }
    }
}

fn frame_bytes(head: Head, words: &[u64], payload: &[u8]) -> Vec<u8> {
    let head = [head.sized(words.len(), payload.len()).0];
    head.iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(payload.iter().copied()).collect()
}

fn quick_invocation(frame: frame::Frame<'_>) -> Option<frame::Invocation> {
    let mut invocation = frame::Invocation::EMPTY;
    frame.whole_active(&mut invocation).then_some(invocation)
}

fn whole(bytes: &[u8]) -> Frame<'_> {
    let Ok(Cut::Frame(frame, [])) = frame::cut(bytes) else { panic!("not one whole frame") };
    frame
}

/// Whatever decodes as an address or a `PeerInfo` must survive being encoded again.
fn decode_as_everything(bytes: &[u8]) {
    if let Ok(address) = Address::from_bytes(bytes) {
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap().worker, address.worker);
    }
    let infos = [
        decode::<PeerInfo>(bytes),
        decode::<Commit>(bytes).map(|commit| commit.info),
        decode::<Reply>(bytes).map(|reply| reply.info),
    ];
    for info in infos.into_iter().flatten() {
        assert!(!info.name.contains(char::is_control));
        assert_eq!(decode::<PeerInfo>(&encode(&info)).unwrap().rank, info.rank);
    }
    if let Ok(Some(handshake::Head::Ours { len, .. })) = handshake::read_head(bytes) {
        assert!(len <= handshake::MAX_BODY);
    }
    let _ = (decode::<Request>(bytes), decode::<Refusal>(bytes), decode::<CommitReply>(bytes));
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn an_address_survives_each_of_its_forms(address in addresses(), wrap in any::<Index>()) {
        prop_assert_eq!(&Address::from_bytes(&address.to_bytes()).unwrap(), &address);
        let text = address.to_string();
        let (start, end) = text.split_at(wrap.index(text.len()));
        prop_assert_eq!(&format!(" {start}\r\n{end}\n").parse::<Address>().unwrap(), &address);
        prop_assert!(start.parse::<Address>().is_err());

        let short = Address::from_bytes(&address.to_short()).unwrap();
        prop_assert_eq!(short.ips.first(), address.ips.first());
        prop_assert!(short.ips.iter().all(|ip| address.ips.contains(ip)));
        prop_assert_eq!(Address { ips: address.ips.clone(), ..short }, address);
    }

    #[test]
    fn debug_does_not_depend_on_the_secret(commit in commits(), secret in any::<[u8; 16]>()) {
        let mut other = commit.clone();
        other.info.address.secret = secret;
        prop_assert_eq!(format!("{commit:#?}"), format!("{other:#?}"));
    }

    #[test]
    fn handshake_messages_come_back(commit in commits(), text in "[ -~]{0,80}", cut in any::<Index>()) {
        let bytes = encode(&commit);
        prop_assert_eq!(&decode::<Commit>(&bytes).unwrap(), &commit);
        prop_assert!(decode::<Commit>(&bytes[..cut.index(bytes.len())]).is_err());
        let Commit { session_position, listener_port, info } = commit;
        prop_assert_eq!(&decode::<PeerInfo>(&[encode(&info), b"a newer field".into()].concat()).unwrap(), &info);
        let reply = Reply { listener_port, info };
        prop_assert_eq!(decode(&encode(&reply)), Ok(reply));
        for verdict in [CommitReply::Accepted(session_position), CommitReply::Crossed, CommitReply::Forgotten, CommitReply::ClosedInOrder] {
            prop_assert_eq!(decode::<CommitReply>(&encode(&verdict)), Ok(verdict));
        }
        use Refusal::*;
        for refusal in [Version, Secret, OtherWorker, Limit(text.clone()), Other(text)] {
            prop_assert_eq!(decode::<Refusal>(&encode(&refusal)), Ok(refusal));
        }
    }

    #[test]
    fn damaged_messages_never_panic(commit in commits(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        let info = &commit.info;
        let envelope = handshake::envelope(HandshakeStep::Commit, &[]);
        let reply = encode(&Reply { listener_port: None, info: info.clone() });
        for mut bytes in [encode(&commit), encode(info), info.address.to_bytes(), reply, envelope] {
            damage.iter().for_each(|&(at, byte)| *at.get_mut(&mut bytes) = byte);
            decode_as_everything(&bytes);
        }
    }

    #[test]
    fn arbitrary_bytes_and_text_never_panic(bytes in vec(any::<u8>(), 0..200), text in "(lw:)?\\PC{0,30}") {
        decode_as_everything(&bytes);
        prop_assert!(text.parse::<Address>().unwrap_err().to_string().starts_with("not a Lanewire address"));
    }

    #[test]
    fn a_tagged_message_comes_back_in_each_mode(
        (channel, tag, data, id) in any::<(u32, u64, Option<u64>, u64)>(),
        payload in vec(any::<u8>(), 0..100),
        len in 0..=isize::MAX as usize,
    ) {
        let mut header = Header::new(Kind::Tagged, channel, Some(tag), data.as_slice());
        let bytes = frame_bytes(Head::new(Kind::Tagged, Mode::Whole, channel), header.words(), &payload);
        let Ok(DecodedFrame::Tagged(status, FramePayload::Whole(view))) = whole(&bytes).decode(PEER) else { panic!() };
        prop_assert_eq!((status.channel, status.tag, status.data(), status.len), (channel, tag, data, payload.len()));
        prop_assert_eq!(Source::View(view).to_vec(), payload);
        prop_assert_eq!(whole(&bytes).whole_tagged(PEER), Some(status));
        prop_assert!((0..bytes.len()).all(|end| matches!(frame::cut(&bytes[..end]), Ok(Cut::Incomplete))));

        for mode in [Mode::Pushed, Mode::Announced] {
            let bytes = frame_bytes(Head::new(Kind::Tagged, mode, channel), header.words_of_transfer(id, len), &[]);
            let Ok(DecodedFrame::Tagged(got, FramePayload::Transfer { mode: got_mode, id: got_id, .. })) =
                whole(&bytes).decode(PEER) else { panic!() };
            prop_assert_eq!((got, got_mode, got_id), (crate::Status { len, ..status }, mode, id));
        }
    }

    #[test]
    fn an_active_message_comes_back(
        (handler, call) in (0..frame::HAS_DEADLINE, any::<Option<u64>>()),
        args in vec(any::<u64>(), 0..=frame::MAX_ARGS),
    ) {
        let kind = if call.is_some() { Kind::Call } else { Kind::Active };
        let header = Header::new(kind, handler, call, &args);
        let bytes = frame_bytes(Head::new(kind, Mode::Whole, handler), header.words(), b"payload");
        let Ok(DecodedFrame::Active(slow, _)) = whole(&bytes).decode(PEER) else { panic!() };
        for got in [slow, quick_invocation(whole(&bytes)).unwrap()] {
            prop_assert_eq!((got.handler, got.call, got.args.as_slice()), (handler, call, &args[..]));
        }
    }

    #[test]
    fn a_call_with_a_deadline_comes_back(
        (handler, call, nanos) in (0..frame::HAS_DEADLINE, any::<u64>(), any::<u64>()),
        args in vec(any::<u64>(), 0..=frame::MAX_ARGS),
    ) {
        let (header, time_left) = (Header::new(Kind::Call, handler, Some(call), &args), std::time::Duration::from_nanos(nanos));
        let words = frame::TimedWords::new(header.words(), time_left).unwrap();
        let bytes = frame_bytes(Head::new(Kind::Call, Mode::Whole, handler | frame::HAS_DEADLINE), words.as_slice(), &[]);
        let Ok(DecodedFrame::TimedCall(got, got_time, _)) = whole(&bytes).decode(PEER) else { panic!() };
        prop_assert_eq!((got.handler, got.call, got.args.as_slice(), got_time), (handler, Some(call), &args[..], time_left));
    }

    /// Every kind and mode, known or not, with any words.
    #[test]
    fn the_quick_decoders_agree_with_the_full_one_on_any_frame(
        aux in prop_oneof![0..8u32, any::<u32>()],
        words in vec(prop_oneof![0..4u64, any::<u64>(), Just(u64::MAX)], 0..16),
        payload in prop_oneof![Just(Vec::new()), vec(any::<u8>(), 0..40)],
    ) {
        for bits in 0..256 {
            let bytes = frame_bytes(Head(u64::from(aux) << 32 | bits << 24), &words, &payload);
            let frame = whole(&bytes);
            let (tagged, handler) = match frame.decode(PEER) {
                Ok(DecodedFrame::Tagged(status, FramePayload::Whole(_))) => (Some(status), None),
                Ok(DecodedFrame::Active(invocation, FramePayload::Whole(_))) => (None, Some(invocation.handler)),
                _ => (None, None),
            };
            prop_assert_eq!(frame.whole_tagged(PEER), tagged);
            prop_assert_eq!(quick_invocation(frame).map(|invocation| invocation.handler), handler);
        }
    }

    #[test]
    fn a_cut_stays_within_its_bytes(head in any::<u64>(), is_short in any::<bool>(), rest in vec(any::<u8>(), 0..400)) {
        let head = Head(if is_short { head & !0xf_ff00 } else { head });
        let len = head.words_len() + head.payload_len();
        match frame::cut(&[&head.0.to_le_bytes(), &rest[..]].concat()) {
            Ok(Cut::Frame(_, behind)) => prop_assert_eq!(behind, &rest[len..]),
            Ok(Cut::PartOfChunk(frame)) => prop_assert_eq!(frame.words.len() + frame.payload.len(), rest.len()),
            Ok(Cut::Incomplete) => prop_assert!(rest.len() < len && head.payload_len() <= frame::MAX_PAYLOAD),
            Err(_) => prop_assert!(head.payload_len() > frame::MAX_PAYLOAD),
        }
    }
}

#[test]
fn an_envelope_names_its_version_and_a_stranger_is_known_by_its_first_byte() {
    let mut bytes = handshake::envelope(HandshakeStep::Reply, b"abc");
    assert_eq!(
        handshake::read_head(&bytes),
        Ok(Some(handshake::Head::Ours { step: HandshakeStep::Reply, len: 3 }))
    );
    assert_eq!(handshake::read_head(&bytes[..handshake::HEAD_LEN - 1]), Ok(None));
    bytes[4] += 1;
    assert_eq!(handshake::read_head(&bytes), Ok(Some(handshake::Head::OtherVersion(VERSION + 1))));
    assert!(handshake::read_head(b"G").is_err());
}

#[test]
fn the_largest_peer_info_fits_an_envelope() {
    let ip = IpAddr::from([0xff; 16]);
    let device = DeviceOffer { name: "x".repeat(15), ip };
    let gids = vec![Gid { value: 1.into(), kind: GidKind::RoceV2, prefix: 64, pkey: 1 }; MAX_GIDS];
    let port = PortOffer { name: "p".repeat(68), latency_nanos: 0, megabytes_per_second: 0, gids };
    let info = PeerInfo {
        address: Address {
            worker: 1,
            secret: [0; 16],
            host: 0,
            offers_shm: true,
            port: 1,
            ips: vec![ip; 1000],
        },
        name: "n".repeat(1000),
        rank: None,
        transports: !0,
        encryption: Encryption::Always,
        partition: Partition(1),
        devices: vec![device; 1000],
        ports: vec![port; MAX_PORTS],
        verbs_refusal: "e".repeat(1000),
    };
    let bytes =
        encode(&Commit { session_position: SessionPosition::default(), listener_port: Some(1), info });
    assert!(bytes.len() + 64 <= handshake::MAX_BODY && decode::<Commit>(&bytes).is_ok());
}

#[test]
fn a_text_is_cut_between_characters_by_its_writer_and_by_its_reader() {
    let read = |bytes: &[u8]| decode::<Refusal>(bytes).unwrap();
    assert_eq!(read(&encode(&Refusal::Other("€".repeat(200)))), Refusal::Other("€".repeat(133)));
    // Each control character grows to three bytes.
    let grown = read(&encode(&Refusal::Other("\n".repeat(400))));
    assert_eq!(grown, Refusal::Other("\u{fffd}".repeat(133)));
}

#[test]
fn a_list_keeps_no_more_entries_than_can_be_written() {
    // An entry's length, an empty name and an address.
    let device = [&[18, 0][..], &[0; 18]].concat();
    assert_eq!(decode::<Vec<DeviceOffer>>(&[&[255], &device.repeat(255)[..]].concat()).unwrap().len(), 48);
}

#[test]
fn a_note_on_devices_keeps_the_first_that_fit() {
    use super::handshake::{DeviceNote, DeviceOffer};
    let all: Vec<_> =
        (0..40).map(|at| DeviceOffer { name: format!("ens{at}f0"), ip: [10, 0, at, 1].into() }).collect();
    let bytes = DeviceNote(all.clone()).encode();
    let kept = DeviceNote::decode(&bytes).unwrap().unwrap().0;
    assert!(bytes.len() <= super::verbs::MAX_NOTE && kept.len() >= 16 && all.starts_with(&kept));
    assert!((1..bytes.len()).all(|len| DeviceNote::decode(&bytes[..len]).is_err()));
    assert_eq!(DeviceNote::decode(&[0]), Ok(None));
}
