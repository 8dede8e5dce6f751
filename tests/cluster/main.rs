//! Tests against real `flotilla serve` processes on loopback. They are one program, so that they are linked once.

mod support;

mod auth;
mod backups;
mod batches;
mod certificates;
mod cgroups;
mod cli;
mod client;
mod crashes;
mod crowds;
mod damage;
mod drop_in;
mod etcd_answers;
mod fixtures;
mod forcing;
mod inspection;
mod loadgen;
mod membership;
mod memory_cap;
mod overload;
mod permissions;
mod quota;
mod repair;
mod restarts;
mod restores;
mod runbooks;
mod service;
mod start_up;
mod tls;
mod upgrade;
mod wire;
