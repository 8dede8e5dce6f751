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

/// A message from the server on a watch stream. The server shares each event `E` among its watchers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchResponse<E = Event> {
    pub id: WatchId,
    /// The revision for the response's header.
    pub revision: Revision,
    pub notice: WatchNotice<E>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchNotice<E = Event> {
    Created,
    /// With [`WatchId::NONE`] the watch was never created, and with its own id it has been ended. The stream lives on.
    Refused(Error),
    /// With `fragment`, the last revision here goes on in the next response.
    Events {
        events: Vec<E>,
        fragment: bool,
    },
    /// Every event up to the response's revision has been sent.
    Progress,
    Canceled,
    /// The watch has ended, because history below this revision is gone.
    Compacted(Revision),
}
