//! The native protocol's wire format: a preface, then frames whose bodies are the FlatBuffers of `schema/`.
//!
//! A [`Deframer`] cuts received bytes into [`Frame`]s, and [`Frame::decode`] verifies a body and translates it to
//! [`crate::api`]. [`put_message`] and its siblings append a frame to a buffer. `docs/protocol.md` is the
//! specification.

mod admin;
mod auth;
mod batch;
mod call;
mod codec;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod kv;
mod results;
mod socket;
mod watch;

#[cfg(test)]
mod tests;

/// flatc's output. Its accessors are sound on verified buffers, and [`Frame::decode`] verifies every one.
#[doc(hidden)]
#[allow(unsafe_code, unsafe_op_in_unsafe_fn, clippy::all)]
pub mod schema {
    include!("../../schema/generated/flotilla_generated.rs");
}

pub use batch::{BatchReader, BatchWriter};
pub use call::{Info, Invocation, put_error, put_request, reply_bytes_bound};
pub use codec::{Decode, Encode, put_message};
pub use frame::*;
pub use results::{BatchedResult, ResultsWriter};
pub use socket::{WriteBuffer, poll_read_with};
pub use watch::{encode_event, put_watch_response};
