//! A lease never ends early, and answers about it agree with its life in the history.

use std::time::Duration;

use super::journal::Call;
use super::{History, Journal, Mark};
use crate::api::{Error, LeaseId, LeaseRequest, Reply, Request, Response};

pub fn verify(journal: &Journal, history: &History) {
    for call in &journal.calls {
        check_time_to_live(call, journal, history);
        let (Request::Lease(request), Some((outcome, ended))) = (&call.request, &call.answer) else { continue };
        let ttl_seconds = match outcome {
            Ok(Reply { response: Response::Lease(info), .. }) => {
                assert!(info.ttl_seconds <= info.granted_ttl_seconds, "a lease has more than its TTL left: {call:#?}");
                info.ttl_seconds
            }
            _ => 0,
        };
        let (id, is_found) = match (request, outcome) {
            (LeaseRequest::Grant { .. }, Ok(Reply { response: Response::Lease(info), .. })) => (info.id, true),
            (LeaseRequest::KeepAlive { id }, Ok(_)) => (*id, ttl_seconds > 0),
            (LeaseRequest::TimeToLive { id, .. }, Ok(_)) => (*id, ttl_seconds >= 0),
            (LeaseRequest::Revoke { id }, Ok(_)) => (*id, true),
            (LeaseRequest::Revoke { id }, Err(Error::LeaseNotFound)) => (*id, false),
            (LeaseRequest::List, Ok(_)) => continue,
            _ => panic!("a lease request was answered wrongly: {call:#?}"),
        };
        let life = history.lease(id);
        // A grant and its expiry can be exposed together, after a long stall.
        let death = life.map_or(Some(*ended), |life| life.died.map(|(_, mark)| mark));
        let is_dead_by = |mark: &Mark| death.is_some_and(|death| death.position.seq <= mark.position.seq);
        if !is_found {
            let is_unborn = life.is_none_or(|life| life.born > call.began.position.seq);
            assert!(is_unborn || is_dead_by(ended), "a live lease was not found: {call:#?}");
            continue;
        }
        assert!(!is_dead_by(&call.began), "a dead lease was found: {call:#?}");
        match (request, death) {
            (LeaseRequest::Revoke { .. }, _) => assert!(is_dead_by(ended), "a revoked lease lives: {call:#?}"),
            (LeaseRequest::Grant { .. } | LeaseRequest::KeepAlive { .. }, Some(death)) => {
                let promised = call.began.time + Duration::from_secs(ttl_seconds.unsigned_abs());
                let is_revoked = journal.calls.iter().any(|other| may_have_revoked(other, id, death));
                assert!(is_revoked || death.time >= promised, "a lease ended early, at {death:?}: {call:#?}");
            }
            _ => {}
        }
    }
}

/// A lease that a put or an add was given lasts for the time that it asked.
fn check_time_to_live(call: &Call, journal: &Journal, history: &History) {
    let (Request::Expiring(expiring), Some((Ok(reply), _))) = (&call.request, &call.answer) else { return };
    let event = &history.events(reply.header.revision, reply.header.revision)[0];
    let id = event.kv.lease();
    let is_new = event.prev_kv.as_ref().is_none_or(|previous| previous.lease() != id);
    if let Some((_, death)) = history.lease(id).and_then(|life| life.died).filter(|_| is_new) {
        let is_revoked = journal.calls.iter().any(|other| may_have_revoked(other, id, death));
        assert!(
            is_revoked || death.time >= call.began.time + expiring.ttl(),
            "a key went early, at {death:?}: {call:#?}"
        );
    }
}

fn may_have_revoked(call: &Call, id: LeaseId, death: Mark) -> bool {
    call.request == Request::Lease(LeaseRequest::Revoke { id })
        && call.began.position.seq < death.position.seq
        && (call.may_have_applied_unanswered() || matches!(call.answer, Some((Ok(_), _))))
}
