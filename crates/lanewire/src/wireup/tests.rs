//! Lane selection on made-up hosts, and the keys of the handshake.

use std::{io, net::IpAddr};

use proptest::{prelude::*, sample::subsequence};

use super::{
    DialPlan, LocalResources, Path,
    noise::{Noise, SharedKey},
    select, select_rails,
};
use crate::{
    config::ContextBuilder,
    os::{
        host::{Interface, UNKNOWN},
        seeded,
    },
    transport::Transport,
    wire::{
        Partition,
        address::Address,
        handshake::{DeviceOffer, Encryption, PeerInfo},
    },
};

const HERE: u32 = 1;
const ELSEWHERE: u32 = 2;
const OWN_ID: u64 = 10;
/// Name, network and megabits per second.
const DEVICES: [(&str, &str, u32); 5] = [
    ("lo", "127.0.0.1/8", 0),
    ("docker0", "172.17.0.1/16", 10_000),
    ("eth0", "10.0.0.1/24", 1000),
    ("eth0", "fd00::1/64", 1000),
    ("ib0", "10.1.0.1/24", 100_000),
];
const REMOTE_IPS: [&str; 7] =
    ["127.0.0.1", "172.17.0.1", "192.0.2.2", "10.0.0.2", "fd00::2", "10.1.0.2", "fd77::2"];

fn local(transports: &str, devices: &str, present: &[(&str, &str, u32)]) -> LocalResources {
    let config =
        ContextBuilder::default().ignore_environment().transports(transports).devices(devices).config();
    let interfaces = present.iter().map(|&(name, network, megabits)| Interface {
        name: name.into(),
        network: network.parse().unwrap(),
        megabits: Some(megabits),
        ..Interface::default()
    });
    LocalResources::new(config.unwrap(), "here".into(), HERE, interfaces.collect(), &[], Default::default())
}

fn peer(host: u32, offers_shm: bool, ips: &[&str]) -> Address {
    let ips = ips.iter().map(|ip| ip.parse().unwrap()).collect();
    Address { worker: OWN_ID + 1, secret: [0; 16], host, offers_shm, port: 7, ips }
}

fn plan(local: &LocalResources, remote: &Address) -> DialPlan {
    select(local, OWN_ID, remote, routes(local))
}

/// Subnets are reached directly, and the rest of IPv4 through `eth0`.
fn routes(local: &LocalResources) -> impl Fn(IpAddr) -> io::Result<IpAddr> {
    |to: IpAddr| {
        let direct = local.interfaces.iter().find(|own| own.network.contains(&to));
        let gateway = local.interfaces.iter().find(|own| own.name == "eth0" && own.network.addr().is_ipv4());
        let through = direct.or(gateway.filter(|_| to.is_ipv4()));
        through.map(|own| own.network.addr()).ok_or(io::ErrorKind::NetworkUnreachable.into())
    }
}

fn remotes(plan: &DialPlan) -> Vec<&str> {
    plan.candidates.iter().map(|candidate| candidate.remote.as_str()).collect()
}

#[test]
fn another_host_is_dialled_by_speed_and_routed_paths_come_last() {
    let plan = plan(&local("all", "all", &DEVICES), &peer(ELSEWHERE, true, &REMOTE_IPS));
    assert_eq!(remotes(&plan), ["10.1.0.2:7", "10.0.0.2:7", "[fd00::2]:7", "192.0.2.2:7"]);
    let reasons = ["another host", "loopback", "the same address", "no route"];
    assert_eq!(plan.refusals.len(), reasons.len());
    assert!(plan.refusals.iter().zip(reasons).all(|(refusal, reason)| refusal.reason.contains(reason)));
}

#[test]
fn a_peer_that_cannot_tell_its_host_is_tried_here_and_elsewhere() {
    let plan = plan(&local("all", "all", &DEVICES), &peer(UNKNOWN, true, &["127.0.0.1", "10.0.0.2"]));
    assert_eq!(remotes(&plan), ["shm/memory", "127.0.0.1:7", "10.0.0.2:7"]);
}

