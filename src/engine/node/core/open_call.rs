//! A call that a core has taken and not yet answered. It waits in one part of the core at a time, and that part hands
//! it back with what is to happen next.

use crate::api::{Error, MemberId, Response, Revision};
use crate::engine::node::evaluate::Evaluated;
use crate::engine::node::message::Sender;
use crate::engine::node::{Call, Ticket};
use crate::engine::types::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Client(Ticket),
    /// Forwarded by a follower.
    Peer {
        member: MemberId,
        sender: Sender,
        number: u64,
    },
    /// A hash that this member's coordinator asked for.
    Auditor(MemberId),
    /// The coordinator's own, which looks at the state and not at the answer.
    Node,
}

pub(super) struct OpenCall {
    pub origin: Origin,
    pub call: Call,
    pub deadline: Moment,
}

pub(super) enum Next {
    Route,
    /// It has had no effect, and is to be routed again later.
    Park,
    Evaluate,
    /// It has been read at this revision.
    Read(Revision, Result<Response, Error>),
    Evaluated(Evaluated),
    /// It has had no effect, and never will.
    Refuse(Error),
    /// It may have been applied.
    Doubt(Error),
}

/// The calls that a part of the core has done with.
pub(super) type Released = Vec<(OpenCall, Next)>;
