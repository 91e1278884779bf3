//! Reassembling records into a stream, parsing that into frames, and decoding the frames.

use std::collections::BTreeMap;

use crate::{
    input::{Input, seed, words},
    keys,
    memory::{NumberType, Operation, Source, View},
    message::Endpoint,
    transport::stream::{Assembly, Parser, Piece, WINDOW},
    wire::{
        access::Action,
        frame::{DecodedFrame, Frame, FramePayload, Head, Header, Invocation, Kind, Mode},
        record::{self, Record},
    },
};

const PEER: Endpoint = Endpoint::new(0, 0);

/// A frame's head, words and payload.
type Owned = (Head, Vec<u8>, Vec<u8>);

fn owned(view: View<'_>) -> Vec<u8> {
    Source::View(view).to_vec()
}

/// The first byte is the length of the reads.
pub fn check_frames(mut input: Input<'_>) {
    let (step, stream) = (usize::from(input.u8()) + 1, input.0);
    let whole = parse([stream]);
    assert_eq!(parse(stream.chunks(step)), whole, "the cuts must not matter");
    let mut rest = stream;
    for (head, words, payload) in &whole.0 {
        let bytes = [&head.0.to_le_bytes()[..], words, payload].concat();
        rest = rest.strip_prefix(&bytes[..]).expect("the frames are the stream");
        check_meaning(Frame { head: *head, words: words[..].into(), payload: payload[..].into() });
    }
}

/// The frames, with each chunk put together again, and whether a parse error follows them.
fn parse<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Owned>, bool) {
    let (mut parser, mut frames) = (Parser::default(), Vec::<Owned>::new());
    for mut read in reads {
        loop {
            match parser.next(&mut read) {
                Err(_) => return (frames, true),
                Ok(None) => break,
                Ok(Some(Piece::Frame(frame))) => {
                    frames.push((frame.head, owned(frame.words), owned(frame.payload)))
                }
                Ok(Some(Piece::Chunk { transfer, offset, bytes })) => {
                    let (head, words, payload) = frames.last_mut().unwrap();
                    let words = View::from(&words[..]);
                    assert_eq!(
                        (transfer, offset),
                        (words.word(0), words.word(1).wrapping_add(payload.len() as u64))
                    );
                    payload.extend(owned(bytes));
                    assert!(payload.len() <= head.payload_len());
                }
            }
        }
    }
    (frames, false)
}

fn check_meaning(frame: Frame<'_>) {
    let decode = frame.decode(PEER).ok();
    let (tagged, active) = match &decode {
        Some(DecodedFrame::Tagged(status, FramePayload::Whole(_))) => (Some(*status), None),
        Some(DecodedFrame::Active(invocation, FramePayload::Whole(_))) => (None, Some(*invocation)),
        _ => (None, None),
    };
    let (mut quick, fields) =
        (Invocation::EMPTY, |it: Invocation| (it.handler, it.call, it.args.as_slice().to_vec()));
    assert_eq!(frame.whole_tagged(PEER), tagged);
    assert_eq!(frame.whole_active(&mut quick).then_some(quick).map(fields), active.map(fields));

    let Some(first) = decode.and_then(encode) else { return };
    let (head, words, payload) = &first;
    let again = Frame { head: *head, words: words[..].into(), payload: payload[..].into() }.decode(PEER);
    assert_eq!(again.ok().and_then(encode).as_ref(), Some(&first));
}

