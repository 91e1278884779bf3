//! Who may talk to whom.

use lanewire::ErrorKind;

use crate::support::{Transport, watched};

between_workers!(members_of_one_key_talk_if_one_is_full, others_are_refused_with_both_keys_named);

fn members_of_one_key_talk_if_one_is_full(transport: Transport) {
    for keys in [["0x8010", "0x10"], ["0x10", "0x8010:limited"], ["16:limited", "0x10:full"]] {
        let [mut sender, mut receiver] = keys.map(|key| transport.worker_with(&[("partition", key)]));
        let to = sender.connect(&receiver.address()).unwrap();
        sender.send(to, 1, b"hello").unwrap();
        assert_eq!(&*receiver.recv_payload(1).unwrap().1, b"hello");
        transport.assert_used_by(&mut sender);
    }
}

fn others_are_refused_with_both_keys_named(transport: Transport) {
    for (keys, words) in [
        (["0x10:limited", "0x8010:limited"], "=0x0010:limited and the peer has 0x0010:limited; two limited"),
        (["0x10", "0x11"], "=0x0010:full and the peer has 0x0011:full; the keys differ"),
        (["", "0x10"], "=0x7fff:full and the peer has 0x0010:full"),
    ] {
        let [mut client, mut server] = keys.map(|key| transport.worker_with(&[("partition", key)]));
        let to = client.connect(&server.address()).unwrap();
        let listener = server.listen("127.0.0.1:0").unwrap().to_string();
        for error in [client.wait_connected(to).unwrap_err(), client.dial(&listener).unwrap_err()] {
            assert!(error.kind() == ErrorKind::Incompatible && error.to_string().contains(words), "{error}");
        }
        assert_eq!(server.stats().unwrap().lanes, []);
    }
}

#[test]
fn a_limited_member_reaches_itself() {
    watched(|| {
        let mut worker = Transport::OWN.worker_with(&[("partition", "0x10:limited")]);
        let own = worker.connect(&worker.address()).unwrap();
        worker.send(own, 1, b"hello").unwrap();
        assert_eq!(&*worker.recv_payload(1).unwrap().1, b"hello");
    });
}
