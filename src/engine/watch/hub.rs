//! The hub's interface: streams, their requests, and the pump that drives everything else.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::access::Permissions;
use super::audience::{GroupKey, Interest, WatcherKey};
use super::event::{Batch, Events, SharedBatch};
use super::live::{Group, Round};
use super::matcher::{Matcher, Parcel};
use super::queue::Notice;
use super::stream::{Stream, Watcher};
use super::{StreamId, WatchLimits};
use crate::api::{Error, Revision, Span, WatchCreate, WatchId, WatchRequest, WatchResponse};
use crate::engine::account::{Account, Class, Reservation};
use crate::engine::mvcc::Replica;
use crate::engine::types::{Caller, Moment};

/// What a watcher, its groups and their index entries take, besides the span.
const WATCH_BYTES: usize = 1024;
/// While memory is short, a stream with this many unread answers has its creates refused.
const SHORT_NOTICES_MAX: usize = 16;

pub struct Hub {
    pub(super) limits: WatchLimits,
    pub(super) rng: fastrand::Rng,
    pub(super) account: Arc<Account>,
    pub(super) matcher: Arc<Matcher>,
    pub(super) core: usize,
    pub(super) streams: Slab<Stream>,
    pub(super) watchers: Slab<Watcher>,
    /// For the watchers.
    reservation: Reservation,
    /// Only looked up in, so their random order never shows.
    pub(super) groups: HashMap<GroupKey, Group>,
    pub(super) by_interest: HashMap<Interest, GroupKey>,
    pub(super) live_count: usize,
    pub(super) permissions: Permissions,
    /// Collected from the matcher, and to be delivered after `round`.
    pub(super) parcels: VecDeque<Parcel>,
    pub(super) round: Option<Round>,
    /// The live watchers have been given every event up to here.
    pub(super) served: Revision,
    /// The matcher may have missed events below this.
    pub(super) gap_end: Revision,
    /// Streams that may be able to catch up or answer a progress request. Closed ones may still be listed.
    pub(super) scheduled: VecDeque<StreamId>,
    /// Scheduled streams that wait for memory.
    pub(super) starved: VecDeque<StreamId>,
    /// Streams whose progress request waits for `served` to move.
    pub(super) awaiting_feed: BTreeSet<StreamId>,
    pub(super) timers: BTreeSet<(Moment, StreamId)>,
    pub(super) ready: Vec<StreamId>,
    /// Streams whose watchers are being freed.
    pub(super) ending: BTreeSet<StreamId>,
    pub(super) large_batches: Vec<Rc<Batch>>,
    pub(super) unused_batches: Vec<SharedBatch>,
    pub(super) next_eviction: Moment,
}

fn watch_bytes(span: &Span) -> usize {
    WATCH_BYTES + span.key.len() + span.end.len()
}

impl Hub {
    pub fn new(limits: WatchLimits, matcher: Arc<Matcher>, core: usize, account: Arc<Account>, seed: u64) -> Self {
        Self {
            limits,
            rng: fastrand::Rng::with_seed(seed),
            reservation: account.open(Class::Streams),
            account,
            matcher,
            core,
            streams: Slab::new(),
            watchers: Slab::new(),
            groups: HashMap::default(),
            by_interest: HashMap::default(),
            live_count: 0,
            permissions: Permissions::default(),
            parcels: VecDeque::new(),
            round: None,
            served: Revision(0),
            gap_end: Revision(0),
            scheduled: VecDeque::new(),
            starved: VecDeque::new(),
            awaiting_feed: BTreeSet::new(),
            timers: BTreeSet::new(),
            ready: Vec::new(),
            ending: BTreeSet::new(),
            large_batches: Vec::new(),
            unused_batches: Vec::new(),
            next_eviction: Moment(0),
        }
    }

    pub fn open(&mut self) -> StreamId {
        StreamId(self.streams.insert(Stream::new(&self.account)))
    }

    /// Takes a client's request, and is to be followed by a [`Hub::pump`]. If the replica has just stopped serving,
    /// a create is refused with `NoPrimary`. `reader` has just been authorized for it.
    pub fn handle(
        &mut self,
        replica: &impl Replica,
        now: Moment,
        stream: StreamId,
        request: WatchRequest,
        reader: &Caller,
    ) {
        let present = replica.present();
        match (request, present) {
            _ if self.is_evicted(stream) => {}
            (WatchRequest::Create(create), Some(present)) => {
                match (
                    self.create(now, stream, &create, present, reader),
                    replica.resumption_after(create.start_revision),
                ) {
                    (Err(error), _) => self.refuse(replica, stream, error),
                    (Ok(key), Some(resumed)) => {
                        self.end_unasked(key, Revision(0), Notice::Compacted(resumed.max(replica.compacted())));
                    }
                    (Ok(_), None) => {}
                }
            }
            (WatchRequest::Create(_), None) => self.refuse(replica, stream, Error::NoPrimary),
            (WatchRequest::Cancel(id), _) => {
                let (revision, state) = (present.unwrap_or(self.served), &mut self.streams[stream.0]);
                if let Some(&watcher) = state.watchers.get(&id) {
                    self.end(watcher, revision, Notice::Canceled);
                } else if state.overtaken.remove(&id) {
                    state.outbox_to_fill(stream, &mut self.ready).push_notice(id, revision, Notice::Canceled, 1);
                }
            }
            (WatchRequest::Progress, Some(present)) => self.request_progress(stream, present),
            (WatchRequest::Progress, None) => {}
        }
    }

