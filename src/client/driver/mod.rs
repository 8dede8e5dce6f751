//! Carries out what the dispatcher decides, on any runtime: one task owns every socket and the one timer.

mod blocking;
mod etcd;
#[cfg(feature = "glommio")]
mod glommio;
#[cfg(feature = "tokio")]
mod tokio;

use std::future::{pending, poll_fn};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, select};
use futures::io::{AsyncRead, AsyncWrite};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use futures_rustls::TlsConnector;
use futures_rustls::client::TlsStream;
use rustls::ClientConfig;

pub use self::blocking::Wait;
use super::Endpoint;
use super::dispatch::{ConnectionId, Dispatcher};
use crate::wire::{WriteBuffer, poll_read_with};

/// After this many reads in a row the driver lets other tasks take what it has read.
const READS_PER_TURN_MAX: usize = 4;
/// The driver's next turn comes after the callers that it wakes, and sends what they have started. Were it to wake
/// thousands at once, the server would stand idle until the last had run. This many fill about two batches.
const WAKES_PER_CONNECTION_AND_TURN_MAX: usize = 512;

/// What the driver needs from a runtime.
trait Runtime {
    type Socket: AsyncRead + AsyncWrite + Unpin;

    /// With `TCP_NODELAY` set.
    fn connect(address: SocketAddr) -> impl Future<Output = io::Result<Self::Socket>>;
    fn sleep_until(at: Instant) -> impl Future<Output = ()>;
}

/// What the driver shares with the handles.
pub(super) struct Shared(Mutex<State>);

pub(super) struct State {
    pub dispatcher: Dispatcher,
    /// The library's own background work, for the driver to take.
    pub spawned: Vec<BoxFuture<'static, ()>>,
    /// Dropped when the driver ends.
    pub awaiting_close: Vec<oneshot::Sender<()>>,
    /// Set while the driver has seen all that it must act on.
    driver: Option<Waker>,
}

impl Shared {
    pub fn new(dispatcher: Dispatcher) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { dispatcher, spawned: Vec::new(), awaiting_close: Vec::new(), driver: None })))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change from a handle, then wakes the driver if `needs_driver` says so.
    #[inline]
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T, needs_driver: impl FnOnce(&Dispatcher) -> bool) -> T {
        let mut state = self.lock();
        let changed = change(&mut state);
        let driver = if state.driver.is_some() && needs_driver(&state.dispatcher) { state.driver.take() } else { None };
        drop(state);
        if let Some(driver) = driver {
            driver.wake();
        }
        changed
    }
}

/// Fails every job when the driver ends, even if its runtime drops it unpolled.
struct Driver(Arc<Shared>);

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.dispatcher.stop();
        let (woken, spawned) = (std::mem::take(&mut state.dispatcher.woken), std::mem::take(&mut state.spawned));
        let awaiting_close = std::mem::take(&mut state.awaiting_close);
        drop(state);
        drop((spawned, awaiting_close));
        woken.into_iter().for_each(Waker::wake);
    }
}

