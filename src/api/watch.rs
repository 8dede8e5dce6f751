//! Watches: every change to a span, in revision order.

use super::{Error, KeyValue, Revision, Span, WatchId};

wire_types! {
    /// A message from the client on a watch stream.
    pub enum WatchRequest {
        Create(WatchCreate),
        Cancel(WatchId),
        /// Asks for one notice that follows every event, of every watch on the stream, up to its revision.
        Progress,
    }

    #[derive(Default)]
    pub struct WatchCreate {
        pub span: Span,
        /// Inclusive; 0 is the next revision.
        pub start_revision: Revision,
        /// 0 lets the server choose.
        pub id: WatchId,
        pub prev_kv: bool,
        pub no_puts: bool,
        pub no_deletes: bool,
        /// Send a progress notice at intervals while there are no events.
        pub progress_notify: bool,
        /// A large revision may be split over several responses.
        pub fragment: bool,
    }

    /// A change to a key: a deletion if `kv.is_deletion()`, and otherwise a put.
    pub struct Event {
        pub kv: KeyValue,
        pub prev_kv: Option<KeyValue>,
    }
}

/// A message from the server on a watch stream. The server shares the list of events `L` among watchers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchResponse<L = Vec<Event>> {
    pub id: WatchId,
    /// The revision for the response's header.
    pub revision: Revision,
    pub notice: WatchNotice<L>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchNotice<L = Vec<Event>> {
    Created,
    /// With [`WatchId::NONE`] the watch was never created, and with its own id it has been ended. The stream lives on.
    Refused(Error),
    /// With `fragment`, the last revision here goes on in the next response.
    Events {
        events: L,
        fragment: bool,
    },
    /// Every event up to the response's revision has been sent.
    Progress,
    Canceled,
    /// The watch has ended, because history below this revision is gone.
    Compacted(Revision),
}

impl<L> WatchResponse<L> {
    /// The same response, with its events in another form.
    pub fn map_events<M>(self, map: impl FnOnce(L) -> M) -> WatchResponse<M> {
        let notice = match self.notice {
            WatchNotice::Events { events, fragment } => WatchNotice::Events { events: map(events), fragment },
            WatchNotice::Created => WatchNotice::Created,
            WatchNotice::Refused(error) => WatchNotice::Refused(error),
            WatchNotice::Progress => WatchNotice::Progress,
            WatchNotice::Canceled => WatchNotice::Canceled,
            WatchNotice::Compacted(mark) => WatchNotice::Compacted(mark),
        };
        WatchResponse { id: self.id, revision: self.revision, notice }
    }
}
