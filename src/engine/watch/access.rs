//! Ends the watches whose readers have lost their permission, before they get any event from after that.

use std::rc::Rc;

use super::audience::WatcherKey;
use super::queue::Notice;
use super::{Hub, StreamId};
use crate::api::{Access, Error, Revision};
use crate::engine::auth::AuthState;
use crate::engine::mvcc::Replica;
use crate::engine::types::Caller;

#[derive(Default)]
pub(super) struct Permissions {
    auth: AuthState,
    version: u64,
    /// They have changed since the last review began.
    is_review_due: bool,
    review: Option<Review>,
    /// The last watch's reader, for the next to share.
    reader: Rc<Caller>,
}

/// A pass over all watchers, in steps. Those that it leaves may read their spans as of `present` or later.
struct Review {
    present: Revision,
    next: WatcherKey,
}

impl Permissions {
    pub fn hold(&mut self, reader: &Caller) -> Rc<Caller> {
        let held = reader.held();
        if *self.reader != held {
            self.reader = Rc::new(held);
        }
        self.reader.clone()
    }

    pub fn is_review_due(&self) -> bool {
        self.is_review_due || self.review.is_some()
    }
}

impl Hub {
    /// The revision up to which events may be queued now: `present`, an earlier one, or none while a review goes on.
    /// Each review lets events through, so permissions that keep changing starve no one.
    pub(super) fn permitted_through(&mut self, replica: &impl Replica, present: Revision) -> Option<Revision> {
        let permissions = &mut self.permissions;
        if let Some(auth) = replica.auth_since(&mut permissions.version) {
            permissions.is_review_due |= auth.is_enabled() && !auth.permits_as(&permissions.auth);
            permissions.auth = auth;
        }
        let review = match permissions.review.take() {
            Some(review) => review,
            None if std::mem::take(&mut permissions.is_review_due) => Review { present, next: 0 },
            None => return Some(present),
        };
        let end = self.watchers.capacity().min(review.next + self.limits.step_work);
        for key in review.next..end {
            let Some(watcher) = self.watchers.get(key) else { continue };
            let span = &self.groups[&watcher.group].interest.span;
            // A held token is not judged by the time of day.
            if self.permissions.auth.authorize_span(&watcher.reader, Access::Read, span, 0).is_err() {
                self.end_unasked(key, present, Notice::Refused(Error::PermissionDenied));
            }
        }
        if end < self.watchers.capacity() {
            self.permissions.review = Some(Review { next: end, ..review });
            return None;
        }
        Some(review.present)
    }

    pub fn has_watches(&self, stream: StreamId) -> bool {
        !self.streams[stream.0].watchers.is_empty()
    }
}
