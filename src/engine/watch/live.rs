//! Delivering the matcher's parcels to a core's live watchers, and the moves between live and lagging.

use std::rc::Rc;

use super::Hub;
use super::audience::{GroupKey, Interest, WatcherKey};
use super::event::Batch;
use super::matcher::Parcel;
use crate::api::Revision;
use crate::engine::mvcc::Replica;

/// The watchers of one core that want the same events.
pub struct Group {
    pub interest: Interest,
    /// Live and lagging.
    watcher_count: usize,
    live: Vec<WatcherKey>,
    /// Every event above this is yet to be delivered.
    begun: Revision,
}

/// A parcel that is being delivered. Its watchers are visited from the last down, so one that leaves its seat makes
/// another be visited twice at worst, and a watcher's `next` keeps it from getting anything twice.
pub enum Round {
    Events { group: GroupKey, batch: Rc<Batch>, seats_left: usize },
    Gap { from: Revision, mark: Revision, keys_left: usize },
}

impl Hub {
    /// Counts one more watcher in the group of `interest`.
    pub(super) fn join(&mut self, interest: Interest, present: Revision) -> GroupKey {
        let key = *self.by_interest.entry(interest).or_insert_with_key(|interest| {
            let (key, begun) = self.matcher.subscribe(self.core, interest, present, &mut self.rng);
            self.groups.insert(key, Group { interest: interest.clone(), watcher_count: 0, live: Vec::new(), begun });
            key
        });
        self.group(key).watcher_count += 1;
        key
    }

    pub(super) fn leave(&mut self, key: GroupKey) {
        let group = self.group(key);
        group.watcher_count -= 1;
        if group.watcher_count == 0 {
            self.by_interest.remove(&self.groups[&key].interest);
            self.groups.remove(&key);
            self.matcher.unsubscribe(self.core, key);
        }
    }

    fn group(&mut self, key: GroupKey) -> &mut Group {
        self.groups.get_mut(&key).expect("a watcher's group lasts as long as it does")
    }

    /// Makes a watcher that is neither live nor lagging live, if all that it is owed is yet to be delivered.
    pub(super) fn admit(&mut self, key: WatcherKey) {
        let (next, group) = (self.watchers[key].next, self.watchers[key].group);
        if next > self.groups[&group].begun && next >= self.gap_end {
            let live = &mut self.group(group).live;
            live.push(key);
            self.watchers[key].seat = Some(live.len() - 1);
            self.live_count += 1;
        } else {
            self.lag(key);
        }
    }

    /// The watcher is owed everything from its `next` on.
    pub(super) fn lag(&mut self, key: WatcherKey) {
        self.unseat(key);
        let watcher = &self.watchers[key];
        self.streams[watcher.stream.0].lagging.entry(watcher.cohort()).or_default().insert(key);
        self.schedule(watcher.stream);
    }

    pub(super) fn unseat(&mut self, key: WatcherKey) {
        let Some(seat) = self.watchers[key].seat.take() else { return };
        let live = &mut self.group(self.watchers[key].group).live;
        live.swap_remove(seat);
        if let Some(&moved) = live.get(seat) {
            self.watchers[moved].seat = Some(seat);
        }
        self.live_count -= 1;
    }

    /// Takes a step of the node's matching, and one of delivering what is at or below `present`. True if there is more.
    pub(super) fn serve_live(&mut self, replica: &impl Replica, present: Revision) -> bool {
        self.matcher.collect(self.core, &mut self.parcels);
        self.matcher.step(self.core, replica, &self.account, self.limits.step_work);
        let cursor = self.matcher.cursor();
        self.matcher.collect(self.core, &mut self.parcels);
        let mut work_left = self.limits.step_work;
        while work_left > 0
            && let Some(mut round) = self.round.take().or_else(|| self.begin_round(present))
        {
            work_left -= 1;
            if !self.go_round(&mut round, &mut work_left) {
                self.round = Some(round);
            }
        }
        let has_parcels = self.round.is_some() || !self.parcels.is_empty() || self.matcher.has_parcels_for(self.core);
        match cursor {
            Some(cursor) if !has_parcels => self.mark_served(cursor.min(present)),
            Some(_) => {}
            None => self.wake_awaiting_feed(),
        }
        has_parcels
    }

    fn mark_served(&mut self, revision: Revision) {
        if revision > self.served {
            self.served = revision;
            self.wake_awaiting_feed();
        }
    }

    fn begin_round(&mut self, present: Revision) -> Option<Round> {
        let is_due =
            |parcel: &mut Parcel| !matches!(parcel, Parcel::Events(_, batch) if batch.last_revision() > present);
        Some(match self.parcels.pop_front_if(is_due)? {
            Parcel::Complete(revision) => {
                self.mark_served(revision.min(present));
                return None;
            }
            Parcel::Events(key, batch) => {
                // The group may have ended since, or another have taken its key: then no watcher is owed any of it.
                let seats_left = self.groups.get_mut(&key).map_or(0, |group| {
                    group.begun = group.begun.max(batch.last_revision());
                    group.live.len()
                });
                Round::Events { group: key, batch: self.hold(batch), seats_left }
            }
            Parcel::Gap { from, mark } => {
                self.gap_end = mark;
                Round::Gap { from, mark, keys_left: self.watchers.capacity() }
            }
        })
    }

    /// True if the round is complete.
    fn go_round(&mut self, round: &mut Round, work_left: &mut usize) -> bool {
        match round {
            Round::Events { group, batch, seats_left } => {
                let Some(live) = self.groups.get(group).map(|group| &group.live) else { return true };
                let (seats, after) = (take_last(seats_left, live.len(), work_left), batch.0.last_revision().next());
                let mut overwhelmed = Vec::new();
                for &key in &live[seats] {
                    let watcher = &mut self.watchers[key];
                    let (first, stream) = (batch.count_below(watcher.next), &mut self.streams[watcher.stream.0]);
                    let Some(event) = batch.events.get(first).filter(|_| stream.is_open()) else { continue };
                    if stream.outbox.ends_with(batch) || stream.outbox.has_room(self.limits.stream_buffer_bytes_max) {
                        stream.deliver(watcher, batch, first, Revision(0), &mut self.ready);
                        watcher.next = after;
                        stream.progress_revision_min = stream.progress_revision_min.max(after.previous());
                    } else {
                        watcher.next = event.revision();
                        overwhelmed.push(key);
                    }
                }
                overwhelmed.into_iter().for_each(|key| self.lag(key));
                *seats_left == 0
            }
            // Whoever is owed any of the history that is gone lags, and so is told.
            Round::Gap { from, mark, keys_left } => {
                for key in take_last(keys_left, usize::MAX, work_left) {
                    let watcher = self.watchers.get_mut(key);
                    if let Some(watcher) = watcher.filter(|watcher| watcher.seat.is_some() && watcher.next < *mark) {
                        watcher.next = watcher.next.max(*from);
                        self.lag(key);
                    }
                }
                *keys_left == 0
            }
        }
    }
}

/// The highest of the `left` places, of which `length` still exist, that there is work left for. At least one.
fn take_last(left: &mut usize, length: usize, work_left: &mut usize) -> std::ops::Range<usize> {
    let end = length.min(*left);
    *left = end.saturating_sub((*work_left).max(1));
    *work_left = work_left.saturating_sub(end - *left);
    *left..end
}
