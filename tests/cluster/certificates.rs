//! The certificates that people really have, made by the `openssl` program as their recipes make them.

use std::path::Path;
use std::process::{Command, Output};

use flotilla::client::Wait;
use flotilla::runtime::client_tls_config;
use tempfile::TempDir;

use crate::support::pki::Authority;
use crate::support::{Cluster, Node, http, scratch, wait_until};
use crate::tls::{client, visit};

/// `own NAME OPTIONS` signs itself. `issue NAME ISSUER KEY EXTENSIONS OPTIONS` is of version 1 if it has no extensions.
const RECIPES: &str = r#"
    own() { n=$1; shift; openssl req -x509 -noenc -subj /CN=$n -keyout $n.key -out $n.crt "$@"; }
    issue() {
        n=$1 ca=$2 key=$3 extensions=$4; shift 4
        [ -z "$extensions" ] || { printf "$extensions" > $n.ext; set -- -extfile $n.ext "$@"; }
        openssl req -new -noenc -subj /CN=$n -keyout $n.key -newkey $key |
            openssl x509 -req -CA $ca.crt -CAkey $ca.key -out $n.crt "$@"
    }
    p256="ec -pkeyopt ec_paramgen_curve:P-256" p521="ec -pkeyopt ec_paramgen_curve:P-521"
"#;

fn shell(directory: &Path, script: &str) -> Output {
    Command::new("sh").args(["-ec", &format!("{RECIPES}{script}")]).current_dir(directory).output().unwrap()
}

fn make(script: &str) -> TempDir {
    let directory = scratch();
    let output = shell(directory.path(), script);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    directory
}

fn secure(node: &mut Node, directory: &Path, name: &str, authority: &str) {
    node.scheme = "https";
    for (flag, file) in
        [("cert", format!("{name}.crt")), ("key", format!("{name}.key")), ("trusted-ca", format!("{authority}.crt"))]
    {
        node.flags.extend(["", "peer-"].map(|side| format!("--{side}{flag}-file={}", directory.join(&file).display())));
    }
}

#[test]
fn one_certificate_may_be_the_authority_every_member_and_the_client() {
    let mut cluster = Cluster::plan(2, "https", &[]);
    let (first, second) = (cluster[0].host, cluster[1].host);
    let files = make(&format!("own all -newkey rsa:2048 -addext subjectAltName=IP:{first},IP:{second},IP:127.0.0.1"));
    cluster.nodes.iter_mut().for_each(|node| secure(node, files.path(), "all", "all"));
    cluster.start_all();
    let (certificate, key) = (files.path().join("all.crt"), files.path().join("all.key"));
    let tls = client_tls_config(&certificate, Some((&certificate, &key))).unwrap();
    client(&cluster[1], tls).put("key", "value").wait().unwrap();
}

