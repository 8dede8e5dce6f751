use std::time::Duration;

use super::*;
use crate::api::{AlarmKind, Error};
use crate::engine::types::Moment;

const LEASE: LeaseId = LeaseId(7);
const QUICK_FAILOVER: Option<Duration> = Some(Duration::from_millis(100));

fn at_millis(millis: u64) -> Moment {
    Moment(millis * 1000)
}

/// Logs lease time as the primary does, from one moment to another.
fn run(meta: &mut Meta, lessor: &mut Lessor, millis: std::ops::RangeInclusive<u64>) {
    for now in millis.step_by(5).map(at_millis) {
        if lessor.has_time_to_log(now, &meta.leases) {
            meta.apply(&lessor.time_to_log(now));
        }
    }
}

fn granted(ttl_seconds: i64) -> (Meta, Lessor) {
    let mut meta = Meta::default();
    let mut lessor = Lessor::new(&meta.leases, Moment(0), None, 0);
    meta.apply(&lessor.grant(Moment(0), LEASE, ttl_seconds));
    (meta, lessor)
}

#[test]
fn a_new_primary_goes_on_from_the_logged_time() {
    let (mut meta, mut lessor) = granted(12);
    run(&mut meta, &mut lessor, 0..=5000);
    let mut next = Lessor::new(&meta.leases, at_millis(90_000), QUICK_FAILOVER, 0);
    next.adopt_some(1);
    assert_eq!(next.expired(at_millis(96_999)), None);
    assert_eq!(next.expired(at_millis(97_000)), Some(LEASE));
}

#[test]
fn a_grant_tells_the_next_primary_the_time_though_no_reading_was_logged() {
    let mut meta = Meta::default();
    let mut lessor = Lessor::new(&meta.leases, Moment(0), None, 0);
    meta.apply(&lessor.grant(at_millis(3_600_000), LEASE, 12));
    let next = Lessor::new(&meta.leases, Moment(0), QUICK_FAILOVER, 0);
    assert_eq!(next.remaining(Moment(0), LEASE), Some(Duration::from_secs(12)));
}

#[test]
fn only_the_first_of_frequent_renewals_is_logged_and_a_failover_then_gives_the_whole_ttl() {
    let (mut meta, mut lessor) = granted(12);
    for step in 0..50 {
        run(&mut meta, &mut lessor, step * 100..=step * 100 + 95);
        let change = lessor.renew(at_millis(step * 100 + 95), LEASE, meta.leases.get(LEASE).unwrap());
        assert_eq!(change.is_some(), step == 0);
        change.iter().for_each(|change| meta.apply(change));
    }
    let next = Lessor::new(&meta.leases, Moment(0), QUICK_FAILOVER, 0);
    assert_eq!(next.remaining(Moment(0), LEASE), Some(Duration::from_secs(12)));

    run(&mut meta, &mut lessor, 5000..=6250);
    assert_eq!(meta.leases.get(LEASE).unwrap().deadline, Some(LeaseTime(16_995_000)));
}

#[test]
fn holders_get_longer_to_renew_after_a_long_outage() {
    let (mut meta, mut lessor) = granted(60);
    run(&mut meta, &mut lessor, 0..=59_750);
    let remaining = |outage| Lessor::new(&meta.leases, Moment(0), outage, 0).remaining(Moment(0), LEASE).unwrap();
    assert_eq!(remaining(QUICK_FAILOVER), Duration::from_secs(1));
    assert_eq!(remaining(Some(Duration::from_secs(30))), Duration::from_secs(10));
    assert_eq!(remaining(None), Duration::from_secs(10));
}

#[test]
fn the_stored_form_rebuilds_the_state() {
    let (mut meta, mut lessor) = granted(60);
    run(&mut meta, &mut lessor, 0..=1000);
    for id in 1..=3 {
        meta.apply(&MetaChange::PutMember(Member { id: MemberId(id), ..Member::default() }));
    }
    meta.apply(&MetaChange::MemberDeparts(MemberId(2)));
    meta.apply(&MetaChange::MemberDeparts(MemberId(3)));
    meta.apply(&MetaChange::MemberGone(MemberId(3)));
    meta.apply(&MetaChange::RaiseAlarm(Alarm { member: MemberId(1), kind: AlarmKind::NoSpace }));
    meta.apply(&MetaChange::Compact(Revision(9)));

    let mut rebuilt = Meta::default();
    meta.clone().into_changes().for_each(|change| rebuilt.apply(&change));
    assert_eq!(rebuilt, meta);
}

#[test]
fn a_new_member_needs_a_fresh_id_and_its_own_valid_url() {
    let mut meta = Meta::default();
    let admit = |meta: &Meta, url: &str, is_learner| {
        let mut ids = 0..;
        meta.members.admit(&[url.to_owned()], is_learner, 1, || ids.next().unwrap())
    };
    meta.apply(&MetaChange::MemberGone(MemberId(1)));
    let learner = admit(&meta, "http://a:1", true).unwrap();
    assert_eq!(learner.id, MemberId(2));
    meta.apply(&MetaChange::PutMember(learner));

    assert_eq!(admit(&meta, "http://a:1", false), Err(Error::PeerUrlsExist));
    assert_eq!(admit(&meta, "http://b:1", true), Err(Error::TooManyLearners));
    assert!(admit(&meta, "https://[::1]:1", false).is_ok());
    for url in ["b:1", "http://b", "http://b:1/path", "http://:1", "http://b\n:1"] {
        assert_eq!(admit(&meta, url, false), Err(Error::InvalidMemberUrls), "{url}");
    }
}

#[test]
fn an_inherited_lease_has_the_same_deadline_before_and_after_it_gets_its_timer() {
    let (meta, _) = granted(12);
    let mut next = Lessor::new(&meta.leases, Moment(0), QUICK_FAILOVER, 0);
    let remaining = next.remaining(Moment(0), LEASE);
    next.adopt_some(1);
    assert_eq!(next.remaining(Moment(0), LEASE), remaining);
    assert_eq!([11_999, 12_000].map(|millis| next.expired(at_millis(millis))), [None, Some(LEASE)]);
}
