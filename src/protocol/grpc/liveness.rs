//! A connection's pings: they find a client that has gone, and show that a client has heard this node is stopping.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use futures::FutureExt;
use h2::{Ping, PingPong};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::protocol::etcd::STALL_TIMEOUT;
use crate::serve::{Service, StopDelay, Wait};

/// How often a client must prove that it is still there. A silent watch would otherwise outlive it for ever.
const PING_INTERVAL: Duration = Duration::from_hours(2);

pub struct Liveness {
    service: Rc<Service>,
    pings: PingPong,
    /// When to ping or, while a pong is awaited, when to give up.
    timer: Wait,
    awaits_pong: bool,
    /// `None` once GOAWAY is on its way.
    stopping: Option<Wait<bool>>,
    stop_delay: Option<StopDelay>,
}

impl Liveness {
    pub fn new(service: Rc<Service>, pings: PingPong) -> Self {
        let (timer, stopping) = (service.sleep(PING_INTERVAL), Some(service.stopping()));
        Self { stop_delay: Some(service.delay_stop()), service, pings, timer, awaits_pong: false, stopping }
    }

    /// Ready if the client is lost. `http2` is to be polled afterwards.
    pub fn poll_lost<S: AsyncRead + AsyncWrite + Unpin, B: Buf>(
        &mut self,
        context: &mut Context<'_>,
        http2: &mut h2::server::Connection<S, B>,
    ) -> Poll<()> {
        if self.stopping.take_if(|stopping| stopping.poll_unpin(context).is_ready()).is_some() {
            // h2 sends our ping only after its own is answered, when the client starts no more calls here.
            http2.graceful_shutdown();
            self.ping();
        }
        loop {
            if self.awaits_pong && self.pings.poll_pong(context).is_ready() {
                (self.awaits_pong, self.timer) = (false, self.service.sleep(PING_INTERVAL));
            }
            std::task::ready!(self.timer.poll_unpin(context));
            if self.awaits_pong {
                return Poll::Ready(());
            }
            self.ping();
        }
    }

    /// Lets the node stop, if the client has heard that it will and `has_no_call` that could still end.
    pub fn note_calls(&mut self, has_no_call: impl FnOnce() -> bool) {
        if self.stopping.is_none() && !self.awaits_pong && has_no_call() {
            self.stop_delay = None;
        }
    }

    fn ping(&mut self) {
        if !self.awaits_pong && self.pings.send_ping(Ping::opaque()).is_ok() {
            self.awaits_pong = true;
        }
        self.timer = self.service.sleep(STALL_TIMEOUT);
    }
}
