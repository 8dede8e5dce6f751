use std::fs;
use std::path::Path;

use super::*;
use crate::api::Revision;
use crate::engine::node::Image;
use crate::engine::types::Position;

fn load_with(flags: &str, environment: &[(&str, &str)]) -> anyhow::Result<Config> {
    let command = Config::with_flags(Command::new("serve").no_binary_name(true));
    let environment = environment.iter().map(|(name, value)| (name.into(), value.into()));
    Config::load(&command.try_get_matches_from(flags.split_whitespace())?, environment)
}

fn load(flags: &str) -> Config {
    load_with(flags, &[]).unwrap()
}

fn load_file(bytes: &[u8]) -> anyhow::Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    load_with(&format!("--name flag --config-file {}", file.path().display()), &[("ETCD_SHARDS", "3")])
}

fn refusal(result: anyhow::Result<Config>) -> String {
    format!("{:#}", result.err().expect("the settings are refused"))
}

#[test]
fn with_no_flags_a_node_is_alone_on_loopback() {
    let config = load("");
    assert_eq!(urls(&config.listen_client), ["http://127.0.0.1:2379"]);
    assert_eq!(config.founding.members()[0].peer_urls, ["http://127.0.0.1:2380"]);
    assert_eq!(config.settings.quota_bytes, available_memory_bytes() / 3);
    assert_eq!(config.notes, [""; 0]);
}

#[test]
fn kubeadms_flags_are_taken_with_one_note() {
    let config = load(
        "--advertise-client-urls=https://10.0.0.1:2379 --cert-file=/pki/server.crt --client-cert-auth=true
         --data-dir=/var/lib/etcd --feature-gates=InitialCorruptCheck=true --initial-cluster=one=https://10.0.0.1:2380
         --initial-advertise-peer-urls=https://10.0.0.1:2380 --key-file=/pki/server.key --name=one
         --listen-client-urls=https://127.0.0.1:2379,https://10.0.0.1:2379 --listen-metrics-urls=http://127.0.0.1:2381
         --listen-peer-urls=https://10.0.0.1:2380 --peer-cert-file=/pki/peer.crt --peer-client-cert-auth=true
         --peer-key-file=/pki/peer.key --peer-trusted-ca-file=/pki/ca.crt --snapshot-count=10000
         --trusted-ca-file=/pki/ca.crt --experimental-initial-corrupt-check=true
         --experimental-watch-progress-notify-interval=5s",
    );
    config.founding.check().unwrap();
    assert!(config.client_cert_auth && config.listen_client.len() == 2);
    assert_eq!(config.peer_tls.unwrap().dialing.unwrap().key, Path::new("/pki/peer.key"));
    assert_eq!(config.watch_limits.progress_interval, Duration::from_secs(5));
    assert!(matches!(&config.notes[..], [note] if note.ends_with("check, --feature-gates, --snapshot-count")));
}

#[test]
fn what_cannot_be_honoured_is_refused_with_its_cause() {
    for (flags, cause) in [
        ("--no-such-flag", "unexpected argument"),
        ("--auth-token jwt,pub-key=a", "cannot read \"a\""),
        ("--discovery-srv example.test", "--initial-cluster"),
        ("--listen-client-urls https://h:1 --auto-tls --client-cert-auth", "needs --trusted-ca-file"),
        ("--trusted-ca-file ca --cert-file a --key-file b", "would guard nothing"),
        ("--listen-peer-urls https://h:1 --peer-auto-tls --peer-cert-allowed-cn a", "needs --peer-trusted-ca-file"),
        ("--listen-peer-urls https://h:1 --peer-auto-tls --peer-trusted-ca-file a", "remove one"),
        ("--listen-client-urls https://127.0.0.1:1", "needs --cert-file"),
        ("--listen-client-urls https://h:1 --cert-file a", "go together"),
        ("--listen-client-urls 127.0.0.1:2379", "is not http://HOST:PORT"),
        ("--listen-client-urls unix://", "no path"),
        ("--cipher-suites AES", "is not a name"),
        ("--log-level loud", "expected debug or info"),
        ("--max-request-bytes -1", "out of range"),
        ("--listen-peer-urls http://host", "no port"),
        ("--shards 65", "--shards"),
        ("--cores 3-1", "a range such as"),
        ("--heartbeat-interval 100 --election-timeout 499", "at least 5 times"),
        ("--auto-compaction-retention often", "not a duration"),
        ("--initial-cluster a=http://h:1,b=http://h:1", "listed twice"),
    ] {
        let message = refusal(load_with(flags, &[]));
        assert!(message.contains(cause), "{flags}: {message}");
    }
}

