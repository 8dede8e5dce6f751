//! One core's connections to and from other members. Each carries messages one way, and signs of life the other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures::channel::oneshot;
use futures::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::frames::{Inbox, SendQueue};
use super::{Gate, Wire};
use crate::api::MemberId;
use crate::engine::node::{Lane, PeerMessage};
use crate::metrics::PeerMetrics;
use crate::runtime::net::socket::Stream;
use crate::serve::Service;

/// The engine's windows keep far below this, unless the peer takes nothing.
const QUEUED_BYTES_MAX: usize = 256 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PONG: u8 = 0;
/// Says that part of a frame has just arrived. On a slow link the whole may take longer than any timeout.
const MOVED: u8 = 1;
const MOVED_INTERVAL: Duration = Duration::from_millis(100);

pub struct Links {
    core: usize,
    service: Rc<Service>,
    gate: Arc<Gate>,
    /// The peers to stay connected to. Any other is dialed only while there is something to tell it.
    listed: RefCell<Vec<MemberId>>,
    links: RefCell<HashMap<(MemberId, bool), Rc<Link>>>,
    /// Room to encode in.
    scratch: RefCell<(Vec<u8>, Vec<Bytes>)>,
}

struct Link {
    peer: MemberId,
    lane: Lane,
    outbox: RefCell<SendQueue>,
    /// A message was dropped, so the connection must go: the engine expects no gap within one.
    has_dropped: Cell<bool>,
    writer: Cell<Option<Waker>>,
    dialed: Cell<Option<oneshot::Sender<Wire>>>,
    metrics: PeerMetrics,
}

fn key(peer: MemberId, lane: Lane) -> (MemberId, bool) {
    (peer, matches!(lane, Lane::Bulk))
}

impl Links {
    pub fn new(core: usize, service: Rc<Service>, gate: Arc<Gate>) -> Rc<Self> {
        Rc::new(Self {
            core,
            service,
            gate,
            listed: RefCell::default(),
            links: RefCell::default(),
            scratch: RefCell::default(),
        })
    }

    pub fn set_peers(self: &Rc<Self>, peers: Vec<MemberId>) {
        self.listed.replace(peers.clone());
        for peer in peers {
            self.link(peer, Lane::Control);
            self.link(peer, Lane::Bulk);
        }
    }

    /// Queues the message. All that one turn queues leaves in one write.
    pub fn send(self: &Rc<Self>, peer: MemberId, message: &PeerMessage) {
        let link = self.link(peer, message.lane());
        let (head, payloads) = &mut *self.scratch.borrow_mut();
        let mut outbox = link.outbox.borrow_mut();
        let is_queued = !link.has_dropped.get() && outbox.backlog_bytes() < QUEUED_BYTES_MAX && {
            *head = message.encode(std::mem::take(head), payloads);
            outbox.push(head, payloads)
        };
        link.has_dropped.set(!is_queued);
        link.writer.take().into_iter().for_each(Waker::wake);
    }

    pub fn handle_dialed(&self, peer: MemberId, lane: Lane, wire: Option<Wire>) {
        let waiting = self.links.borrow()[&key(peer, lane)].dialed.take().expect("a link waits for its order");
        if let Some(wire) = wire {
            waiting.send(wire).ok();
        }
    }

    fn link(self: &Rc<Self>, peer: MemberId, lane: Lane) -> Rc<Link> {
        if let Some(link) = self.links.borrow().get(&key(peer, lane)) {
            return link.clone();
        }
        let link = Rc::new(Link {
            peer,
            lane,
            outbox: RefCell::default(),
            has_dropped: Cell::new(false),
            writer: Cell::new(None),
            dialed: Cell::new(None),
            metrics: self.service.metrics().peer(peer),
        });
        self.links.borrow_mut().insert(key(peer, lane), link.clone());
        glommio::spawn_local(self.clone().keep_connected(link.clone())).detach();
        link
    }

    async fn keep_connected(self: Rc<Self>, link: Rc<Link>) {
        let peer = link.peer;
        loop {
            let (sender, dialed) = oneshot::channel();
            link.dialed.set(Some(sender));
            self.gate.order(peer, self.core, link.lane);
            let was_connected = match dialed.await {
                Ok(wire) => {
                    let Err(error) = self.write_to(&link, wire).await else { break };
                    tracing::debug!(%peer, %error, "a connection to a member has closed");
                    true
                }
                Err(oneshot::Canceled) => false,
            };
            let has_lost_messages = link.has_dropped.take() | (link.outbox.take().bytes() > 0);
            if was_connected || has_lost_messages {
                link.metrics.send_failures.inc();
                self.service.feed(|core, now| core.handle_peer_lost(now, peer));
            }
            if !self.listed.borrow().contains(&peer) {
                break;
            }
        }
        self.links.borrow_mut().remove(&key(peer, link.lane));
    }

