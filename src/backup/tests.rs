//! Backups of random stores, through both formats, and damaged.

use std::io::Cursor;

use sha2::{Digest, Sha256};

use super::fuzzing::restored;
use super::*;
use crate::api::*;
use crate::engine::auth::TokenLife;
use crate::engine::mvcc::{Partition, Replica};
use crate::engine::node::fuzzing::{SIGNING_KEY, example_meta};
use crate::engine::types::{Caller, Encode, ShardId};
use crate::testing::fixture::{Generator, Store, put};

struct Serving<'a>(&'a Store);

impl Replica for Serving<'_> {
    fn shard_count(&self) -> usize {
        self.0.partitions.len()
    }

    fn present(&self) -> Option<Revision> {
        Some(self.0.newest)
    }

    fn compacted(&self) -> Revision {
        self.0.compacted
    }

    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition)) {
        visit(&self.0.partitions[shard.index()]);
    }
}

fn write_randomly(store: &mut Store, generator: &mut Generator, count: usize) {
    for _ in 0..count {
        generator.newest = store.newest;
        store.execute(&generator.op(2)).ok();
    }
}

/// Its mark is set, and none of its history has been discarded yet.
fn random_store(generator: &mut Generator) -> Store {
    let mut store = Store::new(3);
    write_randomly(&mut store, generator, 100);
    store.compacted = Revision(generator.rng.i64(0..=store.newest.0));
    write_randomly(&mut store, generator, 100);
    store
}

fn back_up(store: &mut Store, mut between_steps: impl FnMut(&mut Store)) -> Result<Vec<u8>, Error> {
    let (mut writer, mut file) = (Writer::new(ClusterId(1), store.newest, example_meta(store.compacted)), Vec::new());
    while let Some(chunk) = writer.next_chunk(&Serving(store))? {
        file.extend(chunk);
        between_steps(store);
    }
    Ok(file)
}

fn read_bytes(file: &[u8]) -> Result<Contents, BackupError> {
    read(&mut Cursor::new(file))
}

/// The store at each readable revision, and the events that a watcher gets.
fn observe(store: &mut Store, revision: Revision) -> (Vec<OpResult>, Vec<Event>) {
    let compacted = store.compacted;
    let range = |revision| Op::Range(Range { span: Span::all(), revision: Revision(revision), ..Range::default() });
    let states = (compacted.0.max(1)..=revision.0).map(|past| store.read(&range(past), revision).unwrap()).collect();
    let mut changes: Vec<_> = store.partitions.iter().flat_map(|partition| partition.changes(compacted, 0)).collect();
    changes.retain(|changed| changed.kv().mod_revision() <= revision);
    changes.sort_by_key(|changed| changed.order());
    (states, changes.iter().map(|changed| changed.to_event(compacted)).collect())
}

fn reseal(file: &mut Vec<u8>) {
    file.truncate(file.len() - 32);
    file.extend(Sha256::digest(&file));
}

#[test]
fn a_backup_taken_amid_writes_discarding_and_snapshots_restores_to_any_shard_count() {
    for seed in 0..6 {
        let generator = &mut Generator::new(seed, 40);
        let mut store = random_store(generator);
        // Large enough that each shard takes several steps.
        for number in 0..8 {
            store.run(put(format!("large/{number}"), vec![7; 100_000]));
        }
        if seed % 4 == 0 {
            store.compacted = Revision(store.newest.0 - 2);
        }
        let revision = store.newest;
        let expected = observe(&mut store, revision);
        let file = back_up(&mut store, |store| {
            write_randomly(store, generator, 3);
            let mark = store.compacted;
            store.partitions.iter_mut().for_each(|partition| _ = partition.discard_step(mark, 5));
            store.reload(1 << 20);
        });
        let file = file.unwrap();
        assert_eq!(file.len() % 512, 32);

        let (mut copy, _) = restored(read_bytes(&file).unwrap(), [1, 2, 7][seed as usize % 3]).unwrap();
        assert_eq!((copy.newest, copy.compacted), (revision, store.compacted));
        assert!(observe(&mut copy, revision) == expected, "seed {seed}");
        assert_eq!(copy.hash(revision, 100), store.hash(revision, 100));
    }
}

