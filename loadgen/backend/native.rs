//! Flotilla's own protocol, through the client library that applications use.

use std::time::Duration;

use bytes::Bytes;
use flotilla::api::{
    Add, Compare, CompareOperator, CompareTarget, Delete, LeaseId, Op, OpResult, Put, Range, Request, Response,
    Revision, Span, Txn, WatchCreate,
};
use flotilla::client::Client;
use futures::FutureExt;

use super::dial::DIAL_TIMEOUT;
use super::{Change, Connection, Dialer, Observer, Page, PageRequest, ServerStatus, Swap};
use crate::clock::now_ns;

/// Long, since the other protocols wait as long as it takes.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Native(Client);

fn put(key: Bytes, value: Bytes) -> Op {
    Put::new(key, value).into()
}

impl Connection for Native {
    const FINDS_PRIMARY: bool = true;

    async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self> {
        let mut config = dialer.config.clone();
        let count = if dialer.stay { 1 } else { config.endpoints.len() };
        config.endpoints = (number..number + count).map(|number| dialer.endpoint(number).clone()).collect();
        config.timeout = CALL_TIMEOUT;
        // The client dials when it is first used, and would go on trying a dead server for all of its timeout.
        let patience = if config.credentials.is_some() { CALL_TIMEOUT } else { DIAL_TIMEOUT };
        let client = Client::tokio(config);
        client.with_timeout(patience).status().await?;
        Ok(Self(client))
    }

    async fn status(&self) -> anyhow::Result<ServerStatus> {
        let status = self.0.status().await?;
        Ok(ServerStatus {
            version: format!("Flotilla {}", status.version),
            primary: status.primary.unwrap_or_default().0,
            is_primary: status.primary == Some(status.header.member),
            revision: status.header.revision,
            size_bytes: status.size_bytes,
            quota_bytes: Some(status.quota_bytes),
        })
    }

    // An `async fn` would keep room for its arguments in every task. So would the one for a get.
    #[inline]
    fn put(&self, key: Bytes, value: Bytes, lease: LeaseId) -> impl Future<Output = anyhow::Result<()>> {
        let put = Request::Kv(Op::Put(Put { key, value, lease, ..Put::default() }));
        self.0.call(put).map(|reply| Ok(reply.map(drop)?))
    }

    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision> {
        let success = keys.into_iter().map(|key| put(key, value.clone())).collect();
        Ok(self.0.execute(Txn { success, ..Txn::default() }).await?.header.revision)
    }

    #[inline]
    fn get(&self, key: Bytes, serializable: bool) -> impl Future<Output = anyhow::Result<bool>> {
        let get = Request::Kv(Op::Range(Range { span: Span::key(key), serializable, ..Range::default() }));
        self.0.call(get).map(|reply| match reply?.response {
            Response::Kv(OpResult::Range(found)) => Ok(!found.kvs.is_empty()),
            _ => anyhow::bail!("a get was not answered with a range"),
        })
    }

    async fn increment(&self, key: Bytes, _: impl Fn()) -> anyhow::Result<()> {
        Ok(self.0.execute(Add { key, delta: 1 }).await.map(drop)?)
    }

    async fn swap(&self, key: Bytes, expected: Revision, value: Bytes) -> anyhow::Result<Swap> {
        let span = Span::key(key.clone());
        let (operator, target) = (CompareOperator::Equal, CompareTarget::Mod(expected));
        let txn = Txn {
            compare: vec![Compare { span: span.clone(), operator, target }],
            success: vec![put(key, value)],
            failure: vec![Op::Range(Range { span, ..Range::default() })],
        };
        let answer = self.0.execute(txn).await?;
        Ok(match answer.result.steps.first().map(|step| &step.result) {
            _ if answer.result.succeeded => Swap::Done(answer.header.revision),
            Some(OpResult::Range(found)) => {
                Swap::Conflict(found.kvs.first().map_or(Revision(0), |kv| kv.mod_revision()))
            }
            _ => anyhow::bail!("a failed swap did not read the key"),
        })
    }

    async fn page(&self, request: PageRequest) -> anyhow::Result<Page> {
        let PageRequest { span, limit, revision, serializable } = request;
        let answer = self.0.execute(Range { span, limit, revision, serializable, ..Range::default() }).await?;
        let last_key = answer.result.kvs.last().map(|kv| Bytes::copy_from_slice(kv.key()));
        Ok(Page {
            revision: answer.header.revision,
            length: answer.result.kvs.len(),
            count: answer.result.count,
            last_key,
        })
    }

    async fn delete(&self, span: Span) -> anyhow::Result<i64> {
        Ok(self.0.execute(Delete { span, prev_kv: false }).await?.result.deleted)
    }

    async fn compact(&self, revision: Revision, physical: bool) -> anyhow::Result<()> {
        Ok(self.0.call(Request::Compact { revision, physical }).await.map(drop)?)
    }

    async fn revoke(&self, id: LeaseId) -> anyhow::Result<()> {
        Ok(self.0.revoke(id).await.map(drop)?)
    }

    async fn grant(&self, ttl_seconds: i64) -> anyhow::Result<LeaseId> {
        Ok(self.0.grant(ttl_seconds).await?.id)
    }

    async fn keep_alive(&self, id: LeaseId) -> anyhow::Result<i64> {
        Ok(self.0.keep_alive(id).await?.ttl_seconds)
    }

    async fn watch(&self, create: WatchCreate, mut observer: Box<dyn Observer>) -> anyhow::Result<()> {
        let mut watch = self.0.watch_with(create).await?;
        tokio::task::spawn_local(async move {
            let error = loop {
                let changes = match watch.changes().await {
                    Ok(changes) => changes,
                    Err(error) => break error,
                };
                let now = now_ns();
                for kv in changes.events.iter().map(|event| &event.kv) {
                    observer.observe(now, Change { revision: kv.mod_revision(), key: kv.key(), value: kv.value() });
                }
            };
            observer.fail(&error.into());
        });
        Ok(())
    }
}
