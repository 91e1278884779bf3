//! What an earlier release has stored must open, whole. Samples are never changed, only added.

use std::time::Duration;

use lanewire::{Address, Context, ErrorKind, Filter, Key, Remote, Rights};

const FULL: &[u8] = include_bytes!("samples/address-1.bin");
const SHORT: &[u8; Address::SHORT_LEN] = include_bytes!("samples/address-1-short.bin");
const TEXT: &str = include_str!("samples/address-1.txt");
const BARE: &[u8] = include_bytes!("samples/address-1-bare.bin");
const KEY: &[u8; 8] = include_bytes!("samples/key-1.bin");
const KEY_NUMBER: &str = include_str!("samples/key-1.txt");

const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// The secret and the host identity show only when the address is packed again.
#[track_caller]
fn assert_holds(address: &Address, shown: &[&str]) {
    assert_eq!(address.worker_id(), 0x0123_4567_89ab_cdef);
    let (debug, packed) = (format!("{address:?}"), address.to_bytes());
    assert!(shown.iter().all(|field| debug.contains(field)), "{debug}");
    for hidden in [&b"a made-up secret"[..], b"host"] {
        assert!(packed.windows(hidden.len()).any(|part| part == hidden));
    }
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let error = Address::from_bytes(bytes).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn addresses_of_format_1_open_in_each_form() {
    let full = Address::from_bytes(FULL).unwrap();
    let ips = "ips: [127.0.0.1, ::1, 192.0.2.7, 2001:db8::7, 2001:db8:1::7, 198.51.100.7]";
    assert_holds(&full, &["shm: true", "port: 47011", ips]);
    assert_eq!(TEXT.parse::<Address>().unwrap(), full);

    let ips = "ips: [127.0.0.1, ::1, 192.0.2.7, 2001:db8::7, 198.51.100.7]";
    assert_holds(&Address::from_bytes(SHORT).unwrap(), &["shm: true", "port: 47011", ips]);
    assert_holds(&Address::from_bytes(BARE).unwrap(), &["shm: false", "port: 0", "ips: []"]);
}

#[test]
fn an_address_can_grow_by_flags_and_entries() {
    let (mut grown, flags, count) = (FULL.to_vec(), 29, 32);
    grown[flags] |= 0x80;
    grown[count] += 1;
    grown.splice(count + 1..count + 1, [7 << 5 | 2, 0xaa, 0xbb]);
    assert_eq!(Address::from_bytes(&grown).unwrap(), Address::from_bytes(FULL).unwrap());
}

#[test]
fn a_newer_address_is_told_from_what_is_no_address() {
    assert_refused(&[&[2], &FULL[1..]].concat(), "format 2, and this release reads up to 1");
    assert_refused(&[0; Address::SHORT_LEN], "never filled in");
    assert_refused(TEXT.as_bytes(), "text form");
}

#[test]
fn an_address_that_could_not_be_packed_again_is_refused() {
    let with = |count: u8| [&BARE[..32], &[count], &[3 << 5 | 16; 17].repeat(count.into())].concat();
    assert_eq!(Address::from_bytes(&with(58)).unwrap().to_bytes(), with(58));
    assert_refused(&with(59), "longer than 1,024 bytes");
}

#[test]
fn a_key_of_format_1_opens_as_bytes_and_as_a_number() {
    let mut worker =
        Context::builder().ignore_environment().transports("shm").build().unwrap().worker().unwrap();
    let (own, mut received) = (worker.connect(&worker.address()).unwrap(), [Key::default()]);
    worker.send(own, 0, KEY).unwrap();
    worker.recv(Filter::tag(0).timeout(STEP_TIMEOUT), &mut received).unwrap();
    assert_eq!(received, [Key::from_bits(KEY_NUMBER.trim().parse().unwrap())]);
    assert_eq!(received[0].to_bits(), u64::from_le_bytes(*KEY));
    assert_eq!(received[0].to_bits() >> 60, 1);
}

#[test]
fn a_key_of_another_format_is_carried_whole_and_reaches_nothing() {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    let (mut worker, region) = (context.worker().unwrap(), context.allocate(8).unwrap());
    let (own, bits) =
        (worker.connect(&worker.address()).unwrap(), region.key(.., Rights::ALL).unwrap().to_bits());
    let mut put = |bits| worker.put(&Remote::at(own, Key::from_bits(bits), 0).timeout(STEP_TIMEOUT), &[7u8]);
    put(bits).unwrap();

    let newer = bits + (1 << 60);
    assert_eq!(Key::from_bits(newer).to_bits(), newer);
    let error = put(newer).unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && error.to_string().contains("not one of its own"), "{error}");
}

#[test]
fn serde_gives_the_stored_forms() {
    use serde_test::{Configure, Readable, Token, assert_de_tokens_error, assert_tokens};

    let (address, key) = (Address::from_bytes(FULL).unwrap(), u64::from_le_bytes(*KEY));
    assert_tokens(&address.clone().readable(), &[Token::Str(TEXT.trim())]);
    assert_tokens(&address.compact(), &[Token::Bytes(FULL)]);
    assert_tokens(&Key::from_bits(key), &[Token::U64(key)]);
    let error = "lw:x".parse::<Address>().unwrap_err().to_string();
    assert_de_tokens_error::<Readable<Address>>(&[Token::Str("lw:x")], &error);
}