#[test]
fn a_backup_fails_if_a_snapshot_takes_its_history_away() {
    let mut store = Store::new(2);
    store.run(put("key", "value"));
    assert_eq!(back_up(&mut store, |store| store.compact(store.newest)), Err(Error::Compacted));
}

#[test]
fn users_and_leases_are_restored_and_the_signing_key_is_not() {
    let file = back_up(&mut Store::new(1), |_| {}).unwrap();
    assert!(!file.windows(32).any(|bytes| bytes == SIGNING_KEY));
    let (original, (_, mut copy)) = (example_meta(Revision(0)), restored(read_bytes(&file).unwrap(), 1).unwrap());
    assert_eq!(copy.leases, original.leases);
    assert_eq!(copy.auth.authorize_root(&Caller::Anonymous, 0), Err(Error::UserNameEmpty));

    let login = AuthRequest::Authenticate { user: "root".into(), password: Password::Hashed(Secret("hash".into())) };
    assert_eq!(
        copy.auth.answer(&login, || TokenLife::Fixed { expiry_unix_seconds: 0 }),
        Err(Error::NoPrimary),
        "no key has been drawn yet"
    );
    copy.auth.apply(&copy.auth.evaluate(&AuthRequest::Enable, SIGNING_KEY).unwrap());
    assert_eq!(copy.auth, original.auth);
}

#[test]
fn a_bump_moves_the_revision_on_and_compacts_the_past() {
    let mut store = Store::new(2);
    let old = store.run(put("key", "old"));
    store.run(put("key", "new"));
    let mut contents = read_bytes(&back_up(&mut store, |_| {}).unwrap()).unwrap();
    assert!(matches!(contents.bump(u64::MAX / 2), Err(BackupError::BumpTooLarge)));
    contents.bump(1000).unwrap();

    let (mut copy, _) = restored(contents, 2).unwrap();
    assert_eq!(copy.execute(&Op::Range(Range { revision: old, ..Range::new(Span::all()) })), Err(Error::Compacted));
    let everything = Op::Range(Range::new(Span::all()));
    assert_eq!(copy.execute(&everything), store.execute(&everything));
    assert_eq!(copy.run(put("key", "newer")), Revision(1004));
}

#[test]
fn any_flipped_bit_or_truncation_is_refused() {
    let mut store = Store::new(2);
    store.run(put("key", "value"));
    let file = back_up(&mut store, |_| {}).unwrap();
    for offset in (0..file.len()).step_by(3) {
        let mut flipped = file.clone();
        flipped[offset] ^= 1 << (offset % 8);
        assert!(matches!(read_bytes(&flipped), Err(BackupError::Checksum)));
        assert!(matches!(read_bytes(&file[..offset]), Err(BackupError::Checksum)));
    }
}

#[test]
fn a_change_that_is_listed_twice_is_refused() {
    let mut store = Store::new(1);
    store.run(put("key", "value"));
    let mut contents = read_bytes(&back_up(&mut store, |_| {}).unwrap()).unwrap();
    contents.versions.extend_from_within(..);
    assert!(matches!(contents.checked(), Err(BackupError::Damaged("it holds a change twice"))));
}

#[test]
fn a_backup_cannot_bring_its_own_signing_key() {
    let mut file = back_up(&mut Store::new(1), |_| {}).unwrap();
    let changes = example_meta(Revision(0)).auth.to_changes().encode();
    let mut section = [format::section::AUTH, changes.len() as u32].map(u32::to_le_bytes).concat();
    section.extend(changes);
    let head_end = Writer::new(ClusterId(1), Revision::FIRST, Default::default())
        .next_chunk(&Store::new(1))
        .unwrap()
        .unwrap()
        .len();
    let padding = vec![0; section.len().next_multiple_of(512) - section.len()];
    file.splice(head_end..head_end, section);
    file.extend(padding);
    reseal(&mut file);
    assert!(matches!(read_bytes(&file), Err(BackupError::Damaged("it holds a key that signs tokens"))));
}

