//! UDP on links that lose, narrow or block, and what can be seen and done on the wire.

use std::{net::UdpSocket, os::fd::OwnedFd};

use lanewire::{ContextBuilder, Drops, Endpoint, Envelope, ErrorKind, Level};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketType, eth, sockopt};

use crate::{
    defaults,
    hosts::{Host, Node},
    pattern,
    rails::on_tcp_and_udp,
    watched,
};

const UDP_PAYLOAD: usize = 14 + 20 + 8;

fn udp() -> ContextBuilder {
    defaults().transports("udp")
}

/// Batches are cut into packets before they reach the link, or a whole one would pass or drop as one.
fn hosts() -> (Host, Host) {
    let (near, far) = Host::pair();
    for host in [&near, &far] {
        host.run("ip link set shared gso_max_segs 1");
    }
    (near, far)
}

fn connect(near: &Host, far: &Host, settings: [ContextBuilder; 2]) -> (Node, Node, Endpoint) {
    let [client, server] = settings;
    let (mut client, server) = (near.node(client), far.node(server));
    let endpoint = client.connect(&server);
    client.worker().wait_connected(endpoint).unwrap();
    (client, server, endpoint)
}

#[test]
fn a_verified_transfer_survives_a_fifth_of_all_packets_being_lost() {
    watched(|| {
        let (near, far) = hosts();
        let (mut client, mut server, endpoint) = connect(&near, &far, [udp(), udp()]);
        for host in [&near, &far] {
            host.firewall("filter hook input", "numgen random mod 100 < 20 drop");
        }
        let receive = server.worker().start_recv_payload(1);
        client.worker().send(endpoint, 1, &pattern(2 << 20, 0)).unwrap();
        assert!(*server.worker().wait(receive).unwrap().1 == pattern(2 << 20, 0));
        assert!(client.worker().stats().unwrap().lanes[0].lost_packets > 200);
        far.run("nft flush ruleset");
        near.run("nft flush ruleset");
    });
}

fn assert_mtu_settles(
    client: &mut Node,
    server: &mut Node,
    endpoint: Endpoint,
    wanted: std::ops::RangeInclusive<usize>,
) {
    let mut mtus = [0; 2];
    // The search takes one step for each round trip, and the sizes in one exchange may need only few.
    for _ in 0..20 {
        client.exchange(endpoint, server);
        mtus = [&mut *client, &mut *server].map(|node| node.worker().stats().unwrap().lanes[0].mtu.unwrap());
        if mtus.iter().all(|mtu| wanted.contains(mtu)) {
            return;
        }
    }
    panic!("the two ends have found {mtus:?}");
}

#[test]
fn two_ends_settle_on_the_smaller_mtu() {
    watched(|| {
        let (near, far) = hosts();
        near.run("ip link set shared mtu 9000");
        far.run("ip link set shared mtu 4000");
        let (mut client, mut server, endpoint) = connect(&near, &far, [udp(), udp()]);
        // A veth also takes the room of a VLAN tag.
        assert_mtu_settles(&mut client, &mut server, endpoint, 4000..=4004);
    });
}

#[test]
fn a_hop_that_starts_to_drop_large_packets_silently_is_found() {
    watched(|| {
        let (near, far) = hosts();
        let (mut client, mut server, endpoint) = connect(&near, &far, [udp(), udp()]);
        assert_mtu_settles(&mut client, &mut server, endpoint, 1500..=1500);
        for host in [&near, &far] {
            host.firewall("filter hook input", "ip length > 1380 drop");
        }
        assert_mtu_settles(&mut client, &mut server, endpoint, 1380..=1380);
    });
}

#[test]
fn a_firewall_that_blocks_udp_is_named() {
    watched(|| {
        let (near, far) = hosts();
        far.firewall("filter hook input", "ip protocol udp drop");
        let (mut client, _server, endpoint) = connect(&near, &far, [udp().set("peer_timeout", "2s"), udp()]);
        let error =
            client.worker().send(endpoint, Envelope::tag(1).level(Level::Delivered), b"hello").unwrap_err();
        assert!(
            error.kind() == ErrorKind::PeerLost && error.to_string().contains("no UDP packet gets through"),
            "{error}"
        );
    });
}

#[test]
fn sides_with_no_transport_in_common_are_told_so() {
    watched(|| {
        let (near, far) = hosts();
        let (mut client, server) = (near.node(udp()), far.node(defaults().transports("tcp")));
        let endpoint = client.connect(&server);
        let error = client.worker().wait_connected(endpoint).unwrap_err().to_string();
        assert!(error.contains("only udp here, and only tcp at the peer"), "{error}");
    });
}

