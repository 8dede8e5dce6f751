//! A connection's way out, and the limits on what it may have under way.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use futures::io::AsyncWrite;

use crate::api::{Error, Outcome, Reply};
use crate::metrics::Protocol;
use crate::serve::{Answers, Claim, Permit, ReplySink, Service, Shared, TAB_STEP_BYTES, Tab, is_bulky};
use crate::wire::{self, Kind, REPLY_BYTES_MAX, ResultsWriter, WriteBuffer};

pub(super) const IN_FLIGHT_MAX: usize = 4096;
/// The read buffers and results that unanswered requests may keep alive.
const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;
/// A frame above this size takes its memory from the node's budget.
pub(super) const LARGE_BYTES: usize = 64 << 10;
/// A frame of results takes no further value once it holds this much, which keeps it from being large.
const RESULTS_BYTES: usize = 40 << 10;
/// Nothing more is encoded, or read, while this much is unwritten.
const UNWRITTEN_BYTES_MAX: usize = 128 << 10;
/// The limit on unanswered requests while the node's memory is short. Those on bytes fall to one step of a tab.
const SHORT_IN_FLIGHT_MAX: usize = 32;
/// About what an unanswered request takes, besides its bytes.
const REQUEST_BYTES: usize = 512;

pub(super) struct Replies {
    service: Rc<Service>,
    outbox: RefCell<WriteBuffer>,
    /// For the large frames in the outbox.
    permits: RefCell<Vec<Permit>>,
    /// Outcomes that found no room in the outbox, or that are large.
    waiting: RefCell<VecDeque<Waiting>>,
    /// Replies that are encoded off the core, one at a time. The others overtake them.
    bulky: RefCell<VecDeque<Waiting>>,
    encoding: RefCell<Option<LocalBoxFuture<'static, Encoded>>>,
    /// It becomes the outbox once that is empty, and so is never copied.
    encoded: RefCell<Option<Encoded>>,
    /// Requests whose replies have yet to reach the outbox, and the memory that they and their results keep alive.
    unanswered: Cell<usize>,
    unanswered_bytes: Cell<usize>,
    /// The part of that memory which no budget counts.
    small_request_bytes: Cell<usize>,
    tab: Tab,
    task: Cell<Option<Waker>>,
}

struct Waiting {
    id: u64,
    outcome: Outcome,
    claim: Option<Box<Claim>>,
}

type Encoded = (Vec<u8>, Option<Permit>);

/// The requests that share one read buffer. The service holds it until the last is answered, and that is how long
/// the buffer counts against the connection.
pub(super) struct Batch {
    replies: Rc<Replies>,
    bytes: usize,
    small_bytes: usize,
    _permit: Option<Permit>,
    /// They came in `BATCH` frames, and so may be answered in columns.
    is_columnar: bool,
}

impl Batch {
    pub fn new(replies: &Rc<Replies>, bytes: usize, permit: Option<Permit>, is_columnar: bool) -> Self {
        replies.unanswered_bytes.update(|total| total + bytes);
        let small_bytes = bytes.saturating_sub(permit.as_ref().map_or(0, Permit::bytes));
        replies.small_request_bytes.update(|total| total + small_bytes);
        Self { replies: replies.clone(), bytes, small_bytes, _permit: permit, is_columnar }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.replies.unanswered_bytes.update(|total| total - self.bytes);
        self.replies.small_request_bytes.update(|total| total - self.small_bytes);
    }
}

impl ReplySink for Batch {
    fn protocol(&self) -> Protocol {
        Protocol::Native
    }

    fn deliver(&self, id: u64, outcome: Outcome, claim: Option<Box<Claim>>) {
        self.replies.deliver(id, outcome, claim);
    }

    fn deliver_together(&self, answers: Answers<'_>) -> usize {
        if self.is_columnar { self.replies.deliver_in_columns(answers) } else { 0 }
    }
}

#[inline]
fn put_outcome(out: &mut Vec<u8>, id: u64, outcome: &Outcome) {
    match outcome {
        Ok(reply) => wire::put_message(out, Kind::REPLY, id, reply),
        Err(error) => wire::put_error(out, id, *error),
    }
}

