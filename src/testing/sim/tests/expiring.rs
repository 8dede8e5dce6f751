//! Puts and adds with a time to live.

use super::story::{found, millis, seconds, story};
use crate::api::{Error, Expiring, LeaseId, Op, Request, Span};
use crate::engine::mvcc::validate_expiring;
use crate::testing::sim::Crash;
use crate::testing::sim::requests::{add, delete, put, put_leased};

fn expiring(write: Op, ttl_milliseconds: u64) -> Request {
    Expiring { write, ttl_milliseconds }.into()
}

#[test]
fn a_key_with_a_ttl_goes_on_time_and_later_adds_do_not_put_that_off() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        let (key, began) = (cluster.key(3, "window"), cluster.now());
        cluster.call(follower, expiring(add(key.clone(), 1), 400)).unwrap();
        cluster.call(follower, expiring(add(key.clone(), 1), 60_000)).unwrap();
        assert_eq!(cluster.read(primary, key.clone()), found("2"));
        assert_eq!(cluster.history().meta().leases.count(), 1);
        cluster.run_to(|cluster| cluster.history().meta().leases.count() == 0);
        let lived = cluster.now() - began;
        assert!((millis(400)..millis(700)).contains(&lived), "{lived:?}");
        assert_eq!(cluster.read(primary, key), Ok(None));
    });
}

#[test]
fn a_later_put_sets_the_ttl_anew_and_that_outlasts_a_failover() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        cluster.call(primary, expiring(put("key", "first"), 100)).unwrap();
        cluster.call(primary, expiring(put("key", "second"), 20_000)).unwrap();
        cluster.crash(primary, Crash::PowerLoss);
        cluster.wait_for_successor(primary);
        cluster.run_for(seconds(2));
        assert_eq!(cluster.read(follower, "key"), found("second"));
    });
}

#[test]
fn a_write_with_a_ttl_that_is_refused_grants_no_lease() {
    story(1, |cluster| {
        cluster.write(put("text", "words"));
        assert_eq!(cluster.ask(&expiring(add("text", 1), 60_000)), Err(Error::NotAnInteger));
        assert_eq!(cluster.history().meta().leases.count(), 0);
    });
}

#[test]
fn only_a_put_or_an_add_with_no_lease_takes_a_ttl_within_bounds() {
    for (write, ttl_milliseconds, error) in [
        (put("key", ""), 99, Error::TtlTooShort),
        (put("key", ""), u64::MAX, Error::LeaseTtlTooLarge),
        (put("", ""), 100, Error::EmptyKey),
        (put_leased("key", "", LeaseId(1)), 100, Error::LeaseProvided),
        (delete(Span::key("key")), 100, Error::Unsupported),
    ] {
        assert_eq!(validate_expiring(&Expiring { write, ttl_milliseconds }), Err(error));
    }
}
