//! The writes in flight, and the messages that wait for them.
//!
//! Both are keyed by [`WriteId`], not by index: a new leader can replace an entry that is still being written.

use std::collections::VecDeque;
use std::mem::discriminant;

use super::log::Log;
use super::{Action, Message};
use crate::api::MemberId;
use crate::engine::types::{HardState, LogIndex, LogWrite, WriteId};

#[derive(Debug)]
struct Held {
    write: WriteId,
    to: MemberId,
    message: Message,
}

#[derive(Debug)]
pub(super) struct Writes {
    issued: WriteId,
    durable: WriteId,
    hard_state_issued: HardState,
    /// Each write in flight, with how much of the present log is durable once it completes.
    in_flight: VecDeque<(WriteId, LogIndex)>,
    /// In order of write.
    held: VecDeque<Held>,
}

impl Writes {
    pub fn new(hard_state: HardState) -> Self {
        Self {
            issued: WriteId(0),
            durable: WriteId(0),
            hard_state_issued: hard_state,
            in_flight: VecDeque::new(),
            held: VecDeque::new(),
        }
    }

    /// The write, issued already or at the next poll, after which this state and log are durable.
    pub fn covering(&self, hard_state: HardState, log: &Log) -> WriteId {
        WriteId(self.issued.0 + u64::from(hard_state != self.hard_state_issued || log.has_unwritten()))
    }

    pub fn issue(&mut self, hard_state: HardState, log: &mut Log) -> Option<LogWrite> {
        let id = self.covering(hard_state, log);
        if id == self.issued {
            return None;
        }
        self.issued = id;
        self.hard_state_issued = hard_state;
        self.in_flight.push_back((id, log.last().index));
        let (reset, entries) = log.take_unwritten();
        Some(LogWrite { id, hard_state, reset, entries, commit: log.commit() })
    }

    /// Returns how far the log is durable, if that is news.
    pub fn complete(&mut self, write: WriteId) -> Option<LogIndex> {
        assert!(write <= self.issued, "the log reported a write that was never issued");
        self.durable = self.durable.max(write);
        let completed = self.in_flight.partition_point(|&(id, _)| id <= write);
        self.in_flight.drain(..completed).next_back().map(|(_, index)| index)
    }

    pub fn is_durable(&self, write: WriteId) -> bool {
        write <= self.durable
    }

    /// The entries after `kept` are being replaced, so no write now in flight makes their successors durable.
    pub fn disown_after(&mut self, kept: LogIndex) {
        self.in_flight.iter_mut().for_each(|(_, index)| *index = kept.min(*index));
    }

    /// Keeps one message of a kind per peer and write, so that repeated requests to a stalled disk cost no memory.
    pub fn hold(&mut self, write: WriteId, to: MemberId, message: Message) {
        let mut same_write = self.held.iter_mut().rev().take_while(|held| held.write == write);
        match same_write.find(|held| held.to == to && discriminant(&held.message.body) == discriminant(&message.body)) {
            Some(held) => held.message = message,
            None => self.held.push_back(Held { write, to, message }),
        }
    }

    pub fn drop_held(&mut self) {
        self.held.clear();
    }

    pub fn release(&mut self, out: &mut Vec<Action>) {
        while let Some(Held { to, message, .. }) = self.held.pop_front_if(|held| held.write <= self.durable) {
            out.push(Action::Send { to, message });
        }
    }
}
