//! The Cluster service.

use bytes::Bytes;
use prost::Message;

use super::{Answer, MISMATCH, header};
use crate::api::{Header, Member, MemberId, MemberRequest, Request, Response, Revision};
use crate::protocol::etcd::outbound::Chunk;
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::Status;

pub fn list(message: Bytes) -> Result<Request, Status> {
    let proto::MemberListRequest { linearizable } = Message::decode(message)?;
    Ok(Request::Member(MemberRequest::List { linearizable }))
}

pub fn add(message: Bytes) -> Result<Request, Status> {
    let proto::MemberAddRequest { peer_ur_ls: peer_urls, is_learner } = Message::decode(message)?;
    Ok(Request::Member(MemberRequest::Add { peer_urls, is_learner }))
}

pub fn promote(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Member(MemberRequest::Promote { id: MemberId(proto::MemberRef::decode(message)?.id) }))
}

pub fn update(message: Bytes) -> Result<Request, Status> {
    let proto::MemberUpdateRequest { id, peer_ur_ls: peer_urls } = Message::decode(message)?;
    Ok(Request::Member(MemberRequest::Update { id: MemberId(id), peer_urls }))
}

pub fn remove(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Member(MemberRequest::Remove { id: MemberId(proto::MemberRef::decode(message)?.id) }))
}

pub fn members(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Members(list) = answer.reply.response else { return Err(MISMATCH) };
    let header = header(Header { revision: Revision(0), ..answer.reply.header });
    let members = list.members.into_iter().map(member).collect();
    Ok(match list.added {
        Some(added) => Chunk::small(&proto::MemberAddResponse { header, member: Some(member(added)), members }),
        None => Chunk::small(&proto::MembersResponse { header, members }),
    })
}

fn member(Member { id, name, peer_urls, client_urls, is_learner }: Member) -> proto::Member {
    proto::Member { id: id.0, name, peer_ur_ls: peer_urls, client_ur_ls: client_urls, is_learner }
}
