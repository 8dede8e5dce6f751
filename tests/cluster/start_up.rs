//! A node starts, or says why it can't and what to do about it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use flotilla::client::{Client, Config, Wait};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Node, PATIENCE, flotilla, scratch, under_limit, wait_until};

#[test]
fn a_data_directory_serves_one_process() {
    let first = Node::alone(&[]);
    let mut second = Node::new("second", &["--data-dir", first.data_dir().to_str().unwrap()]);
    second.start();
    second.expect_failure(&["locked by another process", "--data-dir"]);
}

#[test]
fn a_port_in_use_is_named_and_nothing_is_founded() {
    let mut node = Node::new("late", &[]);
    let _holder = TcpListener::bind(node.peer_address()).unwrap();
    node.start();
    node.expect_failure(&[&node.peer_url(), "in use", "--listen-peer-urls"]);
    assert_eq!(fs::read_dir(node.data_dir()).unwrap().count(), 0);
}

#[test]
fn too_few_open_files_come_with_their_remedy() {
    let mut node = Node::new("limited", &[]);
    node.start_with(under_limit("-n 40"));
    node.expect_failure(&["open files", "ulimit -n"]);
}

#[test]
fn the_kernel_alone_says_how_much_locked_memory_is_needed() {
    let mut node = Node::new("limited", &[]);
    node.start_with(under_limit("-l 64"));
    wait_until("it serves, or a ring is refused", || {
        ["ready to serve", "(os error 12)): raise the limit on locked"].iter().any(|words| node.log().contains(words))
    });
}

#[test]
fn a_core_that_the_process_lacks_is_refused() {
    let mut node = Node::new("greedy", &["--cores=0-1023"]);
    node.start();
    node.expect_failure(&["--cores names core"]);
}

#[test]
fn etcds_directory_is_refused_with_the_way_to_migrate() {
    let mut node = Node::new("heir", &[]);
    fs::create_dir_all(node.data_dir().join("member/wal")).unwrap();
    node.start();
    node.expect_failure(&["etcd's files", "etcdctl snapshot save", "flotilla snapshot restore"]);
    assert_eq!(fs::read_dir(node.data_dir()).unwrap().count(), 1);
}

#[test]
fn a_store_that_is_newer_damaged_or_incomplete_is_never_served() {
    let mut node = Node::alone(&["--shards=2"]);
    node.stop();
    let path = node.data_dir().join("store/identity");
    let identity = fs::read_to_string(&path).unwrap();
    for (from, to, cause) in [("flotilla ", "flotilla 9", "newer Flotilla"), ("count\": 2", "count\": 1", "damaged")] {
        fs::write(&path, identity.replace(from, to)).unwrap();
        node.start();
        node.expect_failure(&["store/identity", cause]);
    }
    fs::write(&path, identity).unwrap();
    fs::remove_dir_all(node.data_dir().join("store/shards/01")).unwrap();
    node.start();
    node.expect_failure(&["shards/01"]);
}

#[test]
fn a_member_ignores_the_initial_flags_but_not_another_shard_count() {
    let mut node = Node::alone(&["--shards=2"]);
    let (id, revision) = (node.id(), node.client().put("key", "value").wait().unwrap());
    node.stop();
    node.flags
        .extend(["--initial-cluster=other=http://127.0.0.1:1", "--initial-cluster-state=existing"].map(String::from));
    node.start();
    assert_eq!((node.id(), node.client().get("key").wait().unwrap().unwrap().mod_revision()), (id, revision));
    node.stop();
    node.flags.push("--shards=3".into());
    node.start();
    node.expect_failure(&["has 2 shards", "snapshot restore"]);
}

#[test]
fn a_founding_that_was_cut_short_is_done_again_in_private() {
    let mut node = Node::new("again", &[]);
    fs::create_dir_all(node.data_dir().join("store.new/shards/00")).unwrap();
    node.start();
    node.wait_until_serving();
    assert!(!node.data_dir().join("store.new").exists());
    for path in ["store", "store/identity", "store/peers"] {
        assert_eq!(node.data_dir().join(path).metadata().unwrap().permissions().mode() & 0o077, 0, "{path}");
    }
}

#[test]
fn under_the_name_etcd_it_serves_and_tells_systemd() {
    let directory = scratch();
    let program = directory.path().join("etcd");
    std::os::unix::fs::symlink(crate::support::program(), &program).unwrap();
    // A socket's path must be short.
    let sockets = tempfile::tempdir().unwrap();
    let systemd = UnixDatagram::bind(sockets.path().join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let wait_for = |state: &str| {
        let mut message = [0; 64];
        while !message.starts_with(state.as_bytes()) {
            systemd.recv(&mut message).unwrap();
        }
    };
    let mut command = Command::new("sh");
    command.args(["-c", "WATCHDOG_PID=$$ exec \"$0\" \"$@\""]).arg(program).env("WATCHDOG_USEC", "5000000");
    command.env("NOTIFY_SOCKET", sockets.path().join("notify")).env("ETCD_SHARDS", "3");
    let mut node = Node::new("drop-in", &["-snapshot-count", "10000"]);
    node.start_with(command);
    wait_for("READY=1");
    wait_for("WATCHDOG=1");
    assert_eq!(node.client().status().wait().unwrap().shards.len(), 3);
    node.wait_for_log("are ignored: --snapshot-count");
    node.signal(Signal::TERM);
    wait_for("STOPPING=1");
    drop(systemd);
    assert!(node.wait_for_exit().success());
}

#[test]
fn dev_runs_three_members_and_takes_them_with_it() {
    let place = Node::new("dev", &[]);
    let mut command = flotilla();
    command.args(["dev", "--host", &place.host.to_string(), "--port", &place.client_address().port().to_string()]);
    let mut dev = command.arg("--data-dir").arg(place.data_dir()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(dev.stdout.take().unwrap()).lines();
    let is_ready = lines.any(|line| line.unwrap().contains("ready"));
    let client = Client::blocking(Config::new([place.client_url()]).unwrap()).unwrap().with_timeout(PATIENCE);
    let members = is_ready.then(|| client.members().wait());
    kill_process(Pid::from_child(&dev), Signal::INT).unwrap();
    assert!(dev.wait().unwrap().success());
    assert_eq!(members.unwrap().unwrap().len(), 3);
    // The members share its standard output, which ends only when they all have.
    assert_eq!(lines.count(), 1);
}

#[test]
fn dev_fails_if_one_member_does_though_the_others_have_a_quorum() {
    let place = Node::new("dev", &[]);
    let port = place.client_address().port();
    let _third_members_port = std::net::TcpListener::bind((place.host, port + 20)).unwrap();
    let mut command = flotilla();
    command.args(["dev", "--host", &place.host.to_string(), "--port", &port.to_string()]);
    let output = command.arg("--data-dir").arg(place.data_dir()).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]));
    assert!(String::from_utf8(output.stderr).unwrap().contains("member dev3 has ended"));
}
