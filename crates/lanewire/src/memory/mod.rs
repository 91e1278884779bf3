//! Buffers: what may be sent, where its bytes lie, and the unchecked views through which the engine copies.

mod element;
mod held;
mod layout;
mod lines;
mod narrow;
mod number;
mod payload;
mod racy;
mod receive_buffer;
mod source;
mod span;
mod view;

pub use element::Element;
pub(crate) use element::{bytes_of, bytes_of_mut};
pub(crate) use held::Held;
pub use layout::Layout;
pub(crate) use layout::Shape;
pub(crate) use lines::{can_bypass_caches, copy_by_lines, copy_to_memory, longest_worth_taking, take_lines};
pub(crate) use number::{Arithmetic, with_number};
pub use number::{Number, NumberType, Operation};
pub use payload::Payload;
pub(crate) use racy::{prefetch, prefetch_to_write, racy_copy};
pub(crate) use receive_buffer::ReceiveBuffer;
pub(crate) use source::Source;
pub(crate) use span::{Span, copy_within};
pub(crate) use view::{View, copy};
