//! The protocols of the client port, told apart by a connection's first bytes.

pub mod etcd;
pub mod native;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{Either, select};
use futures::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::service::Service;
use crate::types::Caller;

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(10);
const HTTP2_PREFACE_START: &[u8; 4] = b"PRI ";

/// Serves a connection, after any TLS handshake, until it ends. `certificate` is who that showed the client to be.
pub async fn serve<S>(service: Rc<Service>, mut stream: S, certificate: Caller, is_for_pages_only: bool)
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let mut first = [0; 4];
    let Either::Left((Ok(()), _)) = select(stream.read_exact(&mut first), service.sleep(FIRST_BYTES_TIMEOUT)).await
    else {
        return;
    };
    let stream = Rewound { first, replayed: 0, stream };
    // Boxed, so that a connection takes only the memory of its own protocol.
    match &first {
        crate::native::MAGIC if !is_for_pages_only => drop(Box::pin(native::serve(service, stream, certificate)).await),
        HTTP2_PREFACE_START if !is_for_pages_only => Box::pin(etcd::serve_grpc(service, stream, certificate)).await,
        _ => Box::pin(etcd::serve_http(service, stream, is_for_pages_only)).await,
    }
}

/// A stream with the bytes that were read from it put back.
struct Rewound<S> {
    first: [u8; 4],
    replayed: usize,
    stream: S,
}

impl<S: AsyncRead + Unpin> AsyncRead for Rewound<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.replayed == self.first.len() {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let count = io::Read::read(&mut &self.first[self.replayed..], buffer)?;
        self.replayed += count;
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Rewound<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}
