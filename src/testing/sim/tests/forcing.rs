//! What `--force-new-cluster` would make of each member's disk, at many moments of a run with faults.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::story::millis;
use crate::api::{KeyValue, Member, Op, Revision, Txn};
use crate::engine::node::{SalvageError, salvage};
use crate::testing::sim::nemesis::Nemesis;
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Setup};

/// Each revision's changes, in order of key.
type Revisions = BTreeMap<Revision, Vec<KeyValue>>;

fn by_revision<'a>(changes: impl Iterator<Item = &'a KeyValue>) -> Revisions {
    let mut revisions = Revisions::new();
    changes.for_each(|kv| revisions.entry(kv.mod_revision()).or_default().push(kv.clone()));
    revisions.values_mut().for_each(|changes| changes.sort_by(|left, right| left.key().cmp(right.key())));
    revisions
}

/// `None` if the disk would be refused.
fn salvaged(cluster: &Cluster, place: usize) -> Option<Revisions> {
    let mut disk = cluster.disk(place).clone();
    disk.power_loss();
    let image = match salvage(&mut disk, cluster.setup().shards, Member::default()) {
        Err(SalvageError::NoCompletePrefix) => return None,
        other => other.unwrap().image,
    };
    let changes = image.partitions.iter().flat_map(|partition| partition.changes(Revision::FIRST, 0));
    let revisions = by_revision(changes.map(|changed| changed.kv()));
    assert!(revisions.keys().map(|revision| revision.0).eq(2..=image.position.revision.0), "a revision is missing");
    // A value starts with the number of keys that its write put.
    assert!(
        revisions.values().all(|changes| changes.len() == usize::from(changes[0].value()[0])),
        "half a transaction"
    );
    Some(revisions)
}

/// Puts one or two keys, with a value that no other write has.
fn unique_write(rng: &mut Rng, key_count: u8) -> Op {
    let (first, count) = (rng.u8(..key_count), rng.u8(1..=2));
    let value = [&[count], &rng.u64(..).to_le_bytes()[..], &[0; 100]].concat();
    let success = (first..first + count).map(|key| put(format!("key/{key}"), value.clone())).collect();
    Op::Txn(Txn { success, ..Txn::default() })
}

/// Returns how many of the prefixes ended in writes that the cluster went on to void.
fn run(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut cluster = Cluster::new(Setup { shards: rng.usize(2..=4), tick: millis(40), ..Setup::new(seed) });
    // With few keys some shards stay idle.
    let (mut nemesis, key_count, mut prefixes) =
        (Nemesis::new(rng.fork(), false), [1, 3, 20][rng.usize(..3)], Vec::new());
    for _ in 0..20 {
        nemesis.mend(&mut cluster);
        let struck_after = rng.u8(..20);
        for number in 0..10 {
            if number == struck_after {
                nemesis.strike(&mut cluster);
            }
            let place = cluster.primary().unwrap_or(0);
            cluster.begin(place, unique_write(&mut rng, key_count));
            cluster.run_for(millis(1) / 4);
        }
        prefixes.extend(salvaged(&cluster, rng.usize(..3)));
        cluster.run_for(millis(rng.u64(..300)));
        prefixes.extend(salvaged(&cluster, rng.usize(..3)));
    }
    cluster.heal();
    cluster.insist("every member's disk alone gives the whole history", &[], |cluster| {
        let is_whole = |revisions: Revisions| revisions.len() as i64 + 1 == cluster.history().revision().0;
        cluster.places().all(|place| cluster.has_caught_up(place) && salvaged(cluster, place).is_some_and(is_whole))
    });

    let history = cluster.history();
    let truth = by_revision(history.events(Revision::FIRST, history.revision()).iter().map(|event| &event.kv));
    let voided = |prefix: &&Revisions| {
        let mut is_true = prefix.iter().map(|(revision, changes)| truth.get(revision) == Some(changes));
        let has_voided = is_true.any(|is_true| !is_true);
        assert!(is_true.all(|is_true| !is_true), "a write that the cluster kept follows one that it voided");
        has_voided
    };
    assert!(prefixes.len() >= 30, "refusals are rare");
    prefixes.iter().filter(voided).count()
}

#[test]
fn a_forced_cluster_starts_from_one_epochs_order_with_no_gap() {
    let voided_count: usize = (0..30).inspect(|seed| println!("seed {seed}")).map(run).sum();
    assert!(voided_count > 0, "some disks hold records that were later voided");
}
