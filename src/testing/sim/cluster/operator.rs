//! What an operator does to a cluster, and then demands of it.

use std::time::Duration;

use super::{Cluster, WatcherId};
use crate::api::Request;
use crate::engine::node::Call;
use crate::testing::sim::requests::put;

/// How long a healed cluster gets for each thing that it must do. It covers the faults that are still running out.
const PATIENCE: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

impl Cluster {
    /// The machines of the members that still count, made for any that have been added since the last call.
    pub fn member_places(&mut self) -> Vec<usize> {
        let members = &self.history.meta().members;
        let ids: Vec<_> = members.iter().chain(members.departing()).map(|member| member.id).collect();
        ids.into_iter().map(|id| self.place_of(id).unwrap_or_else(|| self.provision(id))).collect()
    }

    /// Those that can be started. Those that have lost their data ask to be replaced.
    pub fn members_down(&mut self) -> Vec<usize> {
        let (lost, mut places): (Vec<_>, _) = self.member_places().into_iter().partition(|&place| self.is_lost(place));
        lost.into_iter().for_each(|place| _ = self.ask_to_replace(place));
        places.retain(|&place| self.node(place).is_none());
        places
    }

    /// Repairs a machine's disk and starts it. Whatever ended its last process, it must start unaided.
    pub fn revive(&mut self, place: usize) {
        self.repair_disk(place);
        if let Err(error) = self.start(place) {
            panic!("node {place} cannot start: {error}");
        }
    }

    /// Ends the faults of links and disks. Pauses and stalls end by themselves.
    pub fn heal(&mut self) {
        self.network.heal();
        self.places().for_each(|place| self.repair_disk(place));
    }

    /// Runs until `is_done`, keeping every member's process up but for those in `left_down`.
    pub fn insist(&mut self, goal: &str, left_down: &[usize], mut is_done: impl FnMut(&mut Self) -> bool) {
        tracing::debug!(time = self.now.0, goal);
        let deadline = self.now + PATIENCE;
        loop {
            for place in self.members_down().into_iter().filter(|place| !left_down.contains(place)) {
                self.revive(place);
            }
            if !self.disarm_if_lifted() && is_done(self) {
                return;
            }
            assert!(self.now < deadline, "no progress: {goal}\n{}", self.describe());
            self.run_for(CHECK_INTERVAL);
        }
    }

    pub fn describe(&self) -> String {
        let describe = |place| match self.node(place) {
            Some(node) => format!("{place} ({}): {:?}\n", self.member(place), node.status()),
            None => format!("{place} ({}): down, {:?}\n", self.member(place), self.halt(place)),
        };
        format!("{:?}\n{}", self.history.meta().members, self.places().map(describe).collect::<String>())
    }

    /// Sends writes to the members that are to be up until one is acknowledged.
    pub fn insist_on_write(&mut self, left_down: &[usize]) {
        let mut tickets = Vec::new();
        self.insist("a write is acknowledged", left_down, |cluster| {
            if tickets.iter().any(|&ticket| matches!(cluster.take_answer(ticket), Some(Ok(_)))) {
                return true;
            }
            let places = cluster.member_places().into_iter().filter(|place| !left_down.contains(place));
            let place = cluster.rng.choice(places.collect::<Vec<_>>()).expect("a member is up");
            tickets
                .push(cluster.submit(place, Call::internal(Request::Kv(put("progress", cluster.now.0.to_string())))));
            false
        });
    }

    /// With no more requests, every lease and removal must end, and every member and watcher must get the whole
    /// history. Then all that was answered and all that is held is checked.
    pub fn converge(&mut self) {
        self.insist("all calls, leases and removals end, and all catch up", &[], |cluster| {
            let places = cluster.member_places();
            let watchers: Vec<WatcherId> = cluster.watchers().collect();
            for &watcher in &watchers {
                cluster.set_reading(watcher, true);
                if cluster.watcher_place(watcher).is_none_or(|place| !places.contains(&place)) {
                    let place = places[cluster.rng.usize(..places.len())];
                    cluster.move_watcher(watcher, place);
                }
            }
            let history = &cluster.history;
            !cluster.has_unanswered()
                && history.meta().leases.count() == 0
                && history.meta().members.departing().next().is_none()
                && places.iter().all(|&place| cluster.has_caught_up(place))
                && watchers.iter().all(|&watcher| cluster.watched(watcher).is_complete(history))
        });
        assert_eq!(self.history.meta().alarms.iter().next(), None, "an alarm was raised");
        self.member_places().into_iter().for_each(|place| self.verify_replica(place));
        self.verify();
    }
}
