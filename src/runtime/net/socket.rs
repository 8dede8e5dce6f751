//! A connection on an executor.
//!
//! One over a Unix socket has TCP's types too, which only read, write and close its descriptor.

use std::any::Any;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{AsyncRead, AsyncWrite};
use glommio::net::AcceptedTcpStream;
use socket2::{Domain, SockAddr, SockRef, TcpKeepalive, Type};

use crate::config::{Address, Place, resolve};

/// A connection with or without TLS. One type for both means that each protocol is compiled once.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Unpin + Any> Duplex for T {}

/// It blocks, for `timeout` at each address that the URL stands for.
pub fn connect(address: &Address, timeout: Duration) -> io::Result<std::net::TcpStream> {
    let candidates = match &address.place {
        Place::Tcp { host, port } => resolve(host, *port)?.into_iter().map(SockAddr::from).collect(),
        Place::Unix(path) => vec![SockAddr::unix(path)?],
    };
    let mut connected = Err(io::Error::other("the name has no address"));
    for candidate in &candidates {
        connected = connected.or_else(|_| {
            let socket = socket2::Socket::new(candidate.domain(), Type::STREAM, None)?;
            socket.connect_timeout(candidate, timeout).map(|()| socket.into())
        });
    }
    connected
}

/// Has the kernel end the connection once the other end has taken nothing for `patience`, whether it is gone or
/// has stopped reading.
pub fn configure(socket: &std::net::TcpStream, patience: Duration) -> io::Result<()> {
    keep_alive(socket, patience)?.map_or(Ok(()), |socket| socket.set_tcp_user_timeout(Some(patience)))
}

/// Has the kernel end the connection once the other end has been gone for about `patience`. One that is there and
/// doesn't read, such as a watcher that is paused, keeps it.
#[expect(unsafe_code, reason = "no binding names this option yet")]
pub fn configure_for_client(socket: &std::net::TcpStream, patience: Duration) -> io::Result<()> {
    /// `TCP_RTO_MAX_MS`. The kernel gives up after 15 resends or probes, which by default back off to two minutes.
    const RESEND_INTERVAL_MAX: libc::c_int = 44;
    if let Some(socket) = keep_alive(socket, patience)? {
        let millis = (patience.as_millis() / 12) as libc::c_int;
        let (value, bytes) = ((&raw const millis).cast(), size_of_val(&millis) as libc::socklen_t);
        // SAFETY: `value` points to `bytes` bytes. Linux before 6.15 refuses the option, and then takes 15 minutes.
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, RESEND_INTERVAL_MAX, value, bytes) };
    }
    Ok(())
}

/// `None` for a Unix socket, whose other end can't vanish unseen.
fn keep_alive(socket: &std::net::TcpStream, patience: Duration) -> io::Result<Option<SockRef<'_>>> {
    let socket = SockRef::from(socket);
    if socket.domain()? == Domain::UNIX {
        return Ok(None);
    }
    socket.set_tcp_nodelay(true)?;
    let interval = (patience / 4).max(Duration::from_secs(1));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(3))?;
    Ok(Some(socket))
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_client_that_pauses_for_longer_than_the_patience_gets_everything() {
        const SENT_BYTES: usize = 15 << 20;
        let (listener, patience) = (TcpListener::bind("127.0.0.1:0").unwrap(), Duration::from_secs(1));
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        configure_for_client(&server, patience).unwrap();
        assert!(SockRef::from(&server).keepalive().unwrap());
        let sender = std::thread::spawn(move || server.write_all(&vec![0; SENT_BYTES]));
        std::thread::sleep(3 * patience);
        assert_eq!(client.read_to_end(&mut Vec::new()).unwrap(), SENT_BYTES);
        sender.join().unwrap().unwrap();
    }
}
