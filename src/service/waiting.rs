//! Waiting for a time or a condition. The driver's turns end the waits, so none costs the reactor a timer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::types::Moment;

/// Tasks that wait for a rising number, which is the time, to reach their own.
#[derive(Default)]
pub(super) struct Waiters {
    reached: Cell<Moment>,
    serial: Cell<u64>,
    wakers: RefCell<BTreeMap<(Moment, u64), Waker>>,
}

impl Waiters {
    /// Ready once [`Waiters::advance`] has been given `moment` or a later one.
    pub fn until(self: &Rc<Self>, moment: Moment) -> Wait {
        Wait { waiters: self.clone(), key: (moment, self.serial.replace(self.serial.get() + 1)) }
    }

    pub fn advance(&self, now: Moment) {
        self.reached.set(now);
        let mut wakers = self.wakers.borrow_mut();
        while let Some(first) = wakers.first_entry().filter(|first| first.key().0 <= now) {
            first.remove().wake();
        }
    }
}

#[must_use]
pub struct Wait {
    waiters: Rc<Waiters>,
    key: (Moment, u64),
}

impl Future for Wait {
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

impl Drop for Wait {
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
