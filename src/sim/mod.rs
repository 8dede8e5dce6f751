//! The engine under a seeded fake network, disk and clock.

pub mod disk;
