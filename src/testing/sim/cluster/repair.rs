//! Machines lose their data, and ask to be replaced as the runtime does. A successor gets a machine of its own, as
//! any new member does.

use super::{Cluster, Crash};
use crate::api::{MemberId, Request, Span};
use crate::engine::node::Obstacle;
use crate::engine::storage::Fault;
use crate::testing::sim::coverage::Path;
use crate::testing::sim::disk::FakeDisk;
use crate::testing::sim::requests::{as_root, get, put};

const ROUNDS_WITHOUT_MAJORITY: usize = 40;

impl Cluster {
    pub fn wipe(&mut self, place: usize) {
        self.crash(place, Crash::Kill);
        self.machines[place].disk = FakeDisk::new(self.rng.u64(..));
        self.fail_to_start(place);
    }

    /// Flips a bit in the header of a file that every start reads.
    pub fn damage(&mut self, place: usize) {
        self.crash(place, Crash::PowerLoss);
        self.repair_disk(place);
        let disk = &mut self.machines[place].disk;
        let mut paths = disk.paths();
        paths.retain(|path| path.ends_with("manifest") || path.ends_with(".checkpoint"));
        disk.flip_bit(&self.rng.choice(paths).expect("a shard has both"), self.rng.usize(..48));
        self.fail_to_start(place);
    }

    /// Wipes or damages a majority of the members. The rest then get every chance, and must serve nothing.
    pub fn lose_majority(&mut self) {
        let mut places = self.member_places();
        places.retain(|&place| self.history.meta().members.get(self.member(place)).is_some());
        self.rng.shuffle(&mut places);
        for &place in &places[..places.len() / 2 + 1] {
            match self.rng.bool() {
                _ if self.is_lost(place) => {}
                true => self.wipe(place),
                false => self.damage(place),
            }
        }
        self.coverage.note_if(true, Path::MajorityLost);
        self.heal();
        let mut tickets = Vec::new();
        for _ in 0..ROUNDS_WITHOUT_MAJORITY {
            self.members_down().into_iter().for_each(|place| self.revive(place));
            let place = self.rng.usize(self.places());
            tickets.extend(
                [put("after", "x"), get(Span::key("after"))].map(|op| self.submit(place, as_root(Request::Kv(op)))),
            );
            self.run_for(self.setup.settings.election_timeout / 4);
        }
        self.places().for_each(|place| self.crash(place, Crash::PowerLoss));
        for ticket in tickets {
            assert!(matches!(self.take_answer(ticket), Some(Err(_))), "a minority served a request");
        }
        self.verify();
    }

    /// Puts back an older copy of the machine's disk. From now on the node may be found unsound.
    pub fn roll_back(&mut self, place: usize, copy: FakeDisk) {
        self.crash(place, Crash::PowerLoss);
        (self.machines[place].disk, self.machines[place].is_rolled_back) = (copy, true);
    }

    fn fail_to_start(&mut self, place: usize) {
        let error = self.start(place).expect_err("it would vote as its former self");
        assert!(matches!(error.fault, Fault::Damaged(_) | Fault::Missing(_)), "{error}");
        self.await_replacement(place);
    }

    pub(super) fn await_replacement(&mut self, place: usize) {
        tracing::debug!(time = self.now.0, place, "lost");
        let is_in_repair = place >= self.setup.nodes && self.history.meta().members.departing().next().is_some();
        self.coverage.note_if(is_in_repair, Path::LostInRepair);
        self.machines[place].successor = Some(MemberId(self.rng.u64(1..)));
    }

    pub fn is_lost(&self, place: usize) -> bool {
        self.machines[place].successor.is_some()
    }

    /// The lost machine asks whichever node takes itself for the primary.
    pub fn ask_to_replace(&mut self, place: usize) -> Result<(), Obstacle> {
        let successor = self.machines[place].successor.expect("the machine is lost");
        let primary = self.primary().and_then(|primary| self.node(primary)).ok_or(Obstacle::NotPrimary)?;
        primary.replace_member(self.member(place), successor)
    }

    /// The machine of the member that is listed at the lost one's address, once that is another.
    pub fn successor_of(&mut self, place: usize) -> Option<usize> {
        self.member_places();
        self.place_of(self.machines[place].successor?)
    }
}
