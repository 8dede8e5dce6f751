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
    assert_eq!(config.peer_tls.unwrap().dialing.key, Path::new("/pki/peer.key"));
    assert_eq!(config.watch_limits.progress_interval, Duration::from_secs(5));
    assert!(matches!(&config.notes[..], [note] if note.ends_with("check, --feature-gates, --snapshot-count")));
}

#[test]
fn what_cannot_be_honoured_is_refused_with_its_cause() {
    for (flags, cause) in [
        ("--no-such-flag", "unexpected argument"),
        ("--auto-tls", "--cert-file"),
        ("--auth-token jwt,pub-key=a", "--auth-token is not supported"),
        ("--cors http://example.test", "--cors is not supported"),
        ("--client-cert-auth", "needs --trusted-ca-file"),
        ("--trusted-ca-file ca --cert-file a --key-file b", "would guard nothing"),
        ("--peer-cert-allowed-cn a", "needs --peer-trusted-ca-file"),
        ("--listen-client-urls https://127.0.0.1:1", "needs --cert-file"),
        ("--cert-file a", "go together"),
        ("--listen-client-urls 127.0.0.1:2379", "is not http://HOST:PORT"),
        ("--listen-client-urls unix:///run/socket", "no such scheme"),
        ("--listen-peer-urls http://host", "no port"),
        ("--shards 65", "--shards"),
        ("--cores 3-1", "a range such as"),
        ("--heartbeat-interval 100 --election-timeout 499", "at least 5 times"),
        ("--auto-compaction-mode revision --auto-compaction-retention 1h", "not a number of revisions"),
        ("--initial-cluster a=http://h:1,b=http://h:1", "listed twice"),
    ] {
        let message = refusal(load_with(flags, &[]));
        assert!(message.contains(cause), "{flags}: {message}");
    }
    assert!(refusal(load_with("", &[("ETCD_PEER_AUTO_TLS", "true")])).contains("--peer-auto-tls"));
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
                peer-transport-security:\n  cert-file: c\n  key-file: k\n  trusted-ca-file: ca\n  allowed-cn: [a, b]\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [text.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()] {
        let config = load_file(&bytes).unwrap();
        assert_eq!((config.founding.name.as_str(), config.shard_count), ("file", None));
        assert_eq!(urls(&config.listen_peer), ["https://[::1]:443"]);
        assert_eq!(config.peer_tls.unwrap().allowed_names, ["a", "b"]);
        assert_eq!(config.watch_limits.progress_interval, Duration::from_secs(5));
    }
    for (text, cause) in [("nmae: a", "no setting \"nmae\""), ("name: [a", "not YAML"), ("", "one YAML document")] {
        let message = refusal(load_file(text.as_bytes()));
        assert!(message.contains(cause), "{message}");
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