#[test]
fn all_peers_share_one_socket() {
    watched(|| {
        let (near, far) = hosts();
        let (mut server, mut clients) = (far.node(udp()), [(); 12].map(|()| near.node(udp())));
        for client in &mut clients {
            let endpoint = client.connect(&server);
            client.worker().send(endpoint, Envelope::tag(1).level(Level::Delivered), b"hello").unwrap();
        }
        assert_eq!(server.worker().stats().unwrap().lanes.len(), clients.len());
        assert_eq!(far.run("ss --udp --all --no-header").lines().count(), 1);
    });
}

#[test]
fn udp_passes_nat_through_the_servers_one_port() {
    watched(|| {
        let [inside, _router, outside] = Host::behind_nat("th dport 7000");
        let (mut client, mut server) = (inside.node(udp().secret("nat")), outside.node(udp().secret("nat")));
        server.worker().listen("0.0.0.0:7000").unwrap();
        let endpoint = client.worker().dial("198.51.100.2:7000").unwrap();
        assert_eq!(client.exchange(endpoint, &mut server).lanes[0].local, "udp/home");
    });
}

/// Sees every frame on a test host's devices, and can send one again.
struct Capture(OwnedFd);

impl Capture {
    fn start(host: &Host) -> Self {
        host.enter();
        let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
        Self(socket)
    }

    fn frames(&self) -> Vec<(Vec<u8>, SocketAddrAny)> {
        let mut buffer = vec![0; 70_000];
        let next = || {
            net::recvfrom(&self.0, &mut buffer, RecvFlags::DONTWAIT)
                .ok()
                .map(|(len, _, device)| (buffer[..len].to_vec(), device.unwrap()))
        };
        std::iter::from_fn(next).collect()
    }

    /// Sends a UDP frame without a checksum, so that any change to it passes the kernel.
    fn send(&self, mut frame: Vec<u8>, device: &SocketAddrAny) {
        frame[UDP_PAYLOAD - 2..UDP_PAYLOAD].fill(0);
        net::sendto(&self.0, &frame, SendFlags::empty(), device).unwrap();
    }
}

/// Sends known bytes both ways, and checks that the capture and both sides' explanations agree on their encryption.
fn assert_encrypted(
    capture: &Capture,
    (mut client, mut server, endpoint): (Node, Node, Endpoint),
    is_encrypted: bool,
) {
    const KNOWN: &[u8] = b"a known payload.";
    let mut back = None;
    for copies in [1, 20_000] {
        let [there, back_here] = [&mut server, &mut client].map(|node| node.worker().start_recv_payload(1));
        client.worker().send(endpoint, 1, &KNOWN.repeat(copies)).unwrap();
        let (status, payload) = server.worker().wait(there).unwrap();
        server.worker().send(*back.insert(status.source()), 1, &payload[..]).unwrap();
        assert!(*client.worker().wait(back_here).unwrap().1 == KNOWN.repeat(copies));
    }
    let bytes: Vec<_> = capture.frames().into_iter().flat_map(|(frame, _)| frame).collect();
    assert!(bytes.len() > 40_000 * KNOWN.len());
    assert_eq!(bytes.windows(KNOWN.len()).any(|window| window == KNOWN), !is_encrypted);
    for explanation in
        [client.worker().explain(endpoint).unwrap(), server.worker().explain(back.unwrap()).unwrap()]
    {
        assert!(!explanation.lanes.is_empty(), "{explanation}");
        assert!(explanation.lanes.iter().all(|lane| lane.is_encrypted == is_encrypted), "{explanation}");
        assert_eq!(explanation.to_string().contains("], encrypted: "), is_encrypted, "{explanation}");
    }
}

on_tcp_and_udp!(a_payload_is_readable_between_hosts_only_if_both_sides_turn_encryption_off);

fn a_payload_is_readable_between_hosts_only_if_both_sides_turn_encryption_off(transport: &str) {
    for wishes in [["", ""], ["0", ""], ["", "0"], ["1", "0"], ["0", "1"], ["0", "0"]] {
        let (near, far) = Host::pair();
        let capture = Capture::start(&near);
        let settings = wishes.map(|wish| defaults().transports(transport).set("encrypt", wish));
        assert_encrypted(&capture, connect(&near, &far, settings), wishes != ["0", "0"]);
    }
}

on_tcp_and_udp!(within_one_host_a_payload_is_encrypted_only_if_a_side_asks);