#[test]
fn every_problem_is_told_at_once_as_the_operator_spelt_it() {
    let environment = [("ETCD_ELECTION_TIMEOUT", "100"), ("ETCD_MAX_TXN_OPS", "many")];
    let message = refusal(load_with("--heartbeat-interval 100 --shards 0", &environment));
    for words in [
        "3 problems",
        "ETCD_ELECTION_TIMEOUT is",
        "times --heartbeat-interval",
        "ETCD_MAX_TXN_OPS can't",
        "--shards can't",
    ] {
        assert!(message.contains(words), "{words}: {message}");
    }
    let message = refusal(load_file(b"Log-Level: loud\nlisten-peer-urls: https://h:1\ndiscovery-srv: example.test"));
    for words in ["Log-Level (line 1)", "needs peer-transport-security.cert-file and", "discovery-srv (line 3)"] {
        assert!(message.contains(words), "{words}: {message}");
    }
}

#[test]
fn unusual_values_have_etcds_meaning() {
    let config = load_with(
        "--quota-backend-bytes -1 --log-level=WARNING --max-request-bytes=100MiB --max-concurrent-streams=0
         --auth-token-ttl=0 --bcrypt-cost=0 --enable-grpc-gateway=false --heartbeat-interval=1 --election-timeout=5
         --max-txn-ops=0x100 --watch-progress-notify-interval=1.5s --corrupt-check-time=-1s --name=mine
         --initial-cluster=default=http://localhost:2380 --listen-client-urls=https://h:1 --auto-tls --cert-file=c --key-file=k",
        &[("ETCD_ENABLE_V2", "true"), ("ETCD_PROXY", "on"), ("ETCD_SSL_DIR", "/certs"), ("ETCD_ROOT_PASSWORD", "secret")],
    )
    .unwrap();
    let (settings, limits, default) = (&config.settings, &config.limits, load(""));
    assert_eq!((settings.quota_bytes, config.log.level), (NO_QUOTA_BYTES, LogLevel::Warn));
    assert_eq!((limits.request_bytes_max, limits.bcrypt_cost, settings.txn_ops_max), (100 << 20, 10, 256));
    assert_eq!(limits.streams_per_connection_max, default.limits.streams_per_connection_max);
    assert_eq!(
        (settings.token_ttl, settings.hash_check_interval),
        (default.settings.token_ttl, default.settings.hash_check_interval)
    );
    assert_eq!((settings.heartbeat, settings.election_timeout), (HEARTBEAT_MIN, 5 * HEARTBEAT_MIN));
    assert_eq!(config.watch_limits.progress_interval, Duration::from_millis(1500));
    assert!(limits.http.is_gateway_off && config.founding.cluster.is_none());
    assert!(config.client_tls.unwrap().self_signed.is_none() && !config.notes.concat().contains("secret"));
    assert_eq!(load("--max-request-bytes=256").limits.request_bytes_max, 256);
    for size in ["8589934592", "8_589_934_592", "0x200000000", "0100000000000", "8.589934592e+09", "8GiB", "'8 Gi'"] {
        let config = load_file(format!("quota-backend-bytes: {size}").as_bytes()).unwrap();
        assert_eq!(config.settings.quota_bytes, 8 << 30, "{size}");
    }
}

#[test]
fn keys_that_etcd_passes_over_get_a_warning() {
    let text = "socket-options:\n  reuse-port: true\ndebug: false\nlog-package-levels: a=DEBUG\ndata_dir: elsewhere\n\
                discovery:\ndiscovery-fallback: proxy\nextra: {a: [1, {b: 2}]}\nclient-transport-security:\n  ca-file:\n  \
                name: indented\n  cert-auth: false\npeer-transport-security:\n---\nname: later\n";
    let config = load_file(text.as_bytes()).unwrap();
    assert_eq!((config.founding.name.as_str(), config.data_dir), ("default", "default.flotilla".into()));
    for words in ["socket-options.reuse-port (line 2)", "debug (line 3)", "(is data-dir meant?)", "name (line 15)"] {
        assert!(config.notes.concat().contains(words), "{words}: {:?}", config.notes);
    }
    for text in ["", "# nothing\n", "---\n", "{}", "~"] {
        assert_eq!(load_file(text.as_bytes()).unwrap().founding.name, "default");
    }
}

