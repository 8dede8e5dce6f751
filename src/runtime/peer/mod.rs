//! The transport between members: one connection for each sending core, peer and lane.

mod book;
mod door;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
mod handshake;
mod heed;
mod join;
mod links;
mod repair;
mod seek;
mod witness;

pub use book::Book;
pub use door::Door;
pub use gate::Gate;
pub use handshake::Wire;
pub use join::{Invitation, has_running_majority};
pub use links::Links;
pub use repair::FOUNDING_TERM;
pub use seek::Seeker;
