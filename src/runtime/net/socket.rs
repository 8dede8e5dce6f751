//! A TCP connection on an executor.

use std::any::Any;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{AsyncRead, AsyncWrite};
use glommio::net::AcceptedTcpStream;
use socket2::{SockRef, TcpKeepalive};

/// A connection with or without TLS. One type for both means that each protocol is compiled once.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Unpin + Any> Duplex for T {}

/// Has the kernel end the connection once the other end has taken nothing for `patience`, whether it is gone or
/// has stopped reading.
pub fn configure(socket: &std::net::TcpStream, patience: Duration) -> io::Result<()> {
    let socket = SockRef::from(socket);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_user_timeout(Some(patience))?;
    let interval = (patience / 3).max(Duration::from_secs(1));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))
}

pub struct Socket(glommio::net::TcpStream);

impl Socket {
    /// Binds the connection to the executor that calls this.
    pub fn new(socket: std::net::TcpStream) -> Self {
        Self(socket2::Socket::from(socket).into())
    }

    /// Takes the connection off its executor. Only [`Socket::attach`] keeps it from leaking.
    pub fn detach(self) -> AcceptedTcpStream {
        self.0.into_accepted()
    }

    pub fn attach(detached: AcceptedTcpStream) -> Self {
        Self(detached.bind_to_executor())
    }
}

impl AsyncRead for Socket {
    /// Gives way once the time slice is over, so that a sender who never pauses can't keep the core to itself.
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if glommio::executor().need_preempt() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(context)
    }
}
