//! How a core stops: it finishes its calls, waits for the other cores to finish theirs, and closes its logs.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

use super::Core;
use crate::api::Error;
use crate::engine::node::{Halt, Output, Shard};
use crate::engine::types::Moment;

/// How long a former primary stays for followers that have yet to hear of its successor, or to read its answers.
const HEARTBEATS_FOR_LATE_FOLLOWERS: u32 = 8;

#[derive(Default)]
pub(super) enum Drain {
    #[default]
    Serving,
    Finishing {
        since: Moment,
    },
    /// Its shards still carry the writes of other cores.
    Finished,
    Closing,
    Halted,
}

impl Drain {
    pub fn is_past_serving(&self) -> bool {
        matches!(self, Self::Closing | Self::Halted)
    }
}

impl Core {
    pub(super) fn poll_draining(&mut self) {
        match self.drain {
            Drain::Serving if self.seen.standing.draining.is_some() => {
                self.drain = Drain::Finishing { since: self.now }
            }
            Drain::Finishing { since } if self.has_finished(self.now - since) => {
                self.abandon_calls();
                self.node.drained_cores.fetch_add(1, AcqRel);
                self.out.wake_all();
                self.drain = Drain::Finished;
            }
            Drain::Finished if self.node.drained_cores.load(Acquire) == self.node.cores.len() => {
                self.abandon_calls();
                self.shards.iter_mut().for_each(Shard::stop);
                self.out.wake(self.index);
                self.drain = Drain::Closing;
            }
            _ => {}
        }
    }

    fn has_finished(&self, waited: Duration) -> bool {
        let settings = &self.node.settings;
        // Peers' last forwards must still be told "not evaluated", which a closed connection can't say.
        let may_be_sent_calls = self.node.first_term_led.load(Acquire) != 0
            && self.now - self.seen.primary_changed < settings.heartbeat * HEARTBEATS_FOR_LATE_FOLLOWERS;
        let has_lingered = self.seen.peers.is_empty() || (waited >= settings.heartbeat && !may_be_sent_calls);
        (self.open_calls == 0 && has_lingered) || waited >= settings.election_timeout * 2
    }

    fn abandon_calls(&mut self) {
        self.forwarder.doubt(self.now, |_| true);
        self.release(|core| core.forwarder.give_up(core.now));
        self.release_forwarded(self.seen.exposed);
        self.end_roll_calls();
        self.abandon_acks();
        self.jobs.abandon();
        self.conclude_jobs();
        self.release(|core| core.barrier.refuse_late(Moment::NEVER, Error::Stopped));
        self.release(|core| core.waiting_reads.refuse_late(Moment::NEVER, Error::Stopped));
        self.retry_parked();
        self.answering.send(self.seen.standing.epoch.as_deref(), &mut self.out);
    }

    pub(super) fn poll_closing(&mut self) -> bool {
        self.node.cores[self.index].mail.lock().clear();
        if matches!(self.drain, Drain::Closing) {
            let open = self.shards.iter_mut().map(|shard| shard.poll_stopping(self.timers.group_time, &mut self.out));
            if open.filter(|is_closed| !is_closed).count() == 0 {
                self.halt(self.seen.standing.draining.clone().expect("a core closes only when the node drains"));
            }
        }
        false
    }

    pub(super) fn halt(&mut self, halt: Halt) {
        if !matches!(std::mem::replace(&mut self.drain, Drain::Halted), Drain::Halted) {
            self.seen.standing.draining = Some(halt.clone());
            self.out.outputs.push(Output::Halt(halt));
        }
    }
}
