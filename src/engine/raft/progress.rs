//! What a leader knows of one follower, and what it sends it next.
//!
//! Data is never resent on a timer. When acknowledgements stop, the leader sends a probe behind the appends in flight:
//! if they were only slow it is accepted, and if one was lost it is rejected with the place to resume from.

use std::collections::VecDeque;

use super::log::Log;
use super::message::{Attempt, Body};
use super::{Action, Config, Message, RoundId};
use crate::api::{MemberId, Term};
use crate::engine::types::{Entry, EntryId, LogIndex, Moment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    /// Where the logs part is unknown, so only probes are sent.
    Probe,
    /// Entries are streamed, up to the in-flight window.
    Replicate,
    /// The log no longer holds what the follower lacks.
    Snapshot { is_requested: bool },
}

/// What a group has asked of the link to one follower.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub in_flight_bytes: usize,
    /// Acknowledged since the last report.
    pub delivered_bytes: usize,
}

#[derive(Debug)]
pub(super) struct Progress {
    pub id: MemberId,
    /// The follower's log is durable and equal to the leader's up to here.
    pub matched: LogIndex,
    /// The newest round that the follower has answered.
    pub round: RoundId,
    pub heard_at: Option<Moment>,
    /// A connection to it has closed since it was last heard.
    pub is_cut_off: bool,
    pub tracked_since: Moment,
    flow: Flow,
    /// The entry that the next append follows.
    sent: LogIndex,
    attempt: Attempt,
    /// What had been acknowledged before any message of this attempt was sent.
    matched_before_attempt: LogIndex,
    /// The last index and the size of each unacknowledged append.
    in_flight: VecDeque<(LogIndex, usize)>,
    in_flight_bytes: usize,
    delivered_bytes: usize,
    /// This group's part of what may be in flight on the link.
    share_bytes: usize,
    is_probe_due: bool,
    /// When `matched` last rose.
    advanced_at: Option<Moment>,
}

impl Progress {
    /// Supposes that the follower holds everything up to `sent`, which saves a round trip when it does.
    pub fn new(id: MemberId, sent: LogIndex, now: Moment) -> Self {
        Self {
            id,
            matched: LogIndex(0),
            round: RoundId(0),
            heard_at: None,
            is_cut_off: false,
            tracked_since: now,
            flow: Flow::Replicate,
            sent,
            attempt: Attempt(0),
            matched_before_attempt: LogIndex(0),
            in_flight: VecDeque::new(),
            in_flight_bytes: 0,
            delivered_bytes: 0,
            share_bytes: usize::MAX,
            is_probe_due: false,
            advanced_at: None,
        }
    }

    fn restart(&mut self, flow: Flow, sent: LogIndex) {
        self.flow = flow;
        self.sent = sent;
        self.attempt.0 += 1;
        self.matched_before_attempt = self.matched;
        self.in_flight.clear();
        self.in_flight_bytes = 0;
        self.is_probe_due = true;
    }

    /// False if the follower needs no heartbeat now: it has been acknowledging and has more to, which says as much and
    /// leaves more of a narrow link to the data.
    pub fn handle_heartbeat_due(&mut self, now: Moment, round: RoundId, config: &Config) -> bool {
        let is_awaited = self.matched < self.sent;
        let is_advancing =
            self.flow == Flow::Replicate && self.advanced_at.is_some_and(|at| now - at < config.quorum_timeout / 4);
        self.is_probe_due |= is_awaited && !is_advancing || self.flow == Flow::Probe;
        !(is_awaited && is_advancing) || self.round < round
    }

    pub fn handle_heartbeat_reply(&mut self, last: LogIndex, round: RoundId) {
        self.round = self.round.max(round);
        // Either the reply is old or the follower's disk was rolled back, and a probe tells which.
        self.is_probe_due |= last < self.matched;
    }

