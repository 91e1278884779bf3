//! What operations end with, before it is turned into Python's objects.

use lanewire::{
    Call, Claim, Element, Endpoint, Group, Halo, Made, Payload, Reply, Request, Status, Torus, Worker,
};

use crate::{
    buffers::Lease,
    fault::{Fault, Result},
};

/// How an operation ended.
pub struct Outcome {
    pub result: Result<Option<Status>>,
    pub cargo: Cargo,
}

/// What an operation hands back.
pub enum Cargo {
    Nothing,
    Lease(Lease),
    Payload(Payload),
    Reply(Box<Reply>),
    Client(Endpoint),
    Server(Endpoint),
    Claim(Box<Claim>),
    Group(Group),
    Torus(Box<Torus>),
    Halo(Box<Halo<u8>>),
}

/// What a request of the library can own.
pub trait Load: Sized + Send + 'static {
    fn into_cargo(self) -> Cargo;

    fn into_cargo_of_failure(self) -> Cargo {
        self.into_cargo()
    }
}

impl Load for () {
    fn into_cargo(self) -> Cargo {
        Cargo::Nothing
    }
}

impl Load for Lease {
    #[inline]
    fn into_cargo(self) -> Cargo {
        Cargo::Lease(self)
    }
}

/// A collective's input and output.
impl Load for (Lease, Lease) {
    fn into_cargo(self) -> Cargo {
        Cargo::Lease(self.1)
    }
}

impl Load for Payload {
    fn into_cargo(self) -> Cargo {
        Cargo::Payload(self)
    }
}

impl Load for Call<Lease> {
    fn into_cargo(self) -> Cargo {
        Cargo::Reply(Box::new(self.reply))
    }
}

impl<T: Load> Load for Made<T> {
    fn into_cargo(self) -> Cargo {
        self.into_inner().into_cargo()
    }

    fn into_cargo_of_failure(self) -> Cargo {
        Cargo::Nothing
    }
}

impl Load for Group {
    fn into_cargo(self) -> Cargo {
        Cargo::Group(self)
    }
}

impl Load for Torus {
    fn into_cargo(self) -> Cargo {
        Cargo::Torus(Box::new(self))
    }
}

impl Load for Halo<u8> {
    fn into_cargo(self) -> Cargo {
        Cargo::Halo(Box::new(self))
    }
}

/// A compare-and-swap's old and new value.
impl<T: Element + Into<u64>> Load for [T; 2] {
    fn into_cargo(self) -> Cargo {
        let (bytes, size) = (self[0].into().to_ne_bytes(), size_of::<T>());
        Cargo::Lease(Lease::number(if cfg!(target_endian = "little") {
            &bytes[..size]
        } else {
            &bytes[8 - size..]
        }))
    }
}

impl Outcome {
    /// The request must have ended, or this waits for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of<B: Load>(worker: &mut Worker, request: Request<B>) -> Self {
        match worker.wait(request) {
            Ok((status, load)) => Self { result: Ok(Some(status)), cargo: load.into_cargo() },
            Err(failed) => {
                Self { result: Err(failed.error.into()), cargo: failed.buffer.into_cargo_of_failure() }
            }
        }
    }

    pub fn failed(fault: Fault) -> Self {
        Self { result: Err(fault), cargo: Cargo::Nothing }
    }
}
