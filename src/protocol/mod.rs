//! The protocols of the client port, told apart by a connection's first bytes.

pub mod etcd;
pub mod gateway;
pub mod grpc;
pub mod native;

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::{Either, select};
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, FutureExt};

pub use self::native::Binding;
use crate::engine::account::{Class, ROUGH_STEP_BYTES};
use crate::engine::types::Caller;
use crate::serve::{Service, Wait};

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may take nothing while others want the memory that it holds.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(30);
const HTTP2_PREFACE_START: &[u8; 4] = b"PRI ";
/// About what an HTTP connection takes for its buffers and tables. A native one has none while it is idle.
const HTTP_BYTES: usize = 48 << 10;

/// How a connection came in.
#[derive(Clone, Copy)]
pub struct Entrance {
    /// As on a metrics port.
    pub is_for_pages_only: bool,
    pub is_tls: bool,
}

/// Serves a connection, after any TLS handshake, until it ends. `certificate` is who that showed the client to be.
/// A native one may instead come back with the core that it asks for, which passes that `binding` in again.
pub async fn serve<S>(
    service: Rc<Service>,
    mut stream: S,
    certificate: Caller,
    entrance: Entrance,
    binding: Option<Binding>,
) -> Option<(S, Binding)>
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let (mut first, mut replayed) = (*crate::wire::MAGIC, crate::wire::MAGIC.len());
    if binding.is_none() {
        let Either::Left((Ok(()), _)) = select(stream.read_exact(&mut first), service.sleep(FIRST_BYTES_TIMEOUT)).await
        else {
            return None;
        };
        replayed = 0;
    }
    let bytes = match &first {
        // Probes must be answered however full the node is, and their number has a limit of its own.
        _ if entrance.is_for_pages_only => 0,
        crate::wire::MAGIC => ROUGH_STEP_BYTES,
        _ => ROUGH_STEP_BYTES + HTTP_BYTES,
    };
    let Ok(_reservation) = (bytes > 0).then(|| service.account().reserve(Class::Connections, bytes)).transpose() else {
        tracing::warn!("refused a connection: there is no memory for more");
        return None;
    };
    let (mut stream, host) =
        (Rationed { first, replayed, stream, service: service.clone(), unread: None }, service.clone());
    // Boxed, so that a connection takes only the memory of its own protocol.
    let connection = match &first {
        crate::wire::MAGIC if !entrance.is_for_pages_only => {
            let connection = Box::pin(native::serve(host, &mut stream, certificate, binding));
            let binding = service.scheduler().attend(connection).await.ok()??;
            return Some((stream.stream, binding));
        }
        HTTP2_PREFACE_START if !entrance.is_for_pages_only => grpc::serve_grpc(host, stream, certificate).boxed_local(),
        _ => gateway::serve_http(host, stream, entrance).boxed_local(),
    };
    service.scheduler().attend(connection).await;
    None
}

/// A stream with the bytes that were read from it put back. It moves only so many in one turn.
struct Rationed<S> {
    first: [u8; 4],
    replayed: usize,
    stream: S,
    service: Rc<Service>,
    /// Set while the client takes nothing.
    unread: Option<Wait>,
}

impl<S> Rationed<S> {
    /// A client that is only paused may catch up however late, unless it keeps memory from others.
    fn unless_hoarding<T>(&mut self, context: &mut Context<'_>, sent: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        while sent.is_pending() {
            ready!(self.unread.get_or_insert_with(|| self.service.sleep(UNREAD_TIMEOUT)).poll_unpin(context));
            self.unread = None;
            if self.service.is_memory_wanted() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        sent
    }
}

/// How many of the `wanted` bytes may move. With none `allowed` in this turn, the task asks for another.
fn poll_ration(context: &Context<'_>, wanted: usize, allowed: usize) -> Poll<usize> {
    if allowed == 0 {
        context.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(wanted.min(allowed))
}

impl<S: AsyncRead + Unpin> AsyncRead for Rationed<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self { first, replayed, stream, service, .. } = self.get_mut();
        if *replayed < first.len() {
            let count = io::Read::read(&mut &first[*replayed..], buffer)?;
            *replayed += count;
            return Poll::Ready(Ok(count));
        }
        let turns = service.scheduler();
        let allowed = turns.readable_bytes(if service.account().is_short(Class::Traffic) {
            ROUGH_STEP_BYTES
        } else {
            usize::MAX
        });
        let length = ready!(poll_ration(context, buffer.len(), allowed));
        Pin::new(stream).poll_read(context, &mut buffer[..length]).map_ok(|count| turns.note_read(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Rationed<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let length = ready!(poll_ration(context, bytes.len(), this.service.scheduler().writable_bytes()));
        let written = Pin::new(&mut this.stream).poll_write(context, &bytes[..length]);
        let count = ready!(this.unless_hoarding(context, written))?;
        this.unread = None;
        Poll::Ready(Ok(this.service.scheduler().note_written(count)))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        self.unless_hoarding(context, flushed)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}
