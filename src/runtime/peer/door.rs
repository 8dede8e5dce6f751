//! The peer port. Until the node is a member it answers that it is vacant, and then it leads to the [`Gate`].

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::Gate;
use super::handshake::{Answer, Hello, Vacancy, Wire};
use crate::api::MemberId;
use crate::runtime::net::semaphore::Permit;
use crate::runtime::net::tls::Tls;
use crate::runtime::process::clock::random_bytes;

pub struct Door {
    /// The id that this process asks for, if it is to replace a member. No other process ever has it, so a member of
    /// that id has promised nothing that this one doesn't know.
    pub(super) candidate: MemberId,
    tls: Option<Arc<Tls>>,
    knows_of_data: AtomicBool,
    gate: OnceLock<Arc<Gate>>,
}

impl Door {
    pub fn new(tls: Option<Arc<Tls>>) -> Arc<Self> {
        let candidate = MemberId(u64::from_le_bytes(random_bytes()).max(1));
        Arc::new(Self { candidate, tls, knows_of_data: AtomicBool::new(false), gate: OnceLock::new() })
    }

    pub fn tls(&self) -> Option<&Tls> {
        self.tls.as_deref()
    }

    /// There has been a cluster at these addresses, so neither this node nor any that asks it may found one.
    pub fn note_data(&self) {
        self.knows_of_data.store(true, Ordering::Relaxed);
    }

    pub(super) fn knows_of_data(&self) -> bool {
        self.knows_of_data.load(Ordering::Relaxed)
    }

    pub fn lead_to(&self, gate: Arc<Gate>) {
        self.gate.get_or_init(|| gate);
    }

    pub fn accept(self: &Arc<Self>, socket: TcpStream, is_tls: bool, permit: Permit) {
        if let Some(gate) = self.gate.get() {
            return gate.accept(socket, is_tls, permit);
        }
        let door = self.clone();
        let answer = move || {
            if let Err(error) = door.answer(socket, is_tls) {
                tracing::debug!(error = format!("{error:#}"), "refused a peer connection");
            }
            drop(permit);
        };
        if let Err(error) = std::thread::Builder::new().name("handshake".into()).spawn(answer) {
            tracing::warn!(%error, "can't start a thread for a peer's handshake");
        }
    }

    fn answer(&self, socket: TcpStream, is_tls: bool) -> anyhow::Result<()> {
        let tls = self.tls().filter(|_| is_tls);
        let mut wire = Wire::accept(socket, tls)?;
        wire.hear::<Hello>()?;
        wire.admit(tls)?;
        wire.say(&Answer::Vacant(Vacancy { candidate: self.candidate.0, knows_of_data: self.knows_of_data() }))
    }
}
