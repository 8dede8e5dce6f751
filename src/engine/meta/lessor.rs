//! The primary's lease timers, which last for one epoch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::{Lease, LeaseTime, Leases, MetaChange};
use crate::api::LeaseId;
use crate::engine::types::Moment;

/// How often the clock is logged while any lease exists: the most that a failover sets it back.
const CLOCK_INTERVAL: Duration = Duration::from_millis(250);
/// A lease is looked at this often, and its deadline is logged if it wasn't renewed in between.
const QUIET_INTERVAL: Duration = Duration::from_millis(400);
const DEADLINES_PER_CHANGE_MAX: usize = 2048;

/// The least time that a holder gets to reach a new primary.
const GRACE: Duration = Duration::from_secs(1);
/// After an outage this long, holders have backed off, and get the long grace or their TTL if that is less.
const LONG_OUTAGE: Duration = Duration::from_secs(5);
const LONG_GRACE: Duration = Duration::from_secs(10);
/// A shorter wait for a renewal's reply leaves its holder most of the least TTL.
const HARMLESS_DELAY: Duration = Duration::from_millis(250);

struct Timer {
    deadline: LeaseTime,
    /// The timer's place in `due`, at or before `deadline`: a renewal doesn't move it there.
    queued: LeaseTime,
    /// When it is next looked at, if the log holds no deadline for it.
    unlogged: Option<LeaseTime>,
}

pub struct Lessor {
    clock_at_start: LeaseTime,
    start: Moment,
    last_id: LeaseId,
    /// The leases of earlier epochs that have no timer yet. Millions of them would take too long to set at once.
    inherited: Leases,
    grace: Duration,
    timers: BTreeMap<LeaseId, Timer>,
    due: BTreeSet<(LeaseTime, LeaseId)>,
    /// When to look at a lease, and its deadline at the previous look.
    unlogged: VecDeque<(LeaseTime, LeaseId, LeaseTime)>,
    /// Since when the replies to renewals have been held back, and until when no lease expires on that account.
    delayed_since: Option<Moment>,
    expires_from: Moment,
}

impl Lessor {
    /// `outage` is how long this node has known no primary, or `None` if it has known none since it started.
    pub fn new(leases: &Leases, now: Moment, outage: Option<Duration>, random: u64) -> Self {
        Self {
            clock_at_start: leases.clock(),
            start: now,
            last_id: LeaseId((random >> 2) as i64),
            inherited: leases.clone(),
            grace: if outage.is_some_and(|outage| outage < LONG_OUTAGE) { GRACE } else { LONG_GRACE },
            timers: BTreeMap::new(),
            due: BTreeSet::new(),
            unlogged: VecDeque::new(),
            delayed_since: None,
            expires_from: Moment(0),
        }
    }

    fn inherited_deadline(&self, lease: Lease) -> LeaseTime {
        match lease.deadline {
            Some(logged) => logged.max(self.clock_at_start.after(self.grace.min(lease.ttl()))),
            None => self.clock_at_start.after(lease.ttl()),
        }
    }

    /// Gives the lease a timer, if it is inherited.
    fn adopt(&mut self, id: LeaseId) {
        let Some(lease) = self.inherited.get(id) else { return };
        self.inherited.remove(id);
        let (deadline, look) =
            (self.inherited_deadline(lease), lease.deadline.is_none().then_some(self.clock_at_start));
        self.unlogged.extend(look.map(|look| (look, id, deadline)));
        self.timers.insert(id, Timer { deadline, queued: deadline, unlogged: look });
        self.due.insert((deadline, id));
    }

    /// Gives up to `count_max` inherited leases their timers. Until it has one, a lease can't expire.
    pub fn adopt_some(&mut self, count_max: usize) {
        let ids: Vec<_> = self.inherited.ids_after(None).take(count_max).collect();
        ids.into_iter().for_each(|id| self.adopt(id));
    }

    fn clock(&self, now: Moment) -> LeaseTime {
        self.clock_at_start.after(now - self.start)
    }

    /// A positive id that no lease has. Each epoch counts from its own random start, so an old one doesn't return.
    pub fn fresh_id(&mut self) -> LeaseId {
        loop {
            self.last_id.0 += 1;
            let is_above_all = self.timers.last_key_value().is_none_or(|(highest, _)| *highest < self.last_id);
            if (is_above_all || !self.timers.contains_key(&self.last_id)) && self.inherited.get(self.last_id).is_none()
            {
                return self.last_id;
            }
        }
    }

