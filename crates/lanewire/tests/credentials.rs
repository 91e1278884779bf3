//! An address, a key or a secret that is given in the wrong place does not come back in the error.

use lanewire::{
    Active, Address, Context, ContextBuilder, Envelope, Error, ErrorKind, Region, Rights, Worker, redact,
};

const SECRET: &str = "Open/Sesame+42";

fn settings() -> ContextBuilder {
    Context::builder().ignore_environment().devices("lo").secret(SECRET)
}

/// Each credential as users may hold it, and the part of that which must not be repeated.
fn credentials(worker: &Worker, region: &Region) -> Vec<(String, String)> {
    let (address, key) = (worker.address().to_string(), region.key(.., Rights::ALL).unwrap().to_bits());
    // These letters lie within the address's secret.
    let telling = &address[16..30];
    let forms = [address.clone(), format!(" {address}\n"), address[3..].into(), address[..40].into()];
    let mut all: Vec<_> = forms.map(|form| (form, telling.into())).into();
    all.push((key.to_string(), key.to_string()));
    all.push(("lo LANEWIRE_SECRET='another one'".into(), "another".into()));
    all
}

#[track_caller]
fn assert_hidden(error: &Error, telling: &str) {
    let plain = |text: &str| text.to_lowercase().replace('-', "_");
    assert!(!plain(&format!("{error} {error:?}")).contains(&plain(telling)), "{error}");
}

#[test]
fn dialling_listening_and_parsing_repeat_no_credential() {
    let mut worker = settings().build().unwrap().worker().unwrap();
    let region = worker.context().allocate(8).unwrap();
    let mut texts = credentials(&worker, &region);
    texts.extend(texts.clone().into_iter().map(|(text, telling)| (format!("{}:7000", text.trim()), telling)));
    let bytes = format!("{:?}", worker.address().to_bytes());
    texts.extend([(SECRET.into(), SECRET.into()), (bytes.clone(), bytes[40..60].into())]);
    for (text, telling) in texts {
        for error in [worker.dial(&text).unwrap_err(), worker.listen(&text).unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains("HOST:PORT"),
                "{error}"
            );
            assert_hidden(&error, &telling);
        }
        assert_hidden(&format!("{text}!").parse::<Address>().unwrap_err(), &telling);
        assert_hidden(&Address::from_bytes(text.as_bytes()).unwrap_err(), &telling);
    }
    for place in ["127.0.0.1", "[::1]", "127.0.0.1:70000", "7000"] {
        assert!(worker.dial(place).unwrap_err().to_string().contains(place), "{place}");
    }
}

#[test]
fn a_wrong_setting_repeats_no_credential() {
    let context = settings().build().unwrap();
    let mut texts = credentials(&context.worker().unwrap(), &context.allocate(8).unwrap());
    texts.push((SECRET.into(), SECRET.into()));
    for (text, telling) in texts {
        assert_hidden(&settings().set(&text, "1").build().unwrap_err(), &telling);
        for name in ["transports", "devices", "partition", "encrypt", "gid_index"] {
            let error = settings().set(name, &text).build().unwrap_err();
            assert!(error.to_string().contains(&name.to_uppercase()), "{error}");
            assert_hidden(&error, &telling);
        }
    }
}

#[test]
fn a_key_in_place_of_an_offset_is_not_repeated() {
    let region = settings().build().unwrap().allocate(8).unwrap();
    let key = region.key(.., Rights::ALL).unwrap().to_bits();
    assert_hidden(&region.read(key as usize, &mut [0u8]).unwrap_err(), &key.to_string());
}

#[test]
fn a_key_in_a_messages_words_is_not_shown() {
    let (timeout, mut worker) =
        (std::time::Duration::from_secs(60), settings().build().unwrap().worker().unwrap());
    let (region, own) = (worker.context().allocate(8).unwrap(), worker.connect(&worker.address()).unwrap());
    let args = [4321, region.key(.., Rights::ALL).unwrap().to_bits()];
    let (envelope, active) =
        (Envelope::tag(4321).data(args[1]), Active::handler(1).args(&args).timeout(timeout));
    worker.on_message(1, |call| call.reply(call.args(), b"").unwrap());
    worker.send(own, envelope, b"").unwrap();
    let status = worker.recv_payload(lanewire::Filter::any().timeout(timeout)).unwrap().0;
    let reply = worker.call(own, active, b"").unwrap();
    for shown in [format!("{envelope:?}"), format!("{status:?}"), format!("{active:?}"), format!("{reply:?}")]
    {
        assert!(shown.contains("4321") && !shown.contains(&args[1].to_string()), "{shown}");
    }
}

#[test]
fn redacting_keeps_all_else() {
    for text in ["", "é lw:7000, node-lw:65535 and [fd00::1]:7", "set LANEWIRE_SECRET to 1152921504606846976"]
    {
        assert_eq!(redact(text), text);
    }
    assert_eq!(
        redact("cannot start `LANEWIRE_SECRET=a `b` c`: why\nmore"),
        "cannot start `LANEWIRE_SECRET=(hidden)`: why\nmore"
    );
    assert_eq!(redact("--secret=a b\nmore"), "--secret=(hidden)\nmore");
}
