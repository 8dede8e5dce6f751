//! What clients asked and were told.

use std::collections::BTreeMap;

use super::Mark;
use crate::api::{Error, ErrorClass, Once, Outcome, Request};

#[derive(Clone, Copy, Debug)]
pub struct CallId(usize);

/// One call, with all its attempts if they share a [`Once`].
#[derive(Debug)]
pub struct Call {
    pub request: Request,
    pub began: Mark,
    /// The first answer that came of evaluating the request.
    pub answer: Option<(Outcome, Mark)>,
    /// Attempts that have not been refused outright.
    attempts: usize,
}

impl Call {
    pub fn may_have_applied_unanswered(&self) -> bool {
        self.answer.is_none() && self.attempts > 0
    }
}

#[derive(Default)]
pub struct Journal {
    pub(super) calls: Vec<Call>,
    by_once: BTreeMap<(u64, u64), CallId>,
}

impl Journal {
    pub fn begin(&mut self, request: &Request, once: Option<Once>, began: Mark) -> CallId {
        let new = CallId(self.calls.len());
        let id = once.map_or(new, |once| *self.by_once.entry((once.session, once.call)).or_insert(new));
        if id.0 == new.0 {
            self.calls.push(Call { request: request.clone(), began, answer: None, attempts: 0 });
        }
        self.calls[id.0].attempts += 1;
        id
    }

    pub fn end(&mut self, id: CallId, outcome: &Outcome, ended: Mark) {
        let call = &mut self.calls[id.0];
        match outcome {
            Err(error) if error.is_outcome_unknown() => {}
            Err(error) if is_refusal(*error) => call.attempts -= 1,
            _ => _ = call.answer.get_or_insert_with(|| (outcome.clone(), ended)),
        }
    }
}

/// Whether the error is about the server or the caller, and so says nothing of the keys.
fn is_refusal(error: Error) -> bool {
    use ErrorClass::{PermissionDenied, ResourceExhausted, Unauthenticated, Unavailable};
    matches!(error.class(), Unavailable | ResourceExhausted | PermissionDenied | Unauthenticated)
        || matches!(error, Error::NotPrimary | Error::NotForLearner | Error::UserNameEmpty)
}
