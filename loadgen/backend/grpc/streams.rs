//! The two calls that stay open. As with etcd's own client, a connection has at most one of each.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use flotilla::api::{LeaseId, Revision, WatchCreate};
use flotilla::protocol::etcd::proto::watch_create_request::FilterType;
use flotilla::protocol::etcd::proto::{self, watch_request};
use h2::SendStream;
use h2::client::ResponseFuture;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::channel::{Answers, Channel, Method, frame};
use crate::backend::{Change, Observer};
use crate::clock::now_ns;

type Reply<T> = oneshot::Sender<anyhow::Result<T>>;

/// A call whose messages are answered in order. Its reader gets a `W` for each, so no more than are in flight.
struct Duplex<W>(RefCell<Option<(SendStream<Bytes>, UnboundedSender<W>)>>);

impl<W> Default for Duplex<W> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<W> Duplex<W> {
    /// Starts the call and its reader first, if there is none or it has ended.
    fn send<F: Future<Output = ()> + 'static>(
        &self,
        (channel, method): (&Channel, Method),
        read: impl FnOnce(ResponseFuture, UnboundedReceiver<W>) -> F,
        message: &impl prost::Message,
        waiter: W,
    ) -> anyhow::Result<()> {
        let mut call = self.0.borrow_mut();
        let (body, waiters) = match &mut *call {
            Some(open) if !open.1.is_closed() => open,
            call => {
                let (body, response) = channel.start(method)?;
                let (waiters, waiting) = unbounded_channel();
                tokio::task::spawn_local(read(response, waiting));
                call.insert((body, waiters))
            }
        };
        body.send_data(frame(message), false)?;
        waiters.send(waiter).ok().context("the stream has ended")
    }
}

#[derive(Default)]
pub struct KeepAlives(Duplex<Reply<i64>>);

impl KeepAlives {
    pub async fn renew(&self, channel: &Channel, lease: LeaseId) -> anyhow::Result<i64> {
        let (reply, ttl_seconds) = oneshot::channel();
        self.0.send((channel, Method::KeepAlive), Self::read, &proto::LeaseRef { id: lease.0 }, reply)?;
        ttl_seconds.await.context("the keepalive stream has ended")?
    }

    async fn read(response: ResponseFuture, mut waiting: UnboundedReceiver<Reply<i64>>) {
        let ended = async {
            let mut answers = Answers::begin(response).await?;
            while let Some(lease) = answers.next::<proto::LeaseResponse>().await? {
                let _ = waiting.try_recv().context("an answer to no keepalive")?.send(Ok(lease.ttl));
            }
            Ok(())
        };
        if let (Err(error), Ok(first)) = (ended.await, waiting.try_recv()) {
            let _ = first.send(Err(error));
        }
    }
}

type Creation = (Box<dyn Observer>, Reply<()>);

#[derive(Default)]
pub struct Watches(Duplex<Creation>);

impl Watches {
    pub async fn create(
        &self,
        channel: &Channel,
        create: WatchCreate,
        observer: Box<dyn Observer>,
    ) -> anyhow::Result<()> {
        let create = proto::WatchCreateRequest {
            key: create.span.key,
            range_end: create.span.end,
            prev_kv: create.prev_kv,
            progress_notify: create.progress_notify,
            filters: create.no_puts.then_some(FilterType::Noput.into()).into_iter().collect(),
            ..Default::default()
        };
        let request = proto::WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(create)) };
        let (reply, created) = oneshot::channel();
        self.0.send((channel, Method::Watch), Self::read, &request, (observer, reply))?;
        created.await.context("the watch stream has ended")?
    }

    async fn read(response: ResponseFuture, mut waiting: UnboundedReceiver<Creation>) {
        let mut observers = Observers::default();
        let ended = async {
            let mut answers = Answers::begin(response).await?;
            while let Some(answer) = answers.next().await? {
                Self::dispatch(&answer, &mut waiting, &mut observers)?;
            }
            Ok(())
        };
        let error = ended.await.err().unwrap_or_else(|| anyhow!("the server ended the watch stream"));
        observers.values_mut().for_each(|observer| observer.fail(&error));
        if let Ok((_, first)) = waiting.try_recv() {
            let _ = first.send(Err(error));
        }
    }

    fn dispatch(
        answer: &proto::WatchResponse,
        waiting: &mut UnboundedReceiver<Creation>,
        observers: &mut Observers,
    ) -> anyhow::Result<()> {
        let canceled = || match answer.compact_revision {
            0 => anyhow!("a watch was canceled: {}", answer.cancel_reason),
            revision => anyhow!("a watch fell behind the compaction at revision {revision}"),
        };
        if answer.created {
            let (observer, reply) = waiting.try_recv().context("a watch that nobody asked for")?;
            let _ = reply.send(if answer.canceled { Err(canceled()) } else { Ok(()) });
            observers.extend((!answer.canceled).then_some((answer.watch_id, observer)));
        } else if answer.canceled {
            observers.remove(&answer.watch_id).context("an unknown watch was canceled")?.fail(&canceled());
        } else if !answer.events.is_empty() {
            let observer = observers.get_mut(&answer.watch_id).context("events for an unknown watch")?;
            let now = now_ns();
            for kv in answer.events.iter().filter_map(|event| event.kv.as_ref()) {
                observer.observe(now, Change { revision: Revision(kv.mod_revision), key: &kv.key, value: &kv.value });
            }
        }
        Ok(())
    }
}

type Observers = HashMap<i64, Box<dyn Observer>, foldhash::fast::RandomState>;
