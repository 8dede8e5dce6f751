//! What passes between a core and its driver.

use rkyv::{Archive, Deserialize, Serialize};

use super::{PeerMessage, Unsound};
use crate::api::{
    FirstAttempts, Header, Member, MemberId, Once, OpResult, Outcome, PutResult, Puts, Reply, Request, Response,
    Revision,
};
use crate::engine::storage::{DiskRequest, StorageError};
use crate::engine::types::{Caller, ShardId};

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Call {
    pub request: Request,
    pub caller: Caller,
    pub once: Option<Once>,
}

impl Call {
    /// A request of the server's own.
    pub fn internal(request: Request) -> Self {
        Self { request, caller: Caller::Internal, once: None }
    }
}

impl From<Request> for Call {
    fn from(request: Request) -> Self {
        Self { request, caller: Caller::Anonymous, once: None }
    }
}

/// Plain puts that arrived in columns.
pub struct PutBatch {
    pub caller: Caller,
    pub puts: Puts,
    /// If there are any, one for each put.
    pub attempts: Option<FirstAttempts>,
}

/// The answers to the puts of a [`PutBatch`], whose tickets and revisions are consecutive.
#[derive(Clone, Copy, Debug)]
pub struct PutAnswers {
    pub(super) first: Ticket,
    pub(super) count: usize,
    /// Of the last.
    pub(super) header: Header,
}

impl PutAnswers {
    pub fn iter(self) -> impl ExactSizeIterator<Item = Answer> {
        (0..self.count).map(move |at| {
            let header =
                Header { revision: Revision(self.header.revision.0 - (self.count - 1 - at) as i64), ..self.header };
            let response = Response::Kv(OpResult::Put(PutResult::default()));
            (Ticket(self.first.0 + at as u64), Ok(Reply { header, response }))
        })
    }
}

/// The driver's name for a call, which comes back with the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

/// Whoever takes turns as one: a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u32);

impl Ticket {
    pub fn new(client: ClientId, number: u32) -> Self {
        Self(u64::from(client.0) << u32::BITS | u64::from(number))
    }

    pub fn client(self) -> ClientId {
        ClientId((self.0 >> u32::BITS) as u32)
    }

    pub fn number(self) -> u32 {
        self.0 as u32
    }
}

pub type Answer = (Ticket, Outcome);

#[derive(Debug)]
pub enum Output {
    Replies(Vec<Answer>),
    PutReplies(PutAnswers),
    Send {
        to: MemberId,
        message: PeerMessage,
    },
    Disk {
        shard: ShardId,
        request: DiskRequest,
    },
    /// Every member that this node may need to reach, itself included. Only from core 0.
    Members(Vec<Member>),
    /// The core does nothing more.
    Halt(Halt),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The node is no longer a member. Every core says so, once its logs are closed.
    Removed,
    /// A write or sync failed. The whole node must stop at once.
    Storage(StorageError),
    /// The node must be rebuilt from its peers. Every core says so, once its logs are closed.
    Unsound(Unsound),
    /// The stop that the driver asked for is complete on this core.
    Stopped,
}
