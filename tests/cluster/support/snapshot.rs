//! `flotilla snapshot`, as an operator runs it.

use std::path::Path;
use std::process::Command;

use flotilla::api::{self, Op, Put, Range, Revision, Span, Txn, WatchCreate};
use flotilla::client::{Client, Error, Wait};

use super::{Node, flotilla};

pub fn command(action: &str, file: &Path) -> Command {
    let mut command = flotilla();
    command.args(["snapshot", action]).arg(file);
    command
}

/// Makes the node's data directory, for the cluster that its `--initial-cluster` names or for itself alone.
pub fn restore(file: &Path, node: &Node) -> Command {
    let mut command = command("restore", file);
    command.args(["--name", &node.name, "--initial-advertise-peer-urls", &node.peer_url(), "--data-dir"]);
    command.arg(node.data_dir()).args(node.flags.iter().filter(|flag| flag.starts_with("--initial-cluster=")));
    command
}

pub fn save(file: &Path, node: &Node) -> Command {
    let mut command = command("save", file);
    command.args(["--endpoints", &node.client_url(), "--command-timeout=90s"]);
    command
}

/// Returns what it printed.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && error.contains(cause), "{}: {error}", output.status);
}

/// Whatever a client that saw the revision asks of it is refused as compacted.
#[track_caller]
pub fn assert_is_lost(client: &Client, revision: Revision) {
    let past = Range { revision, ..Range::new(Span::key("key")) };
    let writing = Txn { success: vec![Op::Range(past.clone()), Put::new("never", "").into()], ..Txn::default() };
    let refusals = [
        client.execute(Range { span: Span::all(), ..past.clone() }).wait().err(),
        client.execute(Range { min_revision: revision, ..Range::new(Span::key("key")) }).wait().err(),
        client.execute(past).wait().err(),
        client.execute(writing).wait().err(),
        client.hash(revision).wait().err(),
        client.compact(revision).wait().err(),
    ];
    assert_eq!(refusals, [const { Some(Error::Refused(api::Error::Compacted)) }; 6]);
    let resumed = WatchCreate { span: Span::all(), start_revision: revision.next(), ..WatchCreate::default() };
    let changes = client.watch_with(resumed).wait().and_then(|mut watch| watch.changes().wait());
    assert!(matches!(changes, Err(Error::Compacted(mark)) if mark > revision), "{changes:?}");
}
