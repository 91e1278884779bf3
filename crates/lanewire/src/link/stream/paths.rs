//! The paths that the dialler of a stream keeps connected, and when it dials each. It does no I/O but for looking up routes.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use crate::{
    os::{self, host::route_to},
    transport::stream::MAX_RAILS,
    wire::{
        address::Address,
        handshake::{DeviceOffer, PeerInfo},
    },
    wireup::{Candidate, LocalResources, Path, select_host, select_rails},
};

/// A path that has worked is dialled this often. One that never has is dialled less and less, up to the longest pause.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A link-local address does not say which device leads to it. A guess is given up after this many dials, which outlast the
/// second or two in which a new address is not ready.
const GUESSES: u8 = 3;
const MAX_PATHS: usize = 2 * MAX_RAILS;

pub struct Paths {
    pub address: Address,
    /// Where the session's first connection led.
    first: SocketAddr,
    /// Empty while the first is the only path. Paths are never removed, as dials name them by their index.
    kept: Vec<KeptPath>,
}

struct KeptPath {
    candidate: Candidate,
    /// `None` while it is being dialled.
    dial_at: Option<Instant>,
    pause: Duration,
    /// For a link-local path that has never worked.
    guesses_left: Option<u8>,
}

impl KeptPath {
    fn new(candidate: Candidate, has_worked: bool) -> Self {
        let guesses_left = (candidate.is_link_local() && !has_worked).then_some(GUESSES);
        let pause = if has_worked { Duration::ZERO } else { PAUSE };
        Self { candidate, dial_at: Some(os::now()), pause, guesses_left }
    }

    /// The local device, and the remote address.
    fn ends(&self) -> Option<(&str, IpAddr)> {
        Some((&self.candidate.resource.device, self.candidate.remote_ip()?))
    }

    /// Whether a connection or a dial between these ends makes dialling this path pointless.
    fn yields_to(&self, (device, ip): (&str, IpAddr)) -> bool {
        self.ends().is_some_and(|own| own.1 == ip || (own.0 == device && self.guesses_left.is_some()))
    }
}

impl Paths {
    /// `None` within one host, where all paths go through loopback.
    pub fn new(first: &Candidate, info: &PeerInfo, local: &LocalResources) -> Option<Self> {
        let Path::Tcp { to, .. } = first.path else { return None };
        let mut paths = (!local.is_own(to.ip())).then(|| Self {
            address: info.address.clone(),
            first: to,
            kept: Vec::new(),
        })?;
        paths.kept.push(KeptPath::new(first.clone(), true));
        paths.extend(&info.offers(), local);
        Some(paths)
    }

    /// Adds the paths to a peer with these devices, and guesses anew.
    pub fn extend(&mut self, offers: &[DeviceOffer], local: &LocalResources) {
        if self.kept.is_empty() {
            let first = select_host(local, &[self.first], route_to).candidates.into_iter().next();
            self.kept.extend(first.map(|first| KeptPath::new(first, true)));
        }
        for path in &mut self.kept {
            path.guesses_left = path.guesses_left.map(|_| GUESSES);
        }
        let rails: Vec<_> = self.candidates().cloned().collect();
        // A path from an address that has yet to be listed waits for that, as its device is not known.
        let listed_route = |ip| {
            route_to(ip).and_then(|from| {
                local.is_own(from).then_some(from).ok_or(io::ErrorKind::AddrNotAvailable.into())
            })
        };
        for candidate in select_rails(local, &rails, offers, listed_route) {
            if self.kept.len() < MAX_PATHS
                && self.kept.iter().all(|path| path.candidate.path != candidate.path)
            {
                self.kept.push(KeptPath::new(candidate, false));
            }
        }
        if self.kept.len() == 1 {
            self.kept.clear();
        }
        self.kept.shrink_to_fit();
    }

    /// All but the guesses.
    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.kept.iter().filter(|path| path.guesses_left.is_none()).map(|path| &path.candidate)
    }

    /// The paths to dial now, with their indexes, and when the next is due. `connected` has the ends of the rails that are up.
    pub fn take_due<'a>(
        &mut self,
        now: Instant,
        connected: impl Iterator<Item = (&'a str, IpAddr)> + Clone,
    ) -> (Vec<(usize, Candidate)>, Option<Instant>) {
        let mut waiting: Vec<_> =
            self.kept.iter().zip(0..).filter_map(|(path, index)| Some((path.dial_at?, index))).collect();
        // Guesses that share an end take turns, the one that has waited longest first.
        waiting.sort_unstable();
        let mut due = Vec::new();
        for (at, index) in waiting {
            let path: &KeptPath = &self.kept[index];
            let mut dialling =
                self.kept.iter().filter(|other| other.dial_at.is_none()).filter_map(KeptPath::ends);
            let must_wait =
                path.guesses_left.is_some_and(|left| left == 0 || dialling.any(|ends| path.yields_to(ends)));
            if must_wait || connected.clone().any(|ends| path.yields_to(ends)) {
                continue;
            }
            if at > now {
                return (due, Some(at));
            }
            due.push((index, path.candidate.clone()));
            self.kept[index].dial_at = None;
        }
        (due, None)
    }

    /// A dial has ended, whether or not it has failed.
    pub fn on_dialled(&mut self, index: usize) {
        let Some(path) = self.kept.get_mut(index) else { return };
        (path.dial_at, path.pause) =
            (Some(os::now() + PAUSE.max(path.pause)), LONGEST_PAUSE.min(path.pause * 2));
        if let Some(left) = &mut path.guesses_left {
            (*left, path.pause) = (left.saturating_sub(1), PAUSE);
        }
    }

    pub fn on_connected(&mut self, candidate: &Candidate) {
        for path in self.kept.iter_mut().filter(|path| path.candidate.remote_ip() == candidate.remote_ip()) {
            if path.guesses_left.is_none() || path.candidate.resource.device == candidate.resource.device {
                (path.pause, path.guesses_left) = (Duration::ZERO, None);
            }
        }
    }

    /// For when the dials that were under way have been stopped.
    pub fn forget_dials(&mut self) {
        for path in &mut self.kept {
            path.dial_at.get_or_insert_with(os::now);
        }
    }
}
