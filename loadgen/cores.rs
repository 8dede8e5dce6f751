//! Where the load threads run.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use anyhow::{Context, ensure};
use flotilla::client::Endpoint;
use itertools::Itertools;
use procfs::process::{Process, all_processes};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::options::Options;
use crate::terminal::say;

/// Servers are known by name, since another user's sockets can't be traced to a process.
const SERVER_NAMES: [&str; 3] = ["flotilla", "etcd", "valkey-server"];

pub type Cores = BTreeSet<usize>;

/// The cores that each load thread may use. The calling thread moves off the servers' cores too.
pub fn choose(options: &Options, endpoints: &[Endpoint]) -> anyhow::Result<Vec<Cores>> {
    let allowed = affinity(None).context("can't read the list of cores")?;
    let free = left_free(&allowed, &server_affinities(&options.server_pids, endpoints));
    let mut cores = options.load.cores.iter().cloned().flatten().unique().collect_vec();
    for core in &cores {
        ensure!(allowed.contains(core), "--cores names core {core}, which this process may not use");
    }
    let is_sharing = cores.is_empty() && free.is_empty();
    if is_sharing {
        say("a server on this host is pinned to every core, so the generator shares them");
    }
    if cores.is_empty() {
        cores = default_cores(&allowed, &free);
    }
    if !free.is_empty() {
        pin(free.into_iter().chain(cores.iter().copied()))?;
    }
    cores.truncate(options.load.connections.min(options.load.in_flight));
    // Pinned beside only some of the server's threads, they would slow those alone, and all others would wait for them.
    let is_uneven = is_sharing && cores.len() < allowed.len();
    Ok(cores.into_iter().map(|core| if is_uneven { allowed.clone() } else { [core].into() }).collect())
}

/// Keeps the calling thread to these cores.
pub fn pin(cores: impl IntoIterator<Item = usize>) -> anyhow::Result<()> {
    let mut set = CpuSet::new();
    cores.into_iter().for_each(|core| set.set(core));
    sched_setaffinity(None, &set).context("can't pin a thread")
}

fn affinity(thread: Option<Pid>) -> rustix::io::Result<Cores> {
    sched_getaffinity(thread).map(|set| (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

/// The cores that each thread of the local servers may use.
fn server_affinities(pids: &[i32], endpoints: &[Endpoint]) -> Vec<Cores> {
    // Only this host's own addresses can be bound.
    let is_local = |endpoint: &Endpoint| UdpSocket::bind((&*endpoint.host, 0)).is_ok();
    let is_server = |process: &Process| process.stat().is_ok_and(|stat| SERVER_NAMES.contains(&&*stat.comm));
    let servers = if pids.is_empty() && endpoints.iter().any(is_local) {
        all_processes().into_iter().flatten().flatten().filter(is_server).collect_vec()
    } else {
        pids.iter().filter_map(|&pid| Process::new(pid).ok()).collect_vec()
    };
    let threads = servers.iter().filter_map(|server| server.tasks().ok()).flatten().flatten();
    threads.filter_map(|thread| affinity(Pid::from_raw(thread.tid)).ok()).collect()
}

/// A thread that may run anywhere claims no core.
fn left_free(allowed: &Cores, server_threads: &[Cores]) -> Cores {
    let claimed: Cores = server_threads.iter().filter(|cores| !cores.is_superset(allowed)).flatten().copied().collect();
    allowed - &claimed
}

/// The last of the free cores, and at most half of all. If none is free, all: each then gives up an equal part.
fn default_cores(allowed: &Cores, free: &Cores) -> Vec<usize> {
    let (choice, count) = if free.is_empty() { (allowed, allowed.len()) } else { (free, allowed.len().div_ceil(2)) };
    choice.iter().copied().tail(count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(count: usize, server_threads: &[&[usize]]) -> Vec<usize> {
        let allowed = (0..count).collect();
        let threads = server_threads.iter().map(|cores| cores.iter().copied().collect()).collect_vec();
        default_cores(&allowed, &left_free(&allowed, &threads))
    }

    #[test]
    fn the_generator_keeps_off_pinned_cores_while_any_other_is_left() {
        assert_eq!(chosen(4, &[&[0, 1, 2, 3]]), [2, 3]);
        assert_eq!(chosen(4, &[&[0, 1, 2, 3], &[1], &[2], &[3]]), [0]);
        assert_eq!(chosen(6, &[&[4, 5]]), [1, 2, 3]);
        assert_eq!(chosen(2, &[&[0], &[1]]), [0, 1]);
        assert_eq!(chosen(1, &[&[0]]), [0]);
    }
}
