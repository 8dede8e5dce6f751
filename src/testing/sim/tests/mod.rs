//! Seeded runs, and stories of faults that other stores have had. Each story is told under several seeds, and all the
//! cluster's checks hold throughout.

mod access;
mod auth;
mod batches;
mod disks;
mod expiring;
mod failover;
mod fairness;
mod forcing;
mod leases;
mod links;
mod membership;
mod memory;
mod quota;
mod reads;
mod repair;
mod retries;
mod revisions;
mod seeds;
mod snapshots;
mod steps;
mod story;
mod take;
mod upgrades;
mod watches;
