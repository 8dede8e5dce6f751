//! How often runs took the rare paths. A passing run proves little of a path that it never reached.

use std::fmt;

use crate::engine::node::{Counter, Node, ShardCounters};
use crate::engine::types::ShardSet;

macro_rules! paths {
    ($($name:ident: $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Path {
            $(#[doc = $text] $name,)*
        }

        const PATHS: &[(Path, &str)] = &[$((Path::$name, $text)),*];
    };
}

paths! {
    Campaign: "a node campaigned",
    CampaignPassedOn: "a node won some groups and deferred to a peer",
    Resignation: "a node that could make no progress resigned",
    Handover: "a primary handed over",
    Undo: "an ended epoch's records were undone in a shard",
    Void: "a new epoch's cut voided records in a shard",
    WriteInDoubt: "a write was answered with an unknown outcome",
    RetryDeduplicated: "a retry found its receipt",
    ReceiptLapsed: "a retry found that its receipt had lapsed",
    Checkpoint: "a checkpoint was written",
    SnapshotSent: "a snapshot was begun",
    SnapshotInstalled: "a snapshot was installed",
    LeaseExpired: "a lease expired",
    AppliedInSteps: "a shard took more than one step to apply a write",
    TransactionConflict: "a transaction that was drafted in steps had to start again",
    SpansHeld: "a transaction held its spans",
    ReadCompacted: "a request named a compacted revision",
    WatchCompacted: "a watcher was told of a compaction",
    WatchFragment: "a revision reached a watcher in fragments",
    BulkyReply: "a bulky reply was overtaken while it was encoded",
    ReplyRefused: "a reply was too large to send",
    Upgrade: "a member of a cluster that holds data was upgraded",
    WatchRevoked: "a watch was ended because its reader had lost the permission",
    ValueKept: "a record said to keep a value",
    NoSpace: "the quota raised its alarm",
    RestartNearQuota: "a node restarted with data that takes most of its quota, and no alarm raised",
    RemovalAfterDeath: "a removal was asked for just after another member's death",
    MemberJoined: "a member was added",
    MemberReplaced: "a member that had lost its data was replaced",
    LostInRepair: "a successor lost its data before its forerunner was gone",
    MajorityLost: "a majority lost its data",
    MemoryHalfFull: "a node with a memory limit used over half of it",
    MemberRemoved: "a removed member exited",
    GracefulStop: "a node stopped on request",
    StorageHalt: "a node stopped for a disk error or a full disk",
    PowerLossInWrite: "power failed with disk requests in flight",
    CrashInCheckpoint: "a node crashed with a checkpoint or snapshot half written",
    CrashInRecovery: "a node crashed while it was starting",
    SalvageBehind: "a disk's longest complete prefix was behind the history",
    SalvageDiverged: "a disk's longest complete prefix had writes that the cluster never exposed",
    CrashInRemoval: "a node crashed with a member half removed",
}

impl Path {
    /// How often the node's own counters say that it took the path. The cluster notes the other paths itself.
    pub fn counted_by(self, node: &Node) -> u64 {
        let counters = node.counters();
        let shards = ShardSet::all(node.identity().shard_count).iter().map(|shard| node.shard_counters(shard));
        let sum = |counter: fn(&ShardCounters) -> &Counter| shards.map(|shard| counter(shard).get()).sum();
        match self {
            Self::Campaign => counters.campaigns.get(),
            Self::CampaignPassedOn => counters.campaigns_passed_on.get(),
            Self::Resignation => counters.resignations.get(),
            Self::Handover => counters.handovers.get(),
            Self::WriteInDoubt => counters.writes_failed.get(),
            Self::RetryDeduplicated => counters.retries_deduplicated.get(),
            Self::LeaseExpired => counters.leases_expired.get(),
            Self::AppliedInSteps => counters.writes_applied_in_steps.get(),
            Self::TransactionConflict => counters.transaction_conflicts.get(),
            Self::SpansHeld => counters.spans_held.get(),
            Self::MemberReplaced => counters.members_replaced.get(),
            Self::Undo => sum(|shard| &shard.undos),
            Self::Void => sum(|shard| &shard.voids),
            Self::Checkpoint => sum(|shard| &shard.checkpoints),
            Self::SnapshotSent => sum(|shard| &shard.snapshots_sent),
            Self::SnapshotInstalled => sum(|shard| &shard.snapshots_installed),
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage([u64; PATHS.len()]);

impl Default for Coverage {
    fn default() -> Self {
        Self([0; PATHS.len()])
    }
}

impl Coverage {
    pub(super) fn note_if(&mut self, is_taken: bool, path: Path) {
        self.0[path as usize] += u64::from(is_taken);
    }

    /// Adds the counters of a process that is ending.
    pub(super) fn collect(&mut self, node: &Node) {
        PATHS.iter().for_each(|&(path, _)| self.0[path as usize] += path.counted_by(node));
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }

    pub fn unreached(&self) -> impl Iterator<Item = Path> {
        PATHS.iter().map(|&(path, _)| path).filter(|&path| self.0[path as usize] == 0)
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().zip(PATHS).try_for_each(|(count, (_, text))| writeln!(formatter, "{count:>10}  {text}"))
    }
}