#[test]
fn a_newer_format_is_refused() {
    let mut file = back_up(&mut Store::new(1), |_| {}).unwrap();
    file[MAGIC.len()] = FORMAT_VERSION as u8 + 1;
    reseal(&mut file);
    assert!(matches!(read_bytes(&file), Err(BackupError::NewerFormat(version)) if version == FORMAT_VERSION + 1));
}

#[cfg(feature = "server")]
mod through_etcds_format {
    use super::*;
    use crate::engine::meta::Gap;

    fn export(store: &mut Store) -> (Contents, Vec<u8>) {
        let (contents, mut file) = (read_bytes(&back_up(store, |_| {}).unwrap()).unwrap(), Cursor::default());
        etcd::export(&contents, &mut file).unwrap();
        verify(&mut file).unwrap();
        (contents, file.into_inner())
    }

    fn accounts(contents: &Contents) -> (Vec<AuthResponse>, Vec<Option<Secret>>) {
        let users = contents.user_names().into_iter().map(|user| AuthRequest::UserGet { user });
        let roles = contents.role_names().into_iter().map(|role| AuthRequest::RoleGet { role });
        let answers = users.chain(roles).chain([AuthRequest::Status]).map(|request| contents.ask(&request));
        (answers.collect(), contents.user_names().iter().map(|user| contents.auth.password_hash(user)).collect())
    }

    #[test]
    fn nothing_is_lost_but_the_shard_count() {
        for seed in [0, 1, 2, 8] {
            let mut store = random_store(&mut Generator::new(seed, 40));
            // A leaf each, so that some trees have three levels, and some leaves take several pages.
            for number in 0..seed * 15 {
                store.run(put(format!("large/{number}"), vec![7; 3000 + 50 * number as usize]));
            }
            let (contents, file) = export(&mut store);
            let imported = etcd::import(Cursor::new(file)).unwrap();
            assert_eq!(accounts(&imported), accounts(&contents));
            // Only the salts of tokens differ.
            assert!(imported.versions.iter().all(|kv| contents.versions.contains(kv)));
            let (auth, versions) = (imported.auth.clone(), imported.versions.clone());
            assert!(imported == Contents { shard_count: None, auth, versions, ..contents });
            let (revision, mut copy) = (store.newest, restored(imported, 2).unwrap().0);
            assert!(observe(&mut copy, revision) == observe(&mut store, revision), "seed {seed}");
        }
    }

    #[test]
    fn an_export_is_compacted_past_the_last_gap() {
        let mut store = Store::new(1);
        for (key, value) in [("a", "old"), ("a", "new"), ("b", "only")] {
            store.run(put(key, value));
        }
        let gaps = vec![Gap { last_kept: store.newest, resumed: Revision(1000) }];
        let contents = Contents { revision: Revision(1000), gaps, ..export(&mut store).0 };
        let mut file = Cursor::<Vec<u8>>::default();
        etcd::export(&contents, &mut file).unwrap();
        let imported = etcd::import(Cursor::new(file.into_inner())).unwrap();
        assert_eq!((imported.revision, imported.compacted), (Revision(1000), Revision(1000)));
        assert_eq!(imported.versions, contents.versions[1..]);
    }

    #[test]
    fn a_tree_that_leads_back_to_itself_is_refused() {
        let mut store = Store::new(1);
        for key in ["a", "b"] {
            store.run(put(key, vec![7; 3000]));
        }
        let (_, mut file) = export(&mut store);
        let branch = (0..file.len()).step_by(4096).find(|page| file[page + 8] == 1).unwrap();
        file.copy_within(branch..branch + 8, branch + 24);
        assert!(matches!(etcd::import(Cursor::new(file)), Err(BackupError::Damaged(cause)) if cause.contains("tree")));
    }
}