fn reserve(shared: &Shared, bytes: usize) -> Result<Option<Permit>, Error> {
    (bytes > LARGE_BYTES).then(|| shared.reserve_reply(bytes)).transpose()
}

#[inline]
fn encoded_bytes_max(outcome: &Outcome) -> usize {
    outcome.as_ref().map_or(0, |reply| wire::reply_bytes_bound(&reply.response))
}

/// Appends an outcome of any size, or a refusal if it is a read's and the node has no room for it.
fn put_budgeted(shared: &Shared, out: &mut Vec<u8>, id: u64, outcome: Outcome) -> Option<Permit> {
    let bytes = encoded_bytes_max(&outcome);
    let (outcome, permit) = match reserve(shared, bytes) {
        _ if bytes > REPLY_BYTES_MAX => (outcome.and_then(|reply| Err(reply.too_large())), None),
        Err(error) if !outcome.as_ref().is_ok_and(Reply::reports_change) => (Err(error), None),
        room => (outcome, room.ok().flatten()),
    };
    put_outcome(out, id, &outcome);
    permit
}

impl Replies {
    pub fn new(service: Rc<Service>) -> Rc<Self> {
        Rc::new(Self {
            tab: service.open_tab(),
            service,
            outbox: RefCell::default(),
            permits: RefCell::default(),
            waiting: RefCell::default(),
            bulky: RefCell::default(),
            encoding: RefCell::default(),
            encoded: RefCell::default(),
            unanswered: Cell::new(0),
            unanswered_bytes: Cell::new(0),
            small_request_bytes: Cell::new(0),
            task: Cell::new(None),
        })
    }

