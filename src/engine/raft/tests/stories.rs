use super::group::{Group, configuration, id};
use crate::engine::raft::{Action, Role};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

fn three() -> Group {
    Group::led(3, &configuration(&[A, B, C], &[]))
}

#[test]
fn a_leader_replicates_during_its_own_write_and_counts_itself_only_after_it() {
    let mut group = three();
    group.members[A].is_stalled = true;
    group.members[C].is_isolated = true;
    let entry = group.propose(A, "x");
    group.beat(2);
    assert_eq!(group.raft(A).matched(id(B)), Some(entry.index));
    assert!(group.raft(A).commit() < entry.index, "only B has it on disk");
    group.members[A].is_stalled = false;
    group.settle();
    assert_eq!(group.raft(A).commit(), entry.index);
}

#[test]
fn stalled_disks_hold_back_acknowledgements_but_not_confirmation_and_cause_no_resending() {
    let mut group = three();
    group.members.iter_mut().for_each(|member| member.is_stalled = true);
    let sent_before = group.entries_sent;
    let entry = group.propose(A, "x");
    let round = group.raft(A).request_confirmation().expect("A leads");
    group.beat(30);
    assert_eq!(group.members[A].events, [Action::Confirmed(round)]);
    assert!(group.raft(A).matched(id(B)) < Some(entry.index));
    assert_eq!(group.entries_sent - sent_before, 2);
}

#[test]
fn a_vote_leaves_only_once_it_is_durable() {
    let mut group = Group::new(2, &configuration(&[A, B], &[]));
    group.members[B].is_stalled = true;
    group.campaign(A);
    assert_eq!(group.raft(A).role(), Role::Candidate);
    group.members[B].is_stalled = false;
    group.settle();
    assert_eq!(group.raft(A).role(), Role::Leader);
}

#[test]
fn slow_appends_are_not_resent_and_fill_only_the_window() {
    let mut group = Group::led(2, &configuration(&[A, B], &[]));
    let sent_before = group.entries_sent;
    let last = (0..10).map(|_| group.propose(A, "x")).last().expect("there are ten");
    let mut slow = Vec::new();
    for _ in 0..20 {
        group.tick();
        group.poll(A);
        let (bulk, control) = group.network.drain(..).partition(|packet| packet.message.is_bulk());
        slow.push(bulk);
        group.network = control;
        group.settle();
    }
    assert_eq!(group.entries_sent - sent_before, 4);
    group.network.extend(slow.into_iter().flatten());
    group.settle();
    assert_eq!((group.raft(A).commit(), group.entries_sent - sent_before), (last.index, 10));
}

#[test]
fn a_lost_last_append_is_sent_again() {
    let mut group = three();
    let entry = group.propose(A, "x");
    group.network.clear();
    group.beat(2);
    assert_eq!(group.raft(A).commit(), entry.index);
}

#[test]
fn a_follower_that_acknowledges_appends_gets_heartbeats_only_for_a_round_that_it_has_missed() {
    let mut group = three();
    let heartbeats_after_a_write = |group: &mut Group| {
        group.propose(0, "a");
        group.settle();
        group.propose(0, "b");
        let appends = group.network.len();
        group.tick();
        group.poll(0);
        group.network.len() - appends
    };
    assert_eq!(heartbeats_after_a_write(&mut group), 0);
    group.settle();

    let round = group.raft(0).request_confirmation().unwrap();
    group.poll(0);
    group.network.clear();
    assert_eq!(heartbeats_after_a_write(&mut group), 2);
    group.settle();
    assert!(group.members[0].events.contains(&Action::Confirmed(round)));
    group.beat(1);
    assert_eq!((group.raft(0).role(), group.raft(1).commit()), (Role::Leader, group.raft(0).last().index));
}

#[test]
fn an_old_heartbeat_reply_confirms_no_later_round() {
    let mut group = three();
    group.raft(A).request_confirmation();
    group.poll(A);
    let heartbeats = group.network.clone();
    group.settle();
    group.members[A].events.clear();

    group.raft(A).request_confirmation();
    group.poll(A);
    group.network = heartbeats;
    group.settle();
    assert_eq!(group.members[A].events, []);
}

#[test]
fn a_leader_cut_off_steps_down_and_its_pre_votes_disturb_nobody() {
    let mut group = three();
    group.members[A].is_isolated = true;
    group.beat(11);
    assert_eq!(group.raft(A).role(), Role::Follower);

    group.campaign(B);
    group.members[A].is_isolated = false;
    group.beat(2);
    let term = group.raft(B).term();
    [B, C].into_iter().for_each(|place| group.raft(place).refuse_pre_votes(true));
    group.raft(A).pre_campaign();
    group.settle();
    assert_eq!(group.members[A].events, []);
    assert_eq!((group.raft(B).role(), group.raft(B).term()), (Role::Leader, term));

    group.raft(C).refuse_pre_votes(false);
    group.raft(A).pre_campaign();
    group.settle();
    assert_eq!(group.members[A].events, [Action::PreVoteWon]);
}

#[test]
fn a_candidate_learns_who_has_the_longer_log() {
    let mut group = three();
    group.members[C].is_isolated = true;
    group.propose(A, "x");
    group.settle();
    (group.members[A].is_isolated, group.members[C].is_isolated) = (true, false);
    group.campaign(C);
    assert_eq!(group.members[C].events, [Action::VoteRefusedForLongerLog { by: id(B) }]);
}

