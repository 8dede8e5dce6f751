//! What a stream has yet to take. Events wait as references to shared batches, and become responses only when taken.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::event::{Batch, Events, SharedEvent};
use crate::api::{Revision, WatchId, WatchNotice, WatchResponse};
use crate::engine::account::{Account, Class, Reservation};

pub type Notice = WatchNotice<Events>;
pub type Response = WatchResponse<Events>;

/// A batch, from one of its events on, for one watch.
pub struct Delivery {
    pub id: WatchId,
    pub batch: Rc<Batch>,
    pub first: usize,
    pub may_fragment: bool,
    /// The header states this, or the revision of the response's last event if that is higher.
    pub header_revision: Revision,
}

enum Queued {
    Events(Delivery),
    /// A response, and how many times it is to be sent.
    Notice(Response, u64),
}

pub struct ResponseQueue {
    /// A response that its taker has sent only a part of.
    unfinished: Option<Response>,
    queue: VecDeque<Queued>,
    /// For the entries beyond the spare ones. Each batch has its own.
    reservation: Reservation,
    /// A run of deliveries of one batch counts it once.
    batch_bytes: usize,
    notice_count: usize,
}

/// An emptied queue keeps room for at most this many entries.
const SPARE_ENTRIES_MAX: usize = 16;

fn delivers(queued: Option<&Queued>, batch: &Rc<Batch>) -> bool {
    matches!(queued, Some(Queued::Events(delivery)) if Rc::ptr_eq(&delivery.batch, batch))
}

impl ResponseQueue {
    pub fn new(account: &Arc<Account>) -> Self {
        let reservation = account.open(Class::Events);
        Self { unfinished: None, queue: VecDeque::new(), reservation, batch_bytes: 0, notice_count: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.unfinished.is_none()
    }

    /// True if it is empty, or else holds less than `bytes_max` and memory is not short.
    pub fn has_room(&self, bytes_max: usize) -> bool {
        let size_bytes = self.batch_bytes + self.queue.len() * size_of::<Queued>();
        self.is_empty() || size_bytes < bytes_max && !self.reservation.is_short()
    }

    fn settle(&mut self) {
        self.reservation.set(self.queue.capacity().saturating_sub(SPARE_ENTRIES_MAX) * size_of::<Queued>());
    }

    pub fn put_back(&mut self, response: Response) {
        self.unfinished = Some(response);
    }

    pub fn notice_count(&self) -> usize {
        self.notice_count
    }

    pub fn ends_with(&self, batch: &Rc<Batch>) -> bool {
        delivers(self.queue.back(), batch)
    }

    pub fn push_events(&mut self, delivery: Delivery) {
        if !self.ends_with(&delivery.batch) {
            self.batch_bytes += delivery.batch.size_bytes;
        }
        self.queue.push_back(Queued::Events(delivery));
        self.settle();
    }

    /// Equal refusals in a row take one entry, so a client that sends and never reads costs no more memory.
    pub fn push_notice(&mut self, id: WatchId, revision: Revision, notice: Notice, times: u64) {
        if let (Some(Queued::Notice(last, last_times)), Notice::Refused(error)) = (self.queue.back_mut(), &notice)
            && matches!(last.notice, Notice::Refused(last_error) if last_error == *error)
            && last.id == id
        {
            *last_times += times;
            return;
        }
        self.queue.push_back(Queued::Notice(Response { id, revision, notice }, times));
        self.notice_count += 1;
        self.settle();
    }

    pub fn pop(&mut self, response_bytes: usize) -> Option<Response> {
        if self.unfinished.is_some() {
            return self.unfinished.take();
        }
        let (response, is_last) = match self.queue.front_mut()? {
            Queued::Events(delivery) => {
                (delivery.take_response(response_bytes), delivery.first == delivery.batch.events.len())
            }
            Queued::Notice(response, times) => {
                *times -= 1;
                (response.clone(), *times == 0)
            }
        };
        if is_last {
            match self.queue.pop_front()? {
                Queued::Events(done) if delivers(self.queue.front(), &done.batch) => {}
                Queued::Events(done) => self.batch_bytes -= done.batch.size_bytes,
                Queued::Notice(..) => self.notice_count -= 1,
            }
            if self.queue.is_empty() {
                self.queue.shrink_to(SPARE_ENTRIES_MAX);
                self.settle();
            }
        }
        Some(response)
    }
}

impl Delivery {
    fn take_response(&mut self, response_bytes: usize) -> Response {
        let rest = &self.batch.events[self.first..];
        let (length, fragment) = if self.batch.size_bytes <= response_bytes {
            (rest.len(), false)
        } else {
            cut(rest, response_bytes, self.may_fragment)
        };
        let events = Events { batch: self.batch.clone(), range: self.first..self.first + length };
        self.first += length;
        let revision = self.header_revision.max(rest[length - 1].revision());
        Response { id: self.id, revision, notice: Notice::Events { events, fragment } }
    }
}

/// How many of `events` go in the next response, and whether that splits a revision.
fn cut(events: &[Arc<SharedEvent>], response_bytes: usize, may_fragment: bool) -> (usize, bool) {
    let mut bytes = 0;
    let fits = |event: &&Arc<SharedEvent>| {
        bytes += event.size_bytes();
        bytes <= response_bytes
    };
    let fitting = events.iter().take_while(fits).count().max(1);
    let Some(split) = events.get(fitting).map(|left_out| left_out.revision()) else { return (fitting, false) };
    match events.partition_point(|event| event.revision() < split) {
        0 if may_fragment => (fitting, true),
        0 => (events.partition_point(|event| event.revision() == split), false),
        whole => (whole, false),
    }
}