fn within_one_host_a_payload_is_encrypted_only_if_a_side_asks(transport: &str) {
    for (devices, wishes) in
        [("lo", ["", ""]), ("shared", ["", ""]), ("lo", ["1", ""]), ("shared", ["0", "1"])]
    {
        let (host, _far) = Host::pair();
        let capture = Capture::start(&host);
        let settings =
            wishes.map(|wish| defaults().transports(transport).devices(devices).set("encrypt", wish));
        assert_encrypted(&capture, connect(&host, &host, settings), wishes.contains(&"1"));
    }
}

#[test]
fn a_connection_that_leaves_its_host_and_comes_back_is_encrypted() {
    watched(|| {
        let (host, router) = Host::pair();
        router.run("echo 1 > /proc/sys/net/ipv4/ip_forward");
        router.firewall("nat hook prerouting", "tcp dport 7000 dnat to 10.0.0.1");
        router.firewall("nat hook postrouting", "masquerade");
        let capture = Capture::start(&router);
        let [mut client, mut server] =
            [(); 2].map(|()| host.node(defaults().transports("tcp").secret("nat")));
        server.worker().listen("0.0.0.0:7000").unwrap();
        let endpoint = client.worker().dial("10.0.0.2:7000").unwrap();
        assert_encrypted(&capture, (client, server, endpoint), true);
    });
}

#[test]
fn stray_repeated_stale_and_forged_packets_are_counted_and_dropped() {
    watched(|| {
        let (near, far) = hosts();
        let capture = Capture::start(&near);
        let (mut client, mut server, endpoint) = connect(&near, &far, [udp(), udp()]);
        client.worker().send(endpoint, 9, &[0u8; 1000]).unwrap();
        server.worker().recv_payload(9).unwrap();
        let (frame, device) =
            capture.frames().into_iter().find(|(frame, _)| frame[23] == 17 && frame.len() > 1000).unwrap();
        let expect = |server: &mut Node, count: fn(&Drops) -> u64, act: &dyn Fn()| {
            let before = count(&server.worker().stats().unwrap().drops);
            near.enter();
            act();
            while count(&server.worker().stats().unwrap().drops) == before {
                server.worker().progress().unwrap();
            }
        };
        let altered = |at: usize| {
            let mut frame = frame.clone();
            frame[UDP_PAYLOAD + at] ^= 0x40;
            frame
        };
        let port = ("10.0.0.2", u16::from_be_bytes([frame[36], frame[37]]));
        let from_elsewhere =
            |bytes: &[u8]| _ = UdpSocket::bind("10.0.0.1:0").unwrap().send_to(bytes, port).unwrap();
        expect(&mut server, |drops| drops.repeated, &|| capture.send(frame.clone(), &device));
        expect(&mut server, |drops| drops.stray, &|| capture.send(altered(0), &device));
        expect(&mut server, |drops| drops.forged, &|| capture.send(altered(9), &device));
        expect(&mut server, |drops| drops.forged, &|| from_elsewhere(&frame[UDP_PAYLOAD..]));
        expect(&mut server, |drops| drops.stray, &|| from_elsewhere(b""));
        client.exchange(endpoint, &mut server);
        expect(&mut server, |drops| drops.stale, &|| capture.send(frame.clone(), &device));
        assert_eq!(server.worker().stats().unwrap().unmatched_messages, 0);
    });
}

#[test]
fn bulk_is_sent_as_markable_and_marks_are_echoed() {
    // Some releases of nft ignore `ip6 ecn set`, so that rule writes the header's first bits itself.
    for (mark, near_ip, far_ip) in [
        ("ip ecn ect0 ip ecn set ce", "10.0.0.1/24", "10.0.0.2/24"),
        ("ip6 ecn ect0 @nh,0,16 set 0x6030", "fd00::1/64", "fd00::2/64"),
    ] {
        watched(move || {
            let (near, far) = (Host::new(), Host::new());
            near.link("shared", near_ip, &far, far_ip);
            let filter = |rule: &str| {
                format!(
                    "nft 'table inet marks {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'"
                )
            };
            far.run(&filter(mark));
            // The flags follow UDP's header and the packet's head, and this bit of them echoes a mark.
            near.run(&filter("meta l4proto udp @th,208,8 & 4 == 4 counter"));
            let settings = || udp().set("encrypt", "0");
            let (mut client, mut server) = (near.node(settings()), far.node(settings()));
            let endpoint = client.connect(&server);
            client.exchange(endpoint, &mut server);
            let rules = near.run("nft list ruleset");
            assert!(rules.contains("counter packets") && !rules.contains("packets 0 "), "{rules}");
        });
    }
}
