//! Listening sockets. They never share a port, as glommio's would, and are accepted on threads of their own.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use itertools::Itertools;
use socket2::{Domain, SockAddr, Socket, Type};

use super::semaphore::{Permit, Semaphore};
use crate::config::{Address, Place, resolve};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 16_384;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);
/// On a port of both kinds, a connection takes a thread until its first byte comes.
const SILENT_CONNECTIONS_MAX: usize = 1024;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// No protocol of ours begins with it.
const TLS_HANDSHAKE_RECORD: u8 = 22;

/// It takes both kinds of connection if a URL of each kind leads to it.
pub struct Listener {
    socket: Socket,
    pub is_tls: bool,
    is_plain: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Target {
    Tcp(SocketAddr),
    /// `0.0.0.0` and `[::]` both mean every address of either family, as they do in Go.
    Everywhere(u16),
    Unix(String),
}

/// Binds every address that each URL's host stands for. `flag` names the URLs in errors.
pub fn bind(addresses: &[Address], flag: &str) -> anyhow::Result<Vec<Listener>> {
    let resolve = |address| targets(address).with_context(|| format!("can't resolve {address} of {flag}"));
    let resolved: Vec<_> = addresses.iter().map(resolve).try_collect()?;
    let is_everywhere = |port, is_tls| {
        let mut all = addresses.iter().zip(&resolved);
        all.any(|(address, targets)| address.is_tls == is_tls && targets.contains(&Target::Everywhere(port)))
    };
    let mut listeners = BTreeMap::new();
    for (address, targets) in addresses.iter().zip(&resolved) {
        let (mut is_bound, mut errors) = (false, Vec::new());
        for target in targets {
            // `0.0.0.0` has taken `[::1]` already. It never stands in for another scheme, which would spread that one.
            let target = match target {
                Target::Tcp(one) if is_everywhere(one.port(), address.is_tls) => Target::Everywhere(one.port()),
                other => other.clone(),
            };
            if !listeners.contains_key(&target) {
                match bind_one(&target) {
                    Ok(socket) => {
                        _ = listeners.insert(target.clone(), Listener { socket, is_tls: false, is_plain: false })
                    }
                    Err(error) => errors.push(error),
                }
            }
            if let Some(listener) = listeners.get_mut(&target) {
                (listener.is_tls, listener.is_plain) =
                    (listener.is_tls || address.is_tls, listener.is_plain || !address.is_tls);
                is_bound = true;
            }
        }
        // `localhost` stands for ::1 even where IPv6 is off.
        if let Some(error) = errors.into_iter().find(|error| !is_bound || error.kind() == ErrorKind::AddrInUse) {
            let remedy = match (error.kind(), &address.place) {
                (ErrorKind::AddrInUse, Place::Tcp { .. }) => {
                    "stop the program that listens there, or choose another port"
                }
                (_, Place::Unix(_)) => "choose a short path that is free, in a directory that this user may write,",
                (ErrorKind::PermissionDenied, _) => "choose a port from 1024 up",
                _ => "choose an address of this machine",
            };
            return Err(anyhow!("can't listen on {address} ({error}): {remedy} with {flag}"));
        }
    }
    Ok(listeners.into_values().collect())
}

fn targets(address: &Address) -> io::Result<Vec<Target>> {
    let target =
        |one: SocketAddr| if one.ip().is_unspecified() { Target::Everywhere(one.port()) } else { Target::Tcp(one) };
    Ok(match &address.place {
        Place::Tcp { host, port } => resolve(host, *port)?.into_iter().map(target).unique().collect(),
        Place::Unix(path) => vec![Target::Unix(path.clone())],
    })
}

fn bind_one(target: &Target) -> io::Result<Socket> {
    let open = |address: SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        if address.domain() == Domain::IPV6 {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address)?;
        socket.listen(BACKLOG).map(|()| socket)
    };
    match target {
        Target::Tcp(address) => open((*address).into()),
        Target::Everywhere(port) => match open(SocketAddr::from((Ipv6Addr::UNSPECIFIED, *port)).into()) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                open(SocketAddr::from((Ipv4Addr::UNSPECIFIED, *port)).into())
            }
            opened => opened,
        },
        Target::Unix(path) => {
            // A socket's file outlives its process. Any other file there, or a socket in use, is left alone.
            let is_socket = std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
            if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                std::fs::remove_file(path)?;
            }
            open(SockAddr::unix(path)?)
        }
    }
}

