//! Several links between two hosts, and what happens when one fails.

use std::sync::mpsc;

use lanewire::{ContextBuilder, Endpoint, LaneChange, LaneStats, Remote, Rights};

use crate::{
    defaults,
    hosts::{Host, Node},
    pattern, watched,
};

struct Scene {
    near: Host,
    far: Host,
    sender: Node,
    receiver: Node,
    endpoint: Endpoint,
    changes: mpsc::Receiver<LaneChange>,
    events: lanewire::PeerEvents,
    sent: usize,
}

impl Scene {
    /// The links `rail0`, `rail1` and so on, with these rates in Mbit/s from near to far.
    fn new(settings: ContextBuilder, rates: &[u32]) -> Self {
        let (near, far) = (Host::new(), Host::new());
        for (index, rate) in rates.iter().enumerate() {
            near.link(
                &format!("rail{index}"),
                &format!("10.0.{index}.1/24"),
                &far,
                &format!("10.0.{index}.2/24"),
            );
            near.run(&format!(
                "tc qdisc add dev rail{index} root tbf rate {rate}mbit burst 32k latency 50ms"
            ));
        }
        let (mut sender, receiver) = (near.node(settings.clone()), far.node(settings));
        let (endpoint, (heard, changes)) = (sender.connect(&receiver), mpsc::channel());
        let events = sender.worker().peer_events().unwrap();
        sender.worker().on_lane_change(move |change| _ = heard.send(change.clone()));
        let mut scene = Self { near, far, sender, receiver, endpoint, changes, events, sent: 0 };
        scene.stream_until(|scene| {
            scene.lanes().iter().filter(|lane| lane.wire_sent > 100_000).count() >= rates.len()
        });
        scene
    }

    /// Sends a window of mixed messages, does something while they are on their way, and checks each.
    fn stream(&mut self, meanwhile: impl FnOnce(&Self)) {
        let lens = [8, 700_000, 0, 3000, 100_000, 40];
        let messages: Vec<_> = (self.sent..).zip(lens).map(|(seed, len)| pattern(len, seed)).collect();
        let receives = lens.map(|_| self.receiver.worker().start_recv_payload(1));
        let sends: Vec<_> = messages
            .iter()
            .map(|bytes| self.sender.worker().start_send(self.endpoint, 1, bytes.clone()))
            .collect();
        meanwhile(self);
        for ((receive, send), message) in receives.into_iter().zip(sends).zip(messages) {
            self.sender.worker().wait(send).unwrap();
            assert!(*self.receiver.worker().wait(receive).unwrap().1 == message, "message {}", self.sent);
            self.sent += 1;
        }
        assert_eq!(self.receiver.worker().stats().unwrap().unmatched_messages, 0);
    }

    fn stream_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) {
            self.stream(|_| ());
        }
    }

    fn stream_until_told(&mut self, lane: &str, is_up: bool) {
        self.stream_until(|scene| {
            scene.changes.try_iter().any(|change| change.lane == lane && change.is_up == is_up)
        });
        let is_it =
            |event| matches!(event, lanewire::PeerEvent::Lane(it) if it.lane == lane && it.is_up == is_up);
        assert!(std::iter::from_fn(|| self.events.try_next().unwrap()).any(is_it), "no event told of {lane}");
    }

    /// Goes on until the lane has carried another megabyte.
    fn stream_on(&mut self, name: &str) {
        let carried = |scene: &mut Self| {
            scene.lanes().iter().find(|lane| lane.name == name).map_or(0, |lane| lane.wire_sent)
        };
        let before = carried(self);
        self.stream_until(|scene| carried(scene) > before + 1_000_000);
    }

    fn lanes(&mut self) -> Vec<LaneStats> {
        self.sender.worker().stats().unwrap().lanes
    }
}

macro_rules! on_tcp_and_udp {
    ($($behaviour:ident),*) => {$(
        mod $behaviour {
            #[test]
            fn tcp() {
                crate::watched(|| super::$behaviour("tcp"));
            }

            #[test]
            fn udp() {
                crate::watched(|| super::$behaviour("udp"));
            }
        }
    )*};
}
pub(crate) use on_tcp_and_udp;

on_tcp_and_udp!(
    the_faster_rail_gets_more,
    a_rail_goes_down_under_load_and_comes_back,
    a_rail_that_is_silent_past_the_timeout_is_dialled_again,
    a_striped_put_moves_its_counter_only_once_all_has_landed,
    a_client_of_a_listener_gets_every_rail
);