    /// Tells the node what the connection holds, and learns whether memory is short. Large frames have their permits.
    #[inline]
    pub fn settle_tab(&self) {
        let budgeted_bytes = self.permits.borrow().iter().map(Permit::bytes).sum();
        let unwritten_bytes = self.outbox.borrow().held_bytes().saturating_sub(budgeted_bytes);
        self.tab.set(unwritten_bytes + self.unanswered.get() * REQUEST_BYTES + self.small_request_bytes.get());
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        let bytes_max = if self.tab.is_memory_short() { TAB_STEP_BYTES } else { UNWRITTEN_BYTES_MAX };
        self.outbox.borrow().held_bytes() < bytes_max
    }

    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.has_room() && !self.is_saturated()
    }

    #[inline]
    pub fn is_saturated(&self) -> bool {
        let (count_max, bytes_max) = match self.tab.is_memory_short() {
            true => (SHORT_IN_FLIGHT_MAX, TAB_STEP_BYTES),
            false => (IN_FLIGHT_MAX, IN_FLIGHT_BYTES_MAX),
        };
        self.unanswered.get() >= count_max || !self.is_idle() && self.unanswered_bytes.get() >= bytes_max
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unanswered.get() == 0
    }

    /// True if only a lack of room keeps an outcome from being encoded.
    pub fn has_waiting(&self) -> bool {
        !self.waiting.borrow().is_empty() || !self.bulky.borrow().is_empty() && self.may_start_bulky()
    }

    fn may_start_bulky(&self) -> bool {
        self.encoding.borrow().is_none() && self.encoded.borrow().is_none()
    }

    #[inline]
    pub fn expect(&self, calls: usize) {
        self.unanswered.update(|count| count + calls);
    }

    pub fn wake_on_delivery(&self, task: &Waker) {
        self.task.set(Some(task.clone()));
    }

    #[inline]
    pub fn put(&self, put: impl FnOnce(&mut Vec<u8>)) {
        put(self.outbox.borrow_mut().buffer());
    }

    pub fn fail(&self, id: u64, error: Error) {
        self.put(|out| wire::put_error(out, id, error));
    }

    /// Appends a stream's frame, and gives its length. If it is large and the node has no room, it is taken back.
    pub fn put_within_budget(&self, put: impl FnOnce(&mut Vec<u8>)) -> Result<usize, Error> {
        let mut outbox = self.outbox.borrow_mut();
        let out = outbox.buffer();
        let start = out.len();
        put(out);
        let bytes = out.len() - start;
        self.permits.borrow_mut().extend(reserve(self.service.shared(), bytes).inspect_err(|_| out.truncate(start))?);
        Ok(bytes)
    }

    #[inline]
    fn deliver(&self, id: u64, outcome: Outcome, claim: Option<Box<Claim>>) {
        let claimed_bytes = claim.as_deref().map_or(0, Claim::bytes);
        // A result that claims this much is large, and would take long to measure.
        if claimed_bytes <= LARGE_BYTES && encoded_bytes_max(&outcome) <= LARGE_BYTES && self.has_room() {
            self.unanswered.update(|count| count - 1);
            self.put(|out| put_outcome(out, id, &outcome));
        } else {
            self.unanswered_bytes.update(|total| total + claimed_bytes);
            let queue = if outcome.as_ref().is_ok_and(is_bulky) { &self.bulky } else { &self.waiting };
            queue.borrow_mut().push_back(Waiting { id, outcome, claim });
        }
        self.wake_task();
    }

    fn deliver_in_columns(&self, answers: Answers<'_>) -> usize {
        thread_local!(static RESULTS: RefCell<ResultsWriter> = RefCell::default());
        let (mut answers, mut taken) = (answers.iter().peekable(), 0);
        RESULTS.with_borrow_mut(|results| {
            while self.has_room() {
                let before = taken;
                while results.value_bytes() < RESULTS_BYTES
                    && answers
                        .next_if(|(id, outcome)| outcome.as_ref().is_ok_and(|reply| results.push(*id, reply)))
                        .is_some()
                {
                    taken += 1;
                }
                if taken == before {
                    break;
                }
                self.put(|out| results.finish(out));
            }
        });
        self.unanswered.update(|count| count - taken);
        self.wake_task();
        taken
    }

    fn wake_task(&self) {
        self.settle_tab();
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    fn take_if_room(&self, queue: &RefCell<VecDeque<Waiting>>) -> Option<Waiting> {
        let mut queue = queue.borrow_mut();
        let next = queue.pop_front_if(|_| self.has_room())?;
        self.unanswered_bytes.update(|total| total - next.claim.as_deref().map_or(0, Claim::bytes));
        if queue.is_empty() {
            *queue = VecDeque::new();
        }
        Some(next)
    }

    /// Encodes waiting outcomes while there is room.
    pub fn encode_waiting(&self, context: &mut Context<'_>) {
        while let Some(Waiting { id, outcome, .. }) = self.take_if_room(&self.waiting) {
            self.unanswered.update(|count| count - 1);
            self.put(|out| self.permits.borrow_mut().extend(put_budgeted(self.service.shared(), out, id, outcome)));
        }
        if self.may_start_bulky()
            && let Some(Waiting { id, outcome, claim }) = self.take_if_room(&self.bulky)
        {
            let encoding = self.service.clone().encode_off_core(claim, move |shared| {
                let mut frame = Vec::new();
                let permit = put_budgeted(shared, &mut frame, id, outcome);
                (frame, permit)
            });
            self.encoding.replace(Some(encoding.boxed_local()));
        }
        let mut encoding = self.encoding.borrow_mut();
        if let Some(Poll::Ready(encoded)) = encoding.as_mut().map(|encoding| encoding.poll_unpin(context)) {
            *encoding = None;
            self.encoded.replace(Some(encoded));
        }
    }

    /// Ready when the outbox is empty.
    pub fn poll_write(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.outbox.borrow_mut().poll_write(socket, context))?;
            self.permits.borrow_mut().clear();
            let Some((frame, permit)) = self.encoded.take() else { return Poll::Ready(Ok(())) };
            self.unanswered.update(|count| count - 1);
            self.put(|out| *out = frame);
            self.permits.borrow_mut().extend(permit);
        }
    }
}
