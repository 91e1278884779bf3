//! Buffers: what may be sent, where its bytes lie, and the unchecked views through which the engine copies.
//!
//! # Who owns a buffer
//!
//! The engine knows a buffer only as a [`Span`], which has no lifetime. These rules keep every span valid.
//!
//! The code that starts an operation keeps its buffer alive and in place until the operation is done:
//!
//! 1. A blocking call borrows the buffer. It does not return, or unwind, while the operation is pending.
//! 2. A request owns the buffer, in a `StableBox`. If the request is dropped early, the box passes to the engine, which
//!    hands it to the worker's owner to drop once the operation has ended. If it is leaked, so is the buffer.
//! 3. The caller of a raw call promises the same. That promise ends as the process begins to exit, so the exit neither
//!    reads nor writes such a buffer.
//! 4. A region's memory lives as long as its `Backing`, which every key, part and plan on it keeps alive.
//!
//! The engine, in turn, lets go of the buffer before it ends the operation:
//!
//! 5. A link may keep the span of a long send, and an RDMA operation that of either side. The engine takes it back first,
//!    by `Link::stop_borrowing`, by `Rdma::abandon`, or by closing the link. In a single copy, the peer reads the sender's
//!    buffer and may write the receiver's. The engine recalls the offer, or closes the share, or closes the link.
//! 6. A send that completes before it has left goes on from a copy, which its `Outgoing` owns.
//! 7. A receive that is withdrawn in the middle of a message moves what has come to a buffer of the library's.
//! 8. A panic inside the engine stops the worker for good, and drops all that could reach a buffer.
//!
//! Memory that a peer can write, a ring or a span of the [kind](MemoryKind) `Region`, is never lent as a slice. A
//! worker touches a region for a peer only under the lock on the context's keys, and a peer writes through a mapping only
//! under a mark (`region/marks.rs`). A revocation waits for both, so nothing is written once it has returned `Ok`. For the
//! same reason, a link may not borrow a region that it reads for a peer.
//!
//! The processor never touches a span of the kind `Device`. Only `staging` and a copy through a mapping move its bytes. Each
//! waits for the device when it is dropped, so rules 1 to 8 hold for it too.

mod device;
mod element;
mod held;
mod layout;
mod lines;
mod narrow;
mod number;
mod payload;
mod piece;
mod racy;
mod receive_buffer;
mod reduction;
mod scalars;
mod source;
mod span;
mod staging;
mod view;

pub(crate) use device::{DeviceRecord, OnDevice};
pub use element::Element;
pub(crate) use element::{bytes_of, bytes_of_mut};
pub(crate) use held::Held;
pub use layout::Layout;
pub(crate) use layout::Shape;
pub(crate) use lines::{
    LINE, can_bypass_caches, copy_by_lines, copy_to_memory, longest_worth_taking, take_lines,
};
pub(crate) use number::{Arithmetic, with_number};
pub use number::{Number, NumberType, Operation};
pub use payload::Payload;
pub(crate) use piece::{Replaceable, copy_piece};
pub(crate) use racy::{prefetch, prefetch_to_write, racy_copy};
pub(crate) use receive_buffer::ReceiveBuffer;
pub use reduction::Reducible;
pub(crate) use reduction::{Operands, zip};
pub use scalars::{BFloat16, Bool, Complex, Float16};
pub(crate) use source::Source;
pub(crate) use span::{MemoryKind, Span, copy_within};
pub(crate) use staging::{Reader, queue_copies};
pub(crate) use view::{View, copy};
