//! The calls that need a future of their own: streams, requests that arrive in pieces, and plain HTTP.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures::stream::{self, StreamExt};
use h2::RecvStream;
use http::request::Parts;

use super::responder::{Backlog, Responder};
use crate::api::Error;
use crate::engine::account::{Class, Reservation};
use crate::protocol::etcd::inbound::{Body, unless_stalled};
use crate::protocol::etcd::methods::{Handler, Method};
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::etcd::status::{Code, Status};
use crate::protocol::gateway::web;
use crate::serve::Service;

/// About what a call with a future of its own takes.
pub const EXCHANGE_BYTES: usize = 4 << 10;

/// A stream also has a small chunk on its way.
const STREAM_BYTES: usize = 2 * EXCHANGE_BYTES;

const BROKEN: Status = Status::fixed(Code::Unavailable, "flotilla: the request's stream broke");

/// The stream's next bytes. Taking them lets the client send more.
pub fn poll_data(
    service: &Service,
    body: &mut RecvStream,
    context: &mut Context<'_>,
) -> Poll<Option<Result<Bytes, Status>>> {
    Poll::Ready(ready!(body.poll_data(context)).map(|data| {
        let data = data.or(Err(BROKEN))?;
        body.flow_control().release_capacity(data.len()).or(Err(BROKEN))?;
        service.metrics().grpc_received(data.len());
        Ok(data)
    }))
}

pub fn body_of(service: Rc<Service>, mut body: RecvStream) -> Body {
    stream::poll_fn(move |context| poll_data(&service, &mut body, context)).boxed_local()
}

/// One stream's share of its connection.
pub struct Exchange {
    pub service: Rc<Service>,
    pub backlog: Rc<Backlog>,
    pub responder: Responder,
    /// Counts the call as its connection's traffic, unless it turns out to be a stream.
    pub brief: Option<Rc<()>>,
}

impl Exchange {
    pub async fn serve_call(mut self, method: &Method, mut replies: Replies) -> Option<()> {
        let _reservation = match method.may_never_end().then(|| self.become_stream()).transpose() {
            Ok(reservation) => reservation,
            Err(error) => return self.responder.finish(Err(error.into())),
        };
        let ending = loop {
            match self.unless_canceled(!method.streams_replies(), |context| replies.poll_next_unpin(context)).await? {
                Some(Ok(chunk)) => {
                    self.service.metrics().grpc_sent(chunk.remaining());
                    self.send(chunk, Some(method)).await?;
                    if !method.streams_replies() {
                        break Ok(());
                    }
                }
                Some(Err(status)) => break Err(status),
                None => break Ok(()),
            }
        };
        self.responder.finish(ending)
    }

    /// Over TLS, HTTP clients choose HTTP/2 for the gateway and the pages too.
    pub async fn serve_web(mut self, head: Parts, body: Body) -> Option<()> {
        let Ok(_reservation) = web::may_never_end(&head).then(|| self.become_stream()).transpose() else {
            self.responder.refuse();
            return None;
        };
        let service = Rc::clone(&self.service);
        let mut answering = Box::pin(web::respond(&service, head, body, false));
        let (head, content) =
            self.unless_canceled(true, |context| answering.as_mut().poll(context)).await?.into_parts();

        self.responder.begin(http::Response::from_parts(head, ()))?;
        match content {
            web::Content::Whole(chunk) => self.send(chunk?, None).await?,
            web::Content::Streamed(method, mut replies) => {
                while let Some(chunk) = self.unless_canceled(false, |context| replies.poll_next_unpin(context)).await? {
                    self.send(chunk.ok()?, Some(method)).await?;
                }
            }
        }
        self.responder.end()
    }

    /// A stream or a wait for a lock may never end, so it must not keep memory short for the calls that would end it.
    fn become_stream(&mut self) -> Result<Reservation, Error> {
        self.brief = None;
        self.service.account().reserve(Class::Streams, STREAM_BYTES)
    }

    /// With `needs_room`, `poll` may encode a one-piece reply, and so is held back while the backlog is full.
    async fn unless_canceled<T>(
        &mut self,
        needs_room: bool,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let mut coming = None;
        poll_fn(|context| {
            if self.responder.poll_canceled(context).is_ready() {
                return Poll::Ready(None);
            }
            if !needs_room {
                return poll(context).map(Some);
            }
            if coming.is_none() {
                ready!(self.backlog.poll_room(context));
            }
            let (polled, is_offloaded) = self.service.note_offload(|| poll(context));
            if let Some(is_offloaded) = is_offloaded {
                coming = is_offloaded.then(|| coming.take().unwrap_or_else(|| self.backlog.expect_reply()));
            }
            polled.map(Some)
        })
        .await
    }

    /// Sends a chunk and, if more may follow, waits until the client has room for more.
    async fn send(&mut self, chunk: Chunk, method: Option<&Method>) -> Option<()> {
        let Some(method) = method.filter(|method| method.streams_replies()) else {
            return self.responder.send(chunk, Some(&self.backlog));
        };
        self.responder.send(chunk, None)?;
        let room = poll_fn(|context| self.responder.poll_room(context));
        match method.handler {
            // A watcher may be slow for as long as it likes, but a backup or a range holds history or memory.
            Handler::BidiStream(_) => room.await,
            _ => unless_stalled(&self.service, room).await?,
        }
    }
}
