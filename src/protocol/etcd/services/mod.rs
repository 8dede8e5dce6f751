//! Each of etcd's services, as a translation between its protobuf messages and the store's vocabulary.

pub mod auth;
pub mod cluster;
pub mod election;
pub mod health;
pub mod kv;
mod kv_replies;
pub mod lease;
pub mod lock;
pub mod maintenance;
mod queue;
#[cfg(test)]
mod tests;
pub mod watch;

use super::outbound::{Chunk, Fields};
use super::proto;
use super::status::{Code, Status};
use crate::api::{Header, Reply};
use crate::serve::Shared;

/// The store's reply to a method's one request, waiting to be encoded.
pub struct Answer<'a> {
    pub shared: &'a Shared,
    pub reply: Reply,
}

impl Answer<'_> {
    fn encode(&self, message: &impl Fields) -> Result<Chunk, Status> {
        Chunk::whole(message)
    }
}

/// A reply may come from another node, so one of the wrong kind is an error and not a broken promise of ours.
const MISMATCH: Status = Status::fixed(Code::Internal, "flotilla: the reply does not fit the request");

fn header(header: Header) -> Option<proto::ResponseHeader> {
    Some(proto::ResponseHeader {
        cluster_id: header.cluster.0,
        member_id: header.member.0,
        revision: header.revision.0,
        raft_term: header.term.0,
    })
}

fn only_header(of: Header) -> Chunk {
    Chunk::small(&proto::Done { header: header(of) })
}

pub fn done(answer: Answer<'_>) -> Result<Chunk, Status> {
    Ok(only_header(answer.reply.header))
}
