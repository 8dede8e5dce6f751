//! The commands in the docs, run as they are written.

use std::fs;
use std::path::Path;
use std::process::Command;

use flotilla::api::{Alarm, AlarmKind, AlarmRequest};
use flotilla::client::Wait;

use crate::support::snapshot::{fails, save, succeeds};
use crate::support::{Cluster, Node, program, scratch, wait_until};

/// What stands for the host's own tools. A loop that would wait fails instead.
const HOST: &str = r#"
flotilla() { "$FLOTILLA" "$@"; }
systemctl() { :; }
runuser() { shift 3; "$@"; }
install() { while [ $# -gt 2 ]; do shift; done; [ "$1" = flotilla ] || cp "$1" "$2"; }
sleep() { echo "still waiting" >&2; exit 1; }
"#;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// The first block of commands under the heading.
fn block(page: &str, heading: &str) -> String {
    let page = read(page);
    page.split_once(heading).unwrap().1.split_once("```sh").unwrap().1.split_once("```").unwrap().0.to_owned()
}

fn shell(commands: &str) -> Command {
    let mut command = Command::new("sh");
    command.env("FLOTILLA", program()).args(["-ec", &format!("{HOST}{commands}")]);
    command
}

#[test]
fn the_rolling_restart_goes_on_while_nospace_stands() {
    let node = Node::alone(&[]);
    let mut restart = shell(&block("docs/operations.md", "## Rolling restart"));
    restart.env("ETCDCTL_ENDPOINTS", node.client_url()).env("ETCDCTL_COMMAND_TIMEOUT", "90s");
    let raise = |kind| node.client().execute(AlarmRequest::Raise(Alarm { member: node.id(), kind })).wait().unwrap();
    raise(AlarmKind::NoSpace);
    wait_until("the member has its URLs", || !node.client().members().wait().unwrap()[0].client_urls.is_empty());
    succeeds(&mut restart);
    raise(AlarmKind::Corrupt);
    fails(&mut restart, "still waiting");
}

#[test]
fn the_restore_fits_the_set_up() {
    let (mut cluster, directory) = (Cluster::start(3, &["--shards=6"]), scratch());
    cluster.client().put("key", "saved").wait().unwrap();
    succeeds(&mut save(&directory.path().join("backup.flotilla"), &cluster[0]));
    cluster.client().put("key", "lost").wait().unwrap();
    cluster.nodes.iter_mut().for_each(Node::kill);

    let mut settings = read("tuning/flotilla.env");
    for (number, node) in (1..).zip(&cluster.nodes) {
        settings = settings.replace(&format!("https://10.0.0.{number}:2380"), &node.peer_url());
    }
    for (number, node) in (1..).zip(&cluster.nodes) {
        let own = settings.replace("ETCD_NAME=node1", &format!("ETCD_NAME=node{number}"));
        fs::write(directory.path().join("flotilla.env"), own).unwrap();
        let commands = block("docs/recovery.md", "## Restoring")
            .replace("/etc/flotilla", ".")
            .replace("/var/lib/flotilla", node.data_dir().to_str().unwrap());
        succeeds(shell(&commands).current_dir(&directory));
    }
    cluster.start_all();
    assert_eq!(cluster.client().get("key").wait().unwrap().unwrap().value(), b"saved");
}
