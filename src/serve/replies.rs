//! A connection's reply queue, whatever its protocol. A synchronous state machine, like the engine's.
//!
//! A result waits here until the connection has room to write it, and until then shares its keys and values with the
//! store. Only a *wide* call, which may look at more keys than it names, can have a large result. So back-pressure
//! pulls: a wide call stays here until the connection has taken the results before it, and the engine never learns
//! of a slow socket.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::api::{Error, KeyValue, OpResult, Outcome, Reply, Response};
use crate::engine::account::{Account, Class, Reservation};

/// What a key that was copied without its value takes, besides its bytes.
const BARE_KEY_BYTES: usize = 48;
/// A reply above this size is in a class of its own, so that a few of them never shut smaller ones out.
const MODEST_REPLY_BYTES_MAX: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct ReplyLimits {
    /// The most memory that encoding a response takes.
    pub encoded_bytes: fn(&Response) -> usize,
    /// The largest reply that the protocol can carry.
    pub reply_bytes_max: usize,
    /// A larger reply has a reservation of its own. Smaller ones count together, as their connection's traffic.
    pub small_bytes_max: usize,
    /// A result whose lists are no larger costs no more than its call did.
    pub small_list_bytes_max: usize,
    /// A reply with this many keys, or bytes, takes too long to encode on a core.
    pub bulky_keys_min: usize,
    pub bulky_bytes_min: usize,
    /// No wide call is submitted while the lists of the waiting results take this much. As many may be under way as
    /// would fill that, going by the latest results, but always `wide_calls_min`.
    pub list_bytes_max: usize,
    pub wide_calls_min: usize,
}

impl ReplyLimits {
    pub const DEFAULT: Self = Self {
        encoded_bytes: Response::size_bytes,
        reply_bytes_max: usize::MAX,
        small_bytes_max: 64 << 10,
        small_list_bytes_max: 1 << 10,
        bulky_keys_min: 8192,
        bulky_bytes_min: 2 << 20,
        list_bytes_max: 256 << 10,
        wide_calls_min: 4,
    };

    /// True if the outcome may be encoded at once, with no reservation. It never looks at many keys.
    #[inline]
    pub fn is_small(&self, outcome: &Outcome) -> bool {
        outcome.as_ref().ok().is_none_or(|reply| {
            key_count(reply) < self.bulky_keys_min && (self.encoded_bytes)(&reply.response) <= self.small_bytes_max
        })
    }

    fn is_bulky(&self, reply: &Reply) -> bool {
        key_count(reply) >= self.bulky_keys_min || reply.response.size_bytes() >= self.bulky_bytes_min
    }
}

/// Sums `measure` over the lists of keys in a result, without looking at each key.
#[inline]
fn sum_over_lists(reply: &Reply, measure: fn(&[KeyValue]) -> usize) -> usize {
    fn sum(result: &OpResult, measure: fn(&[KeyValue]) -> usize) -> usize {
        match result {
            OpResult::Range(range) => measure(&range.kvs),
            OpResult::Delete(delete) => measure(&delete.prev_kvs),
            OpResult::Txn(txn) => txn.steps.iter().map(|step| sum(&step.result, measure)).sum(),
            OpResult::Put(_) | OpResult::Add(_) => 0,
        }
    }
    if let Response::Kv(result) = &reply.response { sum(result, measure) } else { 0 }
}

#[inline]
fn key_count(reply: &Reply) -> usize {
    sum_over_lists(reply, <[_]>::len)
}

/// A list shares its keys with the store, unless it is of keys only. A few of them tell which.
fn list_bytes(outcome: &Outcome) -> usize {
    let measure = |kvs: &[KeyValue]| {
        let is_bare = [kvs.first(), kvs.last()].iter().flatten().all(|kv| kv.value().is_empty());
        let bare = kvs.get(kvs.len() / 2).filter(|kv| is_bare && kv.value().is_empty());
        size_of_val(kvs) + bare.map_or(0, |kv| kvs.len() * (kv.key().len() + BARE_KEY_BYTES))
    };
    outcome.as_ref().map_or(0, |reply| sum_over_lists(reply, measure))
}

fn class_of(reply_bytes: usize) -> Class {
    if reply_bytes > MODEST_REPLY_BYTES_MAX { Class::BulkyReplies } else { Class::Replies }
}

/// Room for a large reply, to be held until it is written.
pub fn reserve_reply(account: &Arc<Account>, bytes: usize) -> Result<Reservation, Error> {
    if bytes > account.class_bytes_max() {
        Err(Error::ResponseTooLarge)
    } else {
        account.reserve(class_of(bytes), bytes)
    }
}

/// An outcome that is not yet encoded.
pub struct Waiting {
    pub tag: u64,
    outcome: Outcome,
    /// For its lists.
    reservation: Option<Reservation>,
}

impl Waiting {
    fn list_bytes(&self) -> usize {
        self.reservation.as_ref().map_or(0, Reservation::bytes)
    }

