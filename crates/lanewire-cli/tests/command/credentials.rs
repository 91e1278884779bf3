//! A credential on the command line does not come back in the message.

use lanewire::Context;

use crate::support::{LANEWIRE, SECRET, finish, program};

#[test]
fn no_argument_that_is_a_credential_is_repeated() {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    let address = context.worker().unwrap().address().to_string();
    for (credential, telling) in
        [(&*address, &address[16..30]), (SECRET, SECRET), ("LANEWIRE_SECRET=barley", "barley")]
    {
        for words in [
            "",
            "info",
            "ping",
            "ping --listen",
            "ping 127.0.0.1:1 --count",
            "bench",
            "bench --connect",
            "bench --transports",
            "run -n 1",
        ] {
            let words: Vec<_> = words.split_whitespace().collect();
            let ended = finish(program(LANEWIRE, &words).arg(credential).env("LANEWIRE_LOG", "trace"));
            assert!(ended.code != Some(0) && !ended.stderr.is_empty(), "{words:?}: {ended:#?}");
            assert!(
                !format!("{ended:?}").to_lowercase().contains(&telling.to_lowercase()),
                "{words:?}: {ended:#?}"
            );
        }
    }
}

#[test]
fn a_secret_from_a_file_is_hidden_too() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "secret = barleycorn").unwrap();
    let ended = finish(program(LANEWIRE, &["info", "barleycorn"]).env("LANEWIRE_USER_FILE", file.path()));
    assert!(!ended.fails_with("(hidden)").stderr.contains("barleycorn"));
}