    /// Ends well once the peer is no longer listed and has been sent nothing for a while.
    async fn write_to(&self, link: &Link, wire: Wire) -> io::Result<()> {
        let mut stream = wire.into_stream().await?;
        let mut ping_sent = None;
        loop {
            let mut interval = pin!(self.service.sleep(PING_INTERVAL));
            let (mut written_bytes, due) = (0, self.service.now() + PING_INTERVAL);
            let mut is_timed = false;
            poll_fn(|context| {
                written_bytes += link.write_queued(context, &mut stream)?;
                let signs = take_signs(context, &mut stream)?;
                if signs.has_moved && link.lane == Lane::Bulk {
                    self.service.feed(|core, now| core.handle_link_moved(now, link.peer));
                }
                if signs.has_pong
                    && let (Some(sent), Lane::Control) = (ping_sent.take(), link.lane)
                {
                    link.metrics.round_trip.observe((self.service.now() - sent).as_secs_f64());
                }
                // Most polls are for a message, and need not register the timer again.
                if std::mem::replace(&mut is_timed, true) && self.service.now() < due {
                    return Poll::Pending;
                }
                interval.as_mut().poll(context).map(io::Result::Ok)
            })
            .await?;
            let is_idle = written_bytes <= size_of::<u32>() && link.outbox.borrow().bytes() == 0;
            if is_idle && !self.listed.borrow().contains(&link.peer) {
                return Ok(());
            }
            if ping_sent.is_none() {
                ping_sent = Some(self.service.now());
                link.outbox.borrow_mut().push(&mut Vec::new(), &mut Vec::new());
            }
        }
    }

    /// Gives the engine what arrives, until the connection closes.
    pub async fn receive(self: Rc<Self>, peer: MemberId, wire: Wire) {
        let Err(error) = self.read_from(peer, wire).await;
        if error.kind() == io::ErrorKind::Other {
            tracing::warn!(%peer, %error, "closed a connection from a member");
        }
        self.service.feed(|core, now| core.handle_peer_lost(now, peer));
    }

    async fn read_from(&self, peer: MemberId, wire: Wire) -> io::Result<std::convert::Infallible> {
        let mut stream = wire.into_stream().await?;
        let metrics = self.service.metrics().peer(peer);
        let (mut inbox, mut moved_due) = (Inbox::default(), self.service.now());
        loop {
            metrics.received_bytes.inc_by(inbox.fill(&mut stream).await? as u64);
            while let Some(frame) = inbox.next_frame()? {
                if !frame.is_empty() {
                    let message = PeerMessage::decode(frame).map_err(io::Error::other)?;
                    self.service.feed(|core, now| core.handle_peer(now, peer, message));
                } else if self.service.node().meta().members.is_gone(peer) {
                    // It learns of its removal from its next handshake.
                    return Err(io::ErrorKind::ConnectionAborted.into());
                } else {
                    give_sign(&mut stream, PONG).await?;
                }
            }
            if inbox.is_within_frame() && self.service.now() >= moved_due {
                moved_due = self.service.now() + MOVED_INTERVAL;
                give_sign(&mut stream, MOVED).await?;
            }
        }
    }
}

impl Link {
    /// Writes what the socket takes, and says how much. The task is woken when there is more to write or more room.
    fn write_queued(&self, context: &mut Context<'_>, stream: &mut Stream) -> io::Result<usize> {
        if self.has_dropped.get() {
            tracing::warn!(peer = %self.peer, "dropped a connection to a member, which has too much data waiting");
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let (mut outbox, mut written_bytes) = (self.outbox.borrow_mut(), 0);
        while outbox.bytes() > 0 {
            let Poll::Ready(bytes) = outbox.poll_write(context, stream)? else { break };
            written_bytes += bytes;
        }
        self.metrics.sent_bytes.inc_by(written_bytes as u64);
        self.writer.set(Some(context.waker().clone()));
        match Pin::new(stream).poll_flush(context) {
            Poll::Ready(Err(error)) => Err(error),
            _ => Ok(written_bytes),
        }
    }
}

async fn give_sign(stream: &mut Stream, sign: u8) -> io::Result<()> {
    stream.write_all(&[sign]).await?;
    stream.flush().await
}

#[derive(Default)]
struct Signs {
    has_pong: bool,
    has_moved: bool,
}

/// Reading is also how the other end's death is noticed at once.
fn take_signs(context: &mut Context<'_>, stream: &mut Stream) -> io::Result<Signs> {
    let (mut signs, mut bytes) = (Signs::default(), [0; 16]);
    loop {
        match Pin::new(&mut *stream).poll_read(context, &mut bytes)? {
            Poll::Ready(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Poll::Ready(count) => {
                signs.has_pong |= bytes[..count].contains(&PONG);
                signs.has_moved |= bytes[..count].contains(&MOVED);
            }
            Poll::Pending => return Ok(signs),
        }
    }
}