#[test]
fn what_is_sound_is_admitted_and_a_refusal_names_the_certificate_and_the_reason() {
    let mut node = Node::new("guarded", &[]);
    let files = make(&format!(
        r#"own ca -newkey $p521 -sha512
        issue server ca "$p521" 'subjectAltName=IP:{}' -sha512
        issue version1 ca "$p256" ''
        issue mixed ca "$p256" 'basicConstraints=CA:TRUE' -sha512
        issue large ca "$p521" 'extendedKeyUsage=anyExtendedKeyUsage'
        issue edwards ca ed25519 ''
        issue enciphering ca rsa:2048 'keyUsage=keyEncipherment,dataEncipherment\nextendedKeyUsage=clientAuth'
        issue chained mixed "$p256" ''; cat mixed.crt >> chained.crt
        issue forged version1 "$p256" ''; cat version1.crt >> forged.crt
        issue expired ca "$p256" '' -days -1
        issue serving ca "$p256" 'extendedKeyUsage=serverAuth'
        issue sha1 ca "$p256" '' -sha1
        issue short ca rsa:1024 ''
        own stranger -newkey $p256
        issue revoked ca "$p256" ''
        printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=1\n' > ca.cnf; touch index
        for step in '-revoke revoked.crt' '-gencrl -out version1.crl'; do
            openssl ca -config ca.cnf -cert ca.crt -keyfile ca.key $step
        done"#,
        node.host
    ));
    secure(&mut node, files.path(), "server", "ca");
    node.flags.push(format!("--client-crl-file={}", files.path().join("version1.crl").display()));
    node.start();
    node.wait_until_serving();
    let is_admitted = |name: &str, version: &str| {
        let script = format!(
            "printf 'GET /version HTTP/1.0\\r\\n\\r\\n' | openssl s_client -quiet -{version} -cipher DEFAULT@SECLEVEL=0 \
             -verify_return_error -CAfile ca.crt -cert {name}.crt -cert_chain {name}.crt -key {name}.key -connect {}",
            node.client_address()
        );
        shell(files.path(), &script).stdout.starts_with(b"HTTP/1.0 200")
    };
    for name in ["version1", "mixed", "large", "edwards", "enciphering", "chained"] {
        assert!(is_admitted(name, "tls1_2") && is_admitted(name, "tls1_3"), "{name}");
    }
    for (name, reason) in [
        ("forged", "invalid CA certificate"),
        ("expired", "has expired"),
        ("serving", "lacks clientAuth"),
        ("sha1", "digest algorithm too weak"),
        ("short", "key too weak"),
        ("stranger", "self-signed"),
        ("revoked", "it is revoked"),
    ] {
        assert!(!is_admitted(name, "tls1_3"), "{name}");
        node.wait_for_log(reason);
        assert!(node.log().lines().any(|line| line.contains(&format!(r#"of \"{name}\""#)) && line.contains(reason)));
    }
}

#[test]
fn a_host_is_matched_as_go_matches_it() {
    let authority = Authority::new("ours");
    let mut node = Node::new("guarded", &["--client-cert-allowed-hostname=pod.etcd"]);
    let identity = authority.issue_for(&node);
    authority.secure(&mut node, &identity);
    node.start();
    node.wait_until_serving();
    for (host, is_valid) in
        [("*.etcd", true), ("POD.etcd", true), ("*.pod.etcd", false), ("*.tcd", false), ("etcd", false)]
    {
        let tls = authority.client_tls(Some(&authority.issue("pod.etcd", &[host])));
        assert_eq!(visit(&node, tls).is_ok(), is_valid, "{host}");
    }
}

#[test]
fn members_make_their_own_certificates_and_keep_them() {
    let mut cluster = Cluster::plan(2, "https", &["--auto-tls", "--peer-auto-tls"]);
    cluster.start_all();
    let tls = client_tls_config(&cluster[1].data_dir().join("fixtures/client/cert.pem"), None).unwrap();
    client(&cluster[1], tls.clone()).put("key", "value").wait().unwrap();
    visit(&cluster[0], tls.clone()).unwrap_err();
    let made = format!(
        "flotilla_certificate_expiry_timestamp_seconds{{file={:?}",
        cluster[0].data_dir().join("fixtures/peer/cert.pem")
    );
    let days_left = || (cluster[0].metric(&made) - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()) / 86_400.0;
    wait_until("its expiry is a metric", || days_left().round() == 365.0);
    cluster[1].kill();
    cluster[1].start();
    assert!(client(&cluster[1], tls).get("key").wait().unwrap().is_some());
}

#[test]
fn a_live_cluster_moves_to_tls_one_member_at_a_time() {
    let (authority, mut cluster) = (Authority::new("ours"), Cluster::start(2, &[]));
    let user = authority.client_tls(Some(&authority.issue("user", &[])));
    for index in 0..2 {
        let node = &mut cluster[index];
        let identity = authority.issue_for(node);
        node.kill();
        authority.secure(node, &identity);
        node.flags.push(format!("--listen-client-urls=http://{0},https://{0}", node.client_address()));
        node.flags.push(format!("--listen-peer-urls=http://{0},https://{0}", node.peer_address()));
        node.start();
        client(node, user.clone()).put("key", "value").wait().unwrap();
        assert_eq!(http(node.client_address(), "GET /health", "", "").0, 200);
        visit(node, authority.client_tls(None)).unwrap_err();
        node.wait_for_log(&format!("listener http://{} is unprotected", node.client_address()));
    }
}
