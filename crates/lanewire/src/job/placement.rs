//! Finds out which members of a group share a host, and gives those of each host memory that they all map.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use super::{
    ElementType,
    combine::Nothing,
    executor::{Buffers, Executor, Workspace},
    group::Members,
    ledger::CollectiveId,
    script::Hosts,
};
use crate::{
    error::Result,
    os,
    protocol::Engine,
    region::{Directory, Key},
    wire::collective::MAX_STAGES,
};

/// The bytes of one member's slot in one stage. A few of them fit the cache of one core.
pub const SLOT: usize = 128 << 10;

/// A group's hosts, where a member that could not map its host's memory counts as a host of its own.
pub struct Placement {
    pub hosts: Hosts,
    /// By stage.
    pub workspaces: Box<[Workspace; MAX_STAGES]>,
}

#[derive(Clone, Copy)]
enum Phase {
    /// All gather each member's host and a key.
    Naming,
    /// The members of each host connect to its first.
    Connecting,
    /// That one has passed its memory to them, and says so.
    Passing,
    /// All gather the key of the memory that each member has mapped.
    Confirming,
}

/// Runs within the group's first long collective, under the same identity.
pub struct Discovery {
    phase: Phase,
    executor: Executor<Nothing, u64>,
    pub workspace: Workspace,
    /// A word for each member, and then this member's own. The executor points into it.
    words: Vec<u64>,
    hosts: Option<Hosts>,
    memory: Option<Arc<Directory>>,
}

impl Discovery {
    pub fn new(members: &Members, engine: &mut Engine, id: CollectiveId, element: ElementType) -> Self {
        let address = engine.core.reactor.address();
        // Without shm, the name is most likely no other member's. No other group of this worker has the same channel.
        let host = if address.offers_shm { address.host } else { address.worker as u32 };
        let mut words = vec![u64::from(host) << 32 | u64::from(members.channel); members.size + 1];
        let start = words.as_mut_ptr();
        // SAFETY: the vector has that many words and stays in place, and it is used only between scripts. The executor keeps no
        // reference.
        let executor = unsafe {
            let input = std::slice::from_raw_parts(start.add(members.size), 1);
            let buffers = Buffers { input, output: ptr::slice_from_raw_parts_mut(start, members.size) };
            Executor::new(CollectiveId { proves_agreement: false, ..id }, element, Nothing, buffers)
        };
        let mut discovery = Self {
            phase: Phase::Naming,
            executor,
            workspace: Workspace::default(),
            words,
            hosts: None,
            memory: None,
        };
        discovery.enter(Phase::Naming, members);
        discovery
    }

    pub fn step(&self) -> usize {
        (self.phase as usize) << 24 | self.workspace.step()
    }

    fn enter(&mut self, phase: Phase, members: &Members) {
        let mut writer = self.workspace.script.rewrite(members.rank, members.size);
        match (phase, &self.hosts) {
            (Phase::Connecting, Some(hosts)) => writer.signal_in_host(hosts, true),
            (Phase::Passing, Some(hosts)) => writer.signal_in_host(hosts, false),
            _ => writer.allgather(|rank| rank * size_of::<u64>()),
        }
        self.workspace.rewind(self.executor.id.tag);
        self.phase = phase;
    }

    pub fn advance(&mut self, members: &Members, engine: &mut Engine) -> Result<Option<Placement>> {
        while self.executor.run(&mut self.workspace, members, engine, false, None)? {
            let hosts = self.hosts.get_or_insert_with(|| {
                Hosts::new(self.words[..members.size].iter().map(|word| word >> 32), members.rank)
            });
            let local = hosts.members_of(hosts.own);
            let (first, len) = (local[0] as usize, MAX_STAGES * local.len() * SLOT);
            let key = Key::from_bits(self.words[first]);
            let next = match self.phase {
                Phase::Naming => Phase::Connecting,
                Phase::Connecting => {
                    if first == members.rank && local.len() > 1 {
                        self.memory = share(members, engine, &local[1..], key, len)?;
                    }
                    Phase::Passing
                }
                Phase::Passing => {
                    if first != members.rank {
                        let from = members.route(engine, first)?.0;
                        self.memory = engine.take_memory(from, key).filter(|memory| memory.data_len() == len);
                    }
                    // Members that have the same memory name the same rank.
                    let name = if self.memory.is_some() { first } else { members.rank };
                    // SAFETY: it is the last word, and no script is running.
                    unsafe { self.words.as_mut_ptr().add(members.size).write(name as u64) };
                    Phase::Confirming
                }
                Phase::Confirming => {
                    let workspace = |stage| {
                        Workspace::with_shared(
                            self.memory.clone().map(|memory| (memory, stage * len / MAX_STAGES)),
                        )
                    };
                    let hosts = Hosts::new(self.words[..members.size].iter().copied(), members.rank);
                    return Ok(Some(Placement {
                        hosts,
                        workspaces: Box::new(std::array::from_fn(workspace)),
                    }));
                }
            };
            self.enter(next, members);
        }
        Ok(None)
    }
}

/// Makes a host's memory, and passes it to the other members there. It is no region, whose pages go when its owner drops it:
/// the others may still be reading the last collective's result.
fn share(
    members: &Members,
    engine: &mut Engine,
    others: &[u32],
    key: Key,
    len: usize,
) -> Result<Option<Arc<Directory>>> {
    let made = Directory::create(len);
    let Ok((memory, file)) = made
        .inspect_err(|cause| os::log!(info, "a group does without shared memory: {}", os::describe(cause)))
    else {
        return Ok(None);
    };
    memory.list(key);
    for &rank in others {
        let to = members.route(engine, rank as usize)?.0;
        engine.offer_memory(to, &file);
    }
    Ok(Some(Arc::new(memory)))
}
