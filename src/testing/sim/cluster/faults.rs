//! Faults of machines. Those of links are the [`Network`](crate::testing::sim::Network)'s.

use std::time::Duration;

use super::{Address, Cluster, Input};
use crate::engine::types::ShardSet;
use crate::testing::sim::agenda::latency;
use crate::testing::sim::disk::FakeDisk;
use crate::testing::sim::network::Cut;

impl Cluster {
    /// Stops every core of the process, as SIGSTOP does. Its inputs wait.
    pub fn pause(&mut self, place: usize, duration: Duration) {
        self.cores(place).for_each(|address| self.pause_at(address, duration));
    }

    /// Stops one core while the others run.
    pub fn pause_one_core(&mut self, place: usize, duration: Duration) {
        if let Some(address) = self.some_core(place) {
            self.pause_at(address, duration);
        }
    }

    fn pause_at(&mut self, address: Address, duration: Duration) {
        let until = self.now + duration;
        let executor = self.executor(address);
        executor.paused_until = executor.paused_until.max(until);
    }

    /// No disk request of these shards completes for a while.
    pub fn stall_disk(&mut self, place: usize, shards: ShardSet, duration: Duration) {
        for shard in shards.iter() {
            let stalled_until = &mut self.machines[place].stalled_until[shard.index()];
            *stalled_until = (self.now + duration).max(*stalled_until);
        }
    }

    pub fn disk(&self, place: usize) -> &FakeDisk {
        &self.machines[place].disk
    }

    /// The machine's disk, to arrange a fault on it. From now on the node may stop with a storage error.
    pub fn faulty_disk(&mut self, place: usize) -> &mut FakeDisk {
        self.machines[place].is_disk_faulty = true;
        &mut self.machines[place].disk
    }

    /// Frees the space of a full disk, and calls off any error or crash that has yet to happen.
    pub fn repair_disk(&mut self, place: usize) {
        let machine = &mut self.machines[place];
        machine.disk.set_capacity(None);
        machine.disk.restart();
        // A running process may have met the fault already.
        machine.is_disk_faulty &= machine.process.is_some();
    }

    /// The machine's clocks leap forward.
    pub fn jump_clock(&mut self, place: usize, by: Duration) {
        self.machines[place].clock_offset += by;
        self.jumped += by;
    }

    /// Loses every message to and from the machine until the network is healed.
    pub fn isolate(&mut self, place: usize) {
        for other in self.places() {
            self.network.cut_both_ways(Cut::between(place, other));
        }
    }

    /// Tells each core of the machine at `place` that its connections with `peer` have closed.
    pub fn close_connections(&mut self, place: usize, peer: usize) {
        for address in self.cores(place).filter(|_| place != peer) {
            let at = self.now + latency(&mut self.rng, self.setup.network_latency);
            self.schedule(at, address, Input::PeerLost(self.member(peer)));
        }
    }
}
