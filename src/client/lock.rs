//! Locks and elections, on the [queue](LockQueue) that etcd's clients keep, so they can contend for the same name.

use std::pin::pin;

use bytes::Bytes;
use futures::Stream;
use futures::future::{Either, select};

use super::calls::copied;
use super::{Answer, Client, Error, Lease, Result, Watch};
use crate::api::lock_queue::{LockQueue, found};
use crate::api::{self, *};

/// A lock, or the leadership of an election. Dropping it releases it in the background.
///
/// A holder that is paused may lose it without knowing. So put [`Lock::guard`] in every transaction that needs it,
/// and give [`Lock::fence`] to any other system that it protects.
pub struct Lock {
    client: Client,
    lease: Lease,
    key: Bytes,
    fence: Revision,
}

impl Client {
    /// Waits for the lock, for as long as it takes; contenders get it in the order in which they asked. It is
    /// released within `ttl_seconds` of its holder's death. Dropping the future leaves the queue.
    pub async fn lock(&self, name: impl AsRef<[u8]>, ttl_seconds: i64) -> Result<Lock> {
        self.campaign(name, "", ttl_seconds).await
    }

    /// As [`Client::lock`], with a value that [`Client::leader`] and [`Client::observe`] show.
    pub async fn campaign(&self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>, ttl_seconds: i64) -> Result<Lock> {
        let queue = LockQueue::new(name.as_ref());
        let lease = self.lease(ttl_seconds).await?;
        let key = queue.key_of(lease.id());
        let fence =
            self.execute(Put { lease: lease.id(), ..Put::new(key.clone(), copied(value)) }).await?.header.revision;
        let lock = Lock { client: self.clone(), lease, key, fence };
        match select(pin!(lock.await_turn(queue)), lock.lost()).await {
            Either::Left((turn, _)) => turn?,
            Either::Right((error, _)) => return Err(error),
        }
        Ok(lock)
    }

    /// The key and value of the election's leader.
    pub async fn leader(&self, name: impl AsRef<[u8]>) -> Result<Option<KeyValue>> {
        Ok(self.execute(LockQueue::new(name.as_ref()).head()).await?.result.kvs.pop())
    }

    /// The election's leader, and then each later leader or value. One that comes and goes quickly may be missed.
    pub fn observe<N: AsRef<[u8]>>(
        &self,
        name: N,
    ) -> impl Stream<Item = Result<Answer<KeyValue>>> + Send + Unpin + use<N> {
        let start = (self.clone(), LockQueue::new(name.as_ref()), None);
        Box::pin(futures::stream::try_unfold(start, |(client, queue, shown)| async move {
            loop {
                let Answer { header, mut result } = client.execute(queue.head()).await?;
                match result.kvs.pop().filter(|leader| Some(leader.mod_revision()) != shown) {
                    Some(leader) => {
                        let shown = Some(leader.mod_revision());
                        return Ok(Some((Answer { header, result: leader }, (client, queue, shown))));
                    }
                    None => {
                        client
                            .await_change(WatchCreate { span: queue.span.clone(), ..WatchCreate::default() }, header)
                            .await?
                    }
                }
            }
        }))
    }

    /// Returns once something may have changed since the read that `header` came with.
    async fn await_change(&self, create: WatchCreate, header: Header) -> Result<()> {
        let watch = self.watch_with(WatchCreate { start_revision: header.revision.next(), ..create }).await;
        match async { Watch::changes(&mut watch?).await }.await {
            Ok(_) | Err(Error::Compacted(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl Lock {
    async fn await_turn(&self, queue: LockQueue) -> Result<()> {
        loop {
            let answer = self.execute([queue.ahead_of(self.fence).into()]).await?;
            let Some(ahead) = found(answer.result) else { return Ok(()) };
            let deletion =
                WatchCreate { span: Span::key(copied(ahead.key())), no_puts: true, ..WatchCreate::default() };
            self.client.await_change(deletion, answer.header).await?;
        }
    }

    /// The holder's key in the queue.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Higher for each later holder.
    pub fn fence(&self) -> Revision {
        self.fence
    }

    /// Holds only while the lock is still held.
    pub fn guard(&self) -> Compare {
        Compare::equal(self.key.clone(), CompareTarget::Create(self.fence))
    }

    /// Runs the operations in one transaction if the lock is still held, and otherwise fails with `LeaseNotFound`.
    pub async fn execute(&self, operations: impl IntoIterator<Item = Op>) -> Result<Answer<TxnResult>> {
        let answer = self.client.execute(Txn::when([self.guard()]).then(operations)).await?;
        if answer.succeeded { Ok(answer) } else { Err(api::Error::LeaseNotFound.into()) }
    }

    /// Changes the leader's value, with no new election.
    pub async fn proclaim(&self, value: impl AsRef<[u8]>) -> Result<()> {
        let put = Put { ignore_lease: true, ..Put::new(self.key.clone(), copied(value)) };
        self.execute([put.into()]).await.map(drop)
    }

    /// Resolves once the lock can't be counted on. See [`Lease::lost`].
    pub fn lost(&self) -> impl Future<Output = Error> + Send + Unpin + use<> {
        self.lease.lost()
    }

    /// Unlocks, or resigns, now.
    pub async fn release(self) -> Result<()> {
        self.lease.revoke().await
    }

    /// Revoking this lease frees the lock.
    pub fn lease_id(&self) -> LeaseId {
        self.lease.id()
    }
}
