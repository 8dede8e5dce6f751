//! Makes reads linearizable. A reader waits for a frontier that a quorum confirmed after the reader arrived: on the
//! primary by a round in this core's first group, elsewhere by asking the primary. One round serves every reader.

use std::collections::VecDeque;

use super::Core;
use super::calls::OpenCall;
use crate::api::{Error, MemberId, Outcome};
use crate::engine::node::message::{Note, Sender};
use crate::engine::order::Notice;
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

#[derive(Default)]
pub(super) struct Barrier {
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
    pub fn wait(&mut self, reader: Reader) {
        self.fresh.push(reader);
    }

    pub fn confirm_for_start_up(&mut self) {
        if self.fresh.is_empty() && self.asked.is_empty() && self.confirmed.is_empty() {
            self.wait(Reader::StartUp);
        }
    }

    pub fn awaited_seq(&self) -> Option<Seq> {
        self.confirmed.front().map(|(frontier, _)| frontier.seq)
    }

    fn take_asked_through(&mut self, number: u64) -> Option<Vec<Reader>> {
        self.asked.pop_front_if(|(asked, _)| *asked <= number).map(|(_, readers)| readers)
    }

    fn take_fresh(&mut self) -> Vec<Reader> {
        let capacity = self.fresh.len();
        std::mem::replace(&mut self.fresh, Vec::with_capacity(capacity))
    }
}

impl Core {
    pub(super) fn ask_for_confirmation(&mut self) {
        let Some(primary) = self.seen.standing.primary else { return };
        let barrier = &mut self.barrier;
        if self.seen.standing.epoch.is_some() {
            if !barrier.fresh.is_empty()
                && let Some(round) = self.shards[0].request_confirmation(primary.term)
            {
                let readers = barrier.take_fresh();
                barrier.asked.push_back((round.0, readers));
            }
            return;
        }
        let seems_lost = !barrier.asked.is_empty() && self.now - barrier.last_asked >= self.node.settings.heartbeat * 2;
        if seems_lost || (!barrier.fresh.is_empty() && barrier.asked.len() < ASKS_MAX) {
            barrier.last_question += 1;
            barrier.last_asked = self.now;
            let readers = barrier.take_fresh();
            barrier.asked.push_back((barrier.last_question, readers));
            self.out.send(primary.member, Note::AskFrontier { sender: self.sender, number: barrier.last_question });
        }
    }

    /// On the primary, whose exposed frontier is always the newest.
    pub(super) fn release_confirmed(&mut self) {
        let Some(epoch) = &self.seen.standing.epoch else { return };
        let Some(round) = self.shards[0].confirmed_round(epoch.term) else { return };
        while let Some(readers) = self.barrier.take_asked_through(round.0) {
            self.serve_readers(readers);
        }
    }

    pub(super) fn handle_confirmed_frontier(&mut self, number: u64, notice: Notice) {
        let frontier = notice.frontier;
        self.node.take_notice(notice, &mut self.out);
        // On the primary the numbers are rounds, which no peer's answer may release.
        if self.seen.standing.epoch.is_none() && number <= self.barrier.last_question {
            while let Some(readers) = self.barrier.take_asked_through(number) {
                self.barrier.confirmed.push_back((frontier, readers));
            }
        }
    }

    pub(super) fn release_exposed_readers(&mut self, exposed: Position) {
        while self.barrier.confirmed.front().is_some_and(|(frontier, _)| *frontier <= exposed) {
            self.node.mark_confirmed(&mut self.out);
            // A snapshot has put one shard ahead of the others.
            let Some((_, readers)) = self.barrier.confirmed.pop_front_if(|_| self.node.served().is_some()) else {
                break;
            };
            self.serve_readers(readers);
        }
    }

    fn serve_readers(&mut self, readers: Vec<Reader>) {
        self.node.mark_confirmed(&mut self.out);
        for reader in readers {
            match reader {
                Reader::Call(pending) => self.read_confirmed(pending),
                Reader::Observation(pending, outcome) => self.conclude_observation(pending, *outcome),
                Reader::Peer { member, sender, number } => {
                    let notice = self
                        .node
                        .covering_notice(self.seen.standing.epoch.as_ref().expect("only the primary is asked"));
                    self.out.send(member, Note::ConfirmedFrontier { sender, number, notice });
                }
                Reader::StartUp => {}
            }
        }
    }

    /// The primary has changed, so no outstanding round or question counts.
    pub(super) fn restart_barrier(&mut self) {
        let asked = std::mem::take(&mut self.barrier.asked).into_iter().flat_map(|(_, readers)| readers);
        for reader in asked.chain(std::mem::take(&mut self.barrier.fresh)) {
            match reader {
                Reader::Call(_) => self.barrier.wait(reader),
                Reader::Observation(pending, _) => self.park(pending),
                Reader::Peer { .. } | Reader::StartUp => {}
            }
        }
    }

    pub(super) fn time_out_readers(&mut self) {
        let error = if self.seen.standing.primary.is_some() { Error::TimedOut } else { Error::NoPrimary };
        self.fail_readers(self.now, error);
    }

    /// Fails the readers whose deadline is at or before `moment`.
    pub(super) fn fail_readers(&mut self, moment: Moment, error: Error) {
        let Barrier { fresh, asked, confirmed, .. } = &mut self.barrier;
        let lists =
            asked.iter_mut().map(|(_, readers)| readers).chain(confirmed.iter_mut().map(|(_, readers)| readers));
        let mut late = Vec::new();
        for readers in lists.chain([fresh]) {
            readers.retain(|reader| match reader {
                Reader::Call(pending) | Reader::Observation(pending, _) if pending.deadline <= moment => {
                    late.push(pending.origin);
                    false
                }
                _ => true,
            });
        }
        asked.retain(|(_, readers)| !readers.is_empty());
        confirmed.retain(|(_, readers)| !readers.is_empty());
        late.into_iter().for_each(|origin| self.respond(origin, Err(error)));
    }
}
