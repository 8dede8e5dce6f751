//! etcd's gRPC API.

mod channel;
mod streams;

use anyhow::bail;
use bytes::Bytes;
use flotilla::api::{LeaseId, Revision, Span, WatchCreate};
use flotilla::protocol::etcd::proto::{self, compare, request_op, response_op};

use self::channel::{Channel, Method};
use self::streams::{KeepAlives, Watches};
use super::{Connection, Dialer, EtcdStatus, Observer, Page, PageRequest, ServerStatus, Swap};

pub struct Grpc {
    channel: Channel,
    keep_alives: KeepAlives,
    watches: Watches,
}

fn revision_of(header: Option<proto::ResponseHeader>) -> Revision {
    Revision(header.unwrap_or_default().revision)
}

fn put_op(key: Bytes, value: Bytes) -> proto::RequestOp {
    let put = proto::PutRequest { key, value, ..Default::default() };
    proto::RequestOp { request: Some(request_op::Request::RequestPut(put)) }
}

impl Connection for Grpc {
    async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self> {
        let mut channel = Channel::open(dialer, number).await?;
        if let Some((name, password)) = dialer.credentials() {
            let login = proto::LoginRequest { name, password };
            let answer: proto::LoginResponse = channel.call(Method::Authenticate, login).await?;
            channel.token = Some(answer.token.try_into()?);
        }
        Ok(Self { channel, keep_alives: KeepAlives::default(), watches: Watches::default() })
    }

    async fn status(&self) -> anyhow::Result<ServerStatus> {
        let status: proto::StatusResponse = self.channel.call(Method::Status, proto::Empty {}).await?;
        let header = status.header.unwrap_or_default();
        Ok(ServerStatus::from(EtcdStatus {
            version: &status.version,
            member: header.member_id,
            leader: status.leader,
            revision: Revision(header.revision),
            in_use_bytes: status.db_size_in_use,
            quota_bytes: status.db_size_quota,
        }))
    }

    async fn put(&self, key: Bytes, value: Bytes, lease: LeaseId) -> anyhow::Result<()> {
        let put = proto::PutRequest { key, value, lease: lease.0, ..Default::default() };
        self.channel.call::<proto::PutResponse>(Method::Put, put).await.map(drop)
    }

    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision> {
        let success = keys.into_iter().map(|key| put_op(key, value.clone())).collect();
        let txn = proto::TxnRequest { success, ..Default::default() };
        Ok(revision_of(self.channel.call::<proto::TxnResponse>(Method::Txn, txn).await?.header))
    }

    async fn get(&self, key: Bytes, serializable: bool) -> anyhow::Result<bool> {
        let range = proto::RangeRequest { key, serializable, ..Default::default() };
        Ok(!self.channel.call::<proto::RangeResponse>(Method::Range, range).await?.kvs.is_empty())
    }

    async fn read(&self, key: Bytes) -> anyhow::Result<Option<(Revision, Bytes)>> {
        let range = proto::RangeRequest { key, ..Default::default() };
        let mut found: proto::RangeResponse = self.channel.call(Method::Range, range).await?;
        Ok(found.kvs.pop().map(|kv| (Revision(kv.mod_revision), kv.value)))
    }

    async fn swap(&self, key: Bytes, expected: Revision, value: Bytes) -> anyhow::Result<Swap> {
        let guard = proto::Compare {
            key: key.clone(),
            result: compare::CompareResult::Equal.into(),
            target: compare::CompareTarget::Mod.into(),
            target_union: Some(compare::TargetUnion::ModRevision(expected.0)),
            range_end: Bytes::new(),
        };
        let read = request_op::Request::RequestRange(proto::RangeRequest { key: key.clone(), ..Default::default() });
        let txn = proto::TxnRequest {
            compare: vec![guard],
            success: vec![put_op(key, value)],
            failure: vec![proto::RequestOp { request: Some(read) }],
        };
        let answer: proto::TxnResponse = self.channel.call(Method::Txn, txn).await?;
        match answer.responses.first().and_then(|step| step.response.as_ref()) {
            _ if answer.succeeded => Ok(Swap::Done(revision_of(answer.header))),
            Some(response_op::Response::ResponseRange(found)) => {
                Ok(Swap::Conflict(Revision(found.kvs.first().map_or(0, |kv| kv.mod_revision))))
            }
            _ => bail!("a failed swap did not read the key"),
        }
    }

    async fn page(&self, request: PageRequest) -> anyhow::Result<Page> {
        let PageRequest { span: Span { key, end: range_end }, limit, revision, serializable } = request;
        let range =
            proto::RangeRequest { key, range_end, limit, revision: revision.0, serializable, ..Default::default() };
        let page: proto::RangeResponse = self.channel.call(Method::Range, range).await?;
        let last_key = page.kvs.last().map(|kv| kv.key.clone());
        Ok(Page { revision: revision_of(page.header), length: page.kvs.len(), count: page.count, last_key })
    }

    async fn delete(&self, span: Span) -> anyhow::Result<i64> {
        let delete = proto::DeleteRangeRequest { key: span.key, range_end: span.end, prev_kv: false };
        Ok(self.channel.call::<proto::DeleteRangeResponse>(Method::Delete, delete).await?.deleted)
    }

    async fn compact(&self, revision: Revision, physical: bool) -> anyhow::Result<()> {
        let compaction = proto::CompactionRequest { revision: revision.0, physical };
        self.channel.call::<proto::Done>(Method::Compact, compaction).await.map(drop)
    }

    async fn revoke(&self, lease: LeaseId) -> anyhow::Result<()> {
        self.channel.call::<proto::Done>(Method::Revoke, proto::LeaseRef { id: lease.0 }).await.map(drop)
    }

    async fn grant(&self, ttl_seconds: i64) -> anyhow::Result<LeaseId> {
        let grant = proto::LeaseGrantRequest { ttl: ttl_seconds, id: 0 };
        Ok(LeaseId(self.channel.call::<proto::LeaseResponse>(Method::Grant, grant).await?.id))
    }

    async fn keep_alive(&self, lease: LeaseId) -> anyhow::Result<i64> {
        self.keep_alives.renew(&self.channel, lease).await
    }

    async fn watch(&self, create: WatchCreate, observer: Box<dyn Observer>) -> anyhow::Result<()> {
        self.watches.create(&self.channel, create, observer).await
    }
}
