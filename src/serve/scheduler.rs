//! How connections share a core. A connection's turn is one poll of its task, and is bounded in bytes and in time.
//!
//! Those whose turns are heavy go one at a time, and every other task that is ready runs between two of them. So a
//! light request waits for one heavy turn, however many connections want one.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;

use super::waiting::Waiters;
use crate::engine::node::ClientId;
use crate::engine::types::Moment;

/// The most that one turn reads, and the most that it writes.
const TURN_BYTES_MAX: usize = 512 << 10;
/// A turn starts no request this long after its first.
const TURN_MAX: Duration = Duration::from_millis(2);
/// A turn is heavy if it moves this much, or runs out of time.
const HEAVY_BYTES_MIN: usize = 256 << 10;
/// A heavy turn comes with light ones, which read the next request, so a connection stays marked for a few.
const MARKED_TURNS: u8 = 4;

/// The turn that is being taken on a core.
#[derive(Default)]
pub struct Scheduler {
    client: Cell<ClientId>,
    read_bytes: Cell<usize>,
    written_bytes: Cell<usize>,
    /// When its first group of requests and its last began.
    requests: Cell<Option<(Moment, Moment)>>,
    last_client: Cell<u32>,
    /// Heavy connections draw numbers, and go in their order.
    numbers_drawn: Cell<u64>,
    called: Rc<Waiters<u64>>,
}

impl Scheduler {
    /// Runs a connection's task, which must not be dropped before its end.
    pub async fn attend<T>(&self, connection: impl Future<Output = T>) -> T {
        let mut connection = pin!(connection);
        let client = ClientId(self.last_client.get().checked_add(1).unwrap_or(1));
        self.last_client.set(client.0);
        let (mut marked_turns, mut place) = (0u8, None);
        poll_fn(|context| {
            match &mut place {
                // It waits at least once, so that the others that are ready draw their numbers meanwhile.
                None if marked_turns > 0 => {
                    let number = self.numbers_drawn.replace(self.numbers_drawn.get() + 1);
                    let (_, call) = place.insert((number, self.called.until(number)));
                    if call.poll_unpin(context).is_ready() {
                        context.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                }
                None => {}
                Some((_, call)) => std::task::ready!(Pin::new(call).poll(context)),
            }
            self.client.set(client);
            let polled = connection.as_mut().poll(context);
            marked_turns = if self.end() { MARKED_TURNS } else { marked_turns.saturating_sub(1) };
            if let Some((number, _)) = place.take() {
                self.called.advance(number + 1);
            }
            polled
        })
        .await
    }

    /// True if the turn was heavy.
    fn end(&self) -> bool {
        let is_heavy = self.is_out_of_time() | (self.read_bytes.take() + self.written_bytes.take() >= HEAVY_BYTES_MIN);
        self.client.take();
        self.requests.take();
        is_heavy
    }

    /// The default one, outside any turn.
    #[inline]
    pub(super) fn client(&self) -> ClientId {
        self.client.get()
    }

    /// A group of requests begins.
    #[inline]
    pub(super) fn note_requests(&self, now: Moment) {
        if self.client() != ClientId::default() {
            self.requests.update(|requests| Some((requests.map_or(now, |(first, _)| first), now)));
        }
    }

    /// If so, the connection is to wake itself and yield.
    #[inline]
    pub fn is_out_of_time(&self) -> bool {
        self.requests.get().is_some_and(|(first, last)| last >= first + TURN_MAX)
    }

    /// What is left of the turn's allowance, or of `turn_bytes_max` if that is lower.
    pub fn readable_bytes(&self, turn_bytes_max: usize) -> usize {
        TURN_BYTES_MAX.min(turn_bytes_max).saturating_sub(self.read_bytes.get())
    }

    pub fn writable_bytes(&self) -> usize {
        TURN_BYTES_MAX.saturating_sub(self.written_bytes.get())
    }

    pub fn note_read(&self, bytes: usize) -> usize {
        self.read_bytes.update(|total| total + bytes);
        bytes
    }

    pub fn note_written(&self, bytes: usize) -> usize {
        self.written_bytes.update(|total| total + bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures::executor::LocalPool;
    use futures::task::LocalSpawnExt;

    use super::*;

    #[test]
    fn a_light_connection_runs_between_any_two_heavy_turns() {
        let (turns, order, mut pool) = (Rc::<Scheduler>::default(), Rc::<RefCell<String>>::default(), LocalPool::new());
        let heavy = ('a'..='e').map(|name| (name, HEAVY_BYTES_MIN, 3));
        for (name, bytes, mut turns_left) in heavy.chain([('.', 100, 40)]) {
            let (turns, order) = (turns.clone(), order.clone());
            let task = async move {
                let connection = poll_fn(|context| {
                    order.borrow_mut().push(name);
                    turns.note_written(bytes);
                    context.waker().wake_by_ref();
                    turns_left -= 1;
                    if turns_left == 0 { Poll::Ready(()) } else { Poll::Pending }
                });
                turns.attend(connection).await;
            };
            pool.spawner().spawn_local(task).unwrap();
        }
        pool.run();
        let order = order.take();
        assert_eq!(order.replace('.', ""), "abcde".repeat(3));
        // No connection is known to be heavy before its first turn.
        assert!(order.split('.').skip(1).all(|between| between.len() <= 1), "{order}");
    }

    #[test]
    fn a_turn_runs_out_of_time_only_between_its_own_requests() {
        let turns = Scheduler::default();
        turns.note_requests(Moment(0));
        let connection = async {
            turns.note_requests(Moment(0) + TURN_MAX);
            assert!(!turns.is_out_of_time());
            turns.note_requests(Moment(0) + TURN_MAX * 2);
            assert!(turns.is_out_of_time());
        };
        assert!(turns.attend(connection).now_or_never().is_some() && !turns.is_out_of_time());
    }
}