    /// What to encode, and the room for it. If the node has none a read is refused. A refusal says that nothing was
    /// applied, so the reply to a write is given back instead, for [`ReplyQueue::retry_later`].
    pub fn reserve(
        self,
        limits: &ReplyLimits,
        account: &Arc<Account>,
    ) -> Result<(Outcome, Option<Reservation>), Box<Self>> {
        let Ok(reply) = &self.outcome else { return Ok((self.outcome, None)) };
        let bytes = (limits.encoded_bytes)(&reply.response);
        if bytes <= limits.small_bytes_max {
            return Ok((self.outcome, None));
        } else if bytes > limits.reply_bytes_max.min(account.class_bytes_max()) {
            return Ok((Err(reply.too_large()), None));
        }
        // Its lists give way first, or the largest replies could never be sent.
        let (is_write, list_bytes) = (reply.reports_change(), self.list_bytes());
        let Self { tag, outcome, mut reservation } = self;
        reservation.iter_mut().for_each(|lists| lists.set(0));
        match reserve_reply(account, bytes) {
            Ok(room) => Ok((outcome, Some(room))),
            Err(error) if !is_write => Ok((Err(error), None)),
            Err(_) => {
                reservation.iter_mut().for_each(|lists| lists.set(list_bytes));
                Err(Box::new(Self { tag, outcome, reservation }))
            }
        }
    }
}

pub enum Next {
    Encode(Waiting),
    /// It is to be encoded off the core, and then [`ReplyQueue::finish_bulky`] called. Others may overtake it.
    Offload(Waiting),
}

/// `C` is a wide call, with whatever its driver needs to submit it.
pub struct ReplyQueue<C> {
    limits: ReplyLimits,
    deferred: VecDeque<C>,
    /// Wide calls in the engine's hands.
    wide_count: usize,
    /// What a wide call's lists are expected to take.
    expected_bytes: usize,
    ready: VecDeque<Waiting>,
    bulky: VecDeque<Waiting>,
    /// Replies to writes that found no memory.
    starved: Vec<Waiting>,
    /// The size of the lists of the reply that is being encoded off the core.
    offloaded_bytes: Option<usize>,
    /// Of all those results.
    list_bytes: usize,
}

impl<C> ReplyQueue<C> {
    pub fn new(limits: ReplyLimits) -> Self {
        Self {
            limits,
            deferred: VecDeque::new(),
            wide_count: 0,
            expected_bytes: limits.list_bytes_max,
            ready: VecDeque::new(),
            bulky: VecDeque::new(),
            starved: Vec::new(),
            offloaded_bytes: None,
            list_bytes: 0,
        }
    }

    /// Takes a wide call, which [`Self::next_call`] gives back when its turn has come.
    pub fn defer(&mut self, call: C) {
        self.deferred.push_back(call);
    }

    /// For a connection that has room. [`Self::finish_wide`] must be told the call's outcome.
    pub fn next_call(&mut self) -> Option<C> {
        let call = self.may_submit().then(|| pop_front(&mut self.deferred))??;
        self.wide_count += 1;
        Some(call)
    }

    #[inline]
    fn may_submit(&self) -> bool {
        let ReplyLimits { list_bytes_max, wide_calls_min, .. } = self.limits;
        !self.deferred.is_empty()
            && self.list_bytes < list_bytes_max
            && (self.wide_count < wide_calls_min || self.wide_count * self.expected_bytes < list_bytes_max)
    }

    pub fn finish_wide(&mut self, outcome: &Outcome) {
        self.wide_count -= 1;
        self.expected_bytes = list_bytes(outcome).max(self.expected_bytes / 2);
    }

    /// The calls that were never submitted, for a connection that has ended.
    pub fn take_deferred(&mut self) -> VecDeque<C> {
        std::mem::take(&mut self.deferred)
    }

    /// Takes the outcome of any call. That of a read becomes a refusal if the node has no room for its lists.
    pub fn push(&mut self, tag: u64, mut outcome: Outcome, account: &Arc<Account>) {
        let (bytes, mut reservation) = (list_bytes(&outcome), None);
        if bytes > self.limits.small_list_bytes_max {
            let lists = reservation.insert(account.open(class_of(bytes)));
            if outcome.as_ref().is_ok_and(Reply::reports_change) {
                lists.grow(bytes);
            } else if let Err(error) = lists.try_grow(bytes) {
                outcome = Err(if bytes > account.class_bytes_max() { Error::ResponseTooLarge } else { error });
            }
        }
        let waiting = Waiting { tag, outcome, reservation };
        self.list_bytes += waiting.list_bytes();
        self.enqueue(waiting);
    }

    fn enqueue(&mut self, waiting: Waiting) {
        let is_bulky = waiting.outcome.as_ref().is_ok_and(|reply| self.limits.is_bulky(reply));
        if is_bulky { &mut self.bulky } else { &mut self.ready }.push_back(waiting);
    }

