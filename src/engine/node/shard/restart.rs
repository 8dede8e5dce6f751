//! Rebuilds a shard while its files are read. Entries are applied as they come, and then dropped along with the
//! history that has been compacted, so a restart needs no more memory than running did.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::apply::Applier;
use crate::engine::mvcc::Budget;
use crate::engine::node::Node;
use crate::engine::node::compactions::Stated;
use crate::engine::node::image::{Head, ImageReader};
use crate::engine::order::{ArchivedCommand, Command};
use crate::engine::storage::{Files, ShardStorage, StorageError};
use crate::engine::types::{
    Configuration, Entry, EntryId, EntryKind, RecoveredLog, Seq, ShardId, Undecodable, access, decode, owned,
};

pub(super) struct Restarted {
    pub storage: ShardStorage,
    pub checkpoint: Head,
    /// It has applied every entry that is known to be committed.
    pub applier: Applier,
    /// The end of the log on disk, with the configuration at its base.
    pub log: RecoveredLog,
    pub configuration: Configuration,
}

struct Replayer<'a> {
    node: &'a Node,
    shard: ShardId,
    /// `None` once the checkpoint is installed.
    reader: Option<ImageReader>,
    checkpoint: Head,
    applier: Applier,
    /// The entry before `entries`, and the configuration there.
    base: EntryId,
    configuration: Configuration,
    /// Applied, and either not final or kept for followers that are behind.
    entries: VecDeque<Entry>,
    entry_bytes: usize,
    bytes_since_shedding: usize,
}

pub(super) fn restart(node: &Node, shard: ShardId, files: &mut dyn Files) -> Result<Restarted, StorageError> {
    let restarted = replay(node, shard, files);
    if shard == ShardId::META {
        node.compactions.note_replayed(Seq(u64::MAX));
    }
    restarted
}

fn replay(node: &Node, shard: ShardId, files: &mut dyn Files) -> Result<Restarted, StorageError> {
    let replayer = RefCell::new(Replayer::new(node, shard));
    let (storage, log) = ShardStorage::open_streaming(
        files,
        shard,
        node.settings.limits.storage.clone(),
        &mut |chunk| replayer.borrow_mut().reader.as_mut().expect("chunks precede entries").load(shard, chunk),
        Some(&mut |entry| replayer.borrow_mut().take(entry)),
    )?;
    let mut replayer = replayer.into_inner();
    replayer.install_checkpoint();
    if shard == ShardId::META {
        // Other shards' logs may show that these committed, which this one had no occasion to write down.
        log.entries.iter().for_each(|entry| note_compactions(node, entry));
    }
    replayer.shed();
    let Replayer { checkpoint, applier, base, configuration, entries, .. } = replayer;
    let log = RecoveredLog { base, entries: entries.into_iter().chain(log.entries).collect(), ..log };
    Ok(Restarted { storage, checkpoint, applier, log, configuration })
}

fn note_compactions(node: &Node, entry: &Entry) {
    if entry.kind == EntryKind::Command
        && let Ok(ArchivedCommand::Batch { frontier, records }) = access::<Command>(&entry.data)
    {
        node.compactions.note_batch(Stated { term: entry.id.term, frontier: owned(frontier) }, records);
    }
}

impl<'a> Replayer<'a> {
    fn new(node: &'a Node, shard: ShardId) -> Self {
        Self {
            node,
            shard,
            reader: Some(ImageReader::default()),
            checkpoint: Head::default(),
            applier: Applier::default(),
            base: EntryId::default(),
            configuration: Configuration::default(),
            entries: VecDeque::new(),
            entry_bytes: 0,
            bytes_since_shedding: 0,
        }
    }

    fn install_checkpoint(&mut self) {
        let Some(image) = self.reader.take().map(ImageReader::finish) else { return };
        self.checkpoint = image.head.clone();
        (self.base, self.configuration) = (image.head.base, image.head.configuration.clone());
        self.applier = Applier::install(self.node, self.shard, image);
    }

    fn take(&mut self, entry: Entry) -> Result<(), Undecodable> {
        self.install_checkpoint();
        if entry.kind == EntryKind::Configuration {
            access::<Configuration>(&entry.data)?;
        }
        self.applier.apply(self.node, self.shard, &entry, &mut Budget::endless())?;
        self.applier.set_applied(entry.id.index);
        self.entry_bytes += entry.size_bytes();
        self.bytes_since_shedding += entry.size_bytes();
        self.entries.push_back(entry);
        if self.bytes_since_shedding >= self.node.settings.limits.chunk_bytes {
            self.shed();
        }
        Ok(())
    }

    /// Frees the history and the entries that the frontier which the log last stated has made needless.
    fn shed(&mut self) {
        let (node, stated) = (self.node, self.applier.stated());
        self.bytes_since_shedding = 0;
        if self.shard != ShardId::META {
            node.compactions.await_replayed(stated.seq);
        }
        let mark = self.applier.skip_to_stated(node, self.shard);
        if self.shard == ShardId::META {
            node.compactions.note_replayed(stated.seq);
        }
        let is_discarded = node.slot(self.shard).partition.discard_step(mark, usize::MAX);
        assert!(is_discarded, "no history is longer than that");

        let final_index = self.applier.final_index(stated);
        loop {
            let is_alone = self.configuration.voters.len() + self.configuration.learners.len() == 1;
            let is_needless = is_alone || self.entry_bytes > node.retained_log_bytes_per_shard();
            let Some(entry) = self.entries.pop_front_if(|entry| is_needless && entry.id.index <= final_index) else {
                return;
            };
            self.entry_bytes -= entry.size_bytes();
            self.base = entry.id;
            if entry.kind == EntryKind::Configuration {
                self.configuration = decode(&entry.data).expect("it was checked as it was taken");
            }
        }
    }
}
