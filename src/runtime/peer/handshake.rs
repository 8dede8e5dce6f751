//! The first words on a peer connection. They are exchanged with blocking calls, away from the executors, because
//! they involve the resolver, TLS and a durable write.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use futures_rustls::{TlsAcceptor, TlsConnector};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::{ClusterId, MemberId};
use crate::config::Address;
use crate::engine::meta::Format;
use crate::runtime::disk::data_dir::{DirectoryId, MemberIdentity};
use crate::runtime::net::socket::{self, Socket, Stream};
use crate::runtime::net::tls::{Certificate, Tls};

const MAGIC: [u8; 4] = *b"FLPR";
/// Of the words' framing. A word may gain fields, which older builds skip.
const VERSION: u32 = 1;
const WORD_BYTES_MAX: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a member may take no data before its connection counts as dead.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Hello {
    /// Opens a connection on which the dialer's `core` sends messages.
    Link {
        from: MemberIdentity,
        urls: Vec<String>,
        to: u64,
        core: usize,
        /// The newest format that the dialer reads. A build that reads only the first says nothing.
        reads: Option<u32>,
        /// The id that the dialer's cluster shows to clients, once it knows that.
        shown_cluster: Option<u64>,
        /// What the dialer last saw of the member that it dials.
        sighting: Option<Sighting>,
    },
    /// From a node that is about to join.
    Describe,
    /// From a vacant node at the URL of a member that has lost its data.
    Replace { member: u64, successor: u64 },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// From or to a build that reads only the first format.
    Welcome(DirectoryId),
    Description(Description),
    Refused(Refusal),
    Admitted {
        directory: DirectoryId,
        reads: u32,
        /// What was last seen of the dialer.
        sighting: Option<Sighting>,
    },
    /// To any hello, from a node that is not a member yet.
    Vacant(Vacancy),
    /// The primary has proposed it.
    Replacing,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub cluster: u64,
    pub shard_count: usize,
    pub members: Vec<DescribedMember>,
    /// Absent from a build that reads only the first format.
    pub standing: Option<Standing>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Standing {
    pub is_primary: bool,
    /// False for a founder that has yet to hear from any leader, and for a joiner that has yet to be sent anything.
    pub has_data: bool,
    /// See [`Lineage::beginning`](crate::engine::meta::Lineage::beginning).
    pub beginning: u64,
    pub sighting: Option<Sighting>,
}

/// A member's data directory at one moment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sighting {
    pub directory: DirectoryId,
    /// See [`Node::kept_entries`](crate::engine::node::Node::kept_entries).
    pub kept_entries: u64,
}

impl Description {
    pub fn has_data(&self) -> bool {
        self.standing.map_or_else(|| self.members.iter().any(|member| member.has_started), |it| it.has_data)
    }

    pub fn lists_any(&self, urls: &[String]) -> bool {
        self.members.iter().flat_map(|member| &member.peer_urls).any(|url| urls.contains(url))
    }

    pub fn is_primary(&self) -> Option<bool> {
        self.standing.map(|standing| standing.is_primary)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Vacancy {
    /// The id that the node would take.
    pub candidate: u64,
    pub knows_of_data: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DescribedMember {
    pub id: u64,
    pub peer_urls: Vec<String>,
    pub has_started: bool,
}

/// Worded for both ends' logs.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the members are of different clusters, {} and {}: founders need the same --initial-cluster and \
         --initial-cluster-token, and a later member needs --initial-cluster-state existing",
        ClusterId(*.0), ClusterId(*.1)
    )]
    Cluster(u64, u64),
    #[error("the members disagree on the shard count, {0} and {1}: found them all with the same --shards")]
    ShardCount(usize, usize),
    #[error("member {} was wanted, and {} listens there", MemberId(*.0), MemberId(*.1))]
    OtherMember(u64, u64),
    #[error(
        "member {} has run from another data directory, and has lost what it promised to keep there",
        MemberId(*.0)
    )]
    Wiped(u64),
    #[error("member {} has been removed from the cluster", MemberId(*.0))]
    Removed(u64),
    #[error("the certificate is not accepted: {0:?}")]
    Certificate(String),
    #[error("too many members are on record")]
    TooManyMembers,
    #[error("the handshake can't be understood: {0:?}")]
    Unreadable(String),
    #[error("the member is not replaced yet: {0:?}")]
    Postponed(String),
}

impl Refusal {
    /// It goes as text, which is all that the member's build can show of it.
    pub fn outdated(member: MemberId, reads: Format, used: Format) -> Self {
        Self::Unreadable(format!(
            "the cluster uses format {}, and member {member} runs a build that reads up to {}: upgrade that member",
            used.number(),
            reads.number()
        ))
    }
}

/// A connection during its handshake, which may still move to any executor.
pub struct Wire {
    socket: TimedSocket,
    session: Session,
}

