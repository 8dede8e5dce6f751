//! Storage on a real file system, through a real ring.

use std::future::poll_fn;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::api::Term;
use crate::engine::storage::{Files, ShardStorage, StorageEvent, StorageLimits, shard_directory};
use crate::engine::types::{Entry, EntryId, EntryKind, LogIndex, LogWrite, Moment, RecoveredLog, WriteId};

const SHARD: ShardId = ShardId(1);

/// Beside the test binary, because /tmp may be a tmpfs, which accepts misaligned writes.
fn new_shard() -> tempfile::TempDir {
    let root = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    ShardStorage::create(&mut RealFiles::new(root.path()), SHARD, None).unwrap();
    root
}

fn open(root: &Path) -> (ShardStorage, RecoveredLog, Vec<u8>) {
    let mut loaded = Vec::new();
    let mut load = |chunk: &[u8]| {
        loaded.extend_from_slice(chunk);
        Ok(())
    };
    let (storage, log) =
        ShardStorage::open(&mut RealFiles::new(root), SHARD, StorageLimits::tiny(), &mut load).unwrap();
    (storage, log, loaded)
}

fn log_write(index: u64) -> LogWrite {
    let id = EntryId { term: Term(1), index: LogIndex(index) };
    let entries = vec![Entry { id, kind: EntryKind::Command, data: vec![index as u8; 9000].into() }];
    LogWrite { id: WriteId(index), hard_state: Default::default(), reset: None, entries, commit: LogIndex(index) }
}

/// Runs until storage asks for nothing more.
async fn settle(storage: &mut ShardStorage, disk: &mut Disk) -> Vec<StorageEvent> {
    let (mut requests, mut events, mut finished) = (Vec::new(), Vec::new(), Vec::new());
    poll_fn(|context| {
        loop {
            storage.poll(Moment(0), &mut requests, &mut events);
            requests.drain(..).for_each(|request| disk.submit(request));
            disk.poll_completions(context, &mut finished);
            if finished.is_empty() {
                return if disk.in_flight.is_empty() { Poll::Ready(()) } else { Poll::Pending };
            }
            finished.drain(..).for_each(|finished| storage.handle_completion(finished.completion));
        }
    })
    .await;
    events
}

#[test]
fn what_goes_through_the_ring_is_synchronous_direct_private_and_recovered() {
    let root = new_shard();
    let (mut storage, ..) = open(root.path());
    glommio::LocalExecutor::default().run(async {
        let mut disk = Disk::new(root.path()).unwrap();
        for index in 1..=40 {
            storage.write(log_write(index));
            assert_eq!(settle(&mut storage, &mut disk).await, [StorageEvent::Durable(WriteId(index))]);
            if index % 12 == 0 {
                storage.begin_checkpoint(log_write(index).entries[0].id);
                storage.push_chunk(vec![index as u8; 30_000].into());
                storage.finish_checkpoint();
                assert!(matches!(settle(&mut storage, &mut disk).await[..], [StorageEvent::CheckpointDurable(_)]));
                storage.release_replaced();
            }
        }
        let (_, log) = disk.queues[SHARD.index()][DiskQueue::Log as usize].open.as_ref().unwrap();
        let flags = rustix::fs::fcntl_getfl(log).unwrap().bits().cast_signed();
        assert_eq!(flags & (libc::O_DIRECT | libc::O_SYNC), libc::O_DIRECT | libc::O_DSYNC);
        let next_process = std::fs::File::open(log.path().unwrap().to_owned()).unwrap();
        assert!(next_process.try_lock().is_err(), "the descriptor that is written to holds a lock");
    });

    let directory = root.path().join(shard_directory(SHARD));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let files = RealFiles::new(&directory).list("").unwrap();
    assert_eq!(mode(&directory), 0o700);
    assert!(files.iter().all(|(name, _)| mode(&directory.join(name)) == 0o600));
    assert_eq!(files.iter().map(|(_, bytes)| bytes).sum::<u64>(), storage.disk_bytes());

    let (_, log, loaded) = open(root.path());
    assert_eq!(loaded, vec![36; 30_000]);
    assert_eq!(log.entries, (37..=40).flat_map(|index| log_write(index).entries).collect::<Vec<_>>());
}

#[test]
fn a_write_that_fails_names_its_file() {
    let root = new_shard();
    let (mut storage, ..) = open(root.path());
    RealFiles::new(root.path()).remove(&shard_directory(SHARD)).unwrap();
    storage.write(LogWrite { entries: Vec::new(), ..log_write(1) });
    let events = glommio::LocalExecutor::default()
        .run(async { settle(&mut storage, &mut Disk::new(root.path()).unwrap()).await });
    let [StorageEvent::Failed(error)] = &events[..] else { panic!("{events:?}") };
    assert!(error.path.starts_with("shards/01/0"), "{error}");
}
