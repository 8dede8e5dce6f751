//! Drives a connection's [`ReplyQueue`]: its calls go in here, and their replies come out encoded.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::FutureExt;

use super::offload::{Job, Offloaded};
use super::replies::{Next, ReplyLimits, ReplyQueue, Waiting};
use super::{ReplySink, Service, Shared, Wait};
use crate::api::{Outcome, Request};
use crate::engine::account::{Class, Reservation};
use crate::engine::node::Call;
use crate::metrics::Protocol;

/// How often a reply that waits for memory tries again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Turns the outcome of one call into a protocol's bytes, on any thread.
pub trait Encoder: Send + 'static {
    type Encoded: Send + 'static;
    const LIMITS: ReplyLimits;

    /// A large reply comes with a reservation, which must last until its bytes are written.
    fn encode(self, shared: &Shared, outcome: Outcome, reservation: Option<Reservation>) -> Self::Encoded;
}

fn encode<E: Encoder>(shared: &Shared, encoder: E, waiting: Waiting) -> Result<E::Encoded, Box<Waiting>> {
    let (outcome, reservation) = waiting.reserve(&E::LIMITS, shared.account())?;
    Ok(encoder.encode(shared, outcome, reservation))
}

impl Service {
    /// What `work` gives, and true if it sent a reply off the core to be encoded, or false if it set one aside for want
    /// of memory.
    pub fn note_offload<T>(&self, work: impl FnOnce() -> T) -> (T, Option<bool>) {
        self.is_reply_offloaded.set(None);
        (work(), self.is_reply_offloaded.get())
    }
}

/// A wide call, its sink and its tag.
type Deferred = (Call, Rc<dyn ReplySink>, u64);

/// The part of a pipeline that the service delivers to.
pub struct Inbox {
    queue: RefCell<ReplyQueue<Deferred>>,
    traffic: RefCell<Reservation>,
    is_memory_short: Cell<bool>,
    task: Cell<Option<Waker>>,
}

impl Inbox {
    /// Tells the node what the connection holds for small requests and replies, and learns whether memory is short.
    #[inline]
    pub fn settle(&self, held_bytes: usize) {
        self.is_memory_short.set(self.traffic.borrow_mut().set_roughly(held_bytes));
    }

    /// As of the last [`Self::settle`], so that it doesn't change between a task's look and its going to sleep.
    #[inline]
    pub fn is_memory_short(&self) -> bool {
        self.is_memory_short.get()
    }

    /// The task to wake at the next delivery.
    pub fn set_task(&self, task: Option<Waker>) {
        self.task.set(task);
    }

    #[inline]
    pub fn wake_task(&self) {
        self.task.take().into_iter().for_each(Waker::wake);
    }
}

impl ReplySink for Inbox {
    fn deliver(&self, tag: u64, outcome: Outcome) {
        self.queue.borrow_mut().push(tag, outcome, self.traffic.borrow().account());
        self.wake_task();
    }
}

/// Stands before the sink of one wide call.
struct WideSink {
    inbox: Rc<Inbox>,
    sink: Rc<dyn ReplySink>,
}

impl ReplySink for WideSink {
    fn deliver(&self, tag: u64, outcome: Outcome) {
        self.inbox.queue.borrow_mut().finish_wide(&outcome);
        self.sink.deliver(tag, outcome);
    }

    fn protocol(&self) -> Protocol {
        self.sink.protocol()
    }
}

type Bulky<E> = Offloaded<Result<<E as Encoder>::Encoded, Box<Waiting>>>;

pub struct Pipeline<E: Encoder> {
    service: Rc<Service>,
    inbox: Rc<Inbox>,
    /// The reply that is being encoded off the core, and its tag.
    bulky: Option<(u64, Bulky<E>)>,
    retry: Option<Wait>,
}

impl<E: Encoder> Pipeline<E> {
    pub fn new(service: Rc<Service>) -> Self {
        let traffic = service.account().open(Class::Traffic);
        let (queue, is_memory_short) = (ReplyQueue::new(E::LIMITS).into(), traffic.is_short().into());
        let inbox = Rc::new(Inbox { queue, traffic: traffic.into(), is_memory_short, task: Cell::new(None) });
        Self { service, inbox, bulky: None, retry: None }
    }

