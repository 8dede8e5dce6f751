//! A request and its reply.

use std::time::Duration;

use super::{
    Alarm, AlarmRequest, AuthRequest, AuthResponse, ClusterId, Error, LeaseId, LeaseInfo, LeaseRequest, MemberId,
    MemberList, MemberRequest, Op, OpResult, ReplicaHash, Revision, Span, Status, Term,
};

wire_types! {
    pub enum Request {
        /// Answered by [`Response::Kv`].
        Kv(Op),
        /// Answered by [`Response::Done`]; with `physical`, once the node has given the memory back.
        Compact { revision: Revision, physical: bool },
        Lease(LeaseRequest),
        Member(MemberRequest),
        Alarm(AlarmRequest),
        Auth(AuthRequest),
        /// Answered by [`Response::Status`].
        Status,
        /// Answered by [`Response::Hash`], of this node's replica. A revision of 0 is the present.
        Hash { revision: Revision },
        /// Answered by [`Response::Done`] once `target` is the primary.
        MovePrimary { target: MemberId },
        /// Deletes the first key of the span. Answered as a delete with `prev_kv` is.
        Take(Span),
        /// Answered by [`Response::Kv`].
        Expiring(Box<Expiring>),
    }

    /// A put or an add that ties its key to a new lease, unless the add's key has one.
    pub struct Expiring {
        pub write: Op,
        pub ttl_milliseconds: u64,
    }

    pub enum Response {
        Done,
        Kv(OpResult),
        Lease(LeaseInfo),
        Leases(Vec<LeaseId>),
        Members(MemberList),
        Alarms(Vec<Alarm>),
        Auth(AuthResponse),
        Status(Status),
        Hash(ReplicaHash),
    }

    #[derive(Copy, Default)]
    pub struct Header {
        pub cluster: ClusterId,
        /// The member that answered.
        pub member: MemberId,
        /// The store's revision, even for a read of the past.
        pub revision: Revision,
        pub term: Term,
    }

    pub struct Reply {
        pub header: Header,
        pub response: Response,
    }

    /// Names one write, so that it applies once however often it is sent.
    #[derive(Copy)]
    pub struct Once {
        /// Random, and chosen by the client for its lifetime.
        pub session: u64,
        /// Grows with each write of the session.
        pub call: u64,
        /// The client is done with every call below this one, and will not send those again.
        pub done_below: u64,
        /// On every attempt but the first: a revision that the client had seen before the first attempt.
        pub retry_since: Option<Revision>,
    }
}

pub type Outcome = Result<Reply, Error>;

impl Expiring {
    /// The TTL is rounded up to whole milliseconds.
    pub fn new(write: impl Into<Op>, ttl: Duration) -> Self {
        Self {
            write: write.into(),
            ttl_milliseconds: ttl.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX),
        }
    }

    pub fn ttl(&self) -> Duration {
        Duration::from_millis(self.ttl_milliseconds)
    }
}

impl From<Expiring> for Request {
    fn from(expiring: Expiring) -> Self {
        Self::Expiring(Box::new(expiring))
    }
}

impl Reply {
    /// True if keys have changed. A refusal says that nothing was applied, so a server never refuses such a reply for
    /// want of room.
    pub fn reports_change(&self) -> bool {
        match &self.response {
            Response::Kv(OpResult::Put(_) | OpResult::Delete(_) | OpResult::Add(_)) => true,
            Response::Kv(OpResult::Txn(txn)) => txn.steps.last().is_some_and(|step| step.after_change),
            _ => false,
        }
    }

    /// What the client is told if the reply is too large to send.
    pub fn too_large(&self) -> Error {
        if self.reports_change() { Error::ResultTooLarge } else { Error::ResponseTooLarge }
    }
}

impl Request {
    /// True if it changes nothing, and so may always be sent again.
    pub fn is_read_only(&self) -> bool {
        use AuthRequest::{Authenticate, RoleGet, RoleList, UserGet, UserList};
        match self {
            Self::Kv(op) => op.is_read_only(),
            Self::Lease(request) => matches!(request, LeaseRequest::TimeToLive { .. } | LeaseRequest::List),
            Self::Member(request) => matches!(request, MemberRequest::List { .. }),
            Self::Alarm(request) => matches!(request, AlarmRequest::List),
            Self::Auth(request) => matches!(
                request,
                AuthRequest::Status | Authenticate { .. } | UserGet { .. } | UserList | RoleGet { .. } | RoleList
            ),
            Self::Status | Self::Hash { .. } => true,
            Self::Compact { .. } | Self::MovePrimary { .. } | Self::Take(_) | Self::Expiring(_) => false,
        }
    }

    /// True if it is a write that a [`Once`] applies to.
    pub fn is_deduplicated(&self) -> bool {
        match self {
            Self::Kv(op) => !op.is_read_only(),
            Self::Lease(lease) => matches!(lease, LeaseRequest::Grant { .. } | LeaseRequest::Revoke { .. }),
            _ => matches!(self, Self::Take(_) | Self::Expiring(_)),
        }
    }
}