impl Driver {
    async fn run<R: Runtime>(self, tls: Option<Arc<ClientConfig>>) {
        let shared = &*self.0;
        let mut connections = Vec::new();
        let mut tasks = FuturesUnordered::new();
        let mut timer = None;
        let mut woken = Vec::new();
        poll_fn(|context| {
            loop {
                while let Poll::Ready(Some(())) = tasks.poll_next_unpin(context) {}
                // From here on, a change by a handle wakes this task again.
                shared.lock().driver = Some(context.waker().clone());
                poll_connections(&mut connections, context);
                let mut state = shared.lock();
                let now = Instant::now();
                // Bytes that wait for a full socket are no reason to go round again; new ones are.
                let unwritten_bytes = state.dispatcher.unwritten_bytes();
                state.dispatcher.handle_tick(now);
                let mut is_settled = state.spawned.is_empty() && state.dispatcher.unwritten_bytes() == unwritten_bytes;
                while let Some((id, endpoint)) = state.dispatcher.poll_dial() {
                    connections.push((id, Box::pin(carry::<R>(shared, id, endpoint, tls.clone()))));
                    is_settled = false;
                }
                connections.retain(|(id, _)| state.dispatcher.is_open(*id));
                tasks.extend(state.spawned.drain(..));
                let answered = &mut state.dispatcher.woken;
                let wakes_max = WAKES_PER_CONNECTION_AND_TURN_MAX * connections.len().max(1);
                woken.extend(answered.drain(..answered.len().min(wakes_max)));
                let has_more_to_wake = !answered.is_empty();
                let (next_tick, is_stopped) = (state.dispatcher.next_tick(), state.dispatcher.is_stopped());
                drop(state);
                woken.drain(..).for_each(Waker::wake);
                if is_stopped {
                    return Poll::Ready(());
                }
                if let Some(at) = next_tick.filter(|at| timer.as_ref().is_none_or(|(armed, _)| at < armed)) {
                    timer = Some((at, Box::pin(R::sleep_until(at))));
                }
                let has_fired = timer.take_if(|(_, sleep)| sleep.poll_unpin(context).is_ready()).is_some();
                if has_more_to_wake {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                if is_settled && !has_fired {
                    return Poll::Pending;
                }
            }
        })
        .await;
    }
}

fn poll_connections(connections: &mut Vec<(ConnectionId, Pin<Box<impl Future>>)>, context: &mut Context<'_>) {
    // Twice if there are several, since what one reads may give another something to write.
    for _ in 0..connections.len().min(2) {
        connections.retain_mut(|(_, life)| life.as_mut().poll(context).is_pending());
    }
}

/// One connection's life.
async fn carry<R: Runtime>(shared: &Shared, id: ConnectionId, endpoint: Endpoint, tls: Option<Arc<ClientConfig>>) {
    let suspicion = async {
        R::sleep_until(Instant::now() + etcd::SUSPICION).await;
        let probe = async { etcd::is_etcd(connect::<R>(&endpoint, &tls).await?).await };
        let is_suspect = shared.lock().dispatcher.awaits_preface(id);
        if is_suspect && probe.await.unwrap_or(false) { Err(io::Error::other(etcd::VERDICT)) } else { pending().await }
    };
    let life = async {
        let socket = connect::<R>(&endpoint, &tls).await?;
        select(pin!(exchange(shared, id, socket)), pin!(suspicion)).await.factor_first().0
    };
    let reason = life.await.map_or_else(|error| error.to_string(), |()| "it closed the connection".into());
    shared.lock().dispatcher.handle_closed(Instant::now(), id, &reason);
}

async fn connect<R: Runtime>(
    endpoint: &Endpoint,
    tls: &Option<Arc<ClientConfig>>,
) -> io::Result<Either<R::Socket, TlsStream<R::Socket>>> {
    if endpoint.requires_tls && tls.is_none() {
        return Err(io::Error::other("it needs TLS, and no certificate authority is given"));
    }
    let socket = dial::<R>(endpoint).await?;
    let Some(tls) = tls else { return Ok(Either::Left(socket)) };
    let name = endpoint.host.clone().try_into().map_err(io::Error::other)?;
    Ok(Either::Right(TlsConnector::from(tls.clone()).connect(name, socket).await?))
}

async fn dial<R: Runtime>(endpoint: &Endpoint) -> io::Result<R::Socket> {
    let mut failure = io::Error::other("its name has no address");
    for address in resolve(endpoint).await? {
        match R::connect(address).await {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// The system's resolver blocks, so a name is looked up on a thread of its own.
async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = endpoint.host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(address, endpoint.port)]);
    }
    let (sender, receiver) = oneshot::channel();
    let name = (endpoint.host.clone(), endpoint.port);
    std::thread::Builder::new().spawn(move || sender.send(name.to_socket_addrs().map(Vec::from_iter)))?;
    receiver.await.map_err(io::Error::other)?
}

/// Moves bytes both ways until the server closes the connection.
async fn exchange(
    shared: &Shared,
    id: ConnectionId,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut outbox = WriteBuffer::default();
    poll_fn(|context| {
        let read = poll_receive(shared, id, &mut socket, context);
        while read.is_pending() && outbox.poll_write(&mut socket, context)?.is_ready() {
            if !shared.lock().dispatcher.take_output(id, &mut outbox) {
                break;
            }
        }
        read
    })
    .await
}

fn poll_receive(
    shared: &Shared,
    id: ConnectionId,
    socket: &mut (impl AsyncRead + Unpin),
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    for _ in 0..READS_PER_TURN_MAX {
        let has_ended = std::task::ready!(poll_read_with(socket, context, |bytes| {
            shared.lock().dispatcher.handle_bytes(Instant::now(), id, bytes);
            bytes.is_empty()
        }))?;
        if has_ended {
            return Poll::Ready(Ok(()));
        }
    }
    context.waker().wake_by_ref();
    Poll::Pending
}