fn the_faster_rail_gets_more(transport: &str) {
    let mut scene = Scene::new(defaults().transports(transport), &[10, 60]);
    (0..15).for_each(|_| scene.stream(|_| ()));
    let lanes = scene.lanes();
    let share =
        |device| lanes.iter().find(|lane| lane.name == format!("{transport}/{device}")).unwrap().wire_sent;
    assert!(share("rail1") > 2 * share("rail0"), "{lanes:#?}");
    let explanation = scene.sender.worker().explain(scene.endpoint).unwrap();
    let with = |role| explanation.lanes.iter().filter(|lane| lane.roles.contains(&role)).count();
    assert_eq!((with(lanewire::Role::Bulk), with(lanewire::Role::Message)), (2, 1), "{explanation}");
}

fn a_rail_goes_down_under_load_and_comes_back(transport: &str) {
    let mut scene = Scene::new(defaults().transports(transport), &[50, 50]);
    for device in ["rail0", "rail1"] {
        let lane = format!("{transport}/{device}");
        scene.stream(|scene| drop(scene.near.run(&format!("ip link set {device} down"))));
        scene.stream_until_told(&lane, false);
        let explanation = scene.sender.worker().explain(scene.endpoint).unwrap();
        assert!(
            explanation.refusals.iter().any(|path| path.local == lane && path.reason.contains("down")),
            "{explanation}"
        );
        scene.near.run(&format!("ip link set {device} up"));
        scene.stream_until_told(&lane, true);
        scene.stream_on(&lane);
    }
    assert!(scene.lanes().iter().all(|lane| lane.failures >= 1));
}

fn a_rail_that_is_silent_past_the_timeout_is_dialled_again(transport: &str) {
    let mut scene = Scene::new(defaults().transports(transport).set("peer_timeout", "3s"), &[50, 50]);
    scene.stream(|scene| scene.far.firewall("filter hook input", "iifname rail0 drop"));
    scene.stream_until(|scene| !scene.near.run("ss --tcp --numeric state established").contains("10.0.0.2"));
    scene.far.run("nft flush ruleset");
    scene.stream_until(|scene| scene.lanes().iter().any(|lane| lane.reconnects != 0));
    scene.stream_on(&format!("{transport}/rail0"));
}

fn a_striped_put_moves_its_counter_only_once_all_has_landed(transport: &str) {
    const LEN: usize = 1 << 20;
    let mut scene = Scene::new(defaults().transports(transport), &[10, 100]);
    let context = scene.receiver.worker().context().clone();
    let (region, counter) = (context.allocate(LEN).unwrap(), context.counter().unwrap());
    let remote = Remote::at(scene.endpoint, region.key(.., Rights::WRITE).unwrap(), 0).counter(counter.key());
    let (before, mut landed) = (scene.lanes(), vec![0u8; LEN]);
    for round in 1..=8 {
        let put = scene.sender.worker().start_put(&remote, pattern(LEN, round));
        scene.receiver.worker().wait_counter(&counter, (round * LEN) as u64).unwrap();
        region.read(0, &mut landed).unwrap();
        assert!(landed == scene.sender.worker().wait(put).unwrap().1);
    }
    assert!(scene.lanes().iter().zip(before).all(|(now, before)| now.wire_sent > before.wire_sent + 10_000));
}

fn a_client_of_a_listener_gets_every_rail(transport: &str) {
    let mut scene = Scene::new(defaults().transports(transport).secret("rails"), &[100, 100]);
    // The second is reached through the worker's own port.
    for listener in ["0.0.0.0:7000", "10.0.0.2:7001"] {
        let port = scene.receiver.worker().listen(listener).unwrap().port();
        let endpoint = scene.sender.worker().dial(&format!("10.0.0.2:{port}")).unwrap();
        scene.endpoint = endpoint;
        let is_busy = |lane: &&LaneStats| lane.peer == Some(endpoint) && lane.wire_sent > 100_000;
        scene.stream_until(|scene| scene.lanes().iter().filter(is_busy).count() == 2);
    }
}

#[test]
fn udp_takes_over_while_tcp_is_blocked_past_the_timeout() {
    watched(|| {
        let mut scene = Scene::new(defaults().set("peer_timeout", "3s"), &[100]);
        scene.stream(|scene| scene.far.firewall("filter hook input", "ip protocol tcp drop"));
        scene.stream_until_told("tcp/rail0", false);
        scene.stream_until(|scene| {
            !scene.near.run("ss --tcp --numeric state established").contains("10.0.0.2")
        });
        scene.stream_on("udp/rail0");
        scene.far.run("nft flush ruleset");
        scene.stream_until_told("tcp/rail0", true);
        scene.stream_on("tcp/rail0");
    });
}
