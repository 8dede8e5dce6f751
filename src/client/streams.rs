//! Watches, streamed ranges and backups. The server sends only as fast as the caller takes.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};

use super::dispatch::{Item, Source};
use super::error::MISMATCH;
use super::handle::Items;
use super::{Answer, Client, Result};
use crate::api::{Event, KeyValue, Range, RangeResult, Revision, Span, WatchCreate, WatchId};

/// Whole revisions of a watch's events, in order. With no events, it is a progress notice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes {
    /// Every event up to this revision has now been delivered.
    pub revision: Revision,
    pub events: Vec<Event>,
}

/// Every change to a span, once and in order, across lost connections and failovers. Dropping it cancels it.
///
/// It waits out an outage of any length. It ends only with an error, such as
/// [`Error::Compacted`](super::Error::Compacted) when it has fallen behind the history that is kept, or
/// [`Cause::Replaced`](super::Cause::Replaced) when its cluster has been restored or forced.
pub struct Watch {
    items: Items,
    revision: Revision,
    is_stale: bool,
    has_failed: bool,
}

impl Watch {
    /// Cancel-safe: a change is never lost by dropping this future.
    pub async fn changes(&mut self) -> Result<Changes> {
        poll_fn(|context| self.poll_changes(context)).await
    }

    fn poll_changes(&mut self, context: &mut Context<'_>) -> Poll<Result<Changes>> {
        let changes = match ready!(self.items.poll_next(context))? {
            Some(Item::Changes(revision, events)) => Changes { revision, events: Arc::unwrap_or_clone(events) },
            Some(Item::Stale(is_stale)) => {
                self.is_stale = is_stale;
                Changes { revision: self.revision, events: Vec::new() }
            }
            _ => return Poll::Ready(Err(MISMATCH)),
        };
        self.revision = self.revision.max(changes.revision);
        Poll::Ready(Ok(changes))
    }

    /// The events still to come are all above this revision.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// From now on, a notice with no events comes when the watch loses touch with the cluster, and another when it has
    /// caught up again. [`Watch::is_stale`] tells which.
    pub fn notify_stale(&self) {
        self.items.notify_stale();
    }

    /// What the last of those notices that was taken said.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Asks for a progress notice. As in etcd, none comes while the watch starts, or has resumed, above the present.
    pub fn request_progress(&self) {
        self.items.request_progress();
    }
}

impl Stream for Watch {
    type Item = Result<Changes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let changes = ready!(self.poll_changes(context));
        self.has_failed = changes.is_err();
        Poll::Ready(Some(changes))
    }
}

/// The items of a stream that has an end. It also ends after an error.
fn finite<T>(items: Items, pick: fn(Item) -> Option<T>) -> impl Stream<Item = Result<T>> + Send + Unpin {
    let mut items = Some(items);
    futures::stream::poll_fn(move |context| {
        let Some(open) = &mut items else { return Poll::Ready(None) };
        let next = ready!(open.poll_next(context)).transpose().map(|item| pick(item?).ok_or(MISMATCH));
        items.take_if(|_| !matches!(next, Some(Ok(_))));
        Poll::Ready(next)
    })
}

impl Client {
    /// Watches from the connected node's next revision. The watch is in place when this returns.
    pub async fn watch(&self, span: Span) -> Result<Watch> {
        self.watch_with(WatchCreate { span, ..WatchCreate::default() }).await
    }

    /// Watches with options. `id` and `fragment` are the client's own business, and are ignored.
    pub async fn watch_with(&self, create: WatchCreate) -> Result<Watch> {
        let mut items = self.open(Source::Watch(WatchCreate { id: WatchId::default(), ..create }));
        match poll_fn(|context| items.poll_next(context)).await? {
            Some(Item::Created(revision)) => Ok(Watch { items, revision, is_stale: false, has_failed: false }),
            _ => Err(MISMATCH),
        }
    }

    /// The keys of a span, and a watch that starts exactly where they were read.
    pub async fn list_and_watch(&self, span: Span) -> Result<(Vec<KeyValue>, Watch)> {
        let mut chunks = self.range_stream(Range::new(span.clone()));
        let Answer { header, result: RangeResult { mut kvs, .. } } = chunks.try_next().await?.ok_or(MISMATCH)?;
        while let Some(chunk) = chunks.try_next().await? {
            kvs.extend(chunk.result.kvs);
        }
        let create = WatchCreate { span, start_revision: header.revision.next(), ..WatchCreate::default() };
        Ok((kvs, self.watch_with(create).await?))
    }

    /// A range of any size, at one revision, in key order and in bounded memory. It resumes after a failover.
    /// Only the last chunk has `count` and `more`. A custom sort or a revision filter is refused.
    pub fn range_stream(&self, range: Range) -> impl Stream<Item = Result<Answer<RangeResult>>> + Send + Unpin + use<> {
        finite(self.open(Source::Range(range)), |item| if let Item::Chunk(chunk) = item { Some(chunk) } else { None })
    }

    /// The bytes of a backup with every acknowledged write. It fails if the connection is lost after the first.
    pub fn backup(&self) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        finite(self.open(Source::Backup { may_be_stale: false }), data)
    }

    /// The same of what the connected node holds, which needs no quorum and may lack acknowledged writes.
    pub fn stale_backup(&self) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        finite(self.open(Source::Backup { may_be_stale: true }), data)
    }
}

fn data(item: Item) -> Option<Bytes> {
    if let Item::Data(bytes) = item { Some(bytes) } else { None }
}
