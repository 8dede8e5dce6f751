//! Waiting for a time or a condition. The driver's turns end the waits, so none costs the reactor a timer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::engine::types::Moment;

/// Tasks that wait for a rising number, such as the time, to reach their own.
#[derive(Default)]
pub(super) struct Waiters<N = Moment> {
    reached: Cell<N>,
    serial: Cell<u64>,
    wakers: RefCell<BTreeMap<(N, u64), Waker>>,
}

impl<N: Copy + Ord> Waiters<N> {
    /// Ready once [`Waiters::advance`] has been given `number` or a higher one.
    pub fn until(self: &Rc<Self>, number: N) -> Wait<N> {
        Wait { waiters: self.clone(), key: (number, self.serial.replace(self.serial.get() + 1)) }
    }

    pub fn advance(&self, reached: N) {
        self.reached.set(reached);
        let mut wakers = self.wakers.borrow_mut();
        while let Some(first) = wakers.first_entry().filter(|first| first.key().0 <= reached) {
            first.remove().wake();
        }
    }
}

#[must_use]
pub struct Wait<N: Copy + Ord = Moment> {
    waiters: Rc<Waiters<N>>,
    key: (N, u64),
}

impl<N: Copy + Ord> Future for Wait<N> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.key.0 <= self.waiters.reached.get() {
            return Poll::Ready(());
        }
        let mut wakers = self.waiters.wakers.borrow_mut();
        wakers
            .entry(self.key)
            .and_modify(|waker| waker.clone_from(context.waker()))
            .or_insert_with(|| context.waker().clone());
        Poll::Pending
    }
}

impl<N: Copy + Ord> Drop for Wait<N> {
    fn drop(&mut self) {
        self.waiters.wakers.borrow_mut().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_wait_ends_at_its_moment_and_a_dropped_one_leaves_nothing() {
        let waiters = Rc::<Waiters>::default();
        let (mut early, mut late) = (waiters.until(Moment(10)), waiters.until(Moment(20)));
        waiters.advance(Moment(9));
        assert!((&mut early).now_or_never().is_none() && (&mut late).now_or_never().is_none());
        waiters.advance(Moment(10));
        assert!(early.now_or_never().is_some() && (&mut late).now_or_never().is_none());
        drop(late);
        assert!(waiters.wakers.borrow().is_empty());
    }
}