#[test]
fn what_looks_like_a_protection_is_honoured_or_refused() {
    const SECURE: &str = "listen-client-urls: https://h:1\nclient-transport-security:\n  cert-file: c\n  key-file: k\n";
    let with = |more: &str| load_file(format!("{SECURE}{more}").as_bytes());
    for more in [
        "trusted-ca-file: ca",
        "  ca-file: ca",
        "  Trusted-CA-File: ca",
        "client-transport-security: {trusted-ca-file: ca}",
    ] {
        assert_eq!(with(more).unwrap().client_tls.unwrap().authorities, Some("ca".into()), "{more}");
    }
    for more in [
        "  trusted-ca-fiel: ca",
        "  client_cert_auth: true",
        "  verify: yes",
        "  peer-trusted-ca-file: ca",
        "allowed-cn: a",
        "tls_min_version: TLS1.3",
        "peer-transport-securty: {cert-file: c}",
        "peer-transport-security: strict",
        "tls: {require: true}",
        "cert-file: other",
        "---\ntrusted-ca-file: ca",
        "  peer-ca-file: ca",
        "tls: {ca-file: ca}",
        "peer-transport-security: {trusted-ca-file:/ca}",
        "discovery-config: {client-cert-auth: true}",
        "discovery-config: {peer-transport-security: {allowed-cn: a}}",
    ] {
        let message = refusal(with(more));
        assert!(message.contains("security setting"), "{more}: {message}");
    }
    for variable in ["ETCD_CLIENT_CERT_AUHT", "ETCD_CLIENT_TRUSTED_CA_FILE", "ETCD_PEER_ALLOWED_CN", "ETCD_KEYFILE"] {
        assert!(refusal(load_with("", &[(variable, "true")])).contains(variable));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, SECURE).unwrap();
    for variable in ["ETCD_TRUSTED_CA_FILE", "ETCD_CA_FILE"] {
        let config = load_with(&format!("--config-file {}", file.path().display()), &[(variable, "ca")]);
        assert_eq!(config.unwrap().client_tls.unwrap().authorities, Some("ca".into()), "{variable}");
    }
    with("discovery-config: {client: {secure: {cacert: ca}}}").unwrap();
}

#[test]
fn a_move_to_tls_names_the_listeners_that_are_unprotected() {
    let config = load(
        "--listen-client-urls=http://h:1 --cert-file=c --key-file=k --trusted-ca-file=ca --client-cert-auth
         --listen-peer-urls=http://h:2 --peer-cert-file=c --peer-key-file=k --peer-trusted-ca-file=ca",
    );
    assert!(config.client_tls.is_none() && config.peer_tls.unwrap().dialing.is_some());
    let unprotected = ["client listener http://h:1 is unprotected", "peer listener http://h:2 is unprotected"];
    assert!(unprotected.iter().all(|words| config.notes.concat().contains(words)), "{:?}", config.notes);
}

#[test]
fn a_file_reads_alike_in_every_style_of_yaml() {
    for text in [
        "name: a\nforce-new-cluster: yes\nheartbeat-interval: 100\nlisten-peer-urls: http://h:1, unix://h:2\n",
        "{\n\t\"name\": \"a\",\n\t\"force-new-cluster\": true,\n\t\"heartbeat-interval\":1e2,\"listen-peer-urls\": [\"http://h:1\", \"unix://h:2\"]\n}",
        "%YAML 1.1\n---\nNAME: b\nname: !!str a # again\nforce-new-cluster: On\nheartbeat-interval: '100'\nlisten-peer-urls: >\n  http://h:1,\n  unix://h:2\n...\n",
        "x: &x {name: b, force-new-cluster: y}\nname: a\n<<: [*x, {heartbeat-interval: 0144}]\nlisten-peer-urls:\n- http://h:1\n- unix://h:2\n",
    ] {
        let config = load_file(&[b"# caf\xe9\n", text.as_bytes()].concat()).unwrap();
        assert_eq!((config.founding.name.as_str(), config.force_new_cluster), ("a", true), "{text}");
        assert_eq!(
            (config.settings.heartbeat.as_millis(), urls(&config.listen_peer).join(" ")),
            (100, "http://h:1 unix://h:2".into())
        );
    }
}