#[test]
fn a_long_conflicting_tail_is_found_in_few_steps_and_its_late_write_marks_nothing_durable() {
    let mut group = three();
    let shared = group.raft(A).last().index;
    (group.members[A].is_isolated, group.members[A].is_stalled) = (true, true);
    (0..100).for_each(|_| _ = group.propose(A, "lost"));
    group.campaign(B);
    (0..100).for_each(|_| _ = group.propose(B, "kept"));
    group.settle();
    group.members[A].is_isolated = false;
    group.beat(2);
    assert!((1..=2).contains(&group.rejections), "{} rejections", group.rejections);

    (0..100).for_each(|_| _ = group.sync_one(A));
    assert_eq!(group.raft(A).durable(), shared);
    group.members[A].is_stalled = false;
    group.settle();
    assert_eq!(group.raft(A).durable(), group.raft(B).last().index);
}

#[test]
fn a_repeated_append_removes_nothing() {
    let mut group = three();
    group.propose(A, "first");
    let repeated = group.network.clone();
    let last = group.propose(A, "second");
    group.settle();
    repeated.into_iter().for_each(|packet| group.deliver(packet));
    group.poll(B);
    assert_eq!(group.raft(B).last(), last);
    assert!(group.members[B].unsynced.is_empty());
}

#[test]
fn a_commit_that_overtakes_its_entry_is_remembered() {
    let mut group = three();
    let entry = group.propose(A, "x");
    let late = group.network.pop_back().expect("the append to C");
    group.settle();
    group.raft(C).learn_commit(entry);
    assert!(group.raft(C).commit() < entry.index);
    group.deliver(late);
    assert_eq!(group.raft(C).commit(), entry.index);
}

#[test]
fn a_follower_with_a_rolled_back_disk_catches_up_with_no_new_write() {
    let mut group = three();
    let old_disk = group.members[C].disk.clone();
    let entry = group.propose(A, "x");
    group.beat(1);
    group.members[C].disk = old_disk;
    group.restart(C);
    group.beat(1);
    assert_eq!(group.raft(C).commit(), entry.index);
}

#[test]
fn a_follower_behind_the_log_gets_one_snapshot_once_it_answers() {
    let mut group = three();
    group.members[C].is_isolated = true;
    let compacted = (0..10).map(|_| group.propose(A, "x")).last().expect("there are ten");
    group.settle();
    group.raft(A).compact(compacted.index);
    group.beat(3);
    assert_eq!((group.members[A].events.len(), group.raft(A).log_bytes()), (0, 0));

    group.members[C].is_isolated = false;
    group.beat(3);
    assert_eq!(group.members[A].events, [Action::NeedsSnapshot { to: id(C) }]);
    group.install_snapshot(A, C);
    group.raft(A).snapshot_ended(id(C));
    let last = group.propose(A, "y");
    group.beat(1);
    group.restart(C);
    assert_eq!((group.raft(C).base(), group.raft(C).last()), (compacted, last));
}

#[test]
fn a_learner_counts_for_nothing_but_votes_when_it_has_missed_its_promotion() {
    let mut group = Group::led(3, &configuration(&[A, B], &[C]));
    group.members[B].is_isolated = true;
    let entry = group.propose(A, "x");
    group.beat(1);
    assert!(group.raft(A).commit() < entry.index);

    (group.members[B].is_isolated, group.members[C].is_isolated) = (false, true);
    group.beat(2);
    group.raft(A).propose_configuration(configuration(&[A, B, C], &[])).expect("nothing else is changing");
    assert_eq!(group.raft(A).propose_configuration(configuration(&[A, B], &[])), None, "one change at a time");
    group.settle();
    (group.members[A].is_isolated, group.members[C].is_isolated) = (true, false);
    group.campaign(B);
    assert_eq!(group.raft(B).role(), Role::Leader);
}

#[test]
fn a_leader_that_alone_holds_its_removal_is_elected_to_finish_it_and_then_steps_down() {
    let mut group = Group::led(2, &configuration(&[A, B], &[]));
    group.members[B].is_isolated = true;
    group.raft(A).propose_configuration(configuration(&[B], &[])).expect("nothing else is changing");
    group.settle();
    group.restart(A);
    group.members[B].is_isolated = false;
    group.campaign(A);
    assert_eq!((group.raft(A).role(), group.raft(A).can_campaign()), (Role::Follower, false));
    group.campaign(B);
    assert!(group.raft(B).is_sole_voter());
}

#[test]
fn voters_added_during_a_term_elect_no_second_leader_in_it() {
    let mut group = Group::led(3, &configuration(&[A], &[]));
    for voters in [&[A, B][..], &[A, B, C]] {
        group.raft(A).propose_configuration(configuration(voters, &[])).expect("nothing else is changing");
        group.beat(1);
    }
    group.members[A].is_isolated = true;
    [B, C].into_iter().for_each(|place| group.restart(place));
    let (now, term) = (group.now, group.raft(A).term());
    group.raft(B).campaign(now, term);
    group.settle();
    assert_eq!(group.raft(B).role(), Role::Follower);
}
