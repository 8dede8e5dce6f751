//! Which leases exist, and what the log says of their time.

use std::ops::Bound;
use std::time::Duration;

use imbl::OrdMap;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::LeaseId;

/// The cluster's lease clock, in microseconds. It runs only while there is a primary, which logs it, and the next
/// primary resumes from the logged reading. So it never runs ahead of real time, and no lease ends early.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct LeaseTime(pub u64);

impl LeaseTime {
    #[must_use]
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_micros() as u64)
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Lease {
    pub ttl_seconds: i64,
    /// `None` while the lease is being renewed off the log: a new primary then gives it its whole TTL.
    pub deadline: Option<LeaseTime>,
}

impl Lease {
    pub fn ttl(&self) -> Duration {
        Duration::from_secs(self.ttl_seconds.unsigned_abs())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leases {
    table: OrdMap<LeaseId, Lease>,
    clock: LeaseTime,
}

impl Leases {
    /// What one lease takes on the primary: two tables and a timer.
    pub const BYTES_EACH: u64 = 200;

    pub fn get(&self, id: LeaseId) -> Option<Lease> {
        self.table.get(&id).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (LeaseId, Lease)> {
        self.table.iter().map(|(id, lease)| (*id, *lease))
    }

    /// The ids above `last`, in order.
    pub fn ids_after(&self, last: Option<LeaseId>) -> impl Iterator<Item = LeaseId> {
        self.table.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).map(|(id, _)| *id)
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub fn size_bytes(&self) -> u64 {
        self.count() as u64 * Self::BYTES_EACH
    }

    pub fn clock(&self) -> LeaseTime {
        self.clock
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = (LeaseId, Lease)> + Send {
        self.table.into_iter()
    }

    /// A grant is a reading of the clock too. None is logged while there are no leases, so the last may be hours old,
    /// and a primary that resumed from it would give the lease those hours.
    pub(super) fn put(&mut self, id: LeaseId, lease: Lease) {
        let granted = lease.deadline.map(|deadline| deadline.0.saturating_sub(lease.ttl().as_micros() as u64));
        self.set_clock(LeaseTime(granted.unwrap_or_default()));
        self.table.insert(id, lease);
    }

    pub(super) fn remove(&mut self, id: LeaseId) {
        self.table.remove(&id);
    }

    pub(super) fn set_clock(&mut self, now: LeaseTime) {
        self.clock = self.clock.max(now);
    }

    pub(super) fn set_deadline(&mut self, id: LeaseId, deadline: Option<LeaseTime>) {
        if let Some(lease) = self.table.get_mut(&id) {
            lease.deadline = deadline;
        }
    }
}
