//! A copy of a span in memory, kept current by a watch.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Shared, select};

use super::{Cause, Client, Error, Result, Watch};
use crate::api::{KeyValue, Revision, Span};

/// The least time between two lists.
const RELIST_INTERVAL: Duration = Duration::from_millis(250);

/// It always shows the span as it was at one revision, and lists again after a compaction or a restore. Dropping it
/// ends its watch.
pub struct Cache {
    contents: Guarded,
    _stop: oneshot::Sender<Infallible>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatus {
    /// The span was, at this revision, as the cache shows it.
    pub revision: Revision,
    /// The cache has lost touch with the cluster, or has yet to catch up.
    pub is_stale: bool,
    /// Why a stale cache must list again, or why it could not.
    pub error: Option<Error>,
}

#[derive(Default)]
struct Contents {
    kvs: BTreeMap<Box<[u8]>, KeyValue>,
    status: CacheStatus,
    /// Dropped at the next change.
    awaited: Option<(oneshot::Sender<Infallible>, Shared<oneshot::Receiver<Infallible>>)>,
}

#[derive(Clone, Default)]
struct Guarded(Arc<Mutex<Contents>>);

impl Guarded {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut Contents)) {
        let mut contents = self.lock();
        change(&mut contents);
        let awaited = contents.awaited.take();
        drop(contents);
        drop(awaited);
    }

    fn fail(&self, error: Error) {
        self.update(|contents| (contents.status.is_stale, contents.status.error) = (true, Some(error)));
    }
}

/// Keeps the contents current, and leaves them stale if its runtime drops it.
struct Keeper {
    /// Its driver runs the keeper.
    host: Client,
    /// The host, until its cluster is restored.
    client: Client,
    span: Span,
    contents: Guarded,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.contents.fail(Error::NotApplied(Cause::Stopped));
    }
}

impl Keeper {
    async fn list(&self) -> Result<Watch> {
        let (kvs, watch) = self.client.list_and_watch(self.span.clone()).await?;
        watch.notify_stale();
        let mut kvs = kvs.into_iter().map(|kv| (kv.key().into(), kv)).collect();
        self.contents.update(|contents| {
            std::mem::swap(&mut contents.kvs, &mut kvs);
            contents.status = CacheStatus { revision: watch.revision(), ..CacheStatus::default() };
        });
        Ok(watch)
    }

    async fn follow(&self, watch: Result<Watch>) -> Result<Infallible> {
        let mut watch = watch?;
        loop {
            let changes = watch.changes().await?;
            self.contents.update(|contents| {
                for kv in changes.events.into_iter().map(|event| event.kv) {
                    match kv.is_deletion() {
                        true => contents.kvs.remove(kv.key()),
                        false => contents.kvs.insert(kv.key().into(), kv),
                    };
                }
                contents.status = CacheStatus { revision: watch.revision(), is_stale: watch.is_stale(), error: None };
            });
        }
    }

    async fn run(mut self, watch: Watch) {
        let mut watch = Ok(watch);
        loop {
            let Err(error) = self.follow(watch).await;
            match error {
                Error::NotApplied(Cause::Stopped) => return,
                // If no thread can be had, the next list fails as this did, and leads here again.
                Error::NotApplied(Cause::Replaced { by, is_origin: true, .. }) => {
                    self.client = self.host.sibling_for(by).unwrap_or_else(|_| self.client.clone());
                }
                _ => {}
            }
            self.contents.fail(error);
            self.host.sleep(RELIST_INTERVAL).await;
            watch = self.list().await;
        }
    }
}

impl Client {
    /// Lists a span, and keeps the copy current in the background.
    pub async fn cache(&self, span: Span) -> Result<Cache> {
        let contents = Guarded::default();
        let keeper = Keeper { host: self.clone(), client: self.clone(), span, contents: contents.clone() };
        let watch = keeper.list().await?;
        let (stop, stopped) = oneshot::channel();
        self.spawn(async move { drop(select(stopped, pin!(keeper.run(watch))).await) });
        Ok(Cache { contents, _stop: stop })
    }
}

impl Cache {
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<KeyValue> {
        self.contents.lock().kvs.get(key.as_ref()).cloned()
    }

    /// Every key in order, and the status that they go with.
    pub fn list(&self) -> (Vec<KeyValue>, CacheStatus) {
        let contents = self.contents.lock();
        (contents.kvs.values().cloned().collect(), contents.status.clone())
    }

    pub fn status(&self) -> CacheStatus {
        self.contents.lock().status.clone()
    }

    /// Resolves at the first change to the keys or the status after this call. Call it before reading those.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + Unpin + use<> {
        let mut contents = self.contents.lock();
        let (_, changed) = contents.awaited.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            (sender, receiver.shared())
        });
        changed.clone().map(drop)
    }
}