#[test]
fn the_forecast_encrypts_what_leaves_the_host_or_may() {
    let encrypted = |local: &LocalResources, remote: &Address| -> Vec<_> {
        plan(local, remote).forecast(local).lanes.iter().map(|lane| lane.is_encrypted).collect()
    };
    let (far, near) = (peer(ELSEWHERE, true, &["10.0.0.2", "10.1.0.2"]), peer(HERE, false, &["10.0.0.1"]));
    let mut local = local("all", "all", &DEVICES);
    for (setting, between_hosts, within_one) in [
        (Encryption::Never, false, false),
        (Encryption::Always, true, true),
        (Encryption::BetweenHosts, true, false),
    ] {
        local.config.encrypt = setting;
        assert_eq!(encrypted(&local, &far), [between_hosts; 2]);
        assert_eq!(encrypted(&local, &near), [within_one]);
        assert_eq!(encrypted(&local, &peer(HERE, true, &[])), [false]);
    }
    local.host = UNKNOWN;
    assert_eq!(encrypted(&local, &near), [true]);
}

#[test]
fn a_worker_reaches_itself_unless_self_is_named_as_unwanted() {
    let own = Address { worker: OWN_ID, ..peer(HERE, true, &REMOTE_IPS) };
    assert_eq!(remotes(&plan(&local("tcp", "all", &DEVICES), &own)), ["self/memory"]);
    let refused = plan(&local("^self", "all", &DEVICES), &own);
    assert!(
        refused.candidates.is_empty() && refused.refusals[0].reason.contains("LANEWIRE_TRANSPORTS=^self")
    );
}

/// The rails to a peer that has these devices and addresses, each as its local device and remote address.
fn rails(present: &[(&str, &str, u32)], host: u32, remote: &[(&str, &str)]) -> Vec<String> {
    let (local, ips) = (local("tcp", "all", present), remote.iter().map(|(_, ip)| *ip).collect::<Vec<_>>());
    let device = |&(name, ip): &(&str, &str)| DeviceOffer { name: name.into(), ip: ip.parse().unwrap() };
    let info = PeerInfo {
        address: peer(host, false, &ips),
        name: String::new(),
        rank: None,
        transports: 1 << crate::transport::Transport::Tcp as u16,
        encryption: Encryption::BetweenHosts,
        partition: Partition(0xffff),
        devices: remote.iter().map(device).collect(),
        ports: Vec::new(),
        verbs_refusal: String::new(),
    };
    let rails =
        select_rails(&local, &plan(&local, &info.address).candidates[..1], &info.offers(), routes(&local));
    rails.iter().map(|rail| format!("{} {}", rail.resource.device, rail.remote_ip().unwrap())).collect()
}

#[test]
fn rails_pair_devices_by_subnet_and_use_each_pair_once() {
    let remote = [
        ("lo", "127.0.0.1"),
        ("wan", "192.0.2.2"),
        ("en", "10.0.0.2"),
        ("en", "fd00::2"),
        ("ib", "10.1.0.2"),
        ("docker", "172.17.0.1"),
    ];
    assert_eq!(rails(&DEVICES, ELSEWHERE, &remote), ["ib0 10.1.0.2", "eth0 10.0.0.2"]);
    assert_eq!(rails(&DEVICES, ELSEWHERE, &[remote[1], remote[4]]), ["ib0 10.1.0.2", "eth0 192.0.2.2"]);
    assert_eq!(
        rails(&DEVICES, HERE, &[remote[0], ("eth0", "10.0.0.1"), ("ib0", "10.1.0.1")]),
        ["lo 127.0.0.1"]
    );
}

