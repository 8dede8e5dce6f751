//! What the process's threads tell each other, off the path of any request. Each message stands for a connection,
//! a change of members or the end, so the queues are as bounded as those are.

use std::net::TcpStream;
use std::sync::{Arc, mpsc};

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use glommio::net::AcceptedTcpStream;

use crate::api::{Member, MemberId};
use crate::engine::node::Lane;
use crate::protocol::Binding;
use crate::runtime::net::semaphore::Permit;
use crate::runtime::net::tls::Tls;
use crate::runtime::peer::Wire;

/// To a core.
pub enum Letter {
    Client(ClientConnection),
    Accepted { peer: MemberId, wire: Box<Wire>, permit: Permit },
    Dialed { peer: MemberId, lane: Lane, wire: Option<Box<Wire>> },
    Peers(Vec<MemberId>),
    Stop,
}

pub struct ClientConnection {
    pub arrival: Arrival,
    pub tls: Option<Arc<Tls>>,
    pub is_for_pages_only: bool,
    /// Among the node's connections, and among its core's.
    pub permits: [Permit; 2],
}

pub enum Arrival {
    Accepted(TcpStream),
    /// From the core that it came to first, with its TLS session if it has one.
    Moved(AcceptedTcpStream, Option<Box<rustls::ServerConnection>>, Binding),
}

/// To the main thread.
pub enum Report {
    /// A core has recovered its shards.
    Opened,
    Members(Vec<Member>),
    DialWanted(MemberId),
    Signal,
    /// A core has handed over and written its last marks.
    Halted {
        is_removed: bool,
    },
    /// A peer says so.
    Removed,
    Failed(anyhow::Error),
}

/// Nothing is delivered once its reader has ended, which it does only as the process exits.
#[derive(Clone)]
pub struct Mail {
    cores: Arc<[UnboundedSender<Letter>]>,
    main: mpsc::Sender<Report>,
}

impl Mail {
    pub fn new(core_count: usize) -> (Self, Vec<UnboundedReceiver<Letter>>, mpsc::Receiver<Report>) {
        let (cores, letters): (Vec<_>, _) = std::iter::repeat_with(unbounded).take(core_count).unzip();
        let (main, reports) = mpsc::channel();
        (Self { cores: cores.into(), main }, letters, reports)
    }

    pub fn core_count(&self) -> usize {
        self.cores.len()
    }

    pub fn send(&self, core: usize, letter: Letter) {
        self.cores[core].unbounded_send(letter).ok();
    }

    pub fn send_to_all(&self, letter: impl Fn() -> Letter) {
        (0..self.core_count()).for_each(|core| self.send(core, letter()));
    }

    pub fn report(&self, report: Report) {
        self.main.send(report).ok();
    }
}
