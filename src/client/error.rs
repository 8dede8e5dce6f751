//! Why a call failed, and whether it may have taken effect all the same.

use std::sync::Arc;

use crate::api::{self, ClusterId, Revision};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Only after [`Error::OutcomeUnknown`] may a write have been applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The store said no.
    #[error(transparent)]
    Refused(#[from] api::Error),
    /// The client gave up, and nothing was changed.
    #[error("{0}")]
    NotApplied(Cause),
    /// The write may have been applied, or may yet be.
    #[error("outcome unknown: {0}")]
    OutcomeUnknown(Cause),
    /// A watch has ended, because history below this revision is gone.
    #[error("{}: history starts at revision {}", api::Error::Compacted, .0)]
    Compacted(Revision),
}

/// What made the client give up.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The last answer from a server.
    #[error(transparent)]
    Server(api::Error),
    #[error("no answer before the deadline")]
    Deadline,
    /// Names each endpoint that failed, and why.
    #[error("{0}")]
    Connection(Arc<str>),
    /// The client's cluster is gone, and `by` answers in its place. A client keeps to one cluster, so make a new one.
    #[error(
        "cluster {cluster} has been replaced by cluster {by}{}: connect anew, and read again",
        if *is_origin { ", which was restored or forced from it" } else { "" }
    )]
    Replaced { cluster: ClusterId, by: ClusterId, is_origin: bool },
    /// The runtime that carried the client has stopped.
    #[error("the client has stopped")]
    Stopped,
    #[error("the server's answer does not fit the request")]
    Protocol,
}

impl Error {
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Self::OutcomeUnknown(_))
    }

    /// What a server last said, if that is why the call failed.
    pub fn server_error(&self) -> Option<api::Error> {
        match self {
            Self::Refused(error)
            | Self::NotApplied(Cause::Server(error))
            | Self::OutcomeUnknown(Cause::Server(error)) => Some(*error),
            Self::Compacted(_) => Some(api::Error::Compacted),
            Self::NotApplied(_) | Self::OutcomeUnknown(_) => None,
        }
    }
}

/// An answer of the wrong type says nothing of what the server did.
pub(super) const MISMATCH: Error = Error::OutcomeUnknown(Cause::Protocol);
