//! Makes reads linearizable. A reader waits for a frontier that a quorum confirmed after the reader arrived: on the
//! primary by a round in this core's first group, elsewhere by asking the primary. One round serves every reader.

use std::collections::VecDeque;
use std::time::Duration;

use super::open_call::{Next, OpenCall, Released};
use crate::api::{Error, MemberId, Outcome, Term};
use crate::engine::node::Shard;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::{Note, Sender};
use crate::engine::types::{Moment, Position, Seq};

/// A follower has no more questions outstanding than this, unless one seems lost.
const ASKS_MAX: usize = 2;

pub(super) enum Reader {
    Call(OpenCall),
    /// Evaluated in this epoch, and already below its frontier.
    Observation(OpenCall, Box<Outcome>),
    /// A follower's question.
    Peer {
        member: MemberId,
        sender: Sender,
        number: u64,
    },
    /// The node serves nothing until it has a confirmed frontier.
    StartUp,
}

pub(super) struct Barrier {
    sender: Sender,
    /// A question that has had no answer for this long seems lost.
    patience: Duration,
    /// Arrived since the last round began.
    fresh: Vec<Reader>,
    /// By round on the primary, by question on a follower. An answer to one covers those before it.
    asked: VecDeque<(u64, Vec<Reader>)>,
    /// Never reused in this life of the process.
    last_question: u64,
    last_asked: Moment,
    /// On a follower: waiting for it to expose the frontier.
    confirmed: VecDeque<(Position, Vec<Reader>)>,
}

impl Barrier {
    pub fn new(sender: Sender, patience: Duration) -> Self {
        let (fresh, asked, confirmed) = Default::default();
        Self { sender, patience, fresh, asked, confirmed, last_question: 0, last_asked: Moment::default() }
    }

    pub fn wait(&mut self, reader: Reader) {
        self.fresh.push(reader);
    }

    pub fn confirm_for_start_up(&mut self) {
        if self.fresh.is_empty() && self.asked.is_empty() && self.confirmed.is_empty() {
            self.wait(Reader::StartUp);
        }
    }

    /// On the primary.
    pub fn ask_quorum(&mut self, group: &mut Shard, term: Term) {
        if !self.fresh.is_empty()
            && let Some(round) = group.request_confirmation(term)
        {
            self.note_asked(round.0);
        }
    }

    /// On the primary, whose exposed frontier is always the newest.
    pub fn take_confirmed(&mut self, group: &Shard, term: Term) -> Option<Vec<Reader>> {
        self.take_asked_through(group.confirmed_round(term)?.0)
    }

    /// On a follower.
    pub fn ask_primary(&mut self, now: Moment, primary: MemberId, out: &mut Outbox) {
        let seems_lost = !self.asked.is_empty() && now - self.last_asked >= self.patience;
        if seems_lost || (!self.fresh.is_empty() && self.asked.len() < ASKS_MAX) {
            self.last_question += 1;
            self.last_asked = now;
            self.note_asked(self.last_question);
            out.send(primary, Note::AskFrontier { sender: self.sender, number: self.last_question });
        }
    }

    /// On a follower.
    pub fn handle_answer(&mut self, number: u64, frontier: Position) {
        if number <= self.last_question {
            while let Some(readers) = self.take_asked_through(number) {
                self.confirmed.push_back((frontier, readers));
            }
        }
    }

    /// The frontier that a follower must expose before any more readers can go.
    pub fn awaited_seq(&self) -> Option<Seq> {
        self.confirmed.front().map(|(frontier, _)| frontier.seq)
    }

    pub fn has_reached(&self, exposed: Position) -> bool {
        self.confirmed.front().is_some_and(|(frontier, _)| *frontier <= exposed)
    }

    pub fn take_reached(&mut self, exposed: Position) -> Option<Vec<Reader>> {
        self.has_reached(exposed).then(|| self.confirmed.pop_front())?.map(|(_, readers)| readers)
    }

    /// The primary has changed, so no outstanding round or question counts.
    pub fn restart(&mut self) -> Released {
        let asked = std::mem::take(&mut self.asked).into_iter().flat_map(|(_, readers)| readers);
        let mut released = Released::new();
        for reader in asked.chain(std::mem::take(&mut self.fresh)) {
            match reader {
                Reader::Call(_) => self.wait(reader),
                Reader::Observation(pending, _) => released.push((pending, Next::Park)),
                Reader::Peer { .. } | Reader::StartUp => {}
            }
        }
        released
    }

    /// Refuses the readers whose deadline is at or before `moment`.
    pub fn refuse_late(&mut self, moment: Moment, error: Error) -> Released {
        let Self { fresh, asked, confirmed, .. } = self;
        let lists =
            asked.iter_mut().map(|(_, readers)| readers).chain(confirmed.iter_mut().map(|(_, readers)| readers));
        let is_late = |reader: &mut Reader| match reader {
            Reader::Call(pending) | Reader::Observation(pending, _) => pending.deadline <= moment,
            Reader::Peer { .. } | Reader::StartUp => false,
        };
        let late = lists.chain([fresh]).flat_map(|readers| readers.extract_if(.., is_late));
        let released = late.filter_map(Reader::into_call).map(|pending| (pending, Next::Refuse(error))).collect();
        asked.retain(|(_, readers)| !readers.is_empty());
        confirmed.retain(|(_, readers)| !readers.is_empty());
        released
    }

    fn note_asked(&mut self, number: u64) {
        let room = Vec::with_capacity(self.fresh.len());
        self.asked.push_back((number, std::mem::replace(&mut self.fresh, room)));
    }

    fn take_asked_through(&mut self, last: u64) -> Option<Vec<Reader>> {
        self.asked.pop_front_if(|(asked, _)| *asked <= last).map(|(_, readers)| readers)
    }
}

impl Reader {
    fn into_call(self) -> Option<OpenCall> {
        match self {
            Self::Call(pending) | Self::Observation(pending, _) => Some(pending),
            Self::Peer { .. } | Self::StartUp => None,
        }
    }
}
