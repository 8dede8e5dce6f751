//! The driver as a tokio task.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use super::{Driver, Runtime};
use crate::client::{Client, Config};

struct Tokio;

impl Runtime for Tokio {
    type Socket = Compat<TcpStream>;

    async fn connect(address: SocketAddr) -> io::Result<Self::Socket> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(socket.compat())
    }

    fn sleep_until(at: Instant) -> impl Future<Output = ()> {
        tokio::time::sleep_until(at.into())
    }
}

impl Client {
    /// A client whose I/O is a task of the current tokio runtime, which needs I/O and time enabled.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn tokio(config: Config) -> Self {
        let tls = config.tls.clone();
        let (client, shared) = Self::undriven(config);
        tokio::spawn(Driver(shared).run::<Tokio>(tls));
        client
    }
}
