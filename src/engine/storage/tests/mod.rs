//! Storage against the fake disk.

mod crashes;
mod damage;
mod stories;
