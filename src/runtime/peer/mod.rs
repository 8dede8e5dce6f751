//! The transport between members: one connection for each sending core, peer and lane.

mod book;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
mod handshake;
mod join;
mod links;

pub use book::Book;
pub use gate::Gate;
pub use handshake::Wire;
pub use join::{Invitation, ask_to_join, has_running_majority};
pub use links::Links;
