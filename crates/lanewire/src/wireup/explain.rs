//! The record of wireup's choices and refusals.

use std::fmt;

use crate::redaction::impl_format;

/// What a lane is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Small messages and control frames.
    Message,
    /// The chunks of large payloads.
    Bulk,
    /// Puts and gets.
    Rma,
    /// Atomic operations.
    Atomic,
    /// The handshake.
    Wireup,
}

impl Role {
    pub(crate) const ALL: [Self; 5] = [Self::Message, Self::Bulk, Self::Rma, Self::Atomic, Self::Wireup];

    /// The best verbs lane carries the frames, and all of them share the RDMA reads and writes.
    pub(crate) fn of_verbs(is_best: bool) -> Vec<Self> {
        if is_best {
            vec![Self::Message, Self::Bulk, Self::Rma, Self::Atomic]
        } else {
            vec![Self::Bulk, Self::Rma]
        }
    }
}

impl_format!(Display for Role, |self| "{}", format!("{self:?}").to_lowercase());

/// One path to a peer, and why it was or was not taken.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The local resource, such as `tcp/eth0`, or just the transport where no device fits.
    pub local: String,
    /// The other end.
    pub remote: String,
    /// The roles that the path won. A refused path has none.
    pub roles: Vec<Role>,
    /// Whether what the lane carries is encrypted and authenticated. Before wireup has ended, this follows from this
    /// side's setting alone. It is false for a path that is no lane.
    pub is_encrypted: bool,
    /// The reason, in words.
    pub reason: String,
}

impl Choice {
    pub(crate) fn refusal(local: &str, remote: impl ToString, reason: impl Into<String>) -> Self {
        Self {
            local: local.into(),
            remote: remote.to_string(),
            roles: Vec::new(),
            is_encrypted: false,
            reason: reason.into(),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} -> {}", self.local, self.remote)?;
        if !self.roles.is_empty() {
            write!(out, " [{}]", self.roles.iter().map(Role::to_string).collect::<Vec<_>>().join(", "))?;
            out.write_str(if self.is_encrypted { ", encrypted" } else { ", not encrypted" })?;
        }
        write!(out, ": {}", self.reason)
    }
}

/// The lanes to a peer, the paths that were refused, and the size thresholds that follow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The peer, in words.
    pub peer: String,
    /// The lanes in use. Before wireup has ended, those that will be tried first.
    pub lanes: Vec<Choice>,
    /// The paths that were not taken.
    pub refusals: Vec<Choice>,
    /// The longest tagged payload that rides with its header.
    pub inline_limit: usize,
    /// The longest message that is sent before its receive is posted. Longer ones go by rendezvous.
    pub eager_limit: usize,
    /// How the last long payload in a GPU's memory travelled, and why no quicker way was taken. `None` if there was none.
    pub device_memory: Option<String>,
}

impl Explanation {
    /// Puts the verbs lanes first, and leaves the other lanes only the wireup role.
    pub(crate) fn put_verbs_first(&mut self, verbs: Vec<Choice>, may_tcp_carry: bool) {
        let reason = match may_tcp_carry {
            true => "it tells whether the peer lives, and stands by in case verbs fails",
            false => "it stays open to tell whether the peer lives",
        };
        for lane in &mut self.lanes {
            let device = lane.local.split_once('/').map_or("", |(_, device)| device);
            *lane = Choice {
                roles: vec![Role::Wireup],
                is_encrypted: lane.is_encrypted,
                ..Choice::refusal(&format!("tcp/{device}"), &lane.remote, reason)
            };
        }
        self.lanes.dedup();
        self.lanes.splice(..0, verbs);
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.peer)?;
        self.lanes.iter().try_for_each(|lane| write!(out, "\n  lane     {lane}"))?;
        self.refusals.iter().try_for_each(|refusal| write!(out, "\n  refused  {refusal}"))?;
        if self.lanes.is_empty() {
            return Ok(());
        }
        let (inline, eager) = (self.inline_limit, self.eager_limit);
        write!(out, "\n  sizes    inline up to {inline} B, eager up to {eager} B, then rendezvous")?;
        self.device_memory.iter().try_for_each(|way| write!(out, "\n  device   {way}"))
    }
}
