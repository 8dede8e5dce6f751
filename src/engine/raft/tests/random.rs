//! Random faults, then a healed group that must agree and commit.

use bytes::Bytes;
use fastrand::Rng;

use super::group::{Group, configuration, id};
use crate::api::Term;
use crate::engine::raft::{Action, Role, RoundId};
use crate::engine::types::LogIndex;

const SIZE: usize = 5;

/// A confirmation asked for when `newest_term` was the latest term to have had a leader.
struct Asked {
    place: usize,
    term: Term,
    round: RoundId,
    newest_term: Term,
}

struct Run {
    group: Group,
    rng: Rng,
    asked: Vec<Asked>,
    snapshots: usize,
}

impl Run {
    fn step(&mut self) {
        let (group, rng) = (&mut self.group, &mut self.rng);
        let (place, other, now) = (rng.usize(..SIZE), rng.usize(..SIZE), group.now);
        match rng.u32(..400) {
            0 => group.restart(place),
            1 => group.members[place].is_isolated = rng.u8(..3) == 0,
            2..=3 => group.raft(place).pre_campaign(),
            4 => {
                let term = Term(group.raft(place).term().0 + rng.u64(..2));
                group.raft(place).campaign(now, term);
            }
            5 => group.raft(place).handle_unreachable(id(other)),
            6..=11 => self.change_configuration(place, other),
            12..=15 => {
                group.check(place);
                let through = LogIndex(rng.u64(..=group.raft(place).commit().0));
                group.raft(place).compact(through);
            }
            16..=19 => {
                let committed = group.raft(other).log.committed();
                group.raft(place).learn_commit(committed);
            }
            20..=24 => group.tick(),
            25..=39 => self.ask(place),
            40..=69 => drop(group.raft(place).propose(Bytes::from(rng.u64(..).to_string()))),
            70..=159 => drop(group.sync_one(place)),
            160..=259 => self.poll(place),
            _ if group.network.is_empty() => {}
            _ => {
                let at = if rng.u8(..8) == 0 { rng.usize(..group.network.len()) } else { 0 };
                let packet = group.network.remove(at).expect("it is in range");
                match rng.u8(..30) {
                    0 => {}
                    1 => group.network.extend([packet.clone(), packet]),
                    _ => group.deliver(packet),
                }
            }
        }
    }

    fn change_configuration(&mut self, leader: usize, subject: usize) {
        let mut next = self.group.raft(leader).configuration().clone();
        next.voters.retain(|&voter| voter != id(subject));
        next.learners.retain(|&learner| learner != id(subject));
        match self.rng.u8(..4) {
            0 => {}
            1 => next.learners.push(id(subject)),
            _ => next.voters.push(id(subject)),
        }
        next.voters.sort();
        next.learners.sort();
        if !next.voters.is_empty() {
            self.group.raft(leader).propose_configuration(next);
        }
    }

    fn ask(&mut self, place: usize) {
        let newest_term = self.group.committed.last().map_or(Term(0), |entry| entry.id.term);
        let raft = self.group.raft(place);
        if let Some(round) = raft.request_confirmation() {
            self.asked.push(Asked { place, term: raft.term(), round, newest_term });
        }
    }

    fn poll(&mut self, place: usize) {
        self.group.poll(place);
        let (now, term) = (self.group.now, self.group.raft(place).term());
        for event in std::mem::take(&mut self.group.members[place].events) {
            match event {
                Action::PreVoteWon => self.group.raft(place).campaign(now, term.next()),
                Action::NeedsSnapshot { to } => {
                    self.snapshots += 1;
                    self.group.install_snapshot(place, to.0 as usize - 1);
                    self.group.raft(place).snapshot_ended(to);
                }
                Action::Confirmed(round) => {
                    let is_covered =
                        |asked: &mut Asked| (asked.place, asked.term) == (place, term) && asked.round <= round;
                    for asked in self.asked.extract_if(.., is_covered) {
                        assert!(asked.newest_term <= term, "a deposed leader was confirmed");
                    }
                }
                _ => {}
            }
        }
    }

    fn heal(&mut self) {
        self.group.members.iter_mut().for_each(|member| member.is_isolated = false);
        self.asked.clear();
        for turn in 0..40 {
            for _ in 0..12 {
                self.group.beat(1);
                (0..SIZE).for_each(|place| self.poll(place));
            }
            let Some(leader) = (0..SIZE).find(|&place| self.group.raft(place).role() == Role::Leader) else {
                self.group.raft(turn % SIZE).pre_campaign();
                continue;
            };
            let last = self.group.propose(leader, "healed");
            self.group.beat(2);
            let members = self.group.raft(leader).configuration().clone();
            let mut members = members.voters.iter().chain(&members.learners);
            if members.all(|member| self.group.raft(member.0 as usize - 1).commit() == last.index) {
                return;
            }
        }
        panic!("a healed group made no progress");
    }
}

#[test]
fn random_faults_never_break_safety_and_a_healed_group_commits() {
    let (mut committed, mut snapshots) = (0, 0);
    for seed in 0..200 {
        println!("seed {seed}");
        let group = Group::new(SIZE, &configuration(&[0, 1, 2], &[3]));
        let mut run = Run { group, rng: Rng::with_seed(seed), asked: Vec::new(), snapshots: 0 };
        (0..4000).for_each(|_| run.step());
        committed += run.group.committed.len();
        snapshots += run.snapshots;
        run.heal();
    }
    assert!(committed > 1000 && snapshots > 20, "the runs did too little: {committed} entries, {snapshots} snapshots");
}
