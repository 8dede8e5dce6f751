//! The state of one stream and of one watcher.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::audience::{GroupKey, WatcherKey};
use super::event::{Batch, SharedEvent};
use super::feed::Feed;
use super::queue::{Delivery, Notice, ResponseQueue};
use crate::api::{Revision, WatchId};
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
    /// No event below it is owed. A live watcher is also owed none that the hub's feed has completed.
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
    pub gathered: Vec<Rc<SharedEvent>>,
}

#[derive(Default)]
pub struct Stream {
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
    pub progress_requests: u64,
    /// The least that a requested notice may state: the revision when it was asked for, and whatever the client has
    /// been shown, or a client that resumed from the notice would get events twice.
    pub progress_revision_min: Revision,
}

impl Stream {
    /// `ready` lists the streams whose outbox has stopped being empty.
    pub fn outbox_to_fill(&mut self, id: StreamId, ready: &mut Vec<StreamId>) -> &mut ResponseQueue {
        if self.outbox.is_empty() {
            ready.push(id);
        }
        &mut self.outbox
    }

    pub fn notify(&mut self, watcher: &Watcher, revision: Revision, notice: Notice, ready: &mut Vec<StreamId>) {
        self.outbox_to_fill(watcher.stream, ready).push_notice(watcher.id, revision, notice, 1);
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
