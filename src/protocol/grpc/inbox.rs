//! Where a connection's replies wait for room. Until it is encoded, a reply shares its keys and values with the store.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::task::Waker;

use crate::api::Outcome;
use crate::serve::{Claim, ReplySink, is_bulky};

/// No call starts while this many bulky replies wait. Nothing else holds back writes that return many keys.
const BULKY_REPLIES_MAX: usize = 64;

pub struct Delivery {
    pub tag: usize,
    pub outcome: Outcome,
    pub claim: Option<Box<Claim>>,
}

#[derive(Default)]
pub struct Inbox {
    replies: RefCell<VecDeque<Delivery>>,
    /// The others overtake these.
    bulky: RefCell<VecDeque<Delivery>>,
    waker: Cell<Option<Waker>>,
}

impl Inbox {
    pub fn set_waker(&self, waker: Option<Waker>) {
        self.waker.set(waker);
    }

    pub fn has_reply(&self, counts_bulky: bool) -> bool {
        !self.replies.borrow().is_empty() || counts_bulky && !self.bulky.borrow().is_empty()
    }

    pub fn is_crowded(&self) -> bool {
        self.bulky.borrow().len() >= BULKY_REPLIES_MAX
    }

    pub fn take_if(&self, has_room: bool) -> Option<Delivery> {
        self.replies.borrow_mut().pop_front_if(|_| has_room)
    }

    pub fn take_bulky_if(&self, has_room: bool) -> Option<Delivery> {
        self.bulky.borrow_mut().pop_front_if(|_| has_room)
    }
}

impl ReplySink for Inbox {
    fn deliver(&self, tag: u64, outcome: Outcome, claim: Option<Box<Claim>>) {
        let queue = if outcome.as_ref().is_ok_and(is_bulky) { &self.bulky } else { &self.replies };
        queue.borrow_mut().push_back(Delivery { tag: tag as usize, outcome, claim });
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
