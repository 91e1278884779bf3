//! The provider as C sees it: every call goes through its tables, with signatures from the manual.
#![expect(clippy::undocumented_unsafe_blocks, reason = "every block is a call as a C program makes it")]

mod device;
mod exits;
mod failures;
mod harness;
mod messages;
mod objects;
mod one_sided;
mod waiting;

pub use harness::new_context;
