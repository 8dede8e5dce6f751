//! A connection's way out, and the limits on what it may have under way.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::io::AsyncWrite;

use crate::api::{Error, Outcome};
use crate::engine::account::{Account, ROUGH_STEP_BYTES, Reservation};
use crate::metrics::Protocol;
use crate::serve::replies::{ReplyLimits, reserve_reply};
use crate::serve::{Answers, Encoder, Inbox, Pipeline, ReplySink, Shared};
use crate::wire::{self, Kind, REPLY_BYTES_MAX, ResultsWriter, WriteBuffer};

pub(super) const IN_FLIGHT_MAX: usize = 4096;
/// The read buffers that unanswered requests may keep alive.
const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;
/// A frame above this size, either way, has a reservation of its own.
pub(super) const LARGE_BYTES: usize = ReplyFrame::LIMITS.small_bytes_max;
/// A frame of results takes no further value once it holds this much, which keeps it from being large.
const RESULTS_BYTES: usize = 40 << 10;
/// Nothing more is encoded, or read, while this much is unwritten.
const UNWRITTEN_BYTES_MAX: usize = 128 << 10;
/// The limit on unanswered requests while the node's memory is short. Those on bytes fall to one rough step.
const SHORT_IN_FLIGHT_MAX: usize = 32;
/// About what an unanswered request takes, besides its bytes.
const REQUEST_BYTES: usize = 512;

/// Encodes the reply to the call with this id, as a frame of its own.
pub(super) struct ReplyFrame(u64);

type Encoded = (Vec<u8>, Option<Reservation>);

impl Encoder for ReplyFrame {
    type Encoded = Encoded;
    const LIMITS: ReplyLimits = ReplyLimits {
        encoded_bytes: wire::reply_bytes_bound,
        reply_bytes_max: REPLY_BYTES_MAX,
        ..ReplyLimits::DEFAULT
    };

    fn encode(self, _: &Shared, outcome: Outcome, reservation: Option<Reservation>) -> Encoded {
        let mut frame = Vec::new();
        put_outcome(&mut frame, self.0, &outcome);
        (frame, reservation)
    }
}

#[inline]
fn put_outcome(out: &mut Vec<u8>, id: u64, outcome: &Outcome) {
    match outcome {
        Ok(reply) => wire::put_message(out, Kind::REPLY, id, reply),
        Err(error) => wire::put_error(out, id, *error),
    }
}

/// Small replies are encoded straight into the outbox while it has room. The others go through the inbox.
pub(super) struct Replies {
    pub inbox: Rc<Inbox>,
    outbox: RefCell<WriteBuffer>,
    /// For the large frames in the outbox.
    reservations: RefCell<Vec<Reservation>>,
    /// A large frame that becomes the outbox once that is empty, and so is not copied into it.
    next_frame: RefCell<Option<Encoded>>,
    /// Requests whose replies are not yet encoded, and the memory that they keep alive.
    unanswered: Cell<usize>,
    unanswered_bytes: Cell<usize>,
    /// The part of that memory which has no reservation of its own.
    small_request_bytes: Cell<usize>,
    /// Likewise, of what has been read and not yet decoded.
    pub undecoded_bytes: Cell<usize>,
}

/// The requests that share one read buffer. The service holds it until the last is answered, and that is how long
/// the buffer counts against the connection.
pub(super) struct Batch {
    replies: Rc<Replies>,
    bytes: usize,
    small_bytes: usize,
    _reservation: Option<Reservation>,
    /// They came in `BATCH` frames, and so may be answered in columns.
    is_columnar: bool,
}

