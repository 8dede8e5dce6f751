use bytes::Bytes;

use super::story::{seconds, story};
use crate::api::{Access, AuthRequest, Error, Op, Outcome, Password, Permission, Put, Request, Span, Txn};
use crate::engine::node::{Call, ClientId};
use crate::engine::types::Caller;
use crate::testing::sim::requests::{get, put, put_leased};
use crate::testing::sim::{Cluster, Crash};

fn change(cluster: &mut Cluster, request: AuthRequest) {
    cluster.ask(&Request::Auth(request)).expect("the change succeeds");
}

/// Adds a user with a role of the same name.
fn add_user(cluster: &mut Cluster, name: &str) {
    change(cluster, AuthRequest::UserAdd { user: name.into(), password: Password::None });
    change(cluster, AuthRequest::RoleAdd { role: name.into() });
    change(cluster, AuthRequest::UserGrantRole { user: name.into(), role: name.into() });
}

fn permit(cluster: &mut Cluster, name: &str, access: Access, prefix: &'static str) {
    let permission = Permission { access, span: Span::prefix(prefix) };
    change(cluster, AuthRequest::RoleGrantPermission { role: name.into(), permission });
}

fn enable(cluster: &mut Cluster) {
    add_user(cluster, "root");
    change(cluster, AuthRequest::Enable);
}

fn call_as(cluster: &mut Cluster, place: usize, name: &'static str, op: Op) -> Outcome {
    let ticket =
        cluster.submit(place, Call { caller: Caller::Certificate(Bytes::from(name)), ..Request::Kv(op).into() });
    cluster.wait(ticket)
}

#[test]
fn puts_that_arrive_together_each_need_their_own_permission() {
    story(1, |cluster| {
        enable(cluster);
        add_user(cluster, "app");
        let put_as = |name: &'static str| Call {
            caller: Caller::Certificate(name.into()),
            ..Request::Kv(put("k", name)).into()
        };
        let primary = cluster.wait_for_primary();
        let tickets = cluster.submit_together(ClientId::default(), primary, vec![put_as("root"), put_as("app")]);
        let errors = Vec::from_iter(tickets.into_iter().map(|ticket| cluster.wait(ticket).err()));
        assert_eq!(errors, [None, Some(Error::PermissionDenied)]);
    });
}

#[test]
fn a_primary_that_joined_by_snapshot_expires_leases_with_auth_on() {
    story(1, |cluster| {
        enable(cluster);
        let (granted, lease) = (cluster.now(), cluster.grant(3));
        cluster.write(put_leased("k", "x", lease));
        let joiner = cluster.join(1, false);
        cluster.run_for(seconds(1));
        cluster.move_primary(joiner);
        cluster.run_to(|cluster| !cluster.holds_lease(lease));
        assert!(cluster.now() - granted < seconds(5));
        assert_eq!(cluster.read(joiner, "k"), Ok(None));
    });
}

#[test]
fn a_permission_that_a_follower_missed_holds_there_after_a_snapshot_and_a_restart() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        enable(cluster);
        add_user(cluster, "app");
        cluster.force_snapshot(follower, |cluster| permit(cluster, "app", Access::ReadWrite, "app/"));
        for _ in 0..2 {
            for place in cluster.places() {
                for (key, expected) in [("app/k", None), ("other/k", Some(Error::PermissionDenied))] {
                    assert_eq!(call_as(cluster, place, "app", put(key, "x")).err(), expected);
                    assert_eq!(call_as(cluster, place, "app", get(Span::key(key))).err(), expected);
                }
            }
            cluster.restart(follower, Crash::PowerLoss);
            cluster.settle();
            cluster.move_primary(follower);
            cluster.settle();
        }
    });
}

#[test]
fn a_transaction_is_denied_whole_for_a_nested_write_or_a_previous_value() {
    story(3, |cluster| {
        enable(cluster);
        add_user(cluster, "writer");
        permit(cluster, "writer", Access::Write, "own/");
        let revision = cluster.write(put("own/k", "secret"));
        let txn = |success| Op::Txn(Txn { success, ..Txn::default() });
        let nested = txn(vec![put("own/other", "x"), txn(vec![put("foreign/k", "x")])]);
        let peeking = txn(vec![Op::Put(Put { key: "own/k".into(), prev_kv: true, ..Put::default() })]);
        for place in cluster.places() {
            for op in [&nested, &peeking] {
                assert_eq!(call_as(cluster, place, "writer", op.clone()), Err(Error::PermissionDenied));
            }
        }
        assert_eq!(cluster.history().revision(), revision);
    });
}
