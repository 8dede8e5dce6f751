//! Checks what forcing a new cluster from one machine's disk would keep.

use std::collections::BTreeMap;

use super::Cluster;
use super::replicas::{assert_holds_exactly, changes, oldest_held};
use crate::api::{KeyValue, LeaseId, Member, Revision};
use crate::engine::mvcc::{Partition, Replica};
use crate::engine::node::{Image, SalvageError, salvage};
use crate::engine::types::ShardId;
use crate::testing::sim::coverage::Path;

struct Salvaged(Image);

impl Replica for Salvaged {
    fn shard_count(&self) -> usize {
        self.0.partitions.len()
    }

    fn present(&self) -> Option<Revision> {
        Some(self.0.position.revision)
    }

    fn compacted(&self) -> Revision {
        self.0.meta.compacted
    }

    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition)) {
        visit(&self.0.partitions[shard.index()]);
    }
}

impl Cluster {
    /// Only a snapshot can leave a founder's disk with no complete prefix, and a lone node's holds the whole history.
    /// A prefix may leave the history, for writes that were never committed, but each must follow from those before.
    pub fn verify_salvage(&mut self, place: usize) {
        self.repair_disk(place);
        let member = Member { id: self.member(place), ..Member::default() };
        let may_lack_one = place >= self.setup.nodes || self.machines[place].has_been_sent_a_snapshot;
        let salvaged = match salvage(&mut self.machines[place].disk.clone(), self.setup.shards, member) {
            Ok(salvage) => Salvaged(salvage.image),
            Err(SalvageError::NoCompletePrefix) if may_lack_one => return,
            Err(error) => panic!("nothing can be salvaged from node {place}: {error}"),
        };
        let (position, from) = (salvaged.0.position, oldest_held(&salvaged));
        let held = changes(&salvaged, from, Revision(i64::MAX));
        let exposed = self.history.events(from, position.revision).iter().map(|event| &event.kv);
        let has_diverged = !exposed.eq(&held);
        let is_behind = position < self.history.position();
        assert!(self.machines.len() > 1 || !is_behind, "a lone node's disk stops at {position:?}");
        self.coverage.note_if(is_behind, Path::SalvageBehind);
        self.coverage.note_if(has_diverged, Path::SalvageDiverged);

        let mut live = BTreeMap::<&[u8], &KeyValue>::new();
        let mut revision = Revision::FIRST;
        for kv in self.history.events(Revision::FIRST, from.previous()).iter().map(|event| &event.kv).chain(&held) {
            assert!(kv.mod_revision() <= revision.next(), "node {place}'s prefix lacks revision {}", revision.next());
            revision = kv.mod_revision();
            let follows = match if kv.is_deletion() { live.remove(kv.key()) } else { live.insert(kv.key(), kv) } {
                Some(_) if kv.is_deletion() => true,
                Some(old) => (kv.version(), kv.create_revision()) == (old.version() + 1, old.create_revision()),
                None => kv.version() == 1,
            };
            assert!(follows, "in node {place}'s prefix, {kv:?} follows a write that is missing");
        }
        assert_eq!(revision, position.revision, "node {place}'s prefix ends elsewhere than it says");
        let is_orphan =
            |kv: &&&KeyValue| kv.lease() != LeaseId::NONE && salvaged.0.meta.leases.get(kv.lease()).is_none();
        assert_eq!(live.values().find(is_orphan), None, "node {place}'s prefix has a key without its lease");
        assert_holds_exactly(&salvaged, revision, live.into_values().collect());
    }
}
