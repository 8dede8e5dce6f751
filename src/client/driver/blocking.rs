//! The driver on a thread of its own, for code with no runtime.
//!
//! The driver is one future that retries all its sockets whenever it is polled, so the thread need not know which
//! event is whose: it polls after any.

use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures::io::{AsyncRead, AsyncWrite};
use mio::net::TcpStream;
use mio::{Events, Interest, Registry, Token};

use super::{Driver, Runtime};
use crate::client::{Client, Config};

thread_local! {
    static REGISTRY: OnceCell<Registry> = const { OnceCell::new() };
    /// The soonest that the last poll asked to be polled again.
    static WAKE_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Waits for a future on the calling thread. Never use it inside an async runtime.
pub trait Wait: Future + Sized {
    fn wait(self) -> Self::Output {
        futures::executor::block_on(self)
    }
}

impl<F: Future> Wait for F {}

struct Socket(TcpStream);

fn attempt<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        attempt(self.0.read(buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        attempt(self.0.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.shutdown(Shutdown::Write))
    }
}

struct Thread(mio::Waker);

impl Wake for Thread {
    fn wake(self: Arc<Self>) {
        self.0.wake().expect("the poller outlives its waker's uses");
    }
}

impl Runtime for Thread {
    type Socket = Socket;

    async fn connect(address: SocketAddr) -> io::Result<Socket> {
        let mut socket = TcpStream::connect(address)?;
        REGISTRY.with(|registry| {
            let registry = registry.get().expect("the driver runs on its own thread");
            registry.register(&mut socket, Token(0), Interest::READABLE | Interest::WRITABLE)
        })?;
        poll_fn(|_| match (socket.take_error()?, socket.peer_addr()) {
            (Some(error), _) => Poll::Ready(Err(error)),
            (None, Err(error)) if error.kind() == io::ErrorKind::NotConnected => Poll::Pending,
            (None, connected) => Poll::Ready(connected),
        })
        .await?;
        socket.set_nodelay(true)?;
        Ok(Socket(socket))
    }

    fn sleep_until(at: Instant) -> impl Future<Output = ()> {
        poll_fn(move |_| {
            WAKE_AT.set(Some(WAKE_AT.get().map_or(at, |other| other.min(at))));
            if Instant::now() < at { Poll::Pending } else { Poll::Ready(()) }
        })
    }
}

impl Client {
    /// A client whose I/O runs on a thread of its own. Its futures run on any executor, or block in [`Wait::wait`].
    pub fn blocking(config: Config) -> io::Result<Self> {
        let mut poller = mio::Poll::new()?;
        let registry = poller.registry().try_clone()?;
        let waker = Waker::from(Arc::new(Thread(mio::Waker::new(&registry, Token(1))?)));
        let tls = config.tls.clone();
        let (client, shared) = Self::undriven(config);
        std::thread::Builder::new().name("flotilla-client".into()).spawn(move || {
            REGISTRY.with(|cell| drop(cell.set(registry)));
            let mut driver = pin!(Driver(shared).run::<Thread>(tls));
            let mut events = Events::with_capacity(16);
            while driver.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                let timeout = WAKE_AT.take().map(|at| at.saturating_duration_since(Instant::now()));
                if poller.poll(&mut events, timeout).is_err_and(|error| error.kind() != io::ErrorKind::Interrupted) {
                    break;
                }
            }
        })?;
        Ok(client)
    }
}
