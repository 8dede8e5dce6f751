//! TLS and mutual TLS, for clients and between members.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use flotilla::api::{AuthRequest, Error, Password};
use flotilla::client::{Client, Wait};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::support::pki::Authority;
use crate::support::{Cluster, Node, PATIENCE, eventually};

pub fn client(node: &Node, tls: Arc<ClientConfig>) -> Client {
    let mut config = node.client_config();
    config.tls = Some(tls);
    Client::blocking(config).unwrap()
}

/// Asks for a page on a new connection, and gives the protocol that was agreed.
pub fn visit(node: &Node, tls: Arc<ClientConfig>) -> std::io::Result<Option<Vec<u8>>> {
    let socket = TcpStream::connect(node.client_address())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut stream = StreamOwned::new(ClientConnection::new(tls, node.client_address().ip().into()).unwrap(), socket);
    stream.write_all(b"GET /version HTTP/1.0\r\n\r\n")?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    assert_eq!(&status, b"HTTP/1.0 200");
    Ok(stream.conn.alpn_protocol().map(<[u8]>::to_vec))
}

fn secured_cluster(authority: &Authority, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::plan(3, "https", flags);
    cluster.nodes.iter_mut().for_each(|node| authority.secure(node, &authority.issue_for(node)));
    cluster
}

#[test]
fn a_cluster_under_mutual_tls_replicates_and_knows_clients_by_their_certificates() {
    let authority = Authority::new("cluster");
    let mut cluster = secured_cluster(&authority, &[]);
    cluster.start_all();
    let as_user = |node, name| client(node, authority.client_tls(Some(&authority.issue(name, &[]))));
    let (root, value) = (as_user(&cluster[0], "root"), vec![7; 1 << 20]);
    root.put("large", &value).wait().unwrap();
    for request in [
        AuthRequest::UserAdd { user: "root".into(), password: Password::None },
        AuthRequest::UserGrantRole { user: "root".into(), role: "root".into() },
        AuthRequest::Enable,
    ] {
        root.execute(request).wait().unwrap();
    }
    for node in &cluster.nodes {
        assert!(as_user(node, "root").get("large").wait().unwrap().unwrap().value() == value);
        assert_eq!(as_user(node, "guest").get("large").wait().unwrap_err(), Error::PermissionDenied.into());
    }
}

#[test]
fn a_client_needs_an_unrevoked_certificate_of_the_authority_for_an_allowed_host() {
    let (authority, other) = (Authority::new("ours"), Authority::new("theirs"));
    let mut node = Node::new("guarded", &["--client-cert-allowed-hostname=app.test"]);
    let (identity, revoked) = (authority.issue_for(&node), authority.issue("app", &["app.test"]));
    authority.secure(&mut node, &identity);
    node.flags.push(format!("--client-crl-file={}", authority.revoke(&revoked).display()));
    node.start();
    node.wait_until_serving();
    for refused in
        [None, Some(revoked), Some(other.issue("app", &["app.test"])), Some(authority.issue("app", &["other.test"]))]
    {
        visit(&node, authority.client_tls(refused.as_ref())).unwrap_err();
    }
    let mut tls = Arc::unwrap_or_clone(authority.client_tls(Some(&authority.issue("app", &["app.test"]))));
    tls.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
    assert_eq!(visit(&node, Arc::new(tls.clone())).unwrap().unwrap(), b"h2");
    tls.alpn_protocols = vec![b"http/1.1".into()];
    assert_eq!(visit(&node, Arc::new(tls)).unwrap().unwrap(), b"http/1.1");
}

#[test]
fn revoking_a_certificate_cuts_its_open_connection_off() {
    let (authority, mut node) = (Authority::new("ours"), Node::new("guarded", &[]));
    let [stolen, other, earlier] = ["stolen", "other", "earlier"].map(|name| authority.issue(name, &[]));
    let identity = authority.issue_for(&node);
    authority.secure(&mut node, &identity);
    let list = authority.revoke(&earlier);
    node.flags.push(format!("--client-crl-file={}", list.display()));
    node.start();
    let [thief, bystander] = [&stolen, &other].map(|identity| client(&node, authority.client_tls(Some(identity))));
    [&thief, &bystander].iter().for_each(|client| _ = client.put("key", "before").wait().unwrap());

    fs::write(&list, fs::read(authority.revoke(&stolen)).unwrap()).unwrap();
    node.wait_for_log("its certificate has been revoked");
    thief.with_timeout(std::time::Duration::from_millis(500)).get("key").wait().unwrap_err();
    bystander.get("key").wait().unwrap();
}

#[test]
fn renewed_certificates_and_authorities_need_no_restart() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let mut node = Node::new("renewed", &[]);
    let (in_use, renewal) = (old.issue_for(&node), new.issue_for(&node));
    old.secure(&mut node, &in_use);
    node.start();
    let (old_tls, old_user) = (old.client_tls(Some(&old.issue("user", &[]))), old.issue("user", &[]));
    let connected = client(&node, old_tls.clone());
    connected.put("key", "before").wait().unwrap();

    fs::copy(&renewal.certificate, &in_use.certificate).unwrap();
    node.wait_for_log("keeping the old");
    visit(&node, old_tls).unwrap();

    fs::copy(&renewal.key, &in_use.key).unwrap();
    fs::copy(new.certificate(), old.certificate()).unwrap();
    eventually("the renewal is in force", || visit(&node, new.client_tls(Some(&new.issue("user", &[])))));
    visit(&node, new.client_tls(Some(&old_user))).unwrap_err();
    connected.put("key", "after").wait().unwrap();
}

#[test]
fn a_member_with_the_wrong_certificate_is_kept_out() {
    let (authority, other) = (Authority::new("ours"), Authority::new("theirs"));
    let mut cluster = secured_cluster(&authority, &["--peer-cert-allowed-cn=n0,n1,n2"]);
    cluster[0].start();
    cluster[1].start();
    let user = authority.client_tls(Some(&authority.issue("user", &[])));
    client(&cluster[0], user.clone()).put("key", "value").wait().unwrap();
    let host = cluster[2].host.to_string();
    for (identity, complaint) in [
        (other.issue_for(&cluster[2]), "unable to get local issuer"),
        (authority.issue("stranger", &[&host, "127.0.0.1"]), "is not allowed"),
        (authority.issue("n2", &["127.9.9.9"]), "does not name 127.0.0.1"),
    ] {
        authority.secure(&mut cluster[2], &identity);
        cluster[2].start();
        cluster[0].wait_for_log(complaint);
        assert_eq!(cluster[2].metric("etcd_network_peer_received_bytes_total"), 0.0);
        cluster[2].kill();
    }
    let identity = authority.issue_for(&cluster[2]);
    authority.secure(&mut cluster[2], &identity);
    cluster[2].start();
    assert_eq!(client(&cluster[2], user).get("key").wait().unwrap().unwrap().value(), b"value");
}

#[test]
fn a_key_that_is_not_the_certificates_stops_the_start() {
    let authority = Authority::new("ours");
    let mut node = Node::new("mismatched", &[]);
    let identity = authority.issue_for(&node);
    fs::copy(authority.issue_for(&node).key, &identity.key).unwrap();
    authority.secure(&mut node, &identity);
    node.start();
    node.expect_failure(&[identity.key.to_str().unwrap()]);
}
