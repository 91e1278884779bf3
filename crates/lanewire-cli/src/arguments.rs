//! Arguments that several commands take: sizes, and the port to listen on.

use anyhow::{Context, Result, ensure};
use lanewire::Worker;

use crate::output::{self, note};

pub fn parse_size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    Ok(bytes.ok().context("expected a size, such as 8, 64K or 1MiB")?.try_into()?)
}

/// Refuses a total buffer size above half of this host's memory, since a peer on the same host needs as much.
pub fn check_total_size(total_size: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let limit = host.totalram as usize * host.mem_unit as usize / 2;
    let (wanted, half) = (output::size(total_size), output::size(limit >> 20 << 20));
    ensure!(
        total_size <= limit,
        "the buffers would take {wanted}, which is over half of this host's memory ({half})"
    );
    Ok(())
}

/// Allocates a buffer and touches every page. `total_size` is the size of all the buffers that the caller
/// needs.
pub fn buffer(size: usize, total_size: usize) -> Result<Vec<u8>> {
    check_total_size(total_size)?;
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(size)
        .with_context(|| format!("cannot allocate {} of buffers", output::size(total_size)))?;
    buffer.resize(size, 1);
    Ok(buffer)
}

/// Listens on `[ADDR:]PORT`, and prints the address that was bound.
pub fn listen(worker: &mut Worker, host_port: &str) -> Result<()> {
    let has_ipv6 =
        worker.context().resources().iter().any(|resource| resource.ip.is_some_and(|ip| ip.is_ipv6()));
    let address = worker.listen(&with_host(host_port, has_ipv6))?;
    note(format_args!("listening on {address}"));
    Ok(())
}

fn with_host(host_port: &str, has_ipv6: bool) -> String {
    let port = host_port.trim().trim_start_matches(':');
    match port.bytes().all(|byte| byte.is_ascii_digit()) {
        true if has_ipv6 => format!("[::]:{port}"),
        true => format!("0.0.0.0:{port}"),
        false => host_port.into(),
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