    pub fn handle_accepted(&mut self, now: Moment, last: LogIndex) {
        if last > self.matched {
            (self.matched, self.advanced_at) = (last, Some(now));
        }
        while let Some((_, bytes)) = self.in_flight.pop_front_if(|(index, _)| *index <= last) {
            self.in_flight_bytes -= bytes;
            self.delivered_bytes += bytes;
        }
        if self.flow == Flow::Probe && last >= self.sent {
            self.flow = Flow::Replicate;
        }
        self.sent = self.sent.max(last);
    }

    pub fn handle_rejected(&mut self, hint: EntryId, attempt: Attempt, log: &Log, out: &mut Vec<Action>) {
        if attempt != self.attempt {
            return;
        }
        if hint.index < self.matched {
            if self.flow == Flow::Replicate {
                // Most likely an acknowledgement overtook this rejection.
                return self.restart(Flow::Probe, self.matched);
            }
            if hint.index < self.matched_before_attempt {
                out.push(Action::RolledBack { follower: self.id });
            }
            self.matched = LogIndex(0);
        }
        match log.last_compatible_with(hint) {
            Some(shared) if shared == hint => self.restart(Flow::Replicate, shared.index),
            Some(guess) => self.restart(Flow::Probe, guess.index),
            None => self.restart(Flow::Snapshot { is_requested: false }, self.matched),
        }
    }

    pub fn pace(&mut self, share_of: impl FnOnce(MemberId, Usage) -> usize) {
        let delivered_bytes = std::mem::take(&mut self.delivered_bytes);
        self.share_bytes = share_of(self.id, Usage { in_flight_bytes: self.in_flight_bytes, delivered_bytes }).max(1);
    }

    pub fn stop_streaming(&mut self) {
        if self.flow == Flow::Replicate {
            self.restart(Flow::Probe, self.sent);
        }
    }

    pub fn handle_snapshot_ended(&mut self) {
        if self.flow == (Flow::Snapshot { is_requested: true }) {
            self.restart(Flow::Probe, self.sent);
        }
    }

    /// Sends what is due and what the window has room for.
    pub fn poll(&mut self, term: Term, log: &Log, config: &Config, out: &mut Vec<Action>) {
        if let Flow::Snapshot { is_requested } = &mut self.flow {
            if !std::mem::replace(is_requested, true) {
                out.push(Action::NeedsSnapshot { to: self.id });
            }
            return;
        }
        if self.sent < log.base().index {
            // Only a rejection starts a snapshot, so none is made for a follower that is down. A probe in flight keeps
            // its attempt, or steady compaction would outdate every answer.
            self.stop_streaming();
            self.sent = log.base().index;
        }
        while self.flow == Flow::Replicate
            && self.sent < log.last().index
            && self.in_flight.len() < config.in_flight_appends_max
            && self.in_flight_bytes < config.in_flight_bytes_max.min(self.share_bytes)
        {
            let (entries, bytes) = next_batch(log, self.sent, config.append_bytes_max.min(self.share_bytes));
            let last = LogIndex(self.sent.0 + entries.len() as u64);
            self.send_append(term, log, entries, out);
            self.sent = last;
            self.in_flight.push_back((last, bytes));
            self.in_flight_bytes += bytes;
        }
        if self.is_probe_due {
            self.send_append(term, log, Vec::new(), out);
        }
    }

    fn send_append(&mut self, term: Term, log: &Log, entries: Vec<Entry>, out: &mut Vec<Action>) {
        let previous = log.id_at(self.sent).expect("what was sent is within the log");
        let body = Body::Append { previous, commit: log.commit(), attempt: self.attempt };
        out.push(Action::Send { to: self.id, message: Message { term, body, entries } });
        self.is_probe_due = false;
    }
}

fn next_batch(log: &Log, after: LogIndex, bytes_max: usize) -> (Vec<Entry>, usize) {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    for entry in log.after(after) {
        if !entries.is_empty() && bytes + entry.size_bytes() > bytes_max {
            break;
        }
        bytes += entry.size_bytes();
        entries.push(entry.clone());
    }
    (entries, bytes)
}
