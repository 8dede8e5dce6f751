//! How much of the order this node shows to the outside, and which history is still needed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use super::Node;
use super::compactions::Stated;
use super::epoch::Epoch;
use super::mail::Outbox;
use super::shard_state::Policy;
use crate::api::{Member, Revision};
use crate::engine::auth::AuthState;
use crate::engine::meta::{Lineage, Meta, MetaChange};
use crate::engine::mvcc::{Partition, Partitions, Replica};
use crate::engine::order::{Notice, Notices, PositionCell};
use crate::engine::types::{LogIndex, Position, Seq, ShardId};

#[derive(Default)]
pub(super) struct Visibility {
    /// A frontier that some primary published, and up to which every local shard holds every record.
    position: Position,
    /// As of `position`, or of the meta shard's part in `floor` if that is later.
    meta: Meta,
    /// The changes that the meta shard has applied above `position`, in order.
    unexposed: VecDeque<(Seq, MetaChange)>,
    notices: Notices,
    /// The latest checkpoint loaded, or frontier skipped to. A shard may lack what an earlier position needs.
    floor: Position,
    /// A frontier has been confirmed by a quorum since the process started. Until then this node may be behind what
    /// it showed in an earlier life.
    is_confirmed: bool,
    /// Its state is of another history than the cluster's.
    is_withdrawn: bool,
    /// How many readers need each revision to stay readable.
    pins: BTreeMap<Revision, usize>,
}

/// The store at one position. None of its history is discarded while this lives, unless a snapshot replaces a shard.
pub struct Pinned {
    pub position: Position,
    pub meta: Meta,
    _pin: Pin,
}

pub(super) struct Pin {
    node: Arc<Node>,
    revision: Revision,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let pins = &mut self.node.visibility.lock().pins;
        let count = pins.get_mut(&self.revision).expect("a pin is counted");
        *count -= 1;
        if *count == 0 {
            pins.remove(&self.revision);
        }
    }
}

impl Node {
    /// The exposed position, if this node may serve it.
    pub fn served(&self) -> Option<Position> {
        self.is_serving.load(Acquire).then(|| self.exposed.load())
    }

    pub fn meta(&self) -> Meta {
        self.visibility.lock().meta.clone()
    }

    pub(super) fn policy(&self) -> Policy {
        Policy::of(&self.visibility.lock().meta)
    }

    /// `None` while this node doesn't know which cluster it is of: it is joining, or the cluster has yet to begin.
    pub fn lineage(&self) -> Option<Arc<Lineage>> {
        let meta = &self.visibility.lock().meta;
        (meta.lineage.due.is_none() && meta.members.iter().next().is_some()).then(|| meta.lineage.clone())
    }

    /// The exposed position, if it is known not to be behind what an earlier process showed.
    pub(super) fn confirmed(&self) -> Option<Position> {
        let visibility = self.visibility.lock();
        (visibility.is_confirmed && visibility.meta.lineage.due.is_none()).then_some(visibility.position)
    }

    pub(super) fn leases_size_bytes(&self) -> u64 {
        self.visibility.lock().meta.leases.size_bytes()
    }

    pub(super) fn exposed_meta(&self) -> (Position, Meta) {
        let visibility = self.visibility.lock();
        (visibility.position, visibility.meta.clone())
    }