/// Writes a message as its sender would. Control frames are only their words.
fn encode(decode: DecodedFrame<'_>) -> Option<Owned> {
    let (mut header, frame_payload) = match decode {
        DecodedFrame::Tagged(status, frame_payload) => {
            assert_eq!(status.len, frame_payload.len());
            (
                Header::new(Kind::Tagged, status.channel, Some(status.tag), status.data().as_slice()),
                frame_payload,
            )
        }
        DecodedFrame::Active(Invocation { handler, call, args }, frame_payload) => (
            Header::new(call.map_or(Kind::Active, |_| Kind::Call), handler, call, args.as_slice()),
            frame_payload,
        ),
        DecodedFrame::Reply { call, outcome, frame_payload } => {
            let (aux, args) = (outcome.err().map_or(0, |reason| reason as u32), outcome.unwrap_or_default());
            (Header::new(Kind::Reply, aux, Some(call), args.as_slice()), frame_payload)
        }
        DecodedFrame::Put(put, frame_payload) => {
            let mut rest = vec![put.key, put.offset as u64];
            rest.extend(put.counter.into_iter().flat_map(|(key, at)| [key, at as u64, put.written as u64]));
            (Header::new(Kind::Put, put.action.aux(put.is_shaped), Some(put.id), &rest), frame_payload)
        }
        DecodedFrame::Get(get, operands) => {
            assert_eq!(operands.len(), get.action.operand_len(get.len));
            let rest = [get.key, get.offset as u64, get.len as u64];
            (
                Header::new(Kind::Get, get.action.aux(get.is_shaped), Some(get.id), &rest),
                FramePayload::Whole(operands),
            )
        }
        DecodedFrame::Answer { get, refusal, frame_payload } => (
            Header::new(Kind::Answer, refusal.map_or(0, |reason| reason as u32), Some(get), &[]),
            frame_payload,
        ),
        DecodedFrame::Shape(frame_payload) => {
            if let FramePayload::Whole(shape) = frame_payload {
                keys::check_shape(&owned(shape));
            }
            (Header::new(Kind::Shape, 0, None, &[]), frame_payload)
        }
        _ => return None,
    };
    let (kind, aux) = (header.kind, header.aux);
    Some(match frame_payload {
        FramePayload::Whole(payload) => {
            (Head::new(kind, Mode::Whole, aux), words(header.words()), owned(payload))
        }
        FramePayload::Transfer { mode, id, len } => {
            assert!(len <= isize::MAX as usize);
            (Head::new(kind, mode, aux), words(header.words_of_transfer(id, len)), vec![])
        }
    })
}

/// Each byte of the stream depends on its position alone, so parts that overlap agree.
pub fn check_records(mut input: Input<'_>) {
    let byte_at = |position: u64| (position % 251) as u8;
    let (mut assembly, mut taken, mut parts) = (Assembly::default(), Vec::<u8>::new(), BTreeMap::new());
    while !input.is_empty() {
        let Ok(record) = Record::decode(input.array::<{ record::HEAD_LEN }>()) else { break };
        assert_eq!(Record::decode(record.encode()), Ok(record));
        let Record::Data { position, len, .. } = record else { continue };
        let end = position + u64::from(len % 1024);
        let bytes: Vec<_> = (position..end).map(byte_at).collect();
        let is_allowed = end <= assembly.position + WINDOW;
        let fresh = assembly.admit(position, &bytes);
        assert_eq!(fresh.is_ok(), is_allowed);
        let Ok(fresh) = fresh else { break };
        taken.extend(fresh);
        while let Some((position, block)) = assembly.take_due() {
            taken.extend(assembly.admit(position, &block).unwrap());
        }
        parts.entry(position).and_modify(|other| *other = end.max(*other)).or_insert(end);
    }
    let complete = parts.iter().fold(0, |have, (&from, &to)| if from <= have { to.max(have) } else { have });
    assert!(taken.into_iter().eq((0..complete).map(byte_at)) && assembly.position == complete);
}

pub fn frame_seeds() -> Vec<Vec<u8>> {
    let frame = |head: Head, fields: &[u64], payload: &[u8]| {
        seed(
            6,
            [&words(&[head.sized(fields.len(), payload.len()).0])[..], &words(fields), payload]
                .concat()
                .repeat(2),
        )
    };
    let whole = |kind, aux| Head::new(kind, Mode::Whole, aux);
    let mut seeds = vec![
        frame(whole(Kind::Get, Action::CompareSwap(NumberType::U32).aux(false)), &[1, 2, 8, 4], &[9; 8]),
        frame(whole(Kind::Put, Action::Combine(Operation::Sum, NumberType::F64).aux(true)), &[1; 6], &[9; 8]),
    ];
    seeds.extend(keys::shapes().iter().map(|shape| frame(whole(Kind::Shape, 0), &[], shape)));
    for kind in (0..32).filter_map(|code| Head(code << 24).kind()) {
        seeds.push(frame(whole(kind, 0), &[1, 2, 3, 4], b"a payload"));
        seeds.extend(
            [Mode::Pushed, Mode::Announced].map(|mode| frame(Head::new(kind, mode, 0), &[1; 6], &[])),
        );
    }
    seeds
}

pub fn record_seeds() -> Vec<Vec<u8>> {
    let data = |position, len| Record::Data { position, len, asks: len == 40 };
    let others = [Record::Report { position: 5, asks: 1 }, Record::Note { len: 9 }, Record::End];
    let parts = [data(100, 40), data(140, 9), data(20, 90), data(WINDOW - 9, 9), data(0, 30)];
    vec![parts.into_iter().chain(others).flat_map(Record::encode).collect()]
}
