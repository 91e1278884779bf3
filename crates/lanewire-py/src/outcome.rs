//! The results of operations, before they are converted to Python objects.

use lanewire::{
    Call, Claim, Element, Endpoint, Group, Halo, Made, Payload, Reply, Request, Status, Torus, Worker,
};

use crate::{
    buffers::HeldBuffer,
    error::{CallError, Result},
};

/// How an operation ended.
pub struct Outcome {
    pub result: Result<Option<Status>>,
    pub output: Output,
}

/// What an operation returns beside its status.
pub enum Output {
    Nothing,
    HeldBuffer(HeldBuffer),
    Payload(Payload),
    Reply(Box<Reply>),
    Accepted(Endpoint),
    Dialled(Endpoint),
    Claim(Box<Claim>),
    Group(Group),
    Torus(Box<Torus>),
    Halo(Box<Halo<u8>>),
}

/// The buffer types of the library's requests.
pub trait IntoOutput: Sized + Send + 'static {
    fn into_output(self) -> Output;

    fn into_output_after_failure(self) -> Output {
        self.into_output()
    }
}

impl IntoOutput for () {
    fn into_output(self) -> Output {
        Output::Nothing
    }
}

impl IntoOutput for HeldBuffer {
    #[inline]
    fn into_output(self) -> Output {
        Output::HeldBuffer(self)
    }
}

/// A collective's input and output.
impl IntoOutput for (HeldBuffer, HeldBuffer) {
    fn into_output(self) -> Output {
        Output::HeldBuffer(self.1)
    }
}

impl IntoOutput for Payload {
    fn into_output(self) -> Output {
        Output::Payload(self)
    }
}

impl IntoOutput for Call<HeldBuffer> {
    fn into_output(self) -> Output {
        Output::Reply(Box::new(self.reply))
    }
}

impl<T: IntoOutput> IntoOutput for Made<T> {
    fn into_output(self) -> Output {
        self.into_inner().into_output()
    }

    fn into_output_after_failure(self) -> Output {
        Output::Nothing
    }
}

impl IntoOutput for Group {
    fn into_output(self) -> Output {
        Output::Group(self)
    }
}

impl IntoOutput for Torus {
    fn into_output(self) -> Output {
        Output::Torus(Box::new(self))
    }
}

impl IntoOutput for Halo<u8> {
    fn into_output(self) -> Output {
        Output::Halo(Box::new(self))
    }
}

/// A compare-and-swap's old and new value.
impl<T: Element + Into<u64>> IntoOutput for [T; 2] {
    fn into_output(self) -> Output {
        let (bytes, size) = (self[0].into().to_ne_bytes(), size_of::<T>());
        Output::HeldBuffer(HeldBuffer::number(if cfg!(target_endian = "little") {
            &bytes[..size]
        } else {
            &bytes[8 - size..]
        }))
    }
}

impl Outcome {
    /// The request must have ended, or this waits for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of<B: IntoOutput>(worker: &mut Worker, request: Request<B>) -> Self {
        match worker.wait(request) {
            Ok((status, buffer)) => Self { result: Ok(Some(status)), output: buffer.into_output() },
            Err(failed) => {
                Self { result: Err(failed.error.into()), output: failed.buffer.into_output_after_failure() }
            }
        }
    }

    pub fn failed(error: CallError) -> Self {
        Self { result: Err(error), output: Output::Nothing }
    }
}
