//! The hub's interface: streams, their requests, and the pump that drives everything else.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use slab::Slab;

use super::access::Permissions;
use super::audience::{Audience, Interest, WatcherKey};
use super::event::{Meter, SharedEvent};
use super::feed::Feed;
use super::queue::{Notice, ResponseQueue};
use super::stream::{Stream, Watcher};
use super::{StreamId, WatchLimits};
use crate::api::{Error, Revision, Span, WatchCreate, WatchId, WatchRequest, WatchResponse};
use crate::engine::mvcc::Replica;
use crate::engine::types::{Caller, Moment};

/// What a watcher, its group and their index entries take, besides the span.
const WATCH_BYTES: usize = 512;

pub struct Hub {
    pub(super) limits: WatchLimits,
    pub(super) rng: fastrand::Rng,
    pub(super) streams: Slab<Stream>,
    pub(super) watchers: Slab<Watcher>,
    watch_bytes: usize,
    pub(super) audience: Audience,
    /// Serves the live watchers.
    pub(super) feed: Feed,
    pub(super) live_count: usize,
    pub(super) meter: Meter,
    pub(super) permissions: Permissions,
    /// Streams that may be able to catch up or answer a progress request. Closed ones may still be listed.
    pub(super) scheduled: VecDeque<StreamId>,
    /// Streams whose progress request waits for the feed.
    pub(super) awaiting_feed: BTreeSet<StreamId>,
    pub(super) timers: BTreeSet<(Moment, StreamId)>,
    pub(super) ready: Vec<StreamId>,
}

fn watch_bytes(span: &Span) -> usize {
    WATCH_BYTES + span.key.len() + span.end.len()
}

impl Hub {
    pub fn new(limits: WatchLimits, seed: u64) -> Self {
        Self {
            limits,
            rng: fastrand::Rng::with_seed(seed),
            streams: Slab::new(),
            watchers: Slab::new(),
            watch_bytes: 0,
            audience: Audience::default(),
            feed: Feed::after(Revision(0)),
            live_count: 0,
            meter: Meter::default(),
            permissions: Permissions::default(),
            scheduled: VecDeque::new(),
            awaiting_feed: BTreeSet::new(),
            timers: BTreeSet::new(),
            ready: Vec::new(),
        }
    }

    pub fn open(&mut self) -> StreamId {
        StreamId(self.streams.insert(Stream::default()))
    }

    pub fn close(&mut self, stream: StreamId) {
        while let Some((_, &watcher)) = self.streams[stream.0].watchers.first_key_value() {
            self.remove(watcher);
        }
        if let Some(moment) = self.streams.remove(stream.0).notify_at {
            self.timers.remove(&(moment, stream));
        }
        self.awaiting_feed.remove(&stream);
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
                let (revision, state) = (present.unwrap_or(self.feed.complete()), &mut self.streams[stream.0]);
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
        let revision = replica.present().unwrap_or(self.feed.complete());
        let outbox = self.streams[stream.0].outbox_to_fill(stream, &mut self.ready);
        outbox.push_notice(WatchId::NONE, revision, Notice::Refused(error), 1);
    }

    /// Does a bounded amount of work, and returns true if more is waiting. Appends to `ready` the streams that had
    /// nothing to take and now have something.
    pub fn pump(&mut self, replica: &impl Replica, now: Moment, ready: &mut Vec<StreamId>) -> bool {
        let more = replica.present().is_some_and(|present| {
            let Some(permitted) = self.permitted_through(replica, present) else { return true };
            self.serve_live(replica, permitted);
            self.serve_scheduled(replica, permitted);
            let timers_due = self.fire_timers(now);
            timers_due || self.has_work() || self.feed.complete() < present
        });
        ready.extend(self.ready.drain(..).filter(|stream| self.streams.contains(stream.0)));
        more
    }

    /// True if a pump has work even though no key changed, as it may once [`Hub::next`] has made room.
    pub fn has_work(&self) -> bool {
        !self.scheduled.is_empty() || self.permissions.is_review_due()
    }

    /// The stream's next response. While they are not taken, its watches fall behind and cost no more memory.
    pub fn next(&mut self, stream: StreamId) -> Option<WatchResponse<Rc<SharedEvent>>> {
        let response = self.streams[stream.0].outbox.pop(self.limits.fragment_bytes)?;
        self.schedule(stream);
        Some(response)
    }

    /// The revision up to which the live watchers have been served. `None` if there is no watcher.
    pub fn cursor(&self) -> Option<Revision> {
        (!self.watchers.is_empty()).then(|| self.feed.complete())
    }

    pub fn watcher_count(&self) -> usize {
        self.watchers.len()
    }

    pub fn lagging_count(&self) -> usize {
        self.watchers.len() - self.live_count
    }

    /// The memory of the events that wait in streams.
    pub fn buffered_bytes(&self) -> usize {
        self.meter.get()
    }

    /// True if the outbox holds less than `bytes_max`, and the hub as a whole is within its limit.
    pub(super) fn has_room(&self, outbox: &ResponseQueue, bytes_max: usize) -> bool {
        outbox.is_empty() || outbox.size_bytes() < bytes_max && self.meter.get() < self.limits.hub_buffer_bytes_max
    }

    fn is_flooded(&self, stream: StreamId) -> bool {
        self.streams[stream.0].outbox.notice_count() / 2 >= self.limits.watches_per_stream_max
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
        let watch_bytes = self.watch_bytes + watch_bytes(&interest.span);
        let flooded = self.is_flooded(id);
        let stream = &mut self.streams[id.0];
        if create.start_revision.0 < 0 {
            return Err(Error::Compacted);
        } else if interest.span.is_empty() {
            return Err(Error::WatchRangeEmpty);
        } else if create.id.0 != 0 && stream.watchers.contains_key(&create.id) {
            return Err(Error::DuplicateWatchId);
        } else if flooded
            || stream.watchers.len() >= self.limits.watches_per_stream_max
            || watch_bytes > self.limits.hub_watch_bytes_max
        {
            return Err(Error::TooManyRequests);
        }
        self.watch_bytes = watch_bytes;

        let watcher = Watcher {
            stream: id,
            id: if create.id.0 == 0 { stream.unused_id() } else { create.id },
            group: self.audience.join(interest, &mut self.rng),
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
        self.admit(key, present);
        Ok(key)
    }

    /// Removes a watcher, with a last word to its client.
    pub(super) fn end(&mut self, key: WatcherKey, revision: Revision, notice: Notice) {
        let watcher = self.remove(key);
        self.streams[watcher.stream.0].notify(&watcher, revision, notice, &mut self.ready);
    }

    fn remove(&mut self, key: WatcherKey) -> Watcher {
        self.unseat(key);
        let watcher = self.watchers.remove(key);
        let stream = &mut self.streams[watcher.stream.0];
        stream.watchers.remove(&watcher.id);
        stream.future_starts.remove(&(watcher.start_revision, key));
        stream.notified.remove(&key);
        stream.remove_lagging(watcher.cohort(), key);
        self.watch_bytes -= watch_bytes(&self.audience.groups[watcher.group].interest.span);
        self.audience.leave(watcher.group);
        watcher
    }
}
