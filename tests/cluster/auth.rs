//! Permissions on members that missed their granting.

use flotilla::api::{Access, AuthRequest, Error, Password, Permission, Put, Request, Secret, Span};
use flotilla::client::{Client, Config, Credentials, Wait};

use crate::support::{Cluster, eventually, wait_until};

fn logged_in(user: &str, mut config: Config) -> Client {
    config.credentials = Some(Credentials { user: user.into(), password: Secret(user.into()) });
    Client::blocking(config).unwrap()
}

fn manage(client: &Client, requests: impl IntoIterator<Item = AuthRequest>) {
    for request in requests {
        eventually("the change is made", || match client.call(Request::Auth(request.clone())).wait() {
            // An earlier attempt got through.
            Err(error) if matches!(error.server_error(), Some(Error::UserExists | Error::RoleExists)) => Ok(()),
            outcome => outcome.map(drop),
        });
    }
}

#[test]
fn a_member_that_was_down_or_joined_later_decides_as_the_others_do() {
    let mut cluster = Cluster::start(3, &["--bcrypt-cost=4"]);
    let absent = cluster.follower();
    cluster.nodes[absent].kill();
    let add_user =
        |user: &str| AuthRequest::UserAdd { user: user.into(), password: Password::Plain(Secret(user.into())) };
    let grant_role = |user: &str, role: &str| AuthRequest::UserGrantRole { user: user.into(), role: role.into() };
    let permission = Permission { access: Access::ReadWrite, span: Span::prefix("app/") };
    let root = logged_in("root", cluster.client_config());
    manage(
        &root,
        [
            add_user("root"),
            grant_role("root", "root"),
            add_user("alice"),
            AuthRequest::RoleAdd { role: "app".into() },
            AuthRequest::RoleGrantPermission { role: "app".into(), permission },
            grant_role("alice", "app"),
        ],
    );
    cluster.start_all();
    // A joiner always gets a snapshot.
    cluster.add("joiner", false);
    manage(&root, [AuthRequest::Enable]);
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.nodes.iter_mut().for_each(|node| node.start());

    for node in &cluster.nodes {
        let alice = logged_in("alice", node.client_config());
        eventually("alice writes", || alice.put("app/key", "value").wait());
        for (client, expected) in [(&alice, Error::PermissionDenied), (&node.client(), Error::UserNameEmpty)] {
            assert_eq!(client.get_local("other").wait().unwrap_err().server_error(), Some(expected));
            assert_eq!(client.put("other", "value").wait().unwrap_err().server_error(), Some(expected));
        }
    }

    // Expiry is the server's own write, which no permission binds.
    eventually("a key is leased", || {
        let lease = root.grant(2).wait()?.id;
        root.execute(Put { lease, ..Put::new("leased", "value") }).wait()
    });
    wait_until("the lease has taken its key", || root.get("leased").wait().is_ok_and(|found| found.is_none()));
}