    /// Answers a create with a refusal.
    pub fn refuse(&mut self, replica: &impl Replica, stream: StreamId, error: Error) {
        let error = if self.is_flooded(stream) { Error::TooManyRequests } else { error };
        let revision = replica.present().unwrap_or(self.served);
        let outbox = self.streams[stream.0].outbox_to_fill(stream, &mut self.ready);
        outbox.push_notice(WatchId::NONE, revision, Notice::Refused(error), 1);
    }

    /// Does a bounded amount of work, and returns true if more is waiting. Appends to `ready` the streams that had
    /// nothing to take and now have something.
    pub fn pump(&mut self, replica: &impl Replica, now: Moment, ready: &mut Vec<StreamId>) -> bool {
        let more = replica.present().is_some_and(|present| {
            let Some(permitted) = self.permitted_through(replica, present) else { return true };
            let has_parcels = self.serve_live(replica, permitted);
            self.serve_scheduled(replica, permitted);
            let timers_due = self.fire_timers(now);
            timers_due || has_parcels || self.has_work() || self.awaits_move_that_came()
        });
        self.evict_stalled(now);
        // Last, since it must follow every use of the matcher's lock.
        let more = more | self.release() | self.matcher.is_due(replica);
        ready.extend(self.ready.drain(..).filter(|stream| self.streams.contains(stream.0)));
        more
    }

    /// True if a pump has work even though no key changed, as it may once [`Hub::next`] has made room.
    pub fn has_work(&self) -> bool {
        !self.scheduled.is_empty() || self.may_feed_starved() || self.permissions.is_review_due()
    }

    /// The stream's next response. While they are not taken, its watches fall behind and cost no more memory.
    pub fn next(&mut self, stream: StreamId) -> Option<WatchResponse<Events>> {
        let response = self.streams[stream.0].outbox.pop(self.limits.fragment_bytes)?;
        self.streams[stream.0].has_moved = true;
        self.schedule(stream);
        Some(response)
    }

    /// Has [`Hub::next`] give `response` again. A taker that sends it in parts keeps nothing in between, so that
    /// evicting the stream frees all that it holds.
    pub fn put_back(&mut self, stream: StreamId, response: WatchResponse<Events>) {
        self.streams[stream.0].outbox.put_back(response);
    }

    /// If a progress request waits, asks to be woken when the matcher moves. True if it already has.
    fn awaits_move_that_came(&self) -> bool {
        !self.awaiting_feed.is_empty() && {
            self.matcher.wake_on_move(self.core);
            self.matcher.cursor().is_some_and(|cursor| cursor > self.served)
        }
    }

    pub fn watcher_count(&self) -> usize {
        self.watchers.len()
    }

    pub fn lagging_count(&self) -> usize {
        self.watchers.len() - self.live_count
    }

    fn is_flooded(&self, stream: StreamId) -> bool {
        let unread = self.streams[stream.0].outbox.notice_count();
        unread / 2 >= self.limits.watches_per_stream_max
            || unread >= SHORT_NOTICES_MAX && self.account.is_short(Class::Events)
    }

    fn create(
        &mut self,
        now: Moment,
        id: StreamId,
        create: &WatchCreate,
        present: Revision,
        reader: &Caller,
    ) -> Result<WatcherKey, Error> {
        let interest = Interest::new(create);
        let flooded = self.is_flooded(id);
        let stream = &mut self.streams[id.0];
        if create.start_revision.0 < 0 {
            return Err(Error::Compacted);
        } else if interest.span.is_empty() {
            return Err(Error::WatchRangeEmpty);
        } else if create.id.0 != 0 && stream.watchers.contains_key(&create.id) {
            return Err(Error::DuplicateWatchId);
        } else if flooded || stream.watchers.len() >= self.limits.watches_per_stream_max {
            return Err(Error::TooManyRequests);
        }
        self.reservation.try_grow(watch_bytes(&interest.span))?;

        let group = self.join(interest, present);
        let stream = &mut self.streams[id.0];
        let watcher = Watcher {
            stream: id,
            id: if create.id.0 == 0 { stream.unused_id() } else { create.id },
            group,
            reader: self.permissions.hold(reader),
            start_revision: create.start_revision,
            next: if create.start_revision.0 == 0 { present.next() } else { create.start_revision },
            seat: None,
            may_fragment: create.fragment,
            quiet: true,
        };
        stream.notify(&watcher, present, Notice::Created, &mut self.ready);
        stream.progress_revision_min = present;
        let key = self.watchers.vacant_key();
        stream.watchers.insert(watcher.id, key);
        stream.overtaken.remove(&watcher.id);
        if create.start_revision > present {
            stream.future_starts.insert((create.start_revision, key));
        }
        self.watchers.insert(watcher);
        if create.progress_notify {
            self.notify_on_timer(key, now);
        }
        // Only a pass over history tells whether that is compacted.
        if self.watchers[key].next <= present {
            self.lag(key)
        } else {
            self.admit(key)
        }
        Ok(key)
    }

    /// Removes a watcher, with a last word to its client.
    pub(super) fn end(&mut self, key: WatcherKey, revision: Revision, notice: Notice) {
        let watcher = self.remove(key);
        self.streams[watcher.stream.0].notify(&watcher, revision, notice, &mut self.ready);
    }

    pub(super) fn remove(&mut self, key: WatcherKey) -> Watcher {
        self.unseat(key);
        let watcher = self.watchers.remove(key);
        let stream = &mut self.streams[watcher.stream.0];
        stream.watchers.remove(&watcher.id);
        stream.future_starts.remove(&(watcher.start_revision, key));
        stream.notified.remove(&key);
        stream.remove_lagging(watcher.cohort(), key);
        self.reservation.set(self.reservation.bytes() - watch_bytes(&self.groups[&watcher.group].interest.span));
        self.leave(watcher.group);
        watcher
    }
}
