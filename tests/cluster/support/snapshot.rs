//! `flotilla snapshot`, as an operator runs it.

use std::path::Path;
use std::process::Command;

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
