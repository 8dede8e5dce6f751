//! Passwords, tokens, and calls that last longer than their permission.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use flotilla::api::{Access, AuthRequest, Error, Password, Permission, Range, Secret, Span};
use flotilla::client::{Client, Credentials, Wait};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::support::{Node, PATIENCE, scratch};

fn logged_in(node: &Node, user: &str, password: &str) -> Client {
    let mut config = node.client_config();
    config.credentials = Some(Credentials { user: user.into(), password: Secret(password.into()) });
    Client::blocking(config).unwrap()
}

fn add_user(user: &str, password: &str) -> AuthRequest {
    AuthRequest::UserAdd { user: user.into(), password: Password::Plain(Secret(password.into())) }
}

fn grant_role(user: &str, role: &str) -> AuthRequest {
    AuthRequest::UserGrantRole { user: user.into(), role: role.into() }
}

fn revoke_role(user: &str, role: &str) -> AuthRequest {
    AuthRequest::UserRevokeRole { user: user.into(), role: role.into() }
}

fn manage(root: &Client, requests: impl IntoIterator<Item = AuthRequest>) {
    requests.into_iter().for_each(|request| drop(root.execute(request).wait().unwrap()));
}

/// Alice gets a role for each of the keys `a` and `b`.
fn enable_auth(root: &Client) {
    manage(root, [add_user("root", "root"), grant_role("root", "root"), add_user("alice", "alice")]);
    for key in ["a", "b"] {
        let permission = Permission { access: Access::ReadWrite, span: Span::prefix(key) };
        let permit = AuthRequest::RoleGrantPermission { role: key.into(), permission };
        manage(root, [AuthRequest::RoleAdd { role: key.into() }, permit, grant_role("alice", key)]);
    }
    manage(root, [AuthRequest::Enable]);
}

/// The messages of a call through the gateway, which shares its services with gRPC.
fn post(node: &Node, path: &str, token: &str, body: &str) -> impl Iterator<Item = Value> + use<> {
    let mut socket = TcpStream::connect(node.client_address()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let head =
        format!("Host: localhost\r\nConnection: close\r\nAuthorization: {token}\r\nContent-Length: {}", body.len());
    write!(socket, "POST /v3/{path} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    lines.filter(|line| line.starts_with('{')).map(|line| serde_json::from_str(&line).unwrap())
}

fn token_of_alice(node: &Node) -> String {
    let login = json!({ "name": "alice", "password": "alice" }).to_string();
    post(node, "auth/authenticate", "", &login).next().unwrap()["token"].as_str().unwrap().to_owned()
}

#[test]
fn a_password_that_bcrypt_would_cut_short_is_refused() {
    let node = Node::alone(&["--bcrypt-cost=4"]);
    let (root, longest) = (logged_in(&node, "root", "root"), "p".repeat(72));
    enable_auth(&root);
    let longer = longest.clone() + "tail";
    assert_eq!(root.execute(add_user("bob", &longer)).wait().err(), Some(Error::PasswordTooLong.into()));
    manage(&root, [add_user("bob", &longest)]);
    assert_eq!(logged_in(&node, "bob", &longer).status().wait().err(), Some(Error::AuthFailed.into()));
    logged_in(&node, "bob", &longest).status().wait().unwrap();
}

#[test]
fn watches_streamed_ranges_and_backups_end_with_their_permission() {
    let node = Node::alone(&["--bcrypt-cost=4"]);
    let (root, alice) = (logged_in(&node, "root", "root"), logged_in(&node, "alice", "alice"));
    let [mut anonymous, mut resumed] =
        [&node.client(), &root].map(|client| (client.watch(Span::key("a")).wait().unwrap(), client.clone()));
    enable_auth(&root);
    let revision = root.put("a", "secret").wait().unwrap();
    assert_eq!(anonymous.0.changes().wait().err(), Some(Error::PermissionDenied.into()));
    assert_eq!(resumed.0.changes().wait().unwrap().revision, revision, "a client with credentials logs in and goes on");

    // More than a stream's credit, so that it can't have been sent before the permission goes.
    (0..16).for_each(|key| _ = root.put(format!("a{key}"), vec![7; 1 << 20]).wait().unwrap());
    manage(&root, [grant_role("alice", "root")]);
    let (mut range, mut backup) = (alice.range_stream(Range::new(Span::prefix("a"))), alice.backup());
    range.try_next().wait().unwrap();
    backup.try_next().wait().unwrap();
    let creates = ["YQ==", "Yg=="].map(|key| json!({ "create_request": { "key": key } }).to_string());
    let mut watch = post(&node, "watch", &token_of_alice(&node), &creates.concat());
    assert!(watch.by_ref().take(2).all(|message| message["result"]["created"] == true));

    manage(&root, [revoke_role("alice", "root"), revoke_role("alice", "a")]);
    root.put("a", "secret").wait().unwrap();
    assert_eq!(range.try_collect::<Vec<_>>().wait().err(), Some(Error::PermissionDenied.into()));
    assert_eq!(backup.try_collect::<Vec<_>>().wait().err(), Some(Error::PermissionDenied.into()));
    let ended = &watch.next().unwrap()["result"];
    assert!(ended["canceled"] == true && ended["cancel_reason"].to_string().contains("permission denied"), "{ended}");
    root.put("b", "open").wait().unwrap();
    assert_eq!(watch.next().unwrap()["result"]["events"][0]["kv"]["key"], "Yg==");
    manage(&root, [revoke_role("alice", "b")]);
    assert_eq!(watch.next().unwrap()["error"]["message"], Error::PermissionDenied.to_string());
}

#[test]
fn a_jwt_serves_every_protocol_until_its_user_goes() {
    let directory = scratch();
    let key = directory.path().join("jwt.key");
    std::fs::write(&key, rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_pem())
        .unwrap();
    let option = format!("--auth-token=jwt,priv-key={},sign-method=ES256,ttl=10m", key.display());
    let node = Node::alone(&["--bcrypt-cost=4", &option]);
    let root = logged_in(&node, "root", "root");
    enable_auth(&root);
    logged_in(&node, "alice", "alice").put("a", "v").wait().unwrap();
    let token = token_of_alice(&node);
    assert!(token.starts_with("eyJ") && token.split('.').count() == 3, "{token}");
    let read = |token: &str| post(&node, "kv/range", token, r#"{"key": "YQ=="}"#).next().unwrap();
    assert_eq!(read(&token)["count"], "1");
    assert_eq!(read(&token[..token.len() - 2])["message"], Error::InvalidToken.to_string());
    manage(&root, [AuthRequest::UserDelete { user: "alice".into() }]);
    assert_eq!(read(&token)["message"], Error::InvalidToken.to_string());
}