#[test]
fn two_devices_in_one_subnet_are_two_rails() {
    let (twins, remote) =
        ([DEVICES[2], ("eth1", "10.0.0.3/24", 1000)], [("a", "10.0.0.2"), ("b", "10.0.0.4")]);
    assert_eq!(rails(&twins, ELSEWHERE, &remote), ["eth0 10.0.0.2", "eth1 10.0.0.4"]);
    assert_eq!(rails(&twins[..1], ELSEWHERE, &remote), ["eth0 10.0.0.2", "eth0 10.0.0.4"]);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn selection_obeys_the_settings_and_accounts_for_every_path(
        transports in prop::sample::select(&["all", "shm", "tcp", "udp", "^tcp,udp", "^shm", "^tcp", "self"][..]),
        devices in prop::sample::select(&["all", "lo", "eth0", "^eth0", "ib0,lo", "10.0.0.0/8", "^10.1.0.0/16"][..]),
        present in subsequence(&DEVICES[..], 0..=DEVICES.len()),
        ips in subsequence(&REMOTE_IPS[..], 0..=REMOTE_IPS.len()).prop_shuffle(),
        (is_here, offers_shm) in any::<(bool, bool)>(),
    ) {
        let local = local(transports, devices, &present);
        let remote = peer(if is_here { HERE } else { ELSEWHERE }, offers_shm, &ips);
        let plan = plan(&local, &remote);
        let allows = |transport| local.config.transports.allows(transport);

        let allows_network = allows(Transport::Tcp) || allows(Transport::Udp);
        let tcp_paths = if allows_network { ips.len().max(1) } else { 1 };
        prop_assert_eq!(plan.candidates.len() + plan.refusals.len(), 1 + tcp_paths);
        prop_assert!(plan.refusals.iter().all(|refusal| !refusal.reason.is_empty() && refusal.roles.is_empty()));
        let shm_at = plan.candidates.iter().position(|candidate| candidate.path == Path::Shm);
        prop_assert_eq!(shm_at, (is_here && offers_shm && allows(Transport::Shm)).then_some(0));

        let is_own = |ip| local.interfaces.iter().any(|own| own.network.addr() == ip);
        let is_direct = |ip| local.devices.iter().any(|own| own.network.unwrap().contains(&ip));
        let (mut dialled, mut ranks) = (Vec::new(), Vec::new());
        for candidate in &plan.candidates {
            let Path::Tcp { to, .. } = candidate.path else { continue };
            prop_assert!(allows_network && local.ips().any(|ip| Some(ip) == candidate.resource.ip));
            prop_assert!(is_here || !(to.ip().is_loopback() || is_own(to.ip())));
            dialled.push(to.ip());
            ranks.push((!is_direct(to.ip()), candidate.resource.cost()));
        }
        prop_assert!(ranks.is_sorted());
        for &ip in remote.ips.iter().filter(|&&ip| allows_network && is_direct(ip) && !is_own(ip)) {
            prop_assert!(dialled.contains(&ip), "{ip} shares an allowed subnet");
        }

        let forecast = plan.forecast(&local);
        prop_assert_eq!(forecast.lanes.first().map(|lane| &*lane.remote), remotes(&plan).first().copied());
        prop_assert_eq!(forecast.lanes.len() + forecast.refusals.len(), 1 + tcp_paths);
    }
}

fn side(secret: &str, worker: u64, is_dialler: bool) -> Noise {
    Noise::new(SharedKey::from_secret(secret.as_bytes()), worker, is_dialler)
}

#[test]
fn a_request_opens_only_with_its_secret_and_for_its_worker() {
    let request = side("secret", 1, true).seal(&[]).unwrap();
    let opens = |secret, worker| side(secret, worker, false).open(&request).is_some();
    assert_eq!([opens("secret", 1), opens("Secret", 1), opens("secret", 2)], [true, false, false]);
}

#[test]
fn a_recorded_handshake_does_not_get_past_its_commit() {
    let (mut dialler, mut worker) = (side("secret", 1, true), side("secret", 1, false));
    let request = dialler.seal(&[]).unwrap();
    worker.open(&request).unwrap();
    assert_eq!(dialler.open(&worker.seal(b"card").unwrap()).unwrap(), b"card");
    let commit = dialler.seal(b"commit").unwrap();
    assert_eq!(worker.open(&commit).unwrap(), b"commit");

    let mut later = side("secret", 1, false);
    later.open(&request).unwrap();
    later.seal(b"card").unwrap();
    assert_eq!(later.open(&commit), None);
}
