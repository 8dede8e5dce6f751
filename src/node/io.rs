//! What passes between a core and its driver.

use rkyv::{Archive, Deserialize, Serialize};

use super::PeerMessage;
use crate::api::{Member, MemberId, Once, Outcome, Request};
use crate::storage::{DiskRequest, StorageError};
use crate::types::{Caller, ShardId};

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

#[derive(Debug)]
pub enum Output {
    Reply {
        ticket: Ticket,
        outcome: Outcome,
    },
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
