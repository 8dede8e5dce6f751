//! Storage against the fake disk.

mod crashes;
mod damage;
mod harness;
mod stories;
