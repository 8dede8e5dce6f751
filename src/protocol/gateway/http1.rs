//! HTTP/1.1 connections.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::future::{FutureExt, LocalBoxFuture};
use futures::io::{AsyncRead, AsyncWrite};
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::web;
use crate::protocol::Entrance;
use crate::protocol::etcd::inbound::CUT_SHORT;
use crate::protocol::etcd::{HEADER_BYTES_MAX, STALL_TIMEOUT};
use crate::serve::Service;

/// The most that one read takes.
const READ_BYTES_MAX: usize = 16 << 10;

/// The most that is buffered for a client before its stream of replies is paused.
const BUFFER_BYTES_MAX: usize = 4 * HEADER_BYTES_MAX;

/// Serves a connection that speaks HTTP/1.1, until it ends.
pub async fn serve_http<S>(service: Rc<Service>, stream: S, entrance: Entrance)
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let progress = Rc::new(Cell::new(Progress::Idle));
    let socket = Socket { stream, service: Rc::clone(&service), progress: Rc::clone(&progress), head_deadline: None };
    let respond = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let (service, reading) = (Rc::clone(&service), BodyReading::begin(Rc::clone(&progress)));
        let (head, body) = request.into_parts();
        let body = body.into_data_stream().map_err(move |_| reading.failed()).boxed_local();
        async move {
            Ok::<_, Infallible>(
                match web::refuse_unlisted_host(&service.limits().http, &head).filter(|_| !entrance.is_tls) {
                    Some(refusal) => refusal,
                    None => web::respond(&service, head, body, entrance.is_for_pages_only).await,
                },
            )
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    // Queuing, rather than flattening, keeps a reply's reservation until its bytes have left.
    builder.max_buf_size(BUFFER_BYTES_MAX).header_read_timeout(None).writev(true);
    if let Err(error) = pin!(builder.serve_connection(socket, respond)).await {
        tracing::debug!(%error, "an HTTP/1.1 connection failed");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Idle,
    /// Part of a request's head has arrived.
    Head,
    /// A handler is reading the body, under its own deadlines.
    Body,
}

struct BodyReading(Rc<Cell<Progress>>);

impl BodyReading {
    fn begin(progress: Rc<Cell<Progress>>) -> Self {
        progress.set(Progress::Body);
        Self(progress)
    }

    fn failed(&self) -> crate::protocol::etcd::status::Status {
        self.0.set(Progress::Idle);
        CUT_SHORT
    }
}

impl Drop for BodyReading {
    fn drop(&mut self) {
        self.0.set(Progress::Idle);
    }
}

/// A stream in hyper's terms, which fails if a request's head stays half sent. (hyper's own timeout needs a timer
/// that crosses threads, and would close idle connections too.)
struct Socket<S> {
    stream: S,
    service: Rc<Service>,
    progress: Rc<Cell<Progress>>,
    head_deadline: Option<LocalBoxFuture<'static, ()>>,
}

impl<S: AsyncRead + Unpin> hyper::rt::Read for Socket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut cursor: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let socket = self.get_mut();
        if socket.progress.get() == Progress::Head {
            let deadline =
                socket.head_deadline.get_or_insert_with(|| socket.service.sleep(STALL_TIMEOUT).boxed_local());
            if deadline.poll_unpin(context).is_ready() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        } else {
            socket.head_deadline = None;
        }
        let mut buffer = [0; READ_BYTES_MAX];
        let room = cursor.remaining().min(READ_BYTES_MAX);
        let count = ready!(Pin::new(&mut socket.stream).poll_read(context, &mut buffer[..room]))?;
        cursor.put_slice(&buffer[..count]);
        if socket.progress.get() == Progress::Idle {
            socket.progress.set(Progress::Head);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> hyper::rt::Write for Socket<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    /// A head and a short body leave in one write, whether or not the stream gathers.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(first) = slices.first().filter(|first| first.len() >= BUFFER_BYTES_MAX) {
            return self.poll_write(context, first);
        }
        let mut joined = Vec::new();
        for slice in slices {
            joined.extend_from_slice(&slice[..slice.len().min(BUFFER_BYTES_MAX - joined.len())]);
        }
        self.poll_write(context, &joined)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}
