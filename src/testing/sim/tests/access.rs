//! Watches and tokens, as permissions change and time passes.

use std::time::Duration;

use super::story::{millis, seconds, story_of};
use crate::api::{AuthRequest, AuthResponse, Error, Password, Request, Response, Secret, Span, WatchCreate};
use crate::engine::node::Call;
use crate::engine::types::Caller;
use crate::testing::sim::requests::{get, put};
use crate::testing::sim::workload::users;
use crate::testing::sim::{Cluster, Setup, WatcherId};

const TOKEN_TTL: Duration = seconds(3);

fn with_users(seed: u64) -> Setup {
    let mut setup = Setup { users: users(), tick: millis(25), shards: 2, ..Setup::new(seed) };
    setup.settings.token_ttl = TOKEN_TTL;
    setup
}

fn change(cluster: &mut Cluster, request: AuthRequest) {
    cluster.ask(&Request::Auth(request)).expect("the change succeeds");
}

fn log_in(cluster: &mut Cluster, place: usize) -> Caller {
    let login =
        AuthRequest::Authenticate { user: "reader".into(), password: Password::Hashed(Secret("reader".into())) };
    match cluster.call(place, Request::Auth(login)).map(|reply| reply.response) {
        Ok(Response::Auth(AuthResponse::Token(Secret(token)))) => Caller::Token(token.into()),
        other => panic!("the login failed: {other:?}"),
    }
}

fn read_as(cluster: &mut Cluster, caller: &Caller, place: usize) -> Result<(), Error> {
    let ticket = cluster.submit(place, Call { caller: caller.clone(), ..Request::Kv(get(Span::key("k"))).into() });
    cluster.wait(ticket).map(drop)
}

fn watch_everywhere(cluster: &mut Cluster, reader: &Caller) -> Vec<WatcherId> {
    let create = WatchCreate { span: Span::key("k"), ..WatchCreate::default() };
    cluster.settle();
    let watchers: Vec<_> =
        cluster.places().map(|place| cluster.watch_as(reader.clone(), place, create.clone())).collect();
    watchers.iter().for_each(|watcher| drop(cluster.revisions_watched(*watcher)));
    watchers
}

#[test]
fn a_watch_ends_on_every_member_before_any_event_from_after_its_permission() {
    let (user, role) = (|| "reader".to_owned(), || "reader".to_owned());
    for loss in [
        AuthRequest::Enable,
        AuthRequest::UserDelete { user: user() },
        AuthRequest::UserChangePassword { user: user(), password: Password::Hashed(Secret("new".into())) },
        AuthRequest::UserRevokeRole { user: user(), role: role() },
        AuthRequest::RoleDelete { role: role() },
        AuthRequest::RoleRevokePermission { role: role(), span: Span::all() },
    ] {
        story_of(with_users, |cluster| {
            let [primary, _, laggard] = cluster.roles();
            let mut reader = Caller::Anonymous;
            if loss != AuthRequest::Enable {
                change(cluster, AuthRequest::Enable);
                reader = log_in(cluster, primary);
            }
            let watchers = watch_everywhere(cluster, &reader);
            let bystanders = watch_everywhere(cluster, &Caller::Certificate("root".into()));
            let open = cluster.write(put("k", "open"));
            watchers.iter().for_each(|watcher| drop(cluster.revisions_watched(*watcher)));
            cluster.isolate(laggard);
            change(cluster, loss.clone());
            let secret = cluster.write(put("k", "secret"));
            cluster.network.heal();
            for (watcher, bystander) in watchers.into_iter().zip(bystanders) {
                assert_eq!(cluster.revisions_watched(watcher), [open]);
                assert_eq!(cluster.watched(watcher).denial, Some(Error::PermissionDenied));
                assert_eq!(cluster.revisions_watched(bystander), [open, secret]);
            }
        });
    }
}

#[test]
fn expiry_ends_no_watch_but_refuses_a_new_one() {
    story_of(with_users, |cluster| {
        change(cluster, AuthRequest::Enable);
        let reader = log_in(cluster, 0);
        let old = watch_everywhere(cluster, &reader);
        cluster.run_for(TOKEN_TTL + seconds(1));
        change(cluster, AuthRequest::RoleAdd { role: "other".into() });
        for (old, new) in old.into_iter().zip(watch_everywhere(cluster, &reader)) {
            let revision = cluster.write(put("k", "v"));
            assert_eq!(cluster.revisions_watched(old).last(), Some(&revision));
            assert_eq!(cluster.watched(new).denial, Some(Error::InvalidToken));
        }
    });
}

#[test]
fn use_on_any_member_keeps_a_token_alive_whatever_the_clocks_say_and_an_idle_one_stays_dead() {
    story_of(with_users, |cluster| {
        let [primary, follower, other] = cluster.roles();
        change(cluster, AuthRequest::Enable);
        let [used, idle] = [(); 2].map(|()| log_in(cluster, follower));
        cluster.jump_clock(other, seconds(600));
        for place in [other, primary, follower] {
            cluster.run_for(TOKEN_TTL - millis(50));
            assert_eq!(read_as(cluster, &used, place), Ok(()));
        }
        for _ in 0..2 {
            for place in cluster.places() {
                assert_eq!(read_as(cluster, &idle, place), Err(Error::InvalidToken));
                assert_eq!(read_as(cluster, &used, place), Ok(()));
            }
            cluster.outrun_logs();
            cluster.cut_power_and_restart_all();
            cluster.settle();
        }
        cluster.run_for(TOKEN_TTL + seconds(1));
        cluster.places().for_each(|place| assert_eq!(read_as(cluster, &used, place), Err(Error::InvalidToken)));
    });
}
