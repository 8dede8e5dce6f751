//! Where to connect, and how.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use flotilla::client::{Config, Endpoint};
use futures::future::Either;
use futures::{StreamExt, TryStreamExt, stream};
use futures_rustls::TlsConnector;
use futures_rustls::client::TlsStream;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use super::Connection;
use crate::options::Target;

const DIALS_IN_FLIGHT: usize = 32;
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// With the login, which costs the server a password hash for each connection.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

/// It offers no vectored writes, which makes `h2` gather small messages into one buffer and one system call.
pub type Socket = Compat<Either<Compat<TcpStream>, TlsStream<Compat<TcpStream>>>>;

#[derive(Clone)]
pub struct Dialer {
    /// Where the primary had to be looked for, it is the first of the endpoints.
    pub config: Config,
    pub stay: bool,
}

impl Dialer {
    /// Unless the load is to stay where it is sent, every protocol gets its best case: the primary.
    pub async fn new<C: Connection>(target: &Target, mut config: Config) -> anyhow::Result<Self> {
        (config.exactly_once, config.follow_primary) = (!target.no_exactly_once, !target.stay);
        let mut dialer = Self { config, stay: target.stay };
        if !target.stay && !C::FINDS_PRIMARY && dialer.config.endpoints.len() > 1 {
            let primary = dialer.find_primary::<C>().await?;
            dialer.config.endpoints.rotate_left(primary);
        }
        Ok(dialer)
    }

    async fn find_primary<C: Connection>(&self) -> anyhow::Result<usize> {
        let mut failure = anyhow!("none of the endpoints is the primary; name it too, or pass --stay");
        for number in 0..self.config.endpoints.len() {
            match async { timeout(DIAL_TIMEOUT, self.open::<C>(number).await?.status()).await? }.await {
                Ok(status) if status.is_primary => return Ok(number),
                Ok(_) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn open<C: Connection>(&self, number: usize) -> anyhow::Result<C> {
        let opened = timeout(OPEN_TIMEOUT, C::open(self, number)).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        opened.with_context(|| format!("can't connect to {}", self.endpoint(number)))
    }

    pub async fn connect<C: Connection>(&self, numbers: impl Iterator<Item = usize>) -> anyhow::Result<Vec<C>> {
        let open = |number| self.open(if self.stay || C::FINDS_PRIMARY { number } else { 0 });
        stream::iter(numbers).map(open).buffered(DIALS_IN_FLIGHT).try_collect().await
    }

    pub fn endpoint(&self, number: usize) -> &Endpoint {
        &self.config.endpoints[number % self.config.endpoints.len()]
    }

    /// Where to dial when endpoint `number` can't be reached.
    pub fn after(&self, number: usize) -> usize {
        number + usize::from(!self.stay)
    }

    /// `HOST:PORT`, with no scheme.
    pub fn authority(&self, number: usize) -> String {
        Endpoint { requires_tls: false, ..self.endpoint(number).clone() }.to_string()
    }

    /// The user and the password.
    pub fn credentials(&self) -> Option<(String, String)> {
        self.config.credentials.clone().map(|credentials| (credentials.user, credentials.password.0))
    }

    /// `application` is the protocol's name in TLS negotiation.
    pub async fn dial(&self, number: usize, application: Option<&[u8]>) -> anyhow::Result<Socket> {
        let endpoint = self.endpoint(number);
        let socket = timeout(DIAL_TIMEOUT, TcpStream::connect((&*endpoint.host, endpoint.port))).await??;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.config.tls else { return Ok(Either::Left(socket.compat()).compat()) };
        let mut tls = ClientConfig::clone(tls);
        tls.alpn_protocols = application.into_iter().map(<[u8]>::to_vec).collect();
        let name = endpoint.host.clone().try_into()?;
        Ok(Either::Right(TlsConnector::from(Arc::new(tls)).connect(name, socket.compat()).await?).compat())
    }
}
