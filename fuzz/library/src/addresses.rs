//! Addresses, as bytes and as text.

use crate::wire::address::Address;

pub fn check(bytes: &[u8]) {
    for outcome in [Address::from_bytes(bytes), String::from_utf8_lossy(bytes).parse()] {
        match outcome {
            Ok(address) => survives_each_form(address),
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
}

fn survives_each_form(address: Address) {
    assert_ne!(address.worker_id(), 0);
    assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
    assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    assert_eq!(format!("{address:?}"), format!("{:?}", Address { secret: [0; 16], ..address.clone() }));

    let short = Address::from_bytes(&address.to_short()).unwrap();
    let mut all = address.ips.iter();
    assert_eq!(short.ips.first(), address.ips.first());
    assert!(short.ips.iter().all(|ip| all.any(|other| other == ip)), "the short form keeps the order");
    assert_eq!(Address { ips: address.ips.clone(), ..short }, address);
}

pub(crate) fn example() -> Address {
    let ips = ["127.0.0.1", "::1", "192.0.2.7", "2001:db8::7", "2001:db8:1::7", "198.51.100.7"];
    Address {
        worker: 0x0123_4567_89ab_cdef,
        secret: *b"a made-up secret",
        host: u32::from_le_bytes(*b"host"),
        offers_shm: true,
        port: 47_011,
        ips: ips.map(|ip| ip.parse().unwrap()).into(),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let bare = Address { ips: vec![], port: 0, offers_shm: false, ..example() };
    let crowded = Address { ips: example().ips.repeat(40), ..example() };
    let forms =
        |address: Address| [address.to_bytes(), address.to_short().into(), address.to_string().into()];
    [example(), bare, crowded].into_iter().flat_map(forms).collect()
}
