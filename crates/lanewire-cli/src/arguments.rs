//! Arguments that several commands take: sizes, and the port to listen on.

use anyhow::{Context, Result, ensure};
use lanewire::Worker;

use crate::output::{self, note};

pub fn parse_size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    Ok(bytes.ok().context("expected a size, such as 8, 64K or 1MiB")?.try_into()?)
}

/// Refuses buffers that would take this much room, of which a peer on this host needs as much.
pub fn check_room(in_all: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let limit = host.totalram as usize * host.mem_unit as usize / 2;
    let (wanted, half) = (output::size(in_all), output::size(limit >> 20 << 20));
    ensure!(
        in_all <= limit,
        "the buffers would take {wanted}, which is over half of this host's memory ({half})"
    );
    Ok(())
}

/// A buffer whose pages all exist. `in_all` is the room that it and its like will take.
pub fn buffer(size: usize, in_all: usize) -> Result<Vec<u8>> {
    check_room(in_all)?;
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(size)
        .with_context(|| format!("cannot allocate {} of buffers", output::size(in_all)))?;
    buffer.resize(size, 1);
    Ok(buffer)
}

/// Opens `[ADDR:]PORT`, and tells the user which port that gave.
pub fn listen(worker: &mut Worker, place: &str) -> Result<()> {
    let has_ipv6 =
        worker.context().resources().iter().any(|resource| resource.ip.is_some_and(|ip| ip.is_ipv6()));
    let address = worker.listen(&with_host(place, has_ipv6))?;
    note(format_args!("listening on {address}"));
    Ok(())
}

fn with_host(place: &str, has_ipv6: bool) -> String {
    let port = place.trim().trim_start_matches(':');
    match port.bytes().all(|byte| byte.is_ascii_digit()) {
        true if has_ipv6 => format!("[::]:{port}"),
        true => format!("0.0.0.0:{port}"),
        false => place.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        let sizes = [("0", 0), ("8", 8), ("8B", 8), ("64K", 65536), (" 64 kb ", 65536), ("1.5MiB", 3 << 19)];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text:?}");
        }
        for text in ["", "K", "-1", "8X", "99999999999G"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_bare_port_stands_for_every_address() {
        assert_eq!(with_host("7000", true), "[::]:7000");
        assert_eq!(with_host(" :7000", false), "0.0.0.0:7000");
        assert_eq!(with_host("[::1]:7000", false), "[::1]:7000");
    }
}
