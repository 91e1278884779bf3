//! Seeing inside: counters, explanations, printed statistics and traces.

use std::{
    fmt::{Debug, Write},
    sync::Mutex,
};

use lanewire::{Context, Role as LaneRole};
use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

use crate::support::{MIB, Pair, Role, SECRET, Side, Transport, assert_mentions, isolated, lane_totals};

on_every_transport!(
    counters_count_messages_and_bytes,
    an_endpoint_explains_its_lane,
    statistics_are_printed_at_close_and_only_when_asked_for,
);
between_workers!(traces_dump_frames_and_never_a_secret, a_subscriber_that_panics_disturbs_no_operation);

fn counters_count_messages_and_bytes(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in [0, 10, 50_000, MIB] {
        let send = pair.start_send(1, 1, len);
        pair.expect_next(1, 1, len);
        pair.expect_sent([send]);
    }
    let counters = |pair: &mut Pair| {
        [
            lane_totals(pair.sender(), |lane| lane.messages_sent),
            lane_totals(pair.receiver(), |lane| lane.messages_received),
            lane_totals(pair.sender(), |lane| lane.bytes_sent),
            lane_totals(pair.receiver(), |lane| lane.bytes_received),
            lane_totals(pair.sender(), |lane| lane.rendezvous),
            lane_totals(pair.sender(), |lane| lane.reconnects),
        ]
    };
    let expected = [4, 4, 50_010 + MIB as u64, 50_010 + MIB as u64, 1, 0];
    assert_eq!(counters(&mut pair), expected);
    assert_eq!(pair.sender().stats().unwrap().lanes[0].peer, Some(to));
    pair.sender().disconnect(to).unwrap();
    assert_eq!(counters(&mut pair), expected);
    assert_eq!(pair.sender().stats().unwrap().lanes[0].peer, None);
}

fn an_endpoint_explains_its_lane(transport: Transport) {
    let mut pair = Pair::new(transport);
    pair.settle();
    for (side, endpoint) in [(Side::Sender, pair.to_receiver), (Side::Receiver, pair.to_sender)] {
        let explanation = pair.side(side).explain(endpoint).unwrap();
        let (lane, others) = explanation.lanes.split_first().unwrap();
        assert!(others.iter().all(|other| other.roles == [LaneRole::Wireup]), "{explanation}");
        assert!(lane.local == transport.lane && lane.roles.contains(&LaneRole::Message), "{explanation}");
        assert!(
            explanation.lanes.iter().chain(&explanation.refusals).all(|choice| !choice.reason.is_empty())
        );
        assert!(!lane.is_encrypted && lane.to_string().contains("], not encrypted: "), "{explanation}");
        assert!((1..=explanation.eager_limit).contains(&explanation.inline_limit));
    }
}

fn statistics_are_printed_at_close_and_only_when_asked_for(transport: Transport) {
    let program = Role::new("program", |_| {
        let context = Context::new().unwrap();
        let (mut sender, receiver) = (context.worker().unwrap(), context.worker().unwrap());
        let address = if transport == Transport::OWN { sender.address() } else { receiver.address() };
        let to = sender.connect(&address).unwrap();
        (0..3).for_each(|_| sender.send(to, 1, &[0u8; 100]).unwrap());
        sender.close().unwrap();
    });
    let run = |stats| {
        let settings = [("TRANSPORTS", transport.name), ("DEVICES", &transport.devices()), ("STATS", stats)];
        let variables = settings.map(|(name, value)| (format!("LANEWIRE_{name}"), value));
        program.spawn_with(|command| _ = command.envs(variables)).finish()
    };
    assert_mentions(run("1"), &[&format!("lane={} messages_sent=3 bytes_sent=300 ", transport.lane)]);
    assert_eq!(run("0"), "");
}

static TRACE: Mutex<String> = Mutex::new(String::new());

fn record(event: &Event<'_>) {
    let mut trace = TRACE.lock().unwrap();
    write!(trace, "\n{}", event.metadata().level()).unwrap();
    event.record(&mut |field: &Field, value: &dyn Debug| write!(trace, " {field}={value:?}").unwrap());
}

/// Takes every event of every level.
struct Recorder(fn(&Event<'_>));

impl Subscriber for Recorder {
    fn event(&self, event: &Event<'_>) {
        self.0(event);
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn a_subscriber_that_panics_disturbs_no_operation(transport: Transport) {
    isolated(|| {
        let recorder = Recorder(|event| {
            record(event);
            std::panic::resume_unwind(Box::new("the subscriber's pipe is closed"))
        });
        tracing::subscriber::set_global_default(recorder).unwrap();
        let mut pair = Pair::new(transport);
        for len in [8, MIB] {
            let send = pair.start_send(1, 1, len);
            pair.expect_next(1, 1, len);
            pair.expect_sent([send]);
        }
        assert_mentions(&*TRACE.lock().unwrap(), &["frame sent", "frame received", "connected"]);
    });
}

fn traces_dump_frames_and_never_a_secret(transport: Transport) {
    const TAG: u64 = 0x0123_4567_89ab;
    isolated(|| {
        tracing::subscriber::set_global_default(Recorder(record)).unwrap();
        let [mut server, mut client] = [(); 2].map(|()| transport.worker());
        let listener = server.listen("127.0.0.1:0").unwrap().to_string();
        transport.worker_with(&[("secret", "another")]).dial(&listener).unwrap_err();
        let region = server.context().allocate(8).unwrap();
        let key = region.key(.., lanewire::Rights::ALL).unwrap();
        for to in [client.dial(&listener).unwrap(), client.connect(&server.address()).unwrap()] {
            client.send(to, TAG, b"a payload").unwrap();
            server.recv(TAG, &mut [0u8; 9]).unwrap();
            // The ways in which programs hand credentials over.
            for payload in [&key.to_bits().to_le_bytes(), &client.address().to_bytes()[..], SECRET.as_bytes()]
            {
                client.send(to, lanewire::Envelope::tag(2).data(key.to_bits()), payload).unwrap();
                server.recv_payload(2).unwrap();
            }
            server.on_message(1, |call| call.reply(call.args(), b"").unwrap());
            let call = client.start_call(to, lanewire::Active::handler(1).args(&[key.to_bits()]), b"");
            while !client.test(&call) {
                server.progress().unwrap();
            }
            client.wait(call).unwrap();
            client.get(&lanewire::Remote::at(to, key, 0), &mut [0u8; 8]).unwrap();
        }
        transport.assert_used_by(&mut client);
        let addresses = [server.address(), client.address()];
        let shown = format!(
            "{server:?} {:?} {:?} {:?}",
            server.context(),
            server.context().settings(),
            transport.builder()
        );
        drop((client, server));

        let trace = TRACE.lock().unwrap().clone() + &shown;
        let dumps: Vec<_> = trace.lines().filter(|line| line.contains(&hex(&TAG.to_le_bytes()))).collect();
        assert!(dumps.len() == 4 && dumps.iter().all(|dump| dump.starts_with("TRACE")), "{trace}");
        assert_mentions(&trace, &["frame sent", "frame received", "connected", transport.lane]);
        let mut secrets = vec![SECRET.to_owned(), hex(SECRET.as_bytes())];
        secrets.extend([hex(b"a payload"), hex(&key.to_bits().to_le_bytes()), key.to_bits().to_string()]);
        for address in addresses {
            // A packed address starts with its format and the worker's id.
            let secret = &address.to_bytes()[9..25];
            secrets.extend([address.to_string(), hex(secret), format!("{secret:?}")]);
        }
        assert!(secrets.iter().all(|secret| !trace.contains(secret)), "{trace}");
    });
}
