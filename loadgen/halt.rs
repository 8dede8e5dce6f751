//! What ends a run before its time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::bail;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::clock::{now_ns, until};

/// How often whatever waits looks for a halt.
const HALT_CHECK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Halt {
    interrupted: Arc<AtomicBool>,
    /// A reason that fails the run, as an interrupt does not.
    failure: OnceLock<String>,
}

impl Halt {
    pub fn on_signals() -> std::io::Result<Self> {
        let halt = Self::default();
        for signal in [SIGINT, SIGTERM] {
            // A second signal finds the flag set, and ends the process.
            flag::register_conditional_default(signal, Arc::clone(&halt.interrupted))?;
            flag::register(signal, Arc::clone(&halt.interrupted))?;
        }
        Ok(halt)
    }

    pub fn fail(&self, reason: String) {
        self.failure.get_or_init(|| reason);
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn is_due(&self) -> bool {
        self.interrupted.load(Relaxed) || self.failure().is_some()
    }

    /// Returns early on a halt. Calls `tick` at each look.
    pub async fn wait_until(&self, moment_ns: u64, tick: impl Fn()) {
        while now_ns() < moment_ns && !self.is_due() {
            tokio::time::sleep(until(moment_ns).min(HALT_CHECK_INTERVAL)).await;
            tick();
        }
    }

    /// For work that has nothing to report unless it ends.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.is_due() {
            bail!("{}", self.failure().unwrap_or("interrupted"));
        }
        Ok(())
    }
}