enum Session {
    Plain,
    Dialed(Box<ClientConnection>, Arc<ClientConfig>, ServerName<'static>),
    Accepted(Box<ServerConnection>, Arc<ServerConfig>),
}

impl Wire {
    pub fn dial(address: &Address, tls: Option<&Tls>) -> anyhow::Result<Self> {
        let mut socket = TimedSocket::new(socket::connect(address, CONNECT_TIMEOUT)?)?;
        if !address.is_tls {
            return Ok(Self { socket, session: Session::Plain });
        }
        let config = tls.context("it uses TLS, and this member has no peer TLS")?.dialing();
        let name = ServerName::try_from(address.host().to_owned())?;
        let mut connection = ClientConnection::new(config.clone(), name.clone())?;
        connection.complete_io(&mut socket)?;
        Ok(Self { socket, session: Session::Dialed(Box::new(connection), config, name) })
    }

    pub fn accept(socket: TcpStream, tls: Option<&Tls>) -> anyhow::Result<Self> {
        let mut socket = TimedSocket::new(socket)?;
        let Some(config) = tls.map(Tls::accepting) else { return Ok(Self { socket, session: Session::Plain }) };
        let mut connection = ServerConnection::new(config.clone())?;
        connection.complete_io(&mut socket)?;
        Ok(Self { socket, session: Session::Accepted(Box::new(connection), config) })
    }

    /// The dialer's certificate.
    pub fn admit(&self, tls: Option<&Tls>) -> anyhow::Result<Option<Certificate>> {
        match (&self.session, tls) {
            (Session::Accepted(connection, _), Some(tls)) => tls.admit(connection),
            _ => Ok(None),
        }
    }

    /// `None` over a Unix socket.
    pub fn remote(&self) -> io::Result<Option<SocketAddr>> {
        Ok(socket2::SockRef::from(&self.socket.socket).peer_addr()?.as_socket())
    }

    pub fn say(&mut self, word: &impl Serialize) -> anyhow::Result<()> {
        let bytes = encode_word(word)?;
        Ok(self.with_stream(|stream| stream.write_all(&bytes).and_then(|()| stream.flush()))?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        self.with_stream(|stream| read_word(stream))
    }

    fn with_stream<T>(&mut self, action: impl FnOnce(&mut dyn Blocking) -> T) -> T {
        match &mut self.session {
            Session::Plain => action(&mut self.socket),
            Session::Dialed(connection, ..) => action(&mut rustls::Stream::new(&mut **connection, &mut self.socket)),
            Session::Accepted(connection, _) => action(&mut rustls::Stream::new(&mut **connection, &mut self.socket)),
        }
    }

    /// Binds the connection to the executor that calls this.
    pub async fn into_stream(self) -> io::Result<Stream> {
        let socket = Socket::new(self.socket.socket);
        // futures-rustls can only begin a session, so the one it makes is swapped for the one that is established.
        Ok(match self.session {
            Session::Plain => Box::new(socket),
            Session::Dialed(connection, config, name) => {
                Box::new(TlsConnector::from(config).connect_with(name, socket, |fresh| *fresh = *connection).await?)
            }
            Session::Accepted(connection, config) => {
                Box::new(TlsAcceptor::from(config).accept_with(socket, |fresh| *fresh = *connection).await?)
            }
        })
    }
}

pub(super) fn encode_word(word: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let body = serde_json::to_vec(word)?;
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &(body.len() as u32).to_le_bytes(), &body].concat())
}

pub(super) fn read_word<T: DeserializeOwned>(stream: &mut dyn Read) -> anyhow::Result<T> {
    let mut fields = [[0; 4]; 3];
    stream.read_exact(fields.as_flattened_mut()).context("the connection ended before the handshake")?;
    let [magic, version, length] = fields;
    let (version, length) = (u32::from_le_bytes(version), u32::from_le_bytes(length) as usize);
    ensure!(magic == MAGIC, "the other end is not a Flotilla member, or differs in whether it uses TLS");
    ensure!(version == VERSION, "the other end speaks peer protocol {version}, and this build speaks {VERSION}");
    ensure!(length <= WORD_BYTES_MAX, "a handshake of {length} bytes is too large");
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    serde_json::from_slice(&body).map_err(|error| anyhow!("the handshake is malformed: {error}"))
}

trait Blocking: Read + Write {}

impl<T: Read + Write> Blocking for T {}

#[derive(Debug, thiserror::Error)]
#[error("it took the connection, and has not answered")]
struct Silence;

/// True if something listens there and said nothing, as a member does while it reads its files.
pub fn is_silence(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref());
    causes.any(|cause| cause.is::<Silence>())
}

/// One deadline for the whole handshake, however slowly its bytes trickle in.
struct TimedSocket {
    socket: TcpStream,
    deadline: Instant,
}

impl TimedSocket {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket::configure(&socket, PATIENCE)?;
        Ok(Self { socket, deadline: Instant::now() + HANDSHAKE_TIMEOUT })
    }
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        self.socket.set_read_timeout(Some(left))?;
        self.socket.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::Error::new(io::ErrorKind::TimedOut, Silence),
            _ => error,
        })
    }
}

impl Write for TimedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush()
    }
}
