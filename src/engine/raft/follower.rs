//! Taking a leader's entries, heartbeats and snapshots.

use super::message::{Attempt, Body};
use super::{Raft, RoundId, State};
use crate::api::MemberId;
use crate::engine::types::{Configuration, Entry, EntryId, LogIndex};

impl Raft {
    /// A leader says that this entry is committed. It is remembered if the entry hasn't arrived yet.
    pub fn learn_commit(&mut self, id: EntryId) {
        self.check_committed(id);
        self.log.learn_commit(id);
    }

    /// True once a leader has committed an entry where this log had committed another. Only disks that lost what they
    /// had made durable can bring that about.
    pub fn is_contradicted(&self) -> bool {
        self.is_contradicted
    }

    fn check_committed(&mut self, id: EntryId) {
        let differs = self.log.id_at(id.index).map_or(id.term > self.log.committed().term, |own| own != id);
        self.is_contradicted |= id.index <= self.commit() && differs;
    }

    /// A durable checkpoint of committed state up to `base` has arrived. A log that holds `base` is kept, since its
    /// later entries may have been acknowledged; any other is dropped.
    pub fn restore(&mut self, base: EntryId, configuration: Configuration) {
        if base.term > self.term() {
            self.enter_term(base.term);
        }
        if self.log.holds(base) {
            self.log.commit_through(base.index);
            self.log.mark_durable(base.index);
            self.log.compact(base.index);
        } else if base.index > self.log.base().index {
            self.writes.disown_after(base.index);
            self.log.reset(base, configuration);
            // Votes and leadership were won with the log that has just gone.
            self.state = State::following(self.leader().filter(|&leader| leader != self.config.id));
        }
        self.accept(self.log.committed());
    }

    /// Takes `from` as the leader of this term. Only a peer with a rolled-back disk can claim a term that this node
    /// leads, and it is ignored.
    fn follow(&mut self, from: MemberId) -> bool {
        match self.state {
            State::Leader(_) => return false,
            State::Follower { leader, .. } if leader == Some(from) => {}
            _ => self.state = State::following(Some(from)),
        }
        true
    }

    pub(super) fn handle_heartbeat(&mut self, from: MemberId, commit: EntryId, round: RoundId) {
        if self.follow(from) {
            self.learn_commit(commit);
            // This says only that no later term has been promised anything, and promises are durable before they leave.
            self.send(from, Body::HeartbeatReply { last: self.last().index, round });
        }
    }

    /// An append that contradicts a committed entry is dropped: its sender has been deposed and doesn't know it yet.
    pub(super) fn handle_append(
        &mut self,
        from: MemberId,
        previous: EntryId,
        entries: Vec<Entry>,
        commit: LogIndex,
        attempt: Attempt,
    ) {
        if !self.follow(from) {
            return;
        }
        let base = self.log.base();
        let last = entries.last().map_or(previous, |entry| entry.id);
        if last.index < base.index {
            return self.accept(base);
        }
        let anchor = match base.index.0.checked_sub(previous.index.0 + 1) {
            Some(place_of_base) => entries[place_of_base as usize].id,
            None => previous,
        };
        let mut ids = std::iter::once(previous).chain(entries.iter().map(|entry| entry.id));
        let claimed = ids.rfind(|id| id.index <= commit.min(self.commit()));
        claimed.into_iter().for_each(|id| self.check_committed(id));
        if !self.log.holds(anchor) {
            if anchor.index > self.commit() {
                let hint = self.log.last_compatible_with(anchor).unwrap_or(base);
                self.send(from, Body::Rejected { hint, attempt });
            }
            return;
        }
        for entry in entries {
            if entry.id.index <= base.index || self.log.holds(entry.id) {
                continue;
            }
            if entry.id.index <= self.commit() {
                return;
            }
            if entry.id.index <= self.last().index {
                self.log.truncate_after(entry.id.index.previous());
                self.writes.disown_after(entry.id.index.previous());
            }
            self.log.push(entry);
        }
        self.log.commit_through(commit.min(last.index));
        self.log.learn_commit(self.log.committed());
        self.accept(last);
    }

    fn accept(&mut self, last: EntryId) {
        if let State::Follower { accepted, .. } = &mut self.state {
            *accepted = Some(last).max(*accepted);
        }
    }

    pub(super) fn acknowledge(&mut self) {
        if let State::Follower { leader: Some(leader), accepted } = &mut self.state
            && let Some(last) = accepted.take()
        {
            let leader = *leader;
            if last.index <= self.durable() {
                self.send(leader, Body::Accepted { last });
            } else {
                self.send_when_durable(leader, Body::Accepted { last });
            }
        }
    }
}
