//! The Lock service.

use bytes::Bytes;
use prost::Message;

use super::queue::{Queue, relayed};
use super::{header, only_header};
use crate::api::{Delete, LeaseId, Op, Request, Span};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::outbound::Chunk;
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::{Code, Status};

pub async fn lock(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let proto::LockRequest { name, lease } = Message::decode(message)?;
    let mut queue = Queue::new(session, &name);
    let (place, _) = queue.join(LeaseId(lease), Bytes::new()).await?;
    queue.session.hold_token();
    let won = queue.wait_until_first(&place).await?.ok_or(Status::fixed(Code::Unknown, "mutex: session is expired"))?;
    Ok(Chunk::small(&proto::LockResponse { header: header(won), key: place.key }))
}

pub async fn unlock(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let delete = Delete { span: Span::key(proto::UnlockRequest::decode(message)?.key), prev_kv: false };
    Ok(only_header(session.call(Request::Kv(Op::Delete(delete))).await.map_err(relayed)?.header))
}