    pub fn grant(&mut self, now: Moment, id: LeaseId, ttl_seconds: i64) -> MetaChange {
        self.grant_for(now, id, Duration::from_secs(ttl_seconds.unsigned_abs()))
    }

    /// The lease shows, and is renewed for, its TTL rounded up to whole seconds.
    pub fn grant_for(&mut self, now: Moment, id: LeaseId, ttl: Duration) -> MetaChange {
        let deadline = self.clock(now).after(ttl);
        let lease = Lease { ttl_seconds: ttl.as_millis().div_ceil(1000) as i64, deadline: Some(deadline) };
        self.timers.insert(id, Timer { deadline, queued: deadline, unlogged: None });
        self.due.insert((deadline, id));
        MetaChange::PutLease(id, lease)
    }

    /// Returns the change that must be logged before the renewal is acknowledged, if the log holds a deadline.
    pub fn renew(&mut self, now: Moment, id: LeaseId, lease: Lease) -> Option<MetaChange> {
        self.adopt(id);
        let clock = self.clock(now);
        let timer = self.timers.get_mut(&id).expect("every lease has a timer");
        timer.deadline = timer.deadline.max(clock.after(lease.ttl()));
        lease.deadline?;
        let look = clock.after(QUIET_INTERVAL);
        timer.unlogged = Some(look);
        self.unlogged.push_back((look, id, timer.deadline));
        Some(MetaChange::RenewLease(id))
    }

    pub fn revoke(&mut self, id: LeaseId) -> MetaChange {
        self.adopt(id);
        let timer = self.timers.remove(&id).expect("every lease has a timer");
        self.due.remove(&(timer.queued, id));
        MetaChange::RevokeLease(id)
    }

    pub fn remaining(&self, now: Moment, id: LeaseId) -> Option<Duration> {
        let inherited = || self.inherited.get(id).map(|lease| self.inherited_deadline(lease));
        let deadline = self.timers.get(&id).map(|timer| timer.deadline).or_else(inherited)?;
        Some(deadline.since(self.clock(now)))
    }

    /// Says whether a large write is holding the replies to renewals back. A holder may send no renewal until it has
    /// the last one's reply, so it gets some time after that.
    pub fn note_delay(&mut self, now: Moment, is_delayed: bool) {
        self.delayed_since = is_delayed.then(|| self.delayed_since.unwrap_or(now));
        if let Some(delay) = self.delayed_since.map(|since| now - since).filter(|delay| *delay > HARMLESS_DELAY) {
            self.expires_from = self.expires_from.max(now + delay.min(GRACE));
        }
    }

    /// A lease whose time is up. It stays so until it is revoked or renewed.
    pub fn expired(&mut self, now: Moment) -> Option<LeaseId> {
        if now < self.expires_from {
            return None;
        }
        let clock = self.clock(now);
        while let Some(&(queued, id)) = self.due.first().filter(|(queued, _)| *queued <= clock) {
            let timer = self.timers.get_mut(&id).expect("every due lease has a timer");
            if timer.deadline <= clock {
                return Some(id);
            }
            timer.queued = timer.deadline;
            self.due.remove(&(queued, id));
            self.due.insert((timer.queued, id));
        }
        None
    }

    pub fn has_time_to_log(&self, now: Moment, logged: &Leases) -> bool {
        let clock = self.clock(now);
        let backlog = self.unlogged.get(DEADLINES_PER_CHANGE_MAX).is_some_and(|(look, ..)| *look <= clock);
        backlog || (logged.count() > 0 && clock.since(logged.clock()) >= CLOCK_INTERVAL)
    }

    /// The clock, with the deadlines of leases that have gone quiet. The caller must log it.
    pub fn time_to_log(&mut self, now: Moment) -> MetaChange {
        let clock = self.clock(now);
        let mut deadlines = Vec::new();
        for _ in 0..DEADLINES_PER_CHANGE_MAX {
            let Some((look, id, seen)) = self.unlogged.pop_front_if(|(look, ..)| *look <= clock) else { break };
            // The id may since have been revoked and granted again.
            let Some(timer) = self.timers.get_mut(&id).filter(|timer| timer.unlogged == Some(look)) else { continue };
            timer.unlogged = (timer.deadline != seen).then(|| clock.after(QUIET_INTERVAL));
            match timer.unlogged {
                Some(look) => self.unlogged.push_back((look, id, timer.deadline)),
                None => deadlines.push((id, timer.deadline)),
            }
        }
        MetaChange::LeaseClock { now: clock, deadlines }
    }
}
