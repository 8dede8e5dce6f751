//! A connection's way out, and the limits on what it may have under way.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use futures::io::AsyncWrite;

use crate::api::{Error, Outcome, Reply};
use crate::native::{self, Kind, Outbox, REPLY_BYTES_MAX};
use crate::service::{Permit, ReplySink, Service};

pub(super) const IN_FLIGHT_MAX: usize = 4096;
/// The read buffers that unanswered requests may keep alive.
const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;
/// A frame above this size takes its memory from the node's budget.
pub(super) const LARGE_BYTES: usize = 64 << 10;
/// Nothing more is encoded, or read, while this much is unwritten.
const UNWRITTEN_BYTES_MAX: usize = 128 << 10;
/// A reply that waits to be encoded holds only pointers into the store: at most a twelfth of its encoded size.
const WAITING_SHRINKAGE: usize = 12;
/// Past this much memory in waiting replies, the answers to reads are refused.
const WAITING_BYTES_MAX: usize = 16 << 20;

pub(super) struct Replies {
    service: Rc<Service>,
    outbox: RefCell<Outbox>,
    /// For the large frames in the outbox.
    permits: RefCell<Vec<Permit>>,
    /// Outcomes that found no room in the outbox, or that are large.
    waiting: RefCell<VecDeque<Waiting>>,
    waiting_bytes: Cell<usize>,
    in_flight: Cell<usize>,
    in_flight_bytes: Cell<usize>,
    task: Cell<Option<Waker>>,
}

struct Waiting {
    id: u64,
    outcome: Outcome,
    encoded_bytes_max: usize,
    _permit: Option<Permit>,
}

/// The requests that share one read buffer. The service holds it until the last is answered, and that is how long
/// the buffer counts against the connection.
pub(super) struct Batch {
    replies: Rc<Replies>,
    bytes: usize,
    _permit: Option<Permit>,
}

impl Batch {
    pub fn new(replies: &Rc<Replies>, bytes: usize, permit: Option<Permit>) -> Self {
        replies.in_flight_bytes.update(|total| total + bytes);
        Self { replies: replies.clone(), bytes, _permit: permit }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.replies.in_flight_bytes.update(|total| total - self.bytes);
    }
}

impl ReplySink for Batch {
    fn deliver(&self, id: u64, outcome: Outcome) {
        self.replies.deliver(id, outcome);
    }
}

#[inline]
fn put_outcome(out: &mut Vec<u8>, id: u64, outcome: &Outcome) {
    match outcome {
        Ok(reply) => native::put_message(out, Kind::REPLY, id, reply),
        Err(error) => native::put_error(out, id, *error),
    }
}

impl Replies {
    pub fn new(service: Rc<Service>) -> Rc<Self> {
        Rc::new(Self {
            service,
            outbox: RefCell::default(),
            permits: RefCell::default(),
            waiting: RefCell::default(),
            waiting_bytes: Cell::new(0),
            in_flight: Cell::new(0),
            in_flight_bytes: Cell::new(0),
            task: Cell::new(None),
        })
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.outbox.borrow().held_bytes() < UNWRITTEN_BYTES_MAX
    }

    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.has_room() && !self.is_saturated()
    }

    #[inline]
    pub fn is_saturated(&self) -> bool {
        let unanswered = self.in_flight.get() + self.waiting.borrow().len();
        unanswered >= IN_FLIGHT_MAX || self.in_flight_bytes.get() >= IN_FLIGHT_BYTES_MAX
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.get() == 0 && !self.has_waiting()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    #[inline]
    pub fn expect_one(&self) {
        self.in_flight.update(|count| count + 1);
    }

    pub fn wake_on_delivery(&self, task: &Waker) {
        self.task.set(Some(task.clone()));
    }

    #[inline]
    pub fn put(&self, put: impl FnOnce(&mut Vec<u8>)) {
        put(self.outbox.borrow_mut().buffer());
    }

    pub fn fail(&self, id: u64, error: Error) {
        self.put(|out| native::put_error(out, id, error));
    }

    /// Appends a stream's frame, and gives its length. If it is large and the node has no room, it is taken back.
    pub fn put_within_budget(&self, put: impl FnOnce(&mut Vec<u8>)) -> Result<usize, Error> {
        let mut outbox = self.outbox.borrow_mut();
        let out = outbox.buffer();
        let start = out.len();
        put(out);
        let bytes = out.len() - start;
        self.permits.borrow_mut().extend(self.reserve(bytes).inspect_err(|_| out.truncate(start))?);
        Ok(bytes)
    }

    fn reserve(&self, bytes: usize) -> Result<Option<Permit>, Error> {
        (bytes > LARGE_BYTES).then(|| self.service.reserve_reply(bytes)).transpose()
    }

    #[inline]
    fn deliver(&self, id: u64, outcome: Outcome) {
        self.in_flight.update(|count| count - 1);
        let encoded_bytes_max = outcome.as_ref().map_or(0, |reply| native::reply_bytes_bound(&reply.response));
        if encoded_bytes_max <= LARGE_BYTES && self.has_room() {
            self.put(|out| put_outcome(out, id, &outcome));
        } else {
            self.keep_waiting(id, outcome, encoded_bytes_max);
        }
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    fn keep_waiting(&self, id: u64, outcome: Outcome, encoded_bytes_max: usize) {
        let is_crowded = self.waiting_bytes.get() >= WAITING_BYTES_MAX && encoded_bytes_max > LARGE_BYTES;
        let room =
            if is_crowded { Err(Error::TooManyRequests) } else { self.reserve(encoded_bytes_max / WAITING_SHRINKAGE) };
        let refused = |error| Waiting { id, outcome: Err(error), encoded_bytes_max: 0, _permit: None };
        let waiting = match room {
            _ if encoded_bytes_max > REPLY_BYTES_MAX => refused(Error::ResponseTooLarge),
            Err(error) if !outcome.as_ref().is_ok_and(Reply::reports_change) => refused(error),
            room => Waiting { id, outcome, encoded_bytes_max, _permit: room.ok().flatten() },
        };
        self.waiting_bytes.update(|total| total + waiting.encoded_bytes_max / WAITING_SHRINKAGE);
        self.waiting.borrow_mut().push_back(waiting);
    }

    /// Encodes waiting outcomes while there is room.
    pub fn encode_waiting(&self) {
        let mut waiting = self.waiting.borrow_mut();
        while let Some(Waiting { id, mut outcome, encoded_bytes_max, .. }) = waiting.pop_front_if(|_| self.has_room()) {
            self.waiting_bytes.update(|total| total - encoded_bytes_max / WAITING_SHRINKAGE);
            match self.reserve(encoded_bytes_max) {
                Ok(permit) => self.permits.borrow_mut().extend(permit),
                Err(_) if outcome.as_ref().is_ok_and(Reply::reports_change) => {}
                Err(error) => outcome = Err(error),
            }
            self.put(|out| put_outcome(out, id, &outcome));
        }
        if waiting.is_empty() {
            *waiting = VecDeque::new();
        }
    }

    /// Ready when the outbox is empty.
    pub fn poll_write(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.outbox.borrow_mut().poll_write(socket, context))?;
        self.permits.borrow_mut().clear();
        Poll::Ready(Ok(()))
    }
}
