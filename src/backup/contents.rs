//! What a backup holds, whichever program wrote it, and the store that a restore makes of it.

use std::collections::BTreeMap;

use super::BackupError;
use super::error::ensure;
use crate::api::{AuthRequest, AuthResponse, ClusterId, KeyValue, LEASE_TTL_SECONDS_MAX, LeaseId, Member, Revision};
use crate::engine::auth::{AuthState, UNDRAWN_KEY};
use crate::engine::meta::{Gap, Lease, Lineage, MetaChange, Numbering};
use crate::engine::mvcc::Order;
use crate::engine::node::Image;
use crate::engine::types::{Position, Seq, ShardId};

/// Leaves room for more writes than a cluster will ever take.
const REVISION_MAX: Revision = Revision(i64::MAX / 2);

/// Members and alarms belong to a cluster, not to its data, and are not here.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub revision: Revision,
    pub compacted: Revision,
    /// `None` in etcd's snapshots.
    pub shard_count: Option<usize>,
    /// The cluster that was backed up, which only a backup of format 2 names.
    pub cluster: Option<ClusterId>,
    /// The revisions that earlier restores lost.
    pub(super) gaps: Vec<Gap>,
    /// Every version and deletion that is held, in the order that watchers see.
    pub(super) versions: Vec<KeyValue>,
    /// Each lease's TTL in seconds, which starts afresh at a restore.
    pub leases: BTreeMap<LeaseId, i64>,
    /// Users and roles, with no signing key.
    pub(super) auth: AuthState,
    pub is_auth_enabled: bool,
}

impl Contents {
    /// Orders the versions, and refuses what no store could have held.
    pub(super) fn checked(mut self) -> Result<Self, BackupError> {
        self.versions.sort_by(|left, right| Order::of(left).cmp(&Order::of(right)));
        let revisions = Revision::FIRST..=self.revision;
        ensure((Revision::FIRST..=REVISION_MAX).contains(&self.revision), "its revision is impossible")?;
        ensure((Revision(0)..=self.revision).contains(&self.compacted), "it is compacted beyond its revision")?;
        let edges = self.gaps.iter().flat_map(|gap| [gap.last_kept, gap.resumed]);
        ensure([Revision::FIRST].into_iter().chain(edges).chain([self.revision]).is_sorted(), "a gap is impossible")?;
        let is_sound =
            |kv: &KeyValue| revisions.contains(&kv.mod_revision()) && (0..=self.revision.0).contains(&kv.version());
        ensure(self.versions.iter().all(is_sound), "a key's revision or version is impossible")?;
        ensure(
            self.versions.iter().map(Order::of).is_sorted_by(|left, right| left < right),
            "it holds a change twice",
        )?;
        ensure(
            self.leases.values().all(|ttl| (0..=LEASE_TTL_SECONDS_MAX).contains(ttl)),
            "a lease's TTL is impossible",
        )?;
        Ok(self)
    }

    pub fn version_count(&self) -> usize {
        self.versions.len()
    }

    /// How many keys exist at its revision.
    pub fn key_count(&self) -> usize {
        let is_live: foldhash::HashMap<_, _> = self.versions.iter().map(|kv| (kv.key(), !kv.is_deletion())).collect();
        is_live.into_values().filter(|&is_live| is_live).count()
    }

    pub fn user_names(&self) -> Vec<String> {
        self.names(&AuthRequest::UserList)
    }

    pub fn role_names(&self) -> Vec<String> {
        self.names(&AuthRequest::RoleList)
    }

    pub(super) fn names(&self, request: &AuthRequest) -> Vec<String> {
        let AuthResponse::Names(names) = self.ask(request) else { unreachable!("{request:?} is answered by names") };
        names
    }

    /// `request` is read-only, and names only what exists.
    pub(super) fn ask(&self, request: &AuthRequest) -> AuthResponse {
        self.auth.answer(request, || unreachable!("no one logs in")).expect("the request can be answered")
    }

    /// Moves the revision on and compacts there, so that a client which has seen later revisions of the lost cluster
    /// must read again, and never meets a revision twice.
    pub fn bump(&mut self, revisions: u64) -> Result<(), BackupError> {
        let bumped = self.revision.0.checked_add_unsigned(revisions).map(Revision);
        self.revision = bumped.filter(|bumped| *bumped <= REVISION_MAX).ok_or(BackupError::BumpTooLarge)?;
        self.compacted = self.revision;
        Ok(())
    }

    /// It is the same on every founder, so the first primary draws the cluster's id and the key that signs tokens.
    pub fn into_image(
        self,
        shard_count: usize,
        members: Vec<Member>,
        numbering: Numbering,
    ) -> Result<Image, BackupError> {
        let mut image = Image::empty(shard_count, members);
        // Every revision took a `seq`, and no `seq` outlives its cluster.
        image.position = Position { seq: Seq(self.revision.0.unsigned_abs()), revision: self.revision };
        image.meta.compacted = self.compacted;
        image.meta.descend(Lineage::descending_from(self.cluster, self.gaps, numbering));
        image.meta.auth = self.auth;
        if self.is_auth_enabled {
            let refused = |cause| BackupError::Refused { subject: "auth setting".into(), cause };
            image.meta.auth.apply(&image.meta.auth.evaluate(&AuthRequest::Enable, UNDRAWN_KEY).map_err(refused)?);
        }
        for (id, ttl_seconds) in self.leases {
            image.meta.apply(&MetaChange::PutLease(id, Lease { ttl_seconds, deadline: None }));
        }
        for kv in self.versions {
            image.partitions[ShardId::of_key(kv.key(), shard_count).index()].adopt(&kv);
        }
        for partition in &mut image.partitions {
            while !partition.discard_step(self.compacted, usize::MAX) {}
        }
        Ok(image)
    }
}
