//! Where to connect, and how.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use flotilla::client::Endpoint;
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
    pub target: Target,
    pub endpoints: Vec<Endpoint>,
    pub tls: Option<Arc<ClientConfig>>,
}

impl Dialer {
    /// Unless the load is to stay where it is sent, every protocol gets its best case: the primary.
    pub async fn new<C: Connection>(target: &Target) -> anyhow::Result<Self> {
        let identity = target.cert.as_deref().zip(target.key.as_deref());
        let tls = target.cacert.as_deref().map(|ca| flotilla::runtime::client_tls_config(ca, identity)).transpose()?;
        let in_the_clear = tls.is_none() && target.endpoints.iter().any(|endpoint| endpoint.requires_tls);
        ensure!(!in_the_clear, "an https:// endpoint needs --cacert");
        let mut dialer = Self { target: target.clone(), endpoints: target.endpoints.clone(), tls };
        if !target.stay && !C::FINDS_PRIMARY && dialer.endpoints.len() > 1 {
            dialer.endpoints = vec![dialer.find_primary::<C>().await?];
        }
        Ok(dialer)
    }

    async fn find_primary<C: Connection>(&self) -> anyhow::Result<Endpoint> {
        let mut failure = anyhow!("none of the endpoints is the primary; name it too, or pass --stay");
        for (number, endpoint) in self.endpoints.iter().enumerate() {
            match async { self.open::<C>(number).await?.is_primary().await }.await {
                Ok(true) => return Ok(endpoint.clone()),
                Ok(false) => {}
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
        stream::iter(numbers).map(|number| self.open(number)).buffered(DIALS_IN_FLIGHT).try_collect().await
    }

    pub fn endpoint(&self, number: usize) -> &Endpoint {
        &self.endpoints[number % self.endpoints.len()]
    }

    /// `HOST:PORT`, with no scheme.
    pub fn authority(&self, number: usize) -> String {
        Endpoint { requires_tls: false, ..self.endpoint(number).clone() }.to_string()
    }

    /// The user and the password.
    pub fn credentials(&self) -> Option<(String, String)> {
        self.target.user.clone().zip(self.target.password.clone())
    }

    /// `application` is the protocol's name in TLS negotiation.
    pub async fn dial(&self, number: usize, application: Option<&[u8]>) -> anyhow::Result<Socket> {
        let endpoint = self.endpoint(number);
        let socket = timeout(DIAL_TIMEOUT, TcpStream::connect((&*endpoint.host, endpoint.port))).await??;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Either::Left(socket.compat()).compat()) };
        let mut tls = ClientConfig::clone(tls);
        tls.alpn_protocols = application.into_iter().map(<[u8]>::to_vec).collect();
        let name = endpoint.host.clone().try_into()?;
        Ok(Either::Right(TlsConnector::from(Arc::new(tls)).connect(name, socket.compat()).await?).compat())
    }
}