    /// For a connection that has room.
    pub fn pop(&mut self) -> Option<Next> {
        if self.offloaded_bytes.is_none()
            && let Some(waiting) = pop_front(&mut self.bulky)
        {
            self.offloaded_bytes = Some(waiting.list_bytes());
            return Some(Next::Offload(waiting));
        }
        let waiting = pop_front(&mut self.ready)?;
        self.list_bytes -= waiting.list_bytes();
        Some(Next::Encode(waiting))
    }

    pub fn finish_bulky(&mut self) {
        self.list_bytes -= self.offloaded_bytes.take().expect("a reply was being encoded");
    }

    /// Sets a reply aside until [`Self::retry`].
    pub fn retry_later(&mut self, waiting: Waiting) {
        self.list_bytes += waiting.list_bytes();
        self.starved.push(waiting);
    }

    pub fn retry(&mut self) {
        std::mem::take(&mut self.starved).into_iter().for_each(|waiting| self.enqueue(waiting));
    }

    /// True if a connection with room would get a call or a reply.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty() || !self.bulky.is_empty() && self.offloaded_bytes.is_none() || self.may_submit()
    }
}

/// An idle connection keeps no large buffer.
fn pop_front<T>(queue: &mut VecDeque<T>) -> Option<T> {
    const SPARE_ENTRIES_MAX: usize = 32;
    let front = queue.pop_front()?;
    if queue.is_empty() {
        queue.shrink_to(SPARE_ENTRIES_MAX);
    }
    Some(front)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{DeleteResult, Header, RangeResult, Stamp};

    fn keys(count: usize) -> Vec<KeyValue> {
        vec![KeyValue::new(b"key", b"value", Stamp::default()); count]
    }

    fn range(key_count: usize) -> Outcome {
        let result = OpResult::Range(RangeResult { kvs: keys(key_count), ..RangeResult::default() });
        Ok(Reply { header: Header::default(), response: Response::Kv(result) })
    }

    fn submitted(queue: &mut ReplyQueue<u64>) -> usize {
        std::iter::from_fn(|| queue.next_call()).count()
    }

    #[test]
    fn ranges_are_submitted_only_as_results_are_taken_and_small_results_let_many_through() {
        let (mut queue, account) = (ReplyQueue::new(ReplyLimits::DEFAULT), Account::new(1 << 30));
        (0..2000).for_each(|call| queue.defer(call));
        assert_eq!(submitted(&mut queue), 4);
        for (tag, key_count) in (0..).zip([40_000, 10, 10, 10]) {
            queue.finish_wide(&range(key_count));
            queue.push(tag, range(key_count), &account);
        }
        assert_eq!((submitted(&mut queue), account.held_bytes(Class::Replies)), (0, 320_000));

        let taken = std::iter::from_fn(|| queue.pop()).map(|next| match next {
            Next::Offload(waiting) => (true, waiting.tag),
            Next::Encode(waiting) => (false, waiting.tag),
        });
        assert_eq!(Vec::from_iter(taken), [(true, 0), (false, 1), (false, 2), (false, 3)]);
        assert!(!queue.has_work());
        queue.finish_bulky();
        let under_way = submitted(&mut queue);
        assert_eq!(under_way, 7);
        (0..under_way).for_each(|_| queue.finish_wide(&range(10)));
        assert!(submitted(&mut queue) > 500);
    }

    #[test]
    fn with_no_memory_a_read_is_refused_and_the_reply_to_a_write_waits() {
        let (limits, account) = (ReplyLimits::DEFAULT, Account::new(1 << 20));
        let mut queue = ReplyQueue::<()>::new(limits);
        let deleted = |count| {
            let result = OpResult::Delete(DeleteResult { deleted: count as i64, prev_kvs: keys(count) });
            Ok(Reply { header: Header::default(), response: Response::Kv(result) })
        };
        let others = account.reserve(Class::Replies, account.class_bytes_max() - 20_000).unwrap();
        let outcomes = [range(4000), range(1000), deleted(1000), deleted(10_000)];
        (0..).zip(outcomes).for_each(|(tag, outcome)| queue.push(tag, outcome, &account));
        let take_all = |queue: &mut ReplyQueue<()>| {
            let mut taken = Vec::new();
            while let Some(Next::Encode(waiting) | Next::Offload(waiting)) = queue.pop() {
                let tag = waiting.tag;
                match waiting.reserve(&limits, &account) {
                    Ok((outcome, _)) => taken.push((tag, outcome.err())),
                    Err(waiting) => queue.retry_later(*waiting),
                }
            }
            taken
        };
        let refused = Some(Error::TooManyRequests);
        assert_eq!(take_all(&mut queue), [(3, Some(Error::ResultTooLarge)), (0, refused), (1, refused)]);
        drop(others);
        queue.retry();
        assert_eq!(take_all(&mut queue), [(2, None)]);
        assert_eq!(account.held_bytes(Class::Replies), 0);
    }
}
