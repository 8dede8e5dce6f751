//! Listening sockets. They are bound with `std`, which never shares a port, and accepted on threads of their own.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use itertools::Itertools;

use crate::config::Address;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 16_384;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

pub struct Listener {
    socket: TcpListener,
    pub is_tls: bool,
}

/// Binds every address that each URL's host stands for. `flag` names the URLs in errors.
pub fn bind(addresses: &[Address], flag: &str) -> anyhow::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for address in addresses.iter().sorted().dedup() {
        let resolved = address.resolve().with_context(|| format!("can't resolve {address} of {flag}"))?;
        let (bound, errors): (Vec<_>, Vec<_>) = resolved.into_iter().unique().map(bind_one).partition_result();
        // `localhost` stands for ::1 even where IPv6 is off.
        if let Some(error) = errors.into_iter().find(|error| bound.is_empty() || error.kind() == ErrorKind::AddrInUse) {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => "stop the program that listens there, or choose another port",
                ErrorKind::PermissionDenied => "choose a port from 1024 up",
                _ => "choose an address of this machine",
            };
            return Err(anyhow!("can't listen on {address} ({error}): {remedy} with {flag}"));
        }
        listeners.extend(bound.into_iter().map(|socket| Listener { socket, is_tls: address.is_tls }));
    }
    Ok(listeners)
}

fn bind_one(address: std::net::SocketAddr) -> io::Result<TcpListener> {
    let socket = TcpListener::bind(address)?;
    socket2::SockRef::from(&socket).listen(BACKLOG)?;
    Ok(socket)
}

impl Listener {
    /// Gives `take` each connection that `room` has a seat for, and closes the rest at once.
    pub fn accept_forever(self, room: Arc<Room>, take: impl Fn(TcpStream, Seat) + Send + 'static) -> io::Result<()> {
        let accept = move || {
            for socket in self.socket.incoming() {
                match (socket, room.seat()) {
                    (Ok(socket), Some(seat)) => take(socket, seat),
                    (Ok(_), None) => {
                        tracing::warn!(kind = room.kind, limit = room.seats, "refused a connection: too many are open");
                    }
                    (Err(error), _) => {
                        tracing::warn!(kind = room.kind, %error, "can't accept a connection");
                        std::thread::sleep(PAUSE_AFTER_ERROR);
                    }
                }
            }
        };
        std::thread::Builder::new().name("accept".into()).spawn(accept).map(drop)
    }
}

/// Counts what is open, up to a limit.
pub struct Room {
    kind: &'static str,
    seats: usize,
    taken: AtomicUsize,
}

impl Room {
    pub fn new(kind: &'static str, seats: usize) -> Arc<Self> {
        Arc::new(Self { kind, seats, taken: AtomicUsize::new(0) })
    }

    pub fn seat(self: &Arc<Self>) -> Option<Seat> {
        let take_one = |taken| (taken < self.seats).then_some(taken + 1);
        self.taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).ok().map(|_| Seat(self.clone()))
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Ordering::Relaxed)
    }
}

pub struct Seat(Arc<Room>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Ordering::Relaxed);
    }
}
