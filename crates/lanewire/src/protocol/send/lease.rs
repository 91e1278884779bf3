//! The keys on which an access depends while its target serves it over several turns.

use std::sync::Arc;

use crate::{
    region::{Key, KeyTable},
    wire::access::TargetLayout,
};

pub struct Lease {
    key: Key,
    shape: Option<Arc<TargetLayout>>,
    epoch: u64,
    /// Its clones count the leases.
    _token: Arc<()>,
}

impl Lease {
    pub fn new(key: Key, shape: Option<Arc<TargetLayout>>, table: &KeyTable, token: Arc<()>) -> Self {
        Self { key, shape, epoch: table.epoch, _token: token }
    }

    /// Whether its memory may be touched, for as long as the table stays locked.
    pub fn is_valid(&mut self, table: &KeyTable) -> bool {
        let is_valid = self.epoch == table.epoch
            || match &self.shape {
                Some(shape) => shape.parts.iter().all(|&(key, _)| table.is_valid(Key::from_bits(key))),
                None => table.is_valid(self.key),
            };
        if is_valid {
            self.epoch = table.epoch;
        }
        is_valid
    }
}
