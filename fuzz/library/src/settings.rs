//! Parsing of settings. The input is lines of `NAME=VALUE`, which go through the same code as environment
//! variables, and through the parser of files.

use std::path::Path;

use crate::{
    config::{ContextBuilder, Setting, files},
    error::{ErrorKind, Result},
};

const SECRET: &str = "LANEWIRE_SECRET";

fn read<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Vec<Setting>> {
    let defaults = ContextBuilder::default().ignore_environment();
    let builder = pairs.into_iter().fold(defaults, |builder, (name, value)| builder.set(name, value));
    Ok(builder.config()?.settings())
}

fn pairs(settings: &[Setting]) -> Vec<(&str, &str)> {
    settings.iter().map(|setting| (setting.name.as_str(), setting.value.as_str())).collect()
}

pub fn check(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match files::parse(Path::new("file"), &text) {
        Ok(settings) => assert!(settings.iter().all(|given| text.contains(&given.value))),
        Err(error) => assert!(error.to_string().starts_with("file:"), "{error}"),
    }
    match read(text.lines().filter_map(|line| line.split_once('='))) {
        Ok(settings) => {
            let shown = pairs(&settings);
            assert!(shown.contains(&(SECRET, "")) || shown.contains(&(SECRET, "(hidden)")));
            let again = read(shown.clone()).expect("what `lanewire info` shows can be set");
            assert_eq!(pairs(&again), shown);
        }
        Err(error) => {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(text.contains("LANEWIRE_") || text.contains("no setting"), "{text:?}");
            assert!(!text.contains(char::is_control), "{text:?}");
        }
    }
}

/// Each setting with its default, and with each of these spellings that it takes.
pub fn seeds() -> Vec<Vec<u8>> {
    const VALUES: &[&str] = &[
        "^udp,verbs",
        "\"shm tcp\"",
        "eth0;192.0.2.0/24,mlx5_0:1",
        "0x8010:limited",
        "16=full",
        "yes",
        "0xf",
        "auto",
        "1.5 GiB",
        "64_000k",
        "2min",
        "0.25 µs",
        "\u{feff}'7'",
    ];
    let mut seeds = vec![];
    for Setting { name, default, .. } in read([]).unwrap() {
        let taken = VALUES.iter().chain([&default]).filter(|value| read([(name.as_str(), **value)]).is_ok());
        seeds.extend(taken.map(|value| format!("{name}={value}").into_bytes()));
    }
    seeds
}