#[test]
fn a_file_that_is_no_list_of_settings_is_refused() {
    let doubling = (0..40).map(|level| format!("a{}: &a{0} [*a{level}, *a{level}]\n", level + 1)).join("");
    for (text, cause) in [
        (&b"name: [a"[..], "not YAML"),
        (b"ETCD_NAME=a", "`name: value`"),
        (b"name: caf\xe9", "line 1 is not text"),
        (&b"[".repeat(100), "nests too deep"),
        (format!("a0: &a0 x\n{doubling}").as_bytes(), "too many values"),
    ] {
        let message = refusal(load_file(text));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_name_and_its_address_are_one_member() {
    let founding = |url| {
        load(&format!("--name a --initial-cluster a=http://localhost:1 --initial-advertise-peer-urls {url}")).founding
    };
    let by_address = founding("http://127.0.0.1:1");
    by_address.check().unwrap();
    assert_eq!(by_address.member_id(), founding("http://localhost:1").member_id());
    for other in ["http://127.0.0.2:1", "http://127.0.0.1:2", "https://127.0.0.1:1"] {
        assert!(founding(other).check().is_err(), "{other}");
    }
}

#[test]
fn the_last_of_a_repeated_flag_counts() {
    let config = load("--name a --listen-peer-urls http://a:1 --listen-peer-urls http://b:1,http://c:1 --name b");
    assert_eq!(urls(&config.listen_peer), ["http://b:1", "http://c:1"]);
    assert_eq!(config.founding.name, "b");
}

#[test]
fn variables_fill_in_for_flags() {
    let environment =
        [("ETCD_NAME", "variable"), ("ETCD_CORES", "0-2,7"), ("ETCD_CERT_FILE", ""), ("ETCD_SERVICE_HOST", "10.0.0.1")];
    let config = load_with("--name flag --auto-compaction-retention 2", &environment).unwrap();
    assert_eq!((config.founding.name.as_str(), config.cores), ("flag", vec![0, 1, 2, 7]));
    assert!(matches!(config.settings.auto_compaction, Some(AutoCompaction::Periodic(time)) if time.as_secs() == 7200));
    assert_eq!(config.notes.len(), 2);
}

#[test]
fn a_file_replaces_flags_and_variables_in_any_encoding() {
    let text = "name: file\nwal-dir:\nproxy: 'off'\nlisten-peer-urls: https://[::1]:443\nlog-outputs: [stderr, stdout]\n\
                watch-progress-notify-interval: 5000000000\nclient-transport-security:\n  auto-tls: false\n\
                peer-transport-security:\n  cert-file: c\n  key-file: k\n  trusted-ca-file: ca\n  allowed-cn: [a, 'b, c']\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [text.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()] {
        let config = load_file(&bytes).unwrap();
        assert_eq!((config.founding.name.as_str(), config.shard_count), ("file", None));
        assert_eq!(urls(&config.listen_peer), ["https://[::1]:443"]);
        assert_eq!(config.peer_tls.unwrap().allowed_names, ["a", "b, c"]);
        assert_eq!(config.watch_limits.progress_interval, Duration::from_secs(5));
    }
}

#[test]
fn founders_derive_the_same_ids_however_they_spell_the_cluster() {
    let a = load("--name a --initial-cluster a=http://h:1,a=http://h:3,b=http://h:2").founding;
    let b = load("--name b --initial-cluster b=http://h:2/,a=http://H:3,a=http://h:1").founding;
    let empty = || Image::empty(1, Vec::new());
    assert_eq!((a.members(), a.cluster_id(&empty())), (b.members(), b.cluster_id(&empty())));
    assert_ne!(a.member_id(), b.member_id());
    let restored = |compacted| {
        let mut image = Image { position: Position::ORIGIN.next(true), ..empty() };
        image.meta.compacted = Revision(compacted);
        a.cluster_id(&image)
    };
    assert_ne!(restored(0), a.cluster_id(&empty()));
    assert_ne!(restored(0), restored(2));
    assert_eq!(restored(2), restored(2));
    assert_ne!(a.cluster_id(&empty()), Founding { token: "other".into(), ..b }.cluster_id(&empty()));
    assert!(Founding { name: "c".into(), ..a.clone() }.check().is_err());
    assert!(Founding { name: "b".into(), ..a }.check().is_err());
}

#[test]
fn the_lowest_limit_of_a_control_group_and_its_ancestors_counts() {
    let mount = tempfile::tempdir().unwrap();
    for (file, limit) in
        [("a/b/memory.max", "max\n"), ("a/memory.max", "500\n"), ("memory/memory.limit_in_bytes", "300\n")]
    {
        let path = mount.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, limit).unwrap();
    }
    assert_eq!(memory::cgroup_limit_bytes(mount.path(), "0::/a/b\n"), Some(500));
    assert_eq!(memory::cgroup_limit_bytes(mount.path(), "5:cpu:/\n4:memory:/hidden/by/a/container\n"), Some(300));
    assert_eq!(memory::cgroup_limit_bytes(mount.path(), "0::/\n"), None);
}
