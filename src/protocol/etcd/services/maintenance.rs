//! The Maintenance service.

use bytes::Bytes;
use futures::StreamExt;
use prost::Message;

use super::{Answer, MISMATCH, header};
use crate::api::{Alarm, AlarmKind, AlarmRequest, ETCD_VERSION, Error, MemberId, Request, Response, Revision};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::etcd::proto::alarm_member::AlarmType;
use crate::protocol::etcd::proto::{self, alarm_request::AlarmAction};
use crate::protocol::etcd::status::{Code, Status};
use crate::serve::unix_seconds;

/// JSON leaves out a 0, and scripts that were written for etcd divide by the size, or expect the field.
const SIZE_BYTES_MIN: u64 = 4096;
const HASH_MIN: u32 = 1;

pub fn status(_: Bytes) -> Result<Request, Status> {
    Ok(Request::Status)
}

pub fn reported(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Status(status) = answer.reply.response else { return Err(MISMATCH) };
    let no_primary = status.primary.is_none().then(|| Error::NoPrimary.to_string());
    let alarms = status.alarms.iter().map(|alarm| format!("memberID:{} alarm:{}", alarm.member.0, name(alarm.kind)));
    let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
    Ok(Chunk::small(&proto::StatusResponse {
        header: header(answer.reply.header),
        version: ETCD_VERSION.into(),
        storage_version: ETCD_VERSION.into(),
        db_size: signed(status.size_bytes.max(SIZE_BYTES_MIN)),
        db_size_in_use: signed(status.size_bytes.max(SIZE_BYTES_MIN)),
        db_size_quota: signed(status.quota_bytes),
        leader: status.primary.unwrap_or_default().0,
        raft_term: answer.reply.header.term.0,
        raft_index: status.seq,
        raft_applied_index: status.seq,
        errors: no_primary.into_iter().chain(alarms).collect(),
        is_learner: status.is_learner,
        downgrade_info: Some(proto::status_response::DowngradeInfo {}),
    }))
}

fn alarm_type(kind: AlarmKind) -> AlarmType {
    match kind {
        AlarmKind::NoSpace => AlarmType::Nospace,
        AlarmKind::Corrupt => AlarmType::Corrupt,
    }
}

/// As etcd spells it.
pub fn name(kind: AlarmKind) -> &'static str {
    alarm_type(kind).as_str_name()
}

pub async fn alarm(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let proto::AlarmRequest { action, member_id, alarm } = Message::decode(message)?;
    let action = AlarmAction::try_from(action).or(Err(Error::Malformed))?;
    let kind = match AlarmType::try_from(alarm).or(Err(Error::Malformed))? {
        AlarmType::None => None,
        AlarmType::Nospace => Some(AlarmKind::NoSpace),
        AlarmType::Corrupt => Some(AlarmKind::Corrupt),
    };
    let request = match (action, kind.map(|kind| Alarm { member: MemberId(member_id), kind })) {
        (AlarmAction::Activate, Some(alarm)) => AlarmRequest::Raise(alarm),
        (AlarmAction::Deactivate, Some(alarm)) => AlarmRequest::Disarm(alarm),
        _ => AlarmRequest::List,
    };
    let reply = session.call(Request::Alarm(request)).await?;
    let Response::Alarms(alarms) = reply.response else { return Err(MISMATCH) };
    // With no kind, a listing shows every alarm and a change concerns none.
    let alarms = alarms.into_iter().filter(|alarm| kind.map_or(action == AlarmAction::Get, |kind| alarm.kind == kind));
    let alarms =
        alarms.map(|alarm| proto::AlarmMember { member_id: alarm.member.0, alarm: alarm_type(alarm.kind).into() });
    Ok(Chunk::small(&proto::AlarmResponse { header: header(reply.header), alarms: alarms.collect() }))
}

pub async fn hash(Session { service, caller }: Session, message: Bytes) -> Result<Chunk, Status> {
    let hash = service.hash_state(&caller, Revision(proto::HashKvRequest::decode(message)?.revision)).await?;
    Ok(Chunk::small(&proto::HashResponse {
        header: header(service.node().header()),
        hash: hash.hash.max(HASH_MIN),
        compact_revision: if hash.compact_revision == Revision(0) { -1 } else { hash.compact_revision.0 },
        hash_revision: hash.revision.0,
    }))
}

pub fn hash_present(_: Bytes) -> Result<Request, Status> {
    Ok(Request::Hash { revision: Revision(0) })
}

pub fn hashed_present(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Hash(hash) = answer.reply.response else { return Err(MISMATCH) };
    Ok(Chunk::small(&proto::HashResponse {
        header: header(answer.reply.header),
        hash: hash.hash.max(HASH_MIN),
        ..Default::default()
    }))
}

pub fn snapshot(session: Session, _: Bytes) -> Result<Replies, Status> {
    let message = |blob| proto::SnapshotResponse { blob, version: ETCD_VERSION.into(), ..Default::default() };
    Ok(session.service.etcd_snapshot(session.caller).map(move |piece| Ok(Chunk::small(&message(piece?)))).boxed_local())
}

pub fn move_primary(message: Bytes) -> Result<Request, Status> {
    Ok(Request::MovePrimary { target: MemberId(proto::MoveLeaderRequest::decode(message)?.target_id) })
}

/// etcd sends no header here, nor after Defragment.
pub fn moved(_: Answer<'_>) -> Result<Chunk, Status> {
    Ok(Chunk::small(&proto::Done::default()))
}

/// Compaction gives memory and disk back by itself, so only the permission is left to check.
pub async fn defragment(session: Session, _: Bytes) -> Result<Chunk, Status> {
    session.service.node().meta().auth.authorize_root(&session.caller, unix_seconds())?;
    Ok(Chunk::small(&proto::Done::default()))
}

pub async fn downgrade(_: Session, _: Bytes) -> Result<Chunk, Status> {
    Err(Status::fixed(Code::Unimplemented, "flotilla: a cluster can't be downgraded to a release of etcd"))
}
