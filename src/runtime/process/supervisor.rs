//! The main thread: signals, systemd, certificates, and the blocking work that executors pass on.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::allocator::AllocatorPolicy;
use super::clock::Doorbell;
use super::executor::Fleet;
use super::mail::{Letter, Report};
use crate::api::{CatchUp, MemberId};
use crate::engine::mvcc::Replica;
use crate::runtime::disk::set_aside;
use crate::runtime::net::tls::Tls;

const ROUND_INTERVAL: Duration = Duration::from_millis(250);
const TLS_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The first members of a cluster can't serve until more are started, and whoever starts them may wait for this one.
pub(super) const READY_WITHOUT_QUORUM_AFTER: Duration = Duration::from_secs(10);
/// On top of the time that a handover may take.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
/// Lets the last replies and messages reach their sockets.
const LINGER: Duration = Duration::from_millis(50);

pub struct Supervisor<'a> {
    fleet: &'a Fleet,
    allocator: AllocatorPolicy,
    certificates: Vec<Arc<Tls>>,
    certificates_read: Instant,
    /// Set from when the shards are open until systemd has been told.
    ready_by: Option<Instant>,
    stop_by: Option<Instant>,
    has_served: bool,
    has_watchdog: bool,
    /// Each core's count of turns when the watchdog was last fed.
    turns: Vec<u64>,
    primary: Option<MemberId>,
    catch_ups_logged: Vec<CatchUp>,
}

impl<'a> Supervisor<'a> {
    pub fn new(fleet: &'a Fleet, allocator: AllocatorPolicy, certificates: Vec<Arc<Tls>>) -> Self {
        Self {
            fleet,
            allocator,
            certificates,
            certificates_read: Instant::now(),
            ready_by: None,
            stop_by: None,
            has_served: false,
            has_watchdog: sd_notify::watchdog_enabled().is_some(),
            turns: vec![0; fleet.mail.core_count()],
            primary: None,
            catch_ups_logged: Vec::new(),
        }
    }

    /// Calls `listen` once every shard is open, and returns when the process should exit.
    pub fn run(
        mut self,
        reports: &Receiver<Report>,
        listen: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.forward_signals()?;
        let Fleet { mail, gate, .. } = self.fleet;
        let handover_timeout = self.fleet.shared.node().settings().stall_timeout();
        let (mut opening, mut running, mut listen) = (mail.core_count(), mail.core_count(), Some(listen));
        while running > 0 {
            match reports.recv_timeout(ROUND_INTERVAL) {
                Ok(Report::Opened) => {
                    opening -= 1;
                    if let Some(listen) = listen.take_if(|_| opening == 0) {
                        listen()?;
                        self.ready_by = Some(Instant::now() + READY_WITHOUT_QUORUM_AFTER);
                    }
                }
                Ok(Report::Members(members)) => gate.list(&members)?,
                Ok(Report::DialWanted(peer)) => {
                    let (gate, thread) = (gate.clone(), std::thread::Builder::new().name("dial".into()));
                    if let Err(error) = thread.spawn(move || gate.dial_while_wanted(peer)) {
                        tracing::warn!(%peer, %error, "can't start a thread to connect to a member, and will try again");
                        std::thread::sleep(ROUND_INTERVAL);
                        mail.report(Report::DialWanted(peer));
                    }
                }
                // Recovery may be cut short at any point.
                Ok(Report::Signal) if opening > 0 => return Ok(()),
                Ok(Report::Signal) if self.stop_by.is_some() => bail!("a second signal cut the handover short"),
                Ok(Report::Signal) => {
                    tracing::info!("stopping");
                    notify(NotifyState::Stopping);
                    self.stop_by = Some(Instant::now() + STOP_TIMEOUT + handover_timeout);
                    mail.send_to_all(|| Letter::Stop);
                }
                Ok(Report::Halted { is_removed }) if !is_removed || running > 1 => running -= 1,
                Ok(Report::Halted { .. } | Report::Removed) => {
                    tracing::warn!("this member has been removed from its cluster; its data directory can be deleted");
                    break;
                }
                Ok(Report::Failed(error)) => return Err(error),
                Err(_) => {}
            }
            self.make_round()?;
        }
        std::thread::sleep(LINGER);
        tracing::info!("stopped");
        Ok(())
    }

    fn forward_signals(&self) -> anyhow::Result<()> {
        let (mut signals, mail) = (Signals::new([SIGTERM, SIGINT])?, self.fleet.mail.clone());
        let forward = move || signals.forever().for_each(|_| mail.report(Report::Signal));
        std::thread::Builder::new().name("signals".into()).spawn(forward)?;
        Ok(())
    }

    fn make_round(&mut self) -> anyhow::Result<()> {
        let (now, node) = (Instant::now(), self.fleet.shared.node());
        ensure!(self.stop_by.is_none_or(|deadline| now < deadline), "the node did not stop in time");
        self.allocator.review();
        let is_serving = node.present().is_some();
        if self.ready_by.take_if(|deadline| is_serving || now > *deadline).is_some() {
            notify(NotifyState::Ready);
        }
        if is_serving && !std::mem::replace(&mut self.has_served, true) {
            // Scripts that wait for etcd look for these words.
            tracing::info!("ready to serve client requests");
        }
        if let (Some(last), None) = (std::mem::replace(&mut self.primary, node.primary()), self.primary) {
            tracing::warn!(%last, "there is no primary");
        }
        if now - self.certificates_read >= TLS_REFRESH_INTERVAL {
            self.certificates_read = now;
            self.fleet.families.note_active_peers();
            node.note_stores_set_aside(set_aside::count(&self.fleet.store));
            self.log_catch_ups();
            for tls in &self.certificates {
                tls.refresh();
                tls.expiries().iter().for_each(|(file, end)| self.fleet.families.set_certificate_expiry(file, *end));
            }
        }
        if self.has_watchdog {
            let turns: Vec<_> = self.fleet.doorbells.iter().map(Doorbell::answers).collect();
            if turns.iter().zip(&self.turns).all(|(now, before)| now > before) {
                notify(NotifyState::Watchdog);
                self.turns = turns;
            }
        }
        Ok(())
    }

    /// One line for each tenth of the data.
    fn log_catch_ups(&mut self) {
        let mut catch_ups = self.fleet.shared.node().catch_ups();
        for catch_up in &mut catch_ups {
            catch_up.percent -= catch_up.percent % 10;
            if !self.catch_ups_logged.contains(catch_up) {
                tracing::info!(member = %catch_up.member, percent = catch_up.percent, "a member is catching up");
            }
        }
        self.catch_ups_logged = catch_ups;
    }
}

/// Does nothing unless systemd listens.
pub(super) fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "can't notify systemd");
    }
}