    /// Every member that some group may count. A group can be ahead of the exposed list, so additions count at once.
    pub(super) fn reachable_members(&self) -> Vec<Member> {
        let visibility = self.visibility.lock();
        let added = visibility.unexposed.iter().filter_map(|(_, change)| change.listed_member());
        let members = visibility.meta.members.iter().chain(visibility.meta.members.departing()).chain(added);
        members.map(|member| (member.id, member)).collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    pub fn pin(self: &Arc<Self>) -> Option<Pinned> {
        let mut visibility = self.visibility.lock();
        let position = self.served()?;
        let meta = visibility.meta.clone();
        *visibility.pins.entry(meta.compacted).or_default() += 1;
        Some(Pinned { position, _pin: Pin { node: self.clone(), revision: meta.compacted }, meta })
    }

    pub(super) fn pin_revision(self: &Arc<Self>, revision: Revision) -> Pin {
        *self.visibility.lock().pins.entry(revision).or_default() += 1;
        Pin { node: self.clone(), revision }
    }

    /// History below this is compacted as of the exposed position, and no reader or watcher needs it.
    pub(super) fn discardable(&self) -> Option<Revision> {
        let visibility = self.visibility.lock();
        self.served()?;
        let followed = self.matcher.cursor().into_iter();
        followed.chain(visibility.pins.keys().next().copied()).chain([visibility.meta.compacted]).min()
    }

    /// The meta shard has applied a change, which shows once its `seq` is exposed.
    pub(super) fn stage_meta(&self, seq: Seq, change: MetaChange) {
        let adds_member = change.listed_member().is_some();
        self.visibility.lock().unexposed.push_back((seq, change));
        if adds_member {
            self.policy_version.bump();
        }
    }

    pub(super) fn unstage_meta_above(&self, kept: Seq) {
        let unexposed = &mut self.visibility.lock().unexposed;
        unexposed.truncate(unexposed.partition_point(|(seq, _)| *seq <= kept));
    }

    /// A shard is about to be replaced by a checkpoint of `position`. The meta shard's comes with `meta`.
    pub(super) fn rebase(&self, position: Position, meta: Option<Meta>) {
        let mut visibility = self.visibility.lock();
        visibility.floor = visibility.floor.max(position);
        if let Some(meta) = meta {
            visibility.meta = meta;
            visibility.unexposed.clear();
            self.note_new_policy(&visibility.meta);
        }
        self.update_serving(&visibility);
    }

    /// A shard that holds every record up to a published frontier will keep nothing for the sake of earlier ones.
    /// Returns the revision below which it may discard history.
    pub(super) fn raise_floor(&self, shard: ShardId, stated: Stated) -> Revision {
        let compaction = self.compactions.settled(stated);
        let mut visibility = self.visibility.lock();
        visibility.floor = visibility.floor.max(stated.frontier).max(compaction.position);
        self.update_serving(&visibility);
        if shard == ShardId::META {
            self.apply_staged(&mut visibility, stated.frontier.seq);
        }
        // Changes above the shard's own frontier may yet be undone, whatever has been compacted since.
        compaction.mark.max(visibility.meta.compacted).min(stated.frontier.revision)
    }

    fn apply_staged(&self, visibility: &mut Visibility, through: Seq) {
        while let Some((_, change)) = visibility.unexposed.pop_front_if(|(seq, _)| *seq <= through) {
            visibility.meta.apply(&change);
            if !change.is_about_leases() {
                self.note_new_policy(&visibility.meta);
            }
        }
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.visibility.lock().is_withdrawn
    }

    /// The node serves no reads, and never leads, for the rest of this life.
    pub(super) fn withdraw(&self) {
        let mut visibility = self.visibility.lock();
        visibility.is_withdrawn = true;
        self.update_serving(&visibility);
    }

    /// The exposed position has reached a frontier that a quorum confirmed.
    pub(super) fn mark_confirmed(&self, out: &mut Outbox) {
        if !self.is_serving.load(Acquire) {
            let mut visibility = self.visibility.lock();
            visibility.is_confirmed = true;
            self.update_serving(&visibility);
            out.wake_all();
        }
    }

    fn note_new_policy(&self, meta: &Meta) {
        self.cluster.store(meta.lineage.cluster.unwrap_or(self.identity.cluster).0, Release);
        self.policy_version.bump();
    }

    fn update_serving(&self, visibility: &Visibility) {
        let is_serving = visibility.is_confirmed
            && visibility.position >= visibility.floor
            && !visibility.is_withdrawn
            && visibility.meta.lineage.due.is_none();
        if self.is_serving.load(Acquire) != is_serving {
            self.is_serving.store(is_serving, Release);
        }
    }

    fn expose(&self, visibility: &mut Visibility, position: Position) {
        if position <= visibility.position {
            return;
        }
        visibility.position = position;
        self.apply_staged(visibility, position.seq);
        // After the policy's version, so that whoever reads at this position checks against its permissions.
        self.exposed.store(position);
        self.update_serving(visibility);
    }

    fn wake_waiting_cores(&self, position: Position, out: &mut Outbox) {
        // Pairs with the fence in `await_seq`: either the core sees the position, or this sees the core waiting.
        fence(SeqCst);
        for (index, core) in self.cores.iter().enumerate() {
            if core.awaited_seq.load(Acquire) <= position.seq.0 {
                out.wake(index);
            }
        }
    }

    /// Asks for the core to be woken once `seq` is exposed. The caller must then look again.
    pub(super) fn await_seq(&self, core: usize, seq: Option<Seq>) {
        self.cores[core].awaited_seq.store(seq.map_or(u64::MAX, |seq| seq.0), Release);
        fence(SeqCst);
    }

    /// `Begin` is applied in every group, so the cut is a frontier. Returns the state that the epoch starts from.
    pub(super) fn expose_cut(&self, cut: Position) -> Meta {
        let mut visibility = self.visibility.lock();
        self.expose(&mut visibility, cut);
        // A quorum took `Begin` in this life of the process, so the cut is not behind anything shown in an earlier one.
        visibility.is_confirmed = true;
        self.update_serving(&visibility);
        visibility.meta.clone()
    }

    /// Moves the primary's frontier as far as the shards' bounds allow. True if it moved.
    pub(super) fn advance_frontier(&self, epoch: &Epoch, out: &mut Outbox) -> bool {
        let committed = epoch.sequencer.committed();
        {
            let mut visibility = self.visibility.lock();
            if epoch.is_ended() || committed <= epoch.frontier() {
                return false;
            }
            self.expose(&mut visibility, committed);
            epoch.set_frontier(committed);
        }
        self.wake_waiting_cores(committed, out);
        true
    }

    /// Covers everything that any core has shown, which [`Epoch::notice`] may not: a frontier is exposed first.
    pub(super) fn covering_notice(&self, epoch: &Epoch) -> Notice {
        let _no_frontier_is_being_published = self.visibility.lock();
        epoch.notice()
    }

    pub(super) fn take_notice(&self, notice: Notice, out: &mut Outbox) {
        if notice.indexes.len() != self.shards.len() || notice.frontier <= self.exposed.load() {
            return;
        }
        for shard in self.all_shards().iter() {
            if self.applied(shard) < notice.committed_entry(shard).index {
                out.wake(self.identity.owner_of(shard));
            }
        }
        self.visibility.lock().notices.push(notice);
        self.notices_version.bump();
        self.expose_reached(out);
    }

    pub(super) fn newest_notice(&self) -> Option<Notice> {
        self.visibility.lock().notices.newest().cloned()
    }

    /// Exposes the highest noticed frontier that every shard has applied.
    pub(super) fn expose_reached(&self, out: &mut Outbox) {
        let mut visibility = self.visibility.lock();
        if let Some(frontier) = visibility.notices.take_reached(|shard| self.applied(ShardId(shard as u8))) {
            self.expose(&mut visibility, frontier);
            drop(visibility);
            self.wake_waiting_cores(frontier, out);
        }
    }

    fn applied(&self, shard: ShardId) -> LogIndex {
        LogIndex(self.gauges(shard).applied_index.get())
    }
}

impl Partitions for Node {
    fn count(&self) -> usize {
        self.shards.len()
    }

    fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> T {
        visit(&self.slot(shard).partition)
    }
}

impl Replica for Node {
    fn shard_count(&self) -> usize {
        self.shards.len()
    }

    fn present(&self) -> Option<Revision> {
        self.served().map(|position| position.revision)
    }

    fn compacted(&self) -> Revision {
        self.visibility.lock().meta.compacted
    }

    fn resumption_after(&self, revision: Revision) -> Option<Revision> {
        self.visibility.lock().meta.lineage.resumption_after(revision)
    }

    fn auth_since(&self, seen: &mut u64) -> Option<AuthState> {
        self.policy_version.has_moved(seen).then(|| self.auth())
    }

    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition)) {
        visit(&self.slot(shard).partition);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Term;
    use crate::engine::meta::Lessor;
    use crate::engine::node::epoch::Newest;
    use crate::engine::types::Moment;
    use crate::testing::sim::{Cluster, Setup};

    /// One core can end the epoch between another's commit and its advance, a step too fine for the simulator.
    #[test]
    fn the_frontier_of_an_ended_epoch_is_frozen() {
        let cluster = Cluster::new(Setup { shards: 1, ..Setup::new(0) });
        let (node, out, meta) = (cluster.node(0).unwrap(), &mut Outbox::default(), Meta::default());
        let newest = Newest { lessor: Lessor::new(&meta.leases, Moment(0), None, 0), meta, promoting: None };
        let epoch = Epoch::new(Term(2), Position::ORIGIN, &[LogIndex(1)], newest);
        epoch.sequencer.take(std::iter::empty(), true);
        assert!(node.advance_frontier(&epoch, out));

        epoch.sequencer.take(std::iter::empty(), true);
        node.end_epoch(&epoch, out);
        assert!(!node.advance_frontier(&epoch, out));
        assert_eq!([epoch.frontier(), node.exposed.load()], [Position::ORIGIN.next(true); 2]);
    }

    /// A notice may come from a deposed primary, and be behind what the node showed before it restarted.
    #[test]
    fn a_frontier_that_no_quorum_has_confirmed_is_not_served() {
        let cluster = Cluster::new(Setup { shards: 1, ..Setup::new(0) });
        let (node, out) = (cluster.node(0).unwrap(), &mut Outbox::default());
        let noticed = Position::ORIGIN.next(true);
        let mut visibility = node.visibility.lock();
        visibility.meta.lineage = Arc::default();
        node.expose(&mut visibility, noticed);
        drop(visibility);
        assert_eq!(node.served(), None);
        node.mark_confirmed(out);
        assert_eq!(node.served(), Some(noticed));
    }
}