    /// For a transport that makes one call at a time.
    pub async fn call(service: Rc<Service>, call: Call, encoder: E) -> E::Encoded
    where
        E: Copy,
    {
        let mut pipeline = Self::new(service);
        pipeline.submit(call, &(pipeline.inbox.clone() as Rc<dyn ReplySink>), 0);
        let next = std::future::poll_fn(|context| {
            pipeline.inbox.set_task(Some(context.waker().clone()));
            pipeline.poll_next(context, |_| Some(encoder))
        });
        next.await.1.expect("the call has an encoder")
    }

    pub fn inbox(&self) -> &Rc<Inbox> {
        &self.inbox
    }

    /// `sink` is the inbox, or passes on to it whatever it doesn't encode at once.
    #[inline]
    pub fn submit(&self, call: Call, sink: &Rc<dyn ReplySink>, tag: u64) {
        if matches!(&call.request, Request::Kv(op) if op.has_wide_span()) {
            self.inbox.queue.borrow_mut().defer((call, sink.clone(), tag));
            self.service.deferred_count.update(|count| count + 1);
            self.submit_wide();
        } else {
            self.service.submit(call, sink, tag);
        }
    }

    /// False if none may be submitted.
    fn submit_wide(&self) -> bool {
        let Some((call, sink, tag)) = self.inbox.queue.borrow_mut().next_call() else { return false };
        self.service.deferred_count.update(|count| count - 1);
        self.service.submit(call, &(Rc::new(WideSink { inbox: self.inbox.clone(), sink }) as Rc<dyn ReplySink>), tag);
        true
    }

    /// The next reply and its tag, for a connection that has room. A call that has no encoder has been given up, and
    /// gets no bytes. Deliveries wake only the [task](Inbox::set_task).
    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
        encoder_of: impl Fn(u64) -> Option<E>,
    ) -> Poll<(u64, Option<E::Encoded>)> {
        loop {
            if self.retry.take_if(|retry| retry.poll_unpin(context).is_ready()).is_some() {
                self.inbox.queue.borrow_mut().retry();
            }
            let (tag, encoded) = if let Some((tag, bulky)) = &mut self.bulky
                && let (tag, Poll::Ready(encoded)) = (*tag, bulky.poll_unpin(context))
            {
                self.bulky = None;
                self.inbox.queue.borrow_mut().finish_bulky();
                (tag, encoded.expect("no encoding is crowded out"))
            } else {
                let next = self.inbox.queue.borrow_mut().pop();
                match next {
                    Some(Next::Encode(waiting)) => {
                        let Some(encoder) = encoder_of(waiting.tag) else { return Poll::Ready((waiting.tag, None)) };
                        (waiting.tag, encode(self.service.shared(), encoder, waiting))
                    }
                    Some(Next::Offload(waiting)) => {
                        let (tag, shared) = (waiting.tag, self.service.shared.clone());
                        let Some(encoder) = encoder_of(tag) else {
                            self.inbox.queue.borrow_mut().finish_bulky();
                            return Poll::Ready((tag, None));
                        };
                        let encoding = self.service.offload(Job::Encoding, move || encode(&shared, encoder, waiting));
                        self.bulky = Some((tag, encoding));
                        self.service.is_reply_offloaded.set(Some(true));
                        continue;
                    }
                    None if self.service.scheduler().is_out_of_time() && self.has_work() => {
                        context.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    None if self.submit_wide() => continue,
                    None => return Poll::Pending,
                }
            };
            match encoded {
                Ok(encoded) => return Poll::Ready((tag, Some(encoded))),
                Err(waiting) => {
                    self.service.is_reply_offloaded.set(Some(false));
                    self.inbox.queue.borrow_mut().retry_later(*waiting);
                    self.retry.get_or_insert_with(|| self.service.sleep(RETRY_INTERVAL));
                }
            }
        }
    }

    /// True if a connection with room should poll again.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.inbox.queue.borrow().has_work()
    }
}

impl<E: Encoder> Drop for Pipeline<E> {
    fn drop(&mut self) {
        // Their sinks keep the inbox alive.
        let deferred = self.inbox.queue.borrow_mut().take_deferred();
        self.service.deferred_count.update(|count| count - deferred.len());
    }
}
