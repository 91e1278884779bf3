//! Prints why a peer is lost or cannot be reached, as MPI shows only an error's code.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
};

use lanewire::{Endpoint, Error, ErrorKind};

/// Prints each peer's cause once, whether an operation or the worker's callback learns of it first.
#[derive(Clone, Default)]
pub struct LossPrinter(Arc<Mutex<HashSet<Endpoint>>>);

impl LossPrinter {
    /// Ignores an error that concerns only one operation.
    #[cold]
    pub fn print(&self, error: &Error) {
        use ErrorKind::{Incompatible, PeerLost, Protocol, Unreachable};
        let peer =
            error.peer().filter(|_| matches!(error.kind(), Unreachable | Incompatible | PeerLost | Protocol));
        if peer.is_some_and(|peer| self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(peer)) {
            crate::print(error);
        }
    }
}