impl Batch {
    pub fn new(replies: &Rc<Replies>, bytes: usize, reservation: Option<Reservation>, is_columnar: bool) -> Self {
        replies.unanswered_bytes.update(|total| total + bytes);
        let small_bytes = bytes.saturating_sub(reservation.as_ref().map_or(0, Reservation::bytes));
        replies.small_request_bytes.update(|total| total + small_bytes);
        Self { replies: replies.clone(), bytes, small_bytes, _reservation: reservation, is_columnar }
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

    fn deliver(&self, id: u64, outcome: Outcome) {
        let replies = &*self.replies;
        if replies.has_room() && ReplyFrame::LIMITS.is_small(&outcome) {
            replies.put(|out| put_outcome(out, id, &outcome));
            replies.note_answered(1);
        } else {
            replies.inbox.deliver(id, outcome);
        }
    }

    fn deliver_together(&self, answers: Answers<'_>) -> usize {
        if self.is_columnar { self.replies.deliver_in_columns(answers) } else { 0 }
    }
}

impl Replies {
    pub fn new(inbox: Rc<Inbox>) -> Rc<Self> {
        Rc::new(Self {
            inbox,
            outbox: RefCell::default(),
            reservations: RefCell::default(),
            next_frame: RefCell::default(),
            unanswered: Cell::new(0),
            unanswered_bytes: Cell::new(0),
            small_request_bytes: Cell::new(0),
            undecoded_bytes: Cell::new(0),
        })
    }

    /// Counts, as the connection's traffic, all that has no reservation of its own.
    #[inline]
    pub fn settle(&self) {
        let reserved_bytes = self.reservations.borrow().iter().map(Reservation::bytes).sum();
        let unwritten_bytes = self.outbox.borrow().held_bytes().saturating_sub(reserved_bytes);
        let request_bytes = self.small_request_bytes.get() + self.undecoded_bytes.get();
        self.inbox.settle(unwritten_bytes + self.unanswered.get() * REQUEST_BYTES + request_bytes);
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        let bytes_max = if self.inbox.is_memory_short() { ROUGH_STEP_BYTES } else { UNWRITTEN_BYTES_MAX };
        self.outbox.borrow().held_bytes() < bytes_max && self.next_frame.borrow().is_none()
    }

    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.has_room() && !self.is_saturated()
    }

    #[inline]
    pub fn is_saturated(&self) -> bool {
        let (count_max, bytes_max) = match self.inbox.is_memory_short() {
            true => (SHORT_IN_FLIGHT_MAX, ROUGH_STEP_BYTES),
            false => (IN_FLIGHT_MAX, IN_FLIGHT_BYTES_MAX),
        };
        self.unanswered.get() >= count_max || !self.is_idle() && self.unanswered_bytes.get() >= bytes_max
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unanswered.get() == 0
    }

    #[inline]
    pub fn expect(&self, calls: usize) {
        self.unanswered.update(|count| count + calls);
    }

    #[inline]
    pub fn put(&self, put: impl FnOnce(&mut Vec<u8>)) {
        put(self.outbox.borrow_mut().buffer());
    }

    pub fn fail(&self, id: u64, error: Error) {
        self.put(|out| wire::put_error(out, id, error));
    }

    /// Appends a stream's frame. If it is large and the node has no room, it is taken back.
    pub fn put_reserving(&self, account: &Arc<Account>, put: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        let mut outbox = self.outbox.borrow_mut();
        let out = outbox.buffer();
        let start = out.len();
        put(out);
        let bytes = out.len() - start;
        if bytes > LARGE_BYTES {
            let reservation = reserve_reply(account, bytes).inspect_err(|_| {
                out.truncate(start);
                out.shrink_to(UNWRITTEN_BYTES_MAX);
            })?;
            self.reservations.borrow_mut().push(reservation);
        }
        Ok(())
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
        self.note_answered(taken);
        taken
    }

    #[inline]
    fn note_answered(&self, count: usize) {
        self.unanswered.update(|unanswered| unanswered - count);
        self.settle();
        self.inbox.wake_task();
    }

    /// Takes replies from the pipeline while there is room.
    pub fn pull(&self, pipeline: &mut Pipeline<ReplyFrame>, context: &mut Context<'_>) {
        while self.has_room()
            && let Poll::Ready((_, Some(encoded))) = pipeline.poll_next(context, |id| Some(ReplyFrame(id)))
        {
            self.unanswered.update(|count| count - 1);
            match encoded {
                (frame, None) => self.put(|out| out.extend(frame)),
                large => _ = self.next_frame.replace(Some(large)),
            }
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
            self.reservations.borrow_mut().clear();
            let Some((frame, reservation)) = self.next_frame.take() else { return Poll::Ready(Ok(())) };
            self.put(|out| *out = frame);
            self.reservations.borrow_mut().extend(reservation);
        }
    }
}
