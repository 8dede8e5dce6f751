//! Stories and seeded random runs, on one in-memory group that checks Raft's safety at every step.

mod group;
mod random;
mod stories;
mod wire;
