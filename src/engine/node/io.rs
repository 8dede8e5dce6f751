//! What passes between a core and its driver.

use rkyv::{Archive, Deserialize, Serialize};

use super::PeerMessage;
use crate::api::{Member, MemberId, Once, Outcome, Request};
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
    /// The stop that the driver asked for is complete on this core.
    Stopped,
}
