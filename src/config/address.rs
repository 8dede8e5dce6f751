//! The URLs that a node listens on and is reached at.

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use url::{Host, Url};

/// `http://HOST:PORT` or `https://HOST:PORT`. Two spellings of one URL are equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub is_tls: bool,
    /// A name or an IP address, with no brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Asks the system's resolver, which may block.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port).to_socket_addrs()?.collect())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse =
            |cause: &dyn fmt::Display| format!("{text:?} is not http://HOST:PORT or https://HOST:PORT: {cause}");
        let url = Url::parse(text).map_err(|error| refuse(&error))?;
        let is_tls = match url.scheme() {
            "http" => false,
            "https" => true,
            _ => return Err(refuse(&"it has no such scheme")),
        };
        if url.path() != "/" || url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() {
            return Err(refuse(&"it has more than that"));
        }
        let host = match url.host().ok_or_else(|| refuse(&"it has no host"))? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        // `Url` hides a port that is its scheme's default, so look at what was written.
        let written = |port: &u16| text.trim_end().trim_end_matches('/').ends_with(&format!(":{port}"));
        let port = url.port().or(url.port_or_known_default().filter(written));
        Ok(Self { is_tls, host, port: port.ok_or_else(|| refuse(&"it has no port"))? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_tls, host, port } = self;
        let scheme = if *is_tls { "https" } else { "http" };
        if host.contains(':') {
            write!(formatter, "{scheme}://[{host}]:{port}")
        } else {
            write!(formatter, "{scheme}://{host}:{port}")
        }
    }
}

/// The addresses as a member lists them.
pub fn urls(addresses: &[Address]) -> Vec<String> {
    addresses.iter().map(Address::to_string).collect()
}
