//! Adds new processes to a group.
//!
//! The members gather their addresses, and the first sends them all to each new process. Old and new then make a group of that list.

use std::{sync::Arc, time::Duration};

use super::{
    ElementType, Group, MAX_ADDRESS_LEN, Made,
    ledger::mix,
    making::{Make, Maker, Then, start_maker, wait_until_made},
    padded_address,
    roster::Roster,
};
use crate::{
    api::{Request, Worker},
    error::{Error, ErrorKind, Result},
    memory::{bytes_of, bytes_of_mut},
    message::{Endpoint, Filter, Pattern},
    protocol::{Destination, Engine, MEETING_CHANNEL, OpId},
    wire::{
        address::Address,
        collective::{CollectiveKind, INVITATION_TAG, Invitation},
        decode, encode,
    },
};

type Meeting = Box<dyn Maker<Group>>;

impl Group {
    /// A collective that makes a group of all members and of the workers at these addresses, which get the ranks after theirs.
    /// Every member gives the same list, and each of those workers calls [`Group::join`].
    ///
    /// If one of them cannot be reached, it fails at every member, and this group stays usable.
    pub fn admit(&self, worker: &mut Worker, newcomers: &[Address]) -> Result<Self> {
        wait_until_made(worker, |worker| self.start_admit(worker, newcomers))
    }

    /// Starts an [`admit`](Self::admit). On success, the request holds the new group.
    pub fn start_admit(&self, worker: &mut Worker, newcomers: &[Address]) -> Request<Made<Self>> {
        let mut own = vec![newcomers.iter().map(Address::worker_id).fold(1, mix); 1 + MAX_ADDRESS_LEN / 8];
        bytes_of_mut(&mut own[1..]).copy_from_slice(&padded_address(worker.address()));
        let (old, newcomers) = (self.clone(), newcomers.to_vec());
        self.start_making(worker, |engine| {
            let gathering =
                self.begin_making(engine, CollectiveKind::Admit, ElementType::BYTES, |_, number| {
                    let make: Make<Meeting> =
                        Box::new(move |engine, all| old.invite(engine, number, all, newcomers));
                    Ok((own, make))
                });
            Ok(Box::new(Then::First(gathering?)))
        })
    }

    /// Each contribution is a digest of the newcomers, and a member's address.
    fn invite(
        &self,
        engine: &mut Engine,
        number: u64,
        contributions: &[&[u64]],
        newcomers: Vec<Address>,
    ) -> Result<Meeting> {
        if let Some(other) = contributions.iter().position(|words| words[0] != contributions[0][0]) {
            let ranks = self.members.name(&[0, other]);
            return Err(Error::invalid(format!("{ranks} give different addresses to admit")));
        }
        let members = contributions.iter().map(|words| Address::from_bytes(bytes_of(&words[1..])));
        let addresses = members.chain(newcomers.into_iter().map(Ok)).collect::<Result<_>>()?;
        let invitation = Invitation { group: mix(self.members.id, number + 1), addresses };
        let roster = Arc::new(Roster::of_addresses(&invitation.addresses, self.members.worker, false)?);
        if self.rank() == 0 {
            let bytes = encode(&invitation).into();
            for rank in self.size()..roster.size {
                let newcomer = roster.endpoint(engine, rank)?;
                engine.send_group_control(newcomer, (MEETING_CHANNEL, INVITATION_TAG), &bytes);
            }
            engine.pump_all();
        }
        Self::begin_meeting(engine, invitation.group, roster.clone(), 0..roster.size, self.timeout)
    }

    /// Waits until a group [admits](Self::admit) this worker, and gives the new group. Whoever has the worker's address can do so.
    ///
    /// The worker need not belong to a job. The timeout is only for this call.
    pub fn join(worker: &mut Worker, timeout: Option<Duration>) -> Result<Self> {
        wait_until_made(worker, |worker| Self::start_join(worker, timeout))
    }

    /// Starts a [`join`](Self::join). On success, the request holds the group.
    pub fn start_join(worker: &mut Worker, timeout: Option<Duration>) -> Request<Made<Self>> {
        start_maker(worker, timeout, |guard| {
            let pattern = Pattern {
                tag: INVITATION_TAG,
                mask: u64::MAX,
                source: Endpoint::ANY,
                channel: MEETING_CHANNEL,
            };
            let receive =
                guard.engine.start_receive(&Filter { pattern, timeout: None }, Destination::Allocate);
            Ok(Box::new(Then::First(Box::new(Invited::Waiting(receive)))))
        })
    }
}

enum Invited {
    Waiting(OpId),
    TimedOut(Duration),
}

impl Maker<Meeting> for Invited {
    fn advance(&mut self, engine: &mut Engine) -> Option<Result<Meeting>> {
        let op = match *self {
            Self::Waiting(op) => engine.is_done(op).then_some(op)?,
            Self::TimedOut(timeout) => {
                let text = format!("no group admitted this worker within {timeout:?}");
                return Some(Err(Error::new(ErrorKind::TimedOut, text)));
            }
        };
        let (_, bytes) = engine.core.ops.take_output(op);
        Some(engine.collect(op).and_then(|status| {
            let damaged =
                |why| Error::new(ErrorKind::Protocol, format!("a group's invitation is damaged: {why}"));
            let Invitation { group, addresses } =
                decode(&bytes).map_err(|fault| damaged(fault.0).with_peer(status.source))?;
            let roster = Roster::of_addresses(&addresses, engine.core.reactor.address().worker, false)?;
            Group::begin_meeting(engine, group, Arc::new(roster), 0..addresses.len(), None)
        }))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        if let Self::Waiting(op) = *self {
            visit(op);
        }
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        self.withdraw(engine);
        *self = Self::TimedOut(timeout);
        true
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        if let Self::Waiting(op) = *self {
            engine.abandon(op);
        }
    }
}
