//! Typed calls: each knows which response answers it.

use std::ops::Deref;
use std::time::Duration;

use bytes::Bytes;

use super::error::MISMATCH;
use super::{Client, Result};
use crate::api::*;

/// A result with the header of its reply. It dereferences to the result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer<T> {
    pub header: Header,
    pub result: T,
}

impl<T> Deref for Answer<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.result
    }
}

/// A request that has one type of result.
pub trait Operation {
    type Output;

    fn into_request(self) -> Request;
    fn output(response: Response) -> Option<Self::Output>;
}

macro_rules! operations {
    ($($request:ty => $output:ty, $wrap:expr, $response:pat => $result:ident;)*) => {$(
        impl Operation for $request {
            type Output = $output;

            fn into_request(self) -> Request {
                $wrap(self.into())
            }

            fn output(response: Response) -> Option<$output> {
                if let $response = response { Some($result) } else { None }
            }
        }
    )*};
}

operations! {
    Range => RangeResult, Request::Kv, Response::Kv(OpResult::Range(result)) => result;
    Put => PutResult, Request::Kv, Response::Kv(OpResult::Put(result)) => result;
    Delete => DeleteResult, Request::Kv, Response::Kv(OpResult::Delete(result)) => result;
    Add => AddResult, Request::Kv, Response::Kv(OpResult::Add(result)) => result;
    Txn => TxnResult, Request::Kv, Response::Kv(OpResult::Txn(result)) => result;
    MemberRequest => MemberList, Request::Member, Response::Members(result) => result;
    AlarmRequest => Vec<Alarm>, Request::Alarm, Response::Alarms(result) => result;
    AuthRequest => AuthResponse, Request::Auth, Response::Auth(result) => result;
}

pub(super) fn copied(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

impl Client {
    async fn typed<T>(&self, request: Request, output: impl FnOnce(Response) -> Option<T>) -> Result<Answer<T>> {
        let Reply { header, response } = self.call(request).await?;
        Ok(Answer { header, result: output(response).ok_or(MISMATCH)? })
    }

    /// Runs a [`Range`], [`Put`], [`Delete`], [`Add`] or [`Txn`] with all its options, or a request about members,
    /// alarms or auth.
    pub async fn execute<O: Operation>(&self, operation: O) -> Result<Answer<O::Output>> {
        self.typed(operation.into_request(), O::output).await
    }

    /// Gives the revision of the write.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<Revision> {
        Ok(self.execute(Put::new(copied(key), copied(value))).await?.header.revision)
    }

    /// A linearizable read.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<KeyValue>> {
        Ok(self.execute(Range::new(Span::key(copied(key)))).await?.result.kvs.pop())
    }

    /// A read by the connected node alone, with no quorum round, that is at least as new as all that this client
    /// has written or read. It may miss other clients' writes.
    pub async fn get_local(&self, key: impl AsRef<[u8]>) -> Result<Option<KeyValue>> {
        let range = Range { min_revision: self.revision().max(Revision::FIRST), ..Range::new(Span::key(copied(key))) };
        Ok(self.execute(range).await?.result.kvs.pop())
    }

    /// Every key of the span, in one reply. See [`Client::range_stream`] for large spans.
    pub async fn list(&self, span: Span) -> Result<Vec<KeyValue>> {
        Ok(self.execute(Range::new(span)).await?.result.kvs)
    }

    /// Gives the number of keys deleted.
    pub async fn delete(&self, span: Span) -> Result<i64> {
        Ok(self.execute(Delete::new(span)).await?.deleted)
    }

    /// Adds to a decimal integer, which is 0 if the key is missing, and gives the sum.
    pub async fn add(&self, key: impl AsRef<[u8]>, delta: i64) -> Result<i64> {
        Ok(self.execute(Add { key: copied(key), delta }).await?.value)
    }

    /// Runs a [`Put`] or an [`Add`] whose key goes after `ttl`, which is 100 ms or more. It ties the key to a new lease,
    /// unless the add's key has one: so a counter goes `ttl` after its first add.
    pub async fn execute_with_ttl<O: Operation + Into<Op>>(
        &self,
        write: O,
        ttl: Duration,
    ) -> Result<Answer<O::Output>> {
        self.typed(Expiring::new(write, ttl).into(), O::output).await
    }

    /// See [`Client::execute_with_ttl`].
    pub async fn put_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<Revision> {
        Ok(self.execute_with_ttl(Put::new(copied(key), copied(value)), ttl).await?.header.revision)
    }

    /// See [`Client::execute_with_ttl`].
    pub async fn add_with_ttl(&self, key: impl AsRef<[u8]>, delta: i64, ttl: Duration) -> Result<i64> {
        Ok(self.execute_with_ttl(Add { key: copied(key), delta }, ttl).await?.value)
    }

    /// Deletes the first key of the span and gives it, in one step.
    pub async fn take(&self, span: Span) -> Result<Option<KeyValue>> {
        Ok(self.typed(Request::Take(span), Delete::output).await?.result.prev_kvs.pop())
    }

    /// Discards history below `revision`.
    pub async fn compact(&self, revision: Revision) -> Result<()> {
        self.call(Request::Compact { revision, physical: false }).await.map(drop)
    }

    async fn lease_info(&self, request: LeaseRequest) -> Result<Answer<LeaseInfo>> {
        let output = |response| if let Response::Lease(lease) = response { Some(lease) } else { None };
        self.typed(Request::Lease(request), output).await
    }

    /// A lease that the caller must renew. See [`Client::lease`] for one that renews itself.
    pub async fn grant(&self, ttl_seconds: i64) -> Result<Answer<LeaseInfo>> {
        self.lease_info(LeaseRequest::Grant { id: LeaseId::NONE, ttl_seconds }).await
    }

    /// Renews a lease once. An unknown lease is [`Error::LeaseNotFound`].
    pub async fn keep_alive(&self, id: LeaseId) -> Result<Answer<LeaseInfo>> {
        let lease = self.lease_info(LeaseRequest::KeepAlive { id }).await?;
        if lease.ttl_seconds > 0 { Ok(lease) } else { Err(Error::LeaseNotFound.into()) }
    }

    /// The TTL is -1 if the lease is unknown.
    pub async fn time_to_live(&self, id: LeaseId, keys: bool) -> Result<Answer<LeaseInfo>> {
        self.lease_info(LeaseRequest::TimeToLive { id, keys }).await
    }

    /// Ends a lease, and deletes its keys.
    pub async fn revoke(&self, id: LeaseId) -> Result<Header> {
        Ok(self.call(Request::Lease(LeaseRequest::Revoke { id })).await?.header)
    }

    pub async fn leases(&self) -> Result<Answer<Vec<LeaseId>>> {
        let output = |response| if let Response::Leases(ids) = response { Some(ids) } else { None };
        self.typed(Request::Lease(LeaseRequest::List), output).await
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(self.execute(MemberRequest::List { linearizable: true }).await?.result.members)
    }

    /// What the connected node knows of itself.
    pub async fn status(&self) -> Result<Answer<Status>> {
        let output = |response| if let Response::Status(status) = response { Some(status) } else { None };
        self.typed(Request::Status, output).await
    }

    /// The hash of the connected node's replica. A revision of 0 is the present.
    pub async fn hash(&self, revision: Revision) -> Result<Answer<ReplicaHash>> {
        let output = |response| if let Response::Hash(hash) = response { Some(hash) } else { None };
        self.typed(Request::Hash { revision }, output).await
    }
}
