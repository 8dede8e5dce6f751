//! Where a client connects, and as whom.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::api::Secret;

const DEFAULT_PORT: u16 = 2379;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Members of one cluster. Name them all, so that any may fail.
    pub endpoints: Vec<Endpoint>,
    /// How long a call may take, its retries included. 5 s by default.
    pub timeout: Duration,
    /// Numbers writes to keys, grants and revocations, so that each can be retried and still applies once. On by
    /// default. Without it, a write whose answer is lost fails with [`Error::OutcomeUnknown`](super::Error).
    pub exactly_once: bool,
    /// Moves to the primary, at the address it advertises if it is not among the endpoints. On by default. Without
    /// it, the client stays on the first endpoint that works, and that node forwards what it must.
    pub follow_primary: bool,
    /// Spreads reads and watches over the followers among the endpoints. Reads stay linearizable. Off by default.
    pub read_from_followers: bool,
    /// The client logs in when it must, and again when its token expires.
    pub credentials: Option<Credentials>,
    /// If set, every connection uses TLS. See [`tls_config`].
    pub tls: Option<Arc<ClientConfig>>,
}

#[derive(Clone, Debug)]
pub struct Credentials {
    pub user: String,
    pub password: Secret,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("no endpoint is given")]
    NoEndpoint,
    #[error("{0:?} is not an endpoint: expected HOST:PORT, http://HOST:PORT or https://HOST:PORT")]
    Endpoint(String),
    #[error("cannot read {path:?}: {reason}")]
    Pem { path: PathBuf, reason: rustls::pki_types::pem::Error },
    #[error("cannot use the certificates: {0}")]
    Tls(#[from] rustls::Error),
}

impl Config {
    pub fn new(endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let endpoints: Vec<_> = endpoints.into_iter().map(|text| text.as_ref().parse()).collect::<Result<_, _>>()?;
        if endpoints.is_empty() {
            return Err(ConfigError::NoEndpoint);
        }
        let timeout = Duration::from_secs(5);
        Ok(Self {
            endpoints,
            timeout,
            exactly_once: true,
            follow_primary: true,
            read_from_followers: false,
            credentials: None,
            tls: None,
        })
    }
}

/// The cryptography under every TLS connection that this crate makes or takes.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Trusts the authorities in the PEM file `ca`, and presents the `(certificate, key)` in `identity`'s PEM files.
pub fn tls_config(ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, ConfigError> {
    fn unreadable(path: &Path) -> impl Fn(rustls::pki_types::pem::Error) -> ConfigError {
        move |reason| ConfigError::Pem { path: path.to_owned(), reason }
    }
    fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        let found: Vec<_> =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unreadable(path))?;
        if found.is_empty() { Err(unreadable(path)(rustls::pki_types::pem::Error::NoItemsFound)) } else { Ok(found) }
    }
    let mut roots = RootCertStore::empty();
    certificates(ca)?.into_iter().try_for_each(|authority| roots.add(authority))?;
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(match identity {
        Some((certificate, key)) => builder.with_client_auth_cert(
            certificates(certificate)?,
            PrivateKeyDer::from_pem_file(key).map_err(unreadable(key))?,
        )?,
        None => builder.with_no_client_auth(),
    }))
}

/// `HOST:PORT`, perhaps after `http://` or `https://`. The port is 2379 unless given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
    /// It was spelled with `https://`, and so is never reached in the clear.
    pub requires_tls: bool,
}

impl FromStr for Endpoint {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let parse = || {
            let (scheme, address) = text.split_once("://").unwrap_or(("http", text));
            let address = address.strip_suffix('/').unwrap_or(address);
            let (host, port) = match address.rsplit_once(':') {
                Some((host, port)) if !address.ends_with(']') => (host, port.parse().ok()?),
                _ => (address, DEFAULT_PORT),
            };
            let host = match host.strip_prefix('[') {
                Some(bracketed) => bracketed.strip_suffix(']')?,
                None => Some(host).filter(|host| !host.contains(':'))?,
            };
            rustls::pki_types::ServerName::try_from(host).ok()?;
            matches!(scheme, "http" | "https").then(|| Self {
                host: host.into(),
                port,
                requires_tls: scheme == "https",
            })
        };
        let without_password = || text.rsplit_once('@').map_or(text.into(), |(_, host)| format!("***@{host}"));
        parse().ok_or_else(|| ConfigError::Endpoint(without_password()))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, requires_tls } = self;
        let scheme = if *requires_tls { "https://" } else { "" };
        if host.contains(':') {
            write!(formatter, "{scheme}[{host}]:{port}")
        } else {
            write!(formatter, "{scheme}{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_parse_in_every_spelling() {
        for (text, shown) in [
            ("a.example:1", "a.example:1"),
            ("http://127.0.0.1:2/", "127.0.0.1:2"),
            ("https://[::1]:3", "https://[::1]:3"),
            ("[::1]", "[::1]:2379"),
            ("localhost", "localhost:2379"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), shown);
        }
        for text in ["", ":1", "a:b", "a:65536", "::1", "unix://a:1", "a/b:1", "[::1:1", "a b:1"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
