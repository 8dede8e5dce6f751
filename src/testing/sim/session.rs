//! A client that sends each write until its outcome is known, under a name that makes it apply once.

use std::collections::BTreeMap;

use super::requests::as_root;
use crate::api::{Error, ErrorClass, Once, Outcome, Request, Revision};
use crate::engine::node::Call;

pub struct Session {
    id: u64,
    calls_begun: u64,
    /// Each call that is still being tried, with a revision seen before its first attempt.
    open: BTreeMap<u64, Revision>,
}

impl Session {
    pub fn new(id: u64) -> Self {
        Self { id, calls_begun: 0, open: BTreeMap::new() }
    }

    pub fn begin(&mut self, request: Request, seen: Revision) -> Call {
        self.calls_begun += 1;
        self.open.insert(self.calls_begun, seen);
        Call { once: Some(self.once(self.calls_begun, None)), ..as_root(request) }
    }

    /// Takes an attempt's outcome, and returns the next attempt if there is to be one.
    pub fn settle(&mut self, attempt: Call, outcome: &Outcome) -> Option<Call> {
        let call = attempt.once.expect("the attempt is this session's").call;
        let is_open = outcome.as_ref().is_err_and(|&error| {
            error == Error::TooManyRequests
                || (error.class() == ErrorClass::Unavailable && error != Error::ReceiptLapsed)
        });
        if is_open {
            return Some(Call { once: Some(self.once(call, Some(self.open[&call]))), ..attempt });
        }
        self.open.remove(&call);
        None
    }

    fn once(&self, call: u64, retry_since: Option<Revision>) -> Once {
        let done_below = self.open.keys().next().copied().unwrap_or(call);
        Once { session: self.id, call, done_below, retry_since }
    }
}
