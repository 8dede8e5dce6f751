//! The client commands, as a script sees them.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use flotilla::api::Span;
use flotilla::client::Wait;
use futures::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Cluster, Node, eventually, flotilla, wait_until};

/// A command that is killed if the test ends first.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Running {
    fn lines(&mut self, count: usize) -> String {
        // Unbuffered, so that what follows these lines stays in the pipe.
        let lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        Vec::from_iter(lines.take(count).map(Result::unwrap)).join("\n")
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// The exit code, and standard error.
    fn finish(mut self) -> (Option<i32>, String) {
        let status = eventually("the command ends", || self.0.try_wait().unwrap().ok_or("it runs"));
        (status.code(), std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap())
    }
}

fn start(node: &Node, line: &str) -> Running {
    let mut command: Command = flotilla();
    command.envs([
        ("ETCDCTL_ENDPOINTS", &*node.client_url()),
        ("ETCDCTL_COMMAND_TIMEOUT", "90s"),
        ("PATH", "/usr/bin:/bin"),
    ]);
    command.args(shlex::split(line).unwrap()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Running(command.spawn().unwrap())
}

#[track_caller]
fn feed(node: &Node, line: &str, input: &[u8]) -> Vec<u8> {
    let (mut running, mut output) = (start(node, line), Vec::new());
    running.0.stdin.take().unwrap().write_all(input).unwrap();
    running.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
    assert_eq!(running.finish(), (Some(0), String::new()), "{line}");
    output
}

#[track_caller]
fn run(node: &Node, line: &str) -> String {
    String::from_utf8(feed(node, line, b"")).unwrap()
}

#[track_caller]
fn run_json(node: &Node, line: &str) -> Value {
    serde_json::from_str(&run(node, &format!("-w json {line}"))).unwrap()
}

#[track_caller]
fn check(node: &Node, script: &[(&str, &str)]) {
    script.iter().for_each(|(line, output)| assert_eq!(run(node, line), *output, "{line}"));
}

#[track_caller]
fn check_failure(node: &Node, line: &str, code: i32, words: &str) {
    let (got, error) = start(node, line).finish();
    assert!(got == Some(code) && error.contains(words), "{line}: {got:?} {error}");
}

#[test]
fn a_cache_shows_takes_and_expiries_and_says_when_it_has_lost_touch() {
    let node = Node::alone(&["--shards=4"]);
    check(&node, &[("put jobs/2 b --ttl 1h", "OK\n"), ("put jobs/1 a", "OK\n")]);
    let mut cache = start(&node, "cache jobs/ --prefix");
    assert_eq!(cache.lines(5), "revision 3: 2 keys\njobs/1\na\njobs/2\nb");
    check(&node, &[("take jobs/ --prefix", "jobs/1\na\n"), ("take none/ --prefix", "")]);
    assert_eq!(cache.lines(3), "revision 4: 1 keys\njobs/2\nb");

    let mut reports = BufReader::new(cache.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    node.signal(Signal::STOP);
    assert!(reports.any(|line| line.contains("lost touch")));
    node.signal(Signal::CONT);
    assert!(reports.any(|line| line.contains("caught up")));

    check(&node, &[("add window 2 --ttl 100ms", "2\n")]);
    wait_until("the key has gone", || run(&node, "get window --read-from-followers").is_empty());
    check_failure(&node, "put brief x --ttl 99ms", 1, "at least 100 ms");
}

#[test]
fn keys_are_written_and_read_as_etcdctl_does_it() {
    let node = Node::alone(&["--shards=4"]);
    check(
        &node,
        &[
            ("put a 1", "OK\n"),
            ("put ab -2", "OK\n"),
            ("put a 3 --prev-kv", "OK\na\n1\n"),
            ("put b 'x y'", "OK\n"),
            ("get a", "a\n3\n"),
            ("get missing", ""),
            ("get a --rev 2 --print-value-only", "1\n"),
            ("get a --prefix", "a\n3\nab\n-2\n"),
            ("get a b --keys-only --limit 1", "a\n\n"),
            ("get '' --from-key --count-only", "3\n"),
            ("get a --prefix --sort-by MODIFY --order DESCEND --print-value-only", "3\n-2\n"),
            ("get b --hex --consistency s", "\\x62\n\\x78\\x20\\x79\n"),
            ("add ab -5", "-7\n"),
            ("get ab --min-rev 6 --print-value-only", "-7\n"),
            ("del a --prefix --prev-kv", "2\na\n3\nab\n-7\n"),
            ("compaction 5", "compacted revision 5\n"),
        ],
    );
    let listed = run_json(&node, "get b --prefix");
    let kvs = json!([{ "key": "Yg==", "value": "eCB5", "create_revision": 5, "mod_revision": 5, "version": 1 }]);
    assert_eq!((&listed["kvs"], &listed["count"], &listed["header"]["revision"]), (&kvs, &json!(1), &json!(7)));

    assert_eq!(feed(&node, "put raw", b"\x1b\xff\n"), b"OK\n");
    assert_eq!(feed(&node, "get raw --print-value-only", b""), b"\x1b\xff\n\n");
    let txn = b"value(\"b\") = \"x y\"\n\nput b z\nadd n 2\n\nget b\n";
    assert_eq!(feed(&node, "txn", txn), b"SUCCESS\n\nOK\n\n2\n");
    assert_eq!(feed(&node, "txn --interactive=false", txn), b"FAILURE\n\nb\nz\n");
    assert_eq!(start(&node, "watch b --rev 5 --prev-kv").lines(8), "PUT\nb\nx y\nPUT\nb\nx y\nb\nz");
    assert_eq!(start(&node, "watch n --rev 5 -- printenv ETCD_WATCH_VALUE").lines(4), "PUT\nn\n2\n\"2\"");
}

#[test]
fn exit_codes_say_what_went_wrong() {
    let mut node = Node::alone(&[]);
    run(&node, "put text words");
    check_failure(&node, "add text", 1, "not a decimal");
    check_failure(&node, "get a --rev 100", 1, "future revision");
    check_failure(&node, "get a b --prefix", 2, "cannot be used with");
    check_failure(&node, "version --cacert ca.pem", 2, "has no option '--cacert'");
    check_failure(&node, "get a --cacert /missing.pem", 1, "missing.pem");

    let mut unheard = start(&node, "put piped");
    drop((unheard.0.stdout.take(), unheard.0.stdin.take()));
    assert_eq!(unheard.finish(), (Some(141), String::new()));

    let mut unanswered = start(&node, "put late");
    node.kill();
    drop(unanswered.0.stdin.take());
    check_failure(&node, "put a 1 --command-timeout 2s", 3, "Connection refused");
    node.start();
    assert_eq!(unanswered.lines(1), "OK");
}

#[test]
fn leases_and_locks_are_held_and_given_back() {
    let node = Node::alone(&[]);
    let id = format!("{:016x}", run_json(&node, "lease grant 600")["ID"].as_i64().unwrap());
    assert_eq!(run(&node, &format!("put key value --lease {id}")), "OK\n");
    assert!(run(&node, &format!("lease timetolive {id} --keys")).ends_with("s), attached keys([key])\n"));
    assert_eq!(run(&node, "lease list"), format!("found 1 leases\n{id}\n"));
    for (command, output) in
        [("keep-alive --once", "keepalived with TTL(600)"), ("revoke", "revoked"), ("timetolive", "already expired")]
    {
        assert_eq!(run(&node, &format!("lease {command} {id}")), format!("lease {id} {output}\n"));
    }

    let queue_length = || node.client().list(Span::prefix("door/")).wait().unwrap().len();
    let mut holder = start(&node, "lock --ttl 600 door");
    assert!(holder.lines(1).starts_with("door/"));
    let quitter = start(&node, "lock --ttl 600 door");
    wait_until("it waits", || queue_length() == 2);
    let mut waiter = start(&node, "lock --ttl 600 door sh -c 'echo $ETCD_LOCK_REV; exit 7'");
    wait_until("both wait", || queue_length() == 3);
    for (process, code) in [(quitter, 130), (holder, 0)] {
        process.signal(Signal::INT);
        assert_eq!(process.finish().0, Some(code));
    }
    assert_eq!((waiter.lines(1), waiter.finish().0, queue_length()), ("6".into(), Some(7), 0));

    let mut loser = start(&node, "lock --ttl 9 door sh -c 'echo $ETCD_LOCK_KEY; exec sleep 600'");
    run(&node, &format!("lease revoke {}", loser.lines(1).strip_prefix("door/").unwrap()));
    assert!(matches!(loser.finish(), (Some(1), error) if error.contains("lost the lock")));

    let mut leader = start(&node, "elect chief ada");
    assert_eq!(start(&node, "elect --listen chief").lines(2), leader.lines(2));
}

#[test]
fn users_and_roles_are_managed_and_enforced() {
    let node = Node::alone(&["--bcrypt-cost=4"]);
    assert_eq!(feed(&node, "user add reader --interactive=false", b"r:1\n"), b"User reader created\n");
    check(
        &node,
        &[
            ("user add root:secret", "User root created\n"),
            ("role add apps", "Role apps created\n"),
            ("role grant-permission apps read app/ --prefix", "Role apps updated\n"),
            ("role grant-permission apps readwrite one", "Role apps updated\n"),
            ("role get apps", "Role apps\nKV Read:\n\t[app/, app0) (prefix app/)\n\tone\nKV Write:\n\tone\n"),
            ("role revoke-permission apps one", "Permission of key one is revoked from role apps\n"),
            ("user grant-role reader apps", "Role apps is granted to user reader\n"),
            ("user get reader", "User: reader\nRoles: apps\n"),
            ("auth enable", "Authentication Enabled\n"),
            ("--user root:secret put app/a 1", "OK\n"),
            ("user list --user root --password secret", "reader\nroot\n"),
            ("get app/ --prefix --user reader:r:1", "app/a\n1\n"),
        ],
    );
    check_failure(&node, "put one 1 --user reader:r:1", 1, "permission denied");
    check_failure(&node, "get app/a --user reader:wrong", 1, "authentication failed");
    check_failure(&node, "get app/a", 1, "user name is empty");
    check(&node, &[("auth disable --user root:secret", "Authentication Disabled\n"), ("role list", "apps\nroot\n")]);
}

#[test]
fn a_cluster_is_inspected_and_changed_through_any_member() {
    let mut cluster = Cluster::start(3, &[]);
    let (follower, successor) = (&cluster[cluster.follower()], cluster[cluster.follower()].id());
    wait_until("all have published their URLs", || run(follower, "member list").matches(", started, ").count() == 3);
    assert!(run(follower, &format!("move-leader {}", follower.name)).ends_with(&format!(" to {successor}\n")));
    assert_eq!(run(follower, "endpoint health --cluster").matches(" is healthy: ").count(), 3);
    assert_eq!(run_json(follower, "endpoint status")[0]["Status"]["header"]["member_id"], successor.0);
    assert_eq!(run(follower, "status").matches("| follower ").count(), 2);
    assert!(run(follower, "defrag").starts_with("Finished defragmenting"));
    assert_eq!(run(follower, "alarm list"), "");
    let hashes = run_json(follower, "endpoint hashkv --cluster --rev 1");
    assert_eq!(hashes[0]["HashKV"]["hash"], hashes[2]["HashKV"]["hash"]);
    assert_eq!(hashes[2]["HashKV"]["hash_revision"], 1);

    let joiner = Node::new("joiner", &[]);
    let added = run(follower, &format!("member add joiner --learner --peer-urls {}", joiner.peer_url()));
    assert!(
        added.contains("ETCD_NAME=\"joiner\"") && added.contains(&format!("joiner={}", joiner.peer_url())),
        "{added}"
    );
    assert!(run(follower, "member list -w table").contains("| unstarted |"));
    let id = added.split_whitespace().nth(1).unwrap();
    assert!(run(follower, &format!("member remove {id}")).contains("removed from cluster"));

    cluster[0].kill();
    check_failure(&cluster[1], "endpoint health --cluster --command-timeout 3s", 1, "unhealthy cluster");
}

fn memory_bytes(pid: u32, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn a_large_range_streams_in_bounded_memory_at_both_ends() {
    const VALUES: usize = 128;
    const VALUE_BYTES: usize = 1 << 20;
    let node = Node::alone(&[]);
    let (client, value) = (node.client(), vec![b'v'; VALUE_BYTES]);
    for batch in Vec::from_iter(0..VALUES as u8).chunks(4) {
        try_join_all(batch.iter().map(|key| client.put([*key], &value))).wait().unwrap();
    }
    let server_before = memory_bytes(node.pid(), "VmRSS:");
    let mut reader = start(&node, "get '' --prefix --print-value-only");
    let (mut output, mut line) = (reader.0.stdout.take().unwrap(), vec![0; VALUE_BYTES + 1]);
    for left in (0..VALUES).rev() {
        // Until its exec is done a child shows this process's memory, so its output comes first.
        output.read_exact(&mut line).unwrap();
        assert!(line[..VALUE_BYTES] == value);
        // With a value still to write, the command is alive.
        if left > 0 {
            // The pages of the program itself are no buffer, and a debug build has over 20 MiB of them.
            let program_bytes = memory_bytes(reader.0.id(), "RssFile:");
            let peak_bytes = memory_bytes(reader.0.id(), "VmHWM:") - program_bytes;
            assert!(peak_bytes < VALUES * VALUE_BYTES / 2, "{peak_bytes} bytes, with {left} values left");
        }
        assert!(memory_bytes(node.pid(), "VmRSS:") < server_before + VALUES * VALUE_BYTES / 2);
    }
    assert_eq!(reader.finish().0, Some(0));
}

#[test]
fn a_watch_ends_and_says_why_when_its_cluster_is_replaced() {
    let mut node = Node::alone(&["--shards=1"]);
    node.client().put("key", "value").wait().unwrap();
    let mut watch = start(&node, "watch key --rev=1");
    assert_eq!(watch.lines(3), "PUT\nkey\nvalue");
    node.kill();
    node.flags.push("--force-new-cluster".into());
    node.start();
    let (code, complaint) = watch.finish();
    assert!(code != Some(0) && complaint.contains("restored or forced"), "{complaint}");
}

#[test]
fn with_no_quorum_status_tells_who_answers_and_other_commands_say_no_leader() {
    let mut cluster = Cluster::start(3, &[]);
    let (client, primary) = (cluster.client(), cluster.primary());
    wait_until("all have published", || client.members().wait().unwrap().iter().all(|it| !it.client_urls.is_empty()));
    let survivor = (primary + 1) % 3;
    cluster[survivor].client().get("published").wait().unwrap();
    [(primary + 2) % 3, primary].into_iter().for_each(|index| cluster[index].kill());
    let survivor = &cluster[survivor];
    wait_until("it has no primary", || survivor.client().status().wait().unwrap().primary.is_none());

    let mut status = start(survivor, "status");
    let table = std::io::read_to_string(status.0.stdout.take().unwrap()).unwrap();
    let (code, complaint) = status.finish();
    assert_eq!((code, table.matches("| unreachable ").count()), (Some(1), 2), "{table}");
    assert!(complaint.contains("no leader: no member that answers"), "{complaint}");
    for (line, expected_code) in [("get key", 3), ("put key value", 4)] {
        let (code, complaint) = eventually("the command says why", || {
            let ended = start(survivor, &format!("{line} --command-timeout=2s")).finish();
            if ended.1.trim_end().ends_with("no leader") { Ok(ended) } else { Err(ended) }
        });
        assert_eq!(code, Some(expected_code), "{complaint}");
    }
}