impl Listener {
    /// Gives `take` each connection that `open` has a permit for, and whether it is TLS. It closes the rest at once.
    pub fn accept_forever(
        self,
        open: Arc<Semaphore>,
        take: impl Fn(TcpStream, bool, Permit) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (take, silent) = (Arc::new(take), Semaphore::new("silent", SILENT_CONNECTIONS_MAX));
        let accept = move || {
            loop {
                match (self.socket.accept(), open.try_acquire()) {
                    (Ok((socket, _)), Some(permit)) if self.is_tls && self.is_plain => {
                        let take = take.clone();
                        tell_apart(socket.into(), &silent, move |socket, is_tls| take(socket, is_tls, permit));
                    }
                    (Ok((socket, _)), Some(permit)) => take(socket.into(), self.is_tls, permit),
                    (Ok(_), None) => {
                        tracing::warn!(kind = open.kind, limit = open.limit, "refused a connection: too many are open");
                    }
                    (Err(error), _) => {
                        tracing::warn!(kind = open.kind, %error, "can't accept a connection");
                        std::thread::sleep(PAUSE_AFTER_ERROR);
                    }
                }
            }
        };
        std::thread::Builder::new().name("accept".into()).spawn(accept).map(drop)
    }
}

/// Gives `take` the connection once its first byte has shown whether it is TLS.
fn tell_apart(socket: TcpStream, silent: &Arc<Semaphore>, take: impl FnOnce(TcpStream, bool) + Send + 'static) {
    let Some(permit) = silent.try_acquire() else {
        return tracing::warn!(limit = silent.limit, "refused a connection: too many have yet to send a byte");
    };
    let wait = move || {
        let mut first = [0];
        if let Ok(1) = socket.set_read_timeout(Some(FIRST_BYTE_TIMEOUT)).and_then(|()| socket.peek(&mut first)) {
            take(socket, first == [TLS_HANDSHAKE_RECORD]);
        }
        drop(permit);
    };
    if let Err(error) = std::thread::Builder::new().name("first-byte".into()).spawn(wait) {
        tracing::warn!(%error, "can't start a thread for a new connection");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(urls: &[&str]) -> anyhow::Result<Vec<Listener>> {
        bind(&urls.iter().map(|url| url.parse().unwrap()).collect_vec(), "--urls")
    }

    #[test]
    fn the_unspecified_address_takes_both_families_and_a_port_both_schemes() {
        let listeners = bound(&["http://0.0.0.0:0", "https://[::]:0"]).unwrap();
        let [Listener { socket, is_tls: true, is_plain: true }] = &listeners[..] else { panic!("one takes both") };
        let port = socket.local_addr().unwrap().as_socket().unwrap().port();
        TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        let has_ipv6 = std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
        assert_eq!(TcpStream::connect((Ipv6Addr::LOCALHOST, port)).is_ok(), has_ipv6);
    }

    #[test]
    fn the_unspecified_address_stands_in_for_others_of_its_scheme_only() {
        assert_eq!(bound(&["http://[::1]:0", "http://0.0.0.0:0"]).unwrap().len(), 1);
        let apart = bound(&["http://127.0.0.1:0", "https://0.0.0.0:0"]).unwrap();
        assert!(apart.len() == 2 && apart.iter().all(|listener| listener.is_tls != listener.is_plain));
    }

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let [socket, file] = ["socket", "file"].map(|name| format!("unix://{}/{name}", directory.path().display()));
        std::fs::write(directory.path().join("file"), "kept").unwrap();
        let first = bound(&[&socket]).unwrap();
        assert!(bound(&[&socket]).is_err() && bound(&[&file]).is_err());
        // Another test's child process may hold a copy of the descriptor for a moment.
        first[0].socket.shutdown(std::net::Shutdown::Both).unwrap();
        bound(&[&socket]).unwrap();
    }
}
