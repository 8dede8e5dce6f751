//! How much of the order this node shows to the outside, and which history is still needed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use super::Node;
use super::epoch::Epoch;
use super::mail::Outbox;
use super::slot::Gate;
use crate::api::{Member, Revision};
use crate::engine::auth::AuthState;
use crate::engine::meta::{Meta, MetaChange};
use crate::engine::mvcc::{Partition, Replica};
use crate::engine::order::{Notice, Notices, PositionCell};
use crate::engine::types::{LogIndex, Position, Seq, ShardId};

#[derive(Default)]
pub(super) struct Exposure {
    /// A frontier that some primary published, and up to which every local shard holds every record.
    position: Position,
    /// As of `position`, or of the meta shard's checkpoint if that is later.
    meta: Meta,
    /// The changes that the meta shard has applied above `position`, in order.
    unexposed: VecDeque<(Seq, MetaChange)>,
    notices: Notices,
    /// The latest checkpoint loaded. It may lack the history that an earlier position needs.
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
        let pins = &mut self.node.exposure.lock().pins;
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
        self.exposure.lock().meta.clone()
    }

    pub(super) fn gate(&self) -> Gate {
        Gate::of(&self.exposure.lock().meta)
    }

    /// The users and roles as of the end of the applied log. A node that has just started knows no better.
    pub(super) fn staged_auth(&self) -> AuthState {
        let exposure = self.exposure.lock();
        let mut auth = exposure.meta.auth.clone();
        for (_, change) in &exposure.unexposed {
            if let MetaChange::Auth(change) = change {
                auth.apply(change);
            }
        }
        auth
    }

    pub(super) fn leases_size_bytes(&self) -> u64 {
        self.exposure.lock().meta.leases.size_bytes()
    }

    pub(super) fn exposed_meta(&self) -> (Position, Meta) {
        let exposure = self.exposure.lock();
        (exposure.position, exposure.meta.clone())
    }

    /// Every member that some group may count. A group can be ahead of the exposed list, so additions count at once.
    pub(super) fn reachable_members(&self) -> Vec<Member> {
        let exposure = self.exposure.lock();
        let added = exposure.unexposed.iter().filter_map(|(_, change)| match change {
            MetaChange::PutMember(member) => Some(member),
            _ => None,
        });
        let members = exposure.meta.members.iter().chain(exposure.meta.members.departing()).chain(added);
        members.map(|member| (member.id, member)).collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    pub fn pin(self: &Arc<Self>) -> Option<Pinned> {
        let mut exposure = self.exposure.lock();
        let position = self.served()?;
        let meta = exposure.meta.clone();
        *exposure.pins.entry(meta.compacted).or_default() += 1;
        Some(Pinned { position, _pin: Pin { node: self.clone(), revision: meta.compacted }, meta })
    }

    pub(super) fn pin_revision(self: &Arc<Self>, revision: Revision) -> Pin {
        *self.exposure.lock().pins.entry(revision).or_default() += 1;
        Pin { node: self.clone(), revision }
    }

    /// History below this is compacted as of the exposed position, and no reader or watcher needs it.
    pub(super) fn discardable(&self) -> Option<Revision> {
        let exposure = self.exposure.lock();
        self.served()?;
        let followed = self.cores.iter().map(|core| Revision(core.followed.load(Acquire)));
        followed.chain(exposure.pins.keys().next().copied()).chain([exposure.meta.compacted]).min()
    }

    /// The meta shard has applied a change, which shows once its `seq` is exposed.
    pub(super) fn stage_meta(&self, seq: Seq, change: MetaChange) {
        let adds_member = matches!(change, MetaChange::PutMember(_));
        self.exposure.lock().unexposed.push_back((seq, change));
        if adds_member {
            self.gate_version.bump();
        }
    }

    pub(super) fn unstage_meta_above(&self, kept: Seq) {
        let unexposed = &mut self.exposure.lock().unexposed;
        unexposed.truncate(unexposed.partition_point(|(seq, _)| *seq <= kept));
    }

    /// A shard is about to be replaced by a checkpoint of `position`. The meta shard's comes with `meta`.
    pub(super) fn rebase(&self, position: Position, meta: Option<Meta>) {
        let mut exposure = self.exposure.lock();
        exposure.floor = exposure.floor.max(position);
        self.update_serving(&exposure);
        if let Some(meta) = meta {
            exposure.meta = meta;
            exposure.unexposed.clear();
            self.gate_version.bump();
        }
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.exposure.lock().is_withdrawn
    }

    /// The node serves no reads, and never leads, for the rest of this life. True the first time.
    pub(super) fn withdraw(&self) -> bool {
        let mut exposure = self.exposure.lock();
        let was_withdrawn = std::mem::replace(&mut exposure.is_withdrawn, true);
        self.update_serving(&exposure);
        !was_withdrawn
    }

    /// The exposed position has reached a frontier that a quorum confirmed.
    pub(super) fn mark_confirmed(&self, out: &mut Outbox) {
        if !self.is_serving.load(Acquire) {
            let mut exposure = self.exposure.lock();
            exposure.is_confirmed = true;
            self.update_serving(&exposure);
            out.wake_all();
        }
    }

    fn update_serving(&self, exposure: &Exposure) {
        let is_serving = exposure.is_confirmed && exposure.position >= exposure.floor && !exposure.is_withdrawn;
        if self.is_serving.load(Acquire) != is_serving {
            self.is_serving.store(is_serving, Release);
        }
    }

    fn expose(&self, exposure: &mut Exposure, position: Position) {
        if position <= exposure.position {
            return;
        }
        exposure.position = position;
        while let Some((_, change)) = exposure.unexposed.pop_front_if(|(seq, _)| *seq <= position.seq) {
            exposure.meta.apply(&change);
            if !change.is_about_leases() {
                self.gate_version.bump();
            }
        }
        // After the gate's version, so that whoever reads at this position checks against its permissions.
        self.exposed.store(position);
        self.update_serving(exposure);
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
        let mut exposure = self.exposure.lock();
        self.expose(&mut exposure, cut);
        // A quorum took `Begin` in this life of the process, so the cut is not behind anything shown in an earlier one.
        exposure.is_confirmed = true;
        self.update_serving(&exposure);
        exposure.meta.clone()
    }

    /// Moves the primary's frontier as far as the shards' bounds allow. True if it moved.
    pub(super) fn advance_frontier(&self, epoch: &Epoch, out: &mut Outbox) -> bool {
        let committed = epoch.sequencer.committed();
        {
            let mut exposure = self.exposure.lock();
            if epoch.is_ended() || committed <= epoch.frontier() {
                return false;
            }
            self.expose(&mut exposure, committed);
            epoch.set_frontier(committed);
        }
        self.wake_waiting_cores(committed, out);
        true
    }

    /// Covers everything that any core has shown, which [`Epoch::notice`] may not: a frontier is exposed first.
    pub(super) fn covering_notice(&self, epoch: &Epoch) -> Notice {
        let _no_frontier_is_being_published = self.exposure.lock();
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
        self.exposure.lock().notices.push(notice);
        self.notices_version.bump();
        self.expose_reached(out);
    }

    pub(super) fn newest_notice(&self) -> Option<Notice> {
        self.exposure.lock().notices.newest().cloned()
    }

    /// Exposes the highest noticed frontier that every shard has applied.
    pub(super) fn expose_reached(&self, out: &mut Outbox) {
        let mut exposure = self.exposure.lock();
        if let Some(frontier) = exposure.notices.take_reached(|shard| self.applied(ShardId(shard as u8))) {
            self.expose(&mut exposure, frontier);
            drop(exposure);
            self.wake_waiting_cores(frontier, out);
        }
    }

    fn applied(&self, shard: ShardId) -> LogIndex {
        LogIndex(self.gauges(shard).applied_index.get())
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
        self.exposure.lock().meta.compacted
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
}
