//! The state of one stream and of one watcher.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use super::audience::{GroupKey, WatcherKey};
use super::event::{Batch, Gathered};
use super::feed::Feed;
use super::queue::{Delivery, Notice, ResponseQueue};
use crate::api::{Revision, WatchId};
use crate::engine::account::{Account, Class, Reservation};
use crate::engine::types::{Caller, Moment};

/// A stream of one hub. Once it is closed, its id may be given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub(super) usize);

pub struct Watcher {
    pub stream: StreamId,
    pub id: WatchId,
    pub group: GroupKey,
    pub reader: Rc<Caller>,
    /// As the client gave it.
    pub start_revision: Revision,
    /// No event below it is owed. A live watcher is also owed none that the hub has served.
    pub next: Revision,
    /// Its index in its group's `live`, or `None` while it lags.
    pub seat: Option<usize>,
    pub may_fragment: bool,
    /// It has had no event since its stream's timer last fired.
    pub quiet: bool,
}

/// Lagging watchers of one stream that are owed the same events, and so catch up together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cohort {
    pub next: Revision,
    pub group: GroupKey,
}

impl Watcher {
    pub fn cohort(&self) -> Cohort {
        Cohort { next: self.next, group: self.group }
    }
}

/// A cohort's pass over history, kept while it is inside a revision.
pub struct Pass {
    pub cohort: Cohort,
    pub feed: Feed,
    pub gathered: Gathered,
    pub reservation: Reservation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// Its watchers are being freed. It stays until its client closes it.
    Evicted,
    /// Its watchers are being freed, and then it goes.
    Closed,
}

pub struct Stream {
    pub phase: Phase,
    /// Since the last sweep for stalled streams, something has been taken, or has come to an empty outbox.
    pub has_moved: bool,
    pub watchers: BTreeMap<WatchId, WatcherKey>,
    /// Watches that the server has ended. etcd's clients still cancel those, and some wait for the answer.
    pub overtaken: BTreeSet<WatchId>,
    next_id: WatchId,
    pub outbox: ResponseQueue,
    /// The furthest behind comes first. No cohort is empty.
    pub lagging: BTreeMap<Cohort, BTreeSet<WatcherKey>>,
    pub pass: Option<Pass>,
    /// It is in the hub's list of streams with work to do.
    pub scheduled: bool,
    /// The watchers that were created with a start in the future.
    pub future_starts: BTreeSet<(Revision, WatcherKey)>,
    /// The watchers that asked for progress notices on a timer, and when that fires.
    pub notified: BTreeSet<WatcherKey>,
    pub notify_at: Option<Moment>,
    /// The first of those that the timer has yet to reach, while it is due.
    pub notify_from: WatcherKey,
    pub progress_requests: u64,
    /// The least that a requested notice may state: the revision when it was asked for, and whatever the client has
    /// been shown, or a client that resumed from the notice would get events twice.
    pub progress_revision_min: Revision,
}

impl Pass {
    pub fn new(cohort: Cohort, account: &Arc<Account>) -> Self {
        let feed = Feed::after(cohort.next.previous());
        Self { cohort, feed, gathered: Gathered::default(), reservation: account.open(Class::Events) }
    }
}

impl Stream {
    pub fn new(account: &Arc<Account>) -> Self {
        Self {
            phase: Phase::Open,
            has_moved: false,
            watchers: BTreeMap::new(),
            overtaken: BTreeSet::new(),
            next_id: WatchId(0),
            outbox: ResponseQueue::new(account),
            lagging: BTreeMap::new(),
            pass: None,
            scheduled: false,
            future_starts: BTreeSet::new(),
            notified: BTreeSet::new(),
            notify_at: None,
            notify_from: 0,
            progress_requests: 0,
            progress_revision_min: Revision(0),
        }
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Takes up to `count_max` watchers out of a cohort. The others stay behind, for a pass of their own.
    pub fn take_lagging(&mut self, cohort: Cohort, count_max: usize) -> Vec<WatcherKey> {
        let members = self.lagging.get(&cohort).into_iter().flatten().take(count_max).copied().collect::<Vec<_>>();
        members.iter().for_each(|&key| self.remove_lagging(cohort, key));
        members
    }

    /// `ready` lists the streams whose outbox has stopped being empty.
    pub fn outbox_to_fill(&mut self, id: StreamId, ready: &mut Vec<StreamId>) -> &mut ResponseQueue {
        if self.outbox.is_empty() {
            self.has_moved = true;
            ready.push(id);
        }
        &mut self.outbox
    }

    pub fn notify(&mut self, watcher: &Watcher, revision: Revision, notice: Notice, ready: &mut Vec<StreamId>) {
        if self.is_open() {
            self.outbox_to_fill(watcher.stream, ready).push_notice(watcher.id, revision, notice, 1);
        }
    }

    pub fn deliver(
        &mut self,
        watcher: &mut Watcher,
        batch: &Rc<Batch>,
        first: usize,
        header_revision: Revision,
        ready: &mut Vec<StreamId>,
    ) {
        watcher.quiet = false;
        let Watcher { id, may_fragment, .. } = *watcher;
        let delivery = Delivery { id, batch: batch.clone(), first, may_fragment, header_revision };
        self.outbox_to_fill(watcher.stream, ready).push_events(delivery);
    }

    /// Ids count from 0, and skip those that the client chose.
    pub fn unused_id(&mut self) -> WatchId {
        loop {
            let id = self.next_id;
            self.next_id.0 += 1;
            if !self.watchers.contains_key(&id) {
                return id;
            }
        }
    }

    pub fn remove_lagging(&mut self, cohort: Cohort, watcher: WatcherKey) {
        if self.lagging.get_mut(&cohort).is_some_and(|members| members.remove(&watcher) && members.is_empty()) {
            self.lagging.remove(&cohort);
            self.pass.take_if(|pass| pass.cohort == cohort);
        }
    }

    pub fn starts_above(&self, revision: Revision) -> bool {
        self.future_starts.last().is_some_and(|&(start, _)| start > revision)
    }
}
