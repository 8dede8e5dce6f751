//! `--force-new-cluster`.

use flotilla::api::{Range, Revision, Span};
use flotilla::client::{Cause, Error, Wait};

use crate::support::snapshot::{assert_is_lost, restore, save, succeeds};
use crate::support::{Cluster, Load, Node, scratch};

const FORCE: &str = "--force-new-cluster";

#[test]
fn a_forced_cluster_keeps_the_history_and_gives_out_no_revision_again() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster.client_config());
    load.wait_for_progress();
    load.finish_and_check(&cluster);
    let client = cluster.client();
    let kept = client.execute(Range::new(Span::all())).wait().unwrap();
    cluster[0].stop();
    let lost = client.put("lost", "").wait().unwrap();
    let mut watch = client.watch(Span::prefix("quiet")).wait().unwrap();
    [1, 2].into_iter().for_each(|index| cluster[index].kill());

    cluster[0].flags.push(FORCE.into());
    cluster[0].start();
    let client = cluster[0].client();
    let forced = client.execute(Range { revision: kept.header.revision, ..Range::new(Span::all()) }).wait().unwrap();
    assert_eq!(forced.result, kept.result);
    assert!(forced.header.cluster != kept.header.cluster && forced.header.term > kept.header.term);
    assert_eq!(client.members().wait().unwrap().len(), 1);
    let after = client.put("after", "").wait().unwrap();
    assert!(after > Revision(lost.0 + 1_000_000_000_000), "{after} follows the lost {lost}");
    assert_is_lost(&client, lost);
    let ending = watch.changes().wait().unwrap_err();
    assert!(matches!(ending, Error::NotApplied(Cause::Replaced { is_origin: true, .. })), "{ending}");
}

#[test]
fn a_leftover_flag_never_splits_a_cluster_and_a_new_forcing_is_possible() {
    let mut cluster = Cluster::start(1, &[]);
    cluster[0].stop();
    cluster[0].flags.push(FORCE.into());
    cluster.start_all();
    cluster.add("second", false);
    cluster.add("third", false);
    let identity = |node: &Node| {
        let client = node.client();
        (client.status().wait().unwrap().header.cluster, client.members().wait().unwrap().len())
    };
    let forced = identity(&cluster[1]);
    assert_eq!(forced.1, 3);

    cluster[0].stop();
    cluster.start_all();
    assert_eq!(identity(&cluster[0]), forced);
    cluster[0].wait_for_log("is ignored");

    cluster[1].stop();
    cluster[1].flags.push(FORCE.into());
    cluster[1].start();
    cluster[1].expect_failure(&["would split the cluster"]);
    // A service manager starts it again and again, and so also at a moment when the others are down.
    [0, 2].into_iter().for_each(|index| cluster[index].kill());
    cluster[1].start();
    cluster[1].wait_for_log("listening");
    cluster.start_all();
    assert_eq!(identity(&cluster[1]), forced);

    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster[0].flags.pop();
    cluster[0].start();
    cluster[0].wait_for_log("listening");
    cluster[0].kill();
    cluster[0].flags.push(FORCE.into());
    cluster[0].start();
    let again = identity(&cluster[0]);
    assert!(again.0 != forced.0 && again.1 == 1);
}

#[test]
fn a_leftover_flag_splits_no_restored_cluster() {
    let (source, directory) = (Node::alone(&["--shards=1"]), scratch());
    let (file, mut cluster) = (directory.path().join("backup"), Cluster::plan(2, "http", &["--shards=1"]));
    succeeds(&mut save(&file, &source));
    cluster.nodes.iter().for_each(|node| drop(succeeds(&mut restore(&file, node))));
    cluster[0].flags.push(FORCE.into());
    cluster[0].start();
    cluster[0].wait_for_log("listening");
    cluster[1].start();
    assert_eq!(cluster[0].client().members().wait().unwrap().len(), 2);
}

#[test]
fn no_cluster_is_forced_in_an_empty_directory() {
    let mut node = Node::new("empty", &[FORCE]);
    node.start();
    node.expect_failure(&["needs a member's data"]);
}
