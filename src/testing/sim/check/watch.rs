//! A watch gets every matching event once, in order and in whole revisions, across reconnections too.
//! It gets none that was written after its reader lost the permission.

use super::History;
use crate::api::{Access, Error, Event, Revision, WatchCreate, WatchId, WatchNotice, WatchResponse};
use crate::engine::meta::Meta;
use crate::engine::types::Caller;

#[derive(Debug)]
pub struct WatchCheck {
    /// Its `start_revision` moves past all that has been delivered or vouched for, so it also resumes the watch.
    create: WatchCreate,
    /// The events of responses that said that more follow.
    fragments: Vec<Event>,
    pub events: Vec<Event>,
    /// The revision of the latest progress notice.
    pub progress: Option<Revision>,
    pub compacted: Option<Revision>,
    pub reader: Caller,
    /// Why the watch was refused or ended on its present stream.
    pub denial: Option<Error>,
}

impl WatchCheck {
    pub fn new(create: WatchCreate) -> Self {
        Self {
            create,
            fragments: Vec::new(),
            events: Vec::new(),
            progress: None,
            compacted: None,
            reader: Caller::Internal,
            denial: None,
        }
    }

    /// The request that starts the watch, or goes on with it on a new stream.
    pub fn resume(&mut self) -> WatchCreate {
        self.fragments.clear();
        self.denial = None;
        self.create.clone()
    }

    /// Whether the watch has been told that it has ended, or has everything that the history holds for it.
    pub fn is_complete(&self, history: &History) -> bool {
        let has_started = self.create.start_revision.0 > 0;
        let has_ended = self.compacted.is_some() || self.denial.is_some();
        has_ended
            || (has_started && self.may_read(history.meta()) && self.due(history, history.revision()).next().is_none())
    }

    fn may_read(&self, meta: &Meta) -> bool {
        meta.auth.authorize_span(&self.reader.held(), Access::Read, &self.create.span, 0).is_ok()
    }

    fn due<'a>(&'a self, history: &'a History, through: Revision) -> impl Iterator<Item = &'a Event> {
        let WatchCreate { span, start_revision, no_puts, no_deletes, .. } = &self.create;
        history.events(*start_revision, through).iter().filter(|event| {
            span.contains(event.kv.key()) && !(if event.kv.is_deletion() { *no_deletes } else { *no_puts })
        })
    }

    pub fn receive(&mut self, history: &History, response: WatchResponse) {
        let (next, revision) = (self.create.start_revision, response.revision);
        assert!(self.compacted.is_none() && self.denial.is_none(), "{response:?} follows the end of {self:#?}");
        assert!(revision <= history.revision(), "{response:?} is above the frontier");
        match response.notice {
            WatchNotice::Created if next.0 == 0 => self.create.start_revision = revision.next(),
            WatchNotice::Created => {}
            WatchNotice::Events { events, fragment } => {
                assert!(!fragment || self.create.fragment, "fragments that were not asked for: {self:#?}");
                self.fragments.extend(events);
                if !fragment {
                    self.receive_revisions(history);
                }
            }
            WatchNotice::Progress => {
                assert!(revision >= next.previous(), "a notice at {revision} goes back: {self:#?}");
                assert_eq!(self.due(history, revision).next(), None, "a notice at {revision} overtook an event");
                self.create.start_revision = revision.next();
                self.progress = Some(revision);
            }
            WatchNotice::Compacted(mark) => {
                assert!(next < mark && mark <= history.meta().compacted, "compacted at {mark}: {self:#?}");
                self.compacted = Some(mark);
            }
            WatchNotice::Refused(Error::InvalidToken) if response.id == WatchId::NONE => {
                self.denial = Some(Error::InvalidToken)
            }
            WatchNotice::Refused(error @ (Error::PermissionDenied | Error::UserNameEmpty)) => {
                assert!(
                    history.metas_since(revision).any(|meta| !self.may_read(meta)),
                    "denied for nothing: {self:#?}"
                );
                self.denial = Some(error);
            }
            notice @ (WatchNotice::Refused(_) | WatchNotice::Canceled) => panic!("{notice:?}: {self:#?}"),
        }
    }

    fn receive_revisions(&mut self, history: &History) {
        let events = std::mem::take(&mut self.fragments);
        let last = events.last().expect("a response with events has one").kv.mod_revision();
        assert!(history.metas_since(last).any(|meta| self.may_read(meta)), "{last} leaked to {:?}", self.reader);
        let expected: Vec<_> = self.due(history, last).collect();
        let is_same = |(event, expected): (&Event, &&Event)| {
            let prev_kv = expected.prev_kv.as_ref().filter(|_| self.create.prev_kv);
            let may_lack_prev = event.kv.mod_revision() <= history.meta().compacted;
            event.kv == expected.kv && (event.prev_kv.as_ref() == prev_kv || (may_lack_prev && event.prev_kv.is_none()))
        };
        assert!(
            events.len() == expected.len() && events.iter().zip(&expected).all(is_same),
            "{:?} got {events:#?} in place of {expected:#?}",
            self.create
        );
        self.create.start_revision = last.next();
        self.events.extend(events);
    }
}
