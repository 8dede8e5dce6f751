//! The URLs that a node listens on and is reached at.

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use url::{Host, Url};

/// `http://HOST:PORT` or `unix://PATH`, or with TLS `https` and `unixs`. Two spellings of one URL are equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub is_tls: bool,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// `host` is a name or an IP address, with no brackets.
    Tcp { host: String, port: u16 },
    /// A path, which may be relative. etcd's users often name such a file `HOST:PORT`.
    Unix(String),
}

impl Address {
    /// The name that a certificate must be valid for.
    pub fn host(&self) -> &str {
        match &self.place {
            Place::Tcp { host, .. } => host,
            Place::Unix(path) => {
                let file = path.rsplit_once('/').map_or(path.as_str(), |(_, file)| file);
                file.split_once(':').map_or(file, |(host, _)| host)
            }
        }
    }

    /// True if both lead to one listener, as a name and its IP address do. It may ask the resolver, which blocks.
    pub fn leads_to(&self, other: &Self) -> io::Result<bool> {
        Ok(match (&self.place, &other.place) {
            _ if self == other => true,
            (Place::Tcp { host, port }, Place::Tcp { host: other_host, port: other_port })
                if self.is_tls == other.is_tls && port == other_port =>
            {
                let own = resolve(host, *port)?;
                resolve(other_host, *port)?.iter().any(|address| own.contains(address))
            }
            _ => false,
        })
    }
}

/// Asks the system's resolver, which may block.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

/// True if the two lists name the same listeners, by [`Address::leads_to`].
pub fn are_same_listeners(first: &[Address], second: &[Address]) -> io::Result<bool> {
    let covers = |some: &[Address], others: &[Address]| {
        for address in some.iter().filter(|address| !others.contains(address)) {
            let answers = others.iter().map(|other| address.leads_to(other));
            if !answers.collect::<io::Result<Vec<_>>>()?.contains(&true) {
                return Ok(false);
            }
        }
        io::Result::Ok(true)
    };
    Ok(first.len() == second.len() && covers(first, second)? && covers(second, first)?)
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let refuse = |cause: &dyn fmt::Display| {
            format!("{text:?} is not http://HOST:PORT, https://HOST:PORT, unix://PATH or unixs://PATH: {cause}")
        };
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let is_tls = scheme.ends_with(['s', 'S']);
        match scheme.to_ascii_lowercase().as_str() {
            "http" | "https" => {}
            "unix" | "unixs" => match rest.strip_prefix("//").unwrap_or(rest) {
                "" => return Err(refuse(&"it has no path")),
                path => return Ok(Self { is_tls, place: Place::Unix(path.to_owned()) }),
            },
            _ => return Err(refuse(&"it has no such scheme")),
        }
        let url = Url::parse(text).map_err(|error| refuse(&error))?;
        if url.path() != "/" || url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() {
            return Err(refuse(&"it has more than that"));
        }
        let host = match url.host().ok_or_else(|| refuse(&"it has no host"))? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        // `Url` hides a port that is its scheme's default, so look at what was written.
        let written = |port: &u16| text.trim_end_matches('/').ends_with(&format!(":{port}"));
        let port = url.port().or(url.port_or_known_default().filter(written));
        Ok(Self { is_tls, place: Place::Tcp { host, port: port.ok_or_else(|| refuse(&"it has no port"))? } })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let secure = if self.is_tls { "s" } else { "" };
        match &self.place {
            Place::Tcp { host, port } if host.contains(':') => write!(formatter, "http{secure}://[{host}]:{port}"),
            Place::Tcp { host, port } => write!(formatter, "http{secure}://{host}:{port}"),
            Place::Unix(path) => write!(formatter, "unix{secure}://{path}"),
        }
    }
}

/// The addresses as a member lists them.
pub fn urls(addresses: &[Address]) -> Vec<String> {
    addresses.iter().map(Address::to_string).collect()
}
