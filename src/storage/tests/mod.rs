//! Storage against the fake disk.

mod crashes;
mod damage;
mod stories;

use super::harness;
