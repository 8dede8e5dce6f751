//! The driver as a glommio task.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use glommio::net::TcpStream;

use super::{Driver, Runtime};
use crate::client::{Client, Config};

struct Glommio;

impl Runtime for Glommio {
    type Socket = TcpStream;

    async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    fn sleep_until(at: Instant) -> impl Future<Output = ()> {
        glommio::timer::sleep(at.saturating_duration_since(Instant::now()))
    }
}

impl Client {
    /// A client whose I/O is a task of the current glommio executor.
    ///
    /// # Panics
    /// Outside a glommio executor.
    pub fn glommio(config: Config) -> Self {
        let tls = config.tls.clone();
        let (client, shared) = Self::undriven(config);
        glommio::spawn_local(Driver(shared).run::<Glommio>(tls)).detach();
        client
    }
}
