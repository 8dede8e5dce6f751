//! A shard's background work, all in small steps: checkpoints, discarding history, and trimming the log.

use super::Shard;
use crate::api::Revision;
use crate::engine::node::image::ImageWriter;
use crate::engine::node::mail::Outbox;
use crate::engine::order::PositionCell;
use crate::engine::types::{EntryId, LogIndex, Moment, Position, Seq, ShardId};

/// A follower's shard holds at most this many times its share of log for the node to expose.
const UNEXPOSED_LOG_SHARES_MAX: usize = 4;

#[derive(Default)]
pub(super) struct Upkeep {
    checkpoint: Option<Checkpoint>,
    /// The base of the newest durable checkpoint.
    checkpointed: LogIndex,
    /// The frontier of the newest durable checkpoint, while what it replaced is still kept.
    replacing: Option<Seq>,
    /// The shard's records up to this `seq` are in the log up to this index, which is not yet known to be durable.
    awaited_durable: Option<(Seq, LogIndex)>,
    discard_mark: Option<Revision>,
    discarded: Revision,
    /// The exposed position, and since when it has stood there with this shard's log stating a later one.
    outrun: Option<(Position, Moment)>,
    /// History below this may go, though the node has yet to expose its compaction.
    skipped_mark: Option<Revision>,
    /// The log's last index, and since when it has been that.
    last_grown: (LogIndex, Moment),
}

struct Checkpoint {
    position: Position,
    /// `None` once every chunk is with storage.
    writer: Option<ImageWriter>,
}

impl Upkeep {
    pub fn note_checkpoint(&mut self, position: Position, base: EntryId) {
        self.replacing = Some(position.seq);
        self.checkpointed = base.index;
    }

    /// The partition has been replaced, perhaps by one with more history.
    pub fn forget_discards(&mut self) {
        (self.discard_mark, self.skipped_mark) = (None, None);
        self.discarded = Revision::default();
    }
}

impl Shard {
    pub(super) fn plan_upkeep(&mut self, now: Moment) {
        self.release_replaced();
        self.skip_unexposed(now);
        self.trim_log();
        let mark = self.node.discardable().max(self.upkeep.skipped_mark);
        self.upkeep.discard_mark = mark.filter(|mark| *mark > self.upkeep.discarded);
        if self.upkeep.last_grown.0 != self.raft.last().index {
            self.upkeep.last_grown = (self.raft.last().index, now);
        }
        if self.is_checkpoint_due(now) {
            let (head, writer) = self.image_writer();
            self.storage.begin_checkpoint(head.base);
            self.upkeep.checkpoint = Some(Checkpoint { position: head.position, writer: Some(writer) });
        }
    }

    /// While one shard is catching up the node exposes nothing new, and the others could free neither log nor history.
    /// One that has outgrown its share goes on alone, as if it had been sent a snapshot.
    fn skip_unexposed(&mut self, now: Moment) {
        let exposed = self.node.exposed.load();
        let since = self.upkeep.outrun.filter(|(at, _)| *at == exposed).map_or(now, |(_, since)| since);
        self.upkeep.outrun = (self.lead.is_none() && self.applier.stated() > exposed).then_some((exposed, since));
        // A short wait is usual, and is sat out. But a quick link can fill the memory in that time.
        let shares_max = if now - since >= self.node.settings.election_timeout { 1 } else { UNEXPOSED_LOG_SHARES_MAX };
        if self.upkeep.outrun.is_some() && self.raft.log_bytes() > shares_max * self.node.retained_log_bytes_per_shard()
        {
            self.upkeep.skipped_mark = Some(self.applier.skip_to_stated(&self.node, self.id));
        }
    }

    /// When the log outgrows the last checkpoint, so that write amplification stays constant, or when compaction
    /// has left the files far larger than the data.
    fn is_checkpoint_due(&mut self, now: Moment) -> bool {
        let is_idle =
            self.upkeep.checkpoint.is_none() && self.incoming.is_none() && self.storage.can_begin_checkpoint();
        if !is_idle || self.node.served().is_none() {
            return false;
        }
        let bytes_min = self.node.settings.limits.checkpoint_log_bytes_min;
        let leases_bytes = if self.id == ShardId::META { self.node.leases_size_bytes() } else { 0 };
        let size_bytes = self.node.gauges(self.id).size_bytes.get() + leases_bytes;
        let threshold = self.storage.checkpoint_bytes().min(2 * size_bytes).max(bytes_min);
        // History that is about to go would only be written for nothing, but it can't put a checkpoint off for ever.
        let threshold = if self.upkeep.discard_mark.is_some() { 2 * threshold } else { threshold };
        let log_bytes = self.storage.log_bytes_since_checkpoint();
        // While nothing is compacted a checkpoint is as large as what it replaces, and only speeds the next restart.
        // So it waits for a pause in the writes, when it holds nothing up.
        let has_paused = now - self.upkeep.last_grown.1 >= self.node.settings.heartbeat
            && self.raft.durable() >= self.raft.last().index;
        let is_worthwhile = has_paused || log_bytes + self.storage.checkpoint_bytes() > 2 * size_bytes;
        let has_outgrown = log_bytes > threshold && is_worthwhile;
        let has_shrunk =
            self.upkeep.discard_mark.is_none() && self.storage.checkpoint_bytes() > 4 * size_bytes + bytes_min;
        // A follower that exposes nothing new can't shorten its log, however long that is.
        (has_outgrown || has_shrunk) && self.final_index() > self.upkeep.checkpointed
    }

    /// True if more is left.
    pub(super) fn step_upkeep(&mut self) -> bool {
        let limits = &self.node.settings.limits;
        if let Some(Checkpoint { writer: writing @ Some(_), .. }) = &mut self.upkeep.checkpoint {
            if !self.storage.wants_chunk() {
                return false;
            }
            let partition = &self.node.slot(self.id).partition;
            match writing.as_mut().and_then(|writer| writer.next_chunk(partition, limits.chunk_bytes)) {
                Some(chunk) => self.storage.push_chunk(chunk.into()),
                None => {
                    *writing = None;
                    self.storage.finish_checkpoint();
                }
            }
            return true;
        }
        // An image in progress pins the history that it is copying.
        let Some(mark) = self.upkeep.discard_mark.filter(|_| !self.is_sending_image()) else { return false };
        if !self.node.slot(self.id).partition.discard_step(mark, limits.step_keys) {
            return true;
        }
        self.upkeep.discard_mark = None;
        self.upkeep.discarded = mark;
        self.publish_sizes();
        self.node.gauges(self.id).discarded_revision.set(mark.0.unsigned_abs());
        false
    }

    /// Makes way for a snapshot. False if the checkpoint is too far on to be given up.
    pub(super) fn abandon_checkpoint(&mut self) -> bool {
        if self.upkeep.checkpoint.take_if(|checkpoint| checkpoint.writer.is_some()).is_some() {
            self.storage.abort_checkpoint();
        }
        self.upkeep.checkpoint.is_none()
    }

    pub(super) fn handle_checkpoint_durable(&mut self, base: EntryId, out: &mut Outbox) {
        match self.upkeep.checkpoint.take() {
            Some(checkpoint) => {
                self.upkeep.note_checkpoint(checkpoint.position, base);
                self.node.shard_counters(self.id).checkpoints.add(1);
            }
            None => self.install_incoming(out),
        }
    }

    /// What a checkpoint replaced stays until every local shard is durable up to its frontier. Until then only the
    /// older files give a prefix that is complete on this disk, from which a new cluster could be forced.
    ///
    /// A shard is durable by its log's index, never by a checkpoint's position: salvage relies on any log that runs
    /// through the newest checkpoint's base holding every record up to a released position.
    fn release_replaced(&mut self) {
        let exposed = self.node.exposed.load().seq;
        let (seq, index) = *self.upkeep.awaited_durable.get_or_insert((exposed, self.raft.commit()));
        let gauge = &self.node.gauges(self.id).durable_seq;
        if self.raft.durable() >= index {
            self.upkeep.awaited_durable = None;
            gauge.set(gauge.get().max(seq.0));
        }
        let shards = &self.node.shards;
        let is_durable = |seq: &mut Seq| shards.iter().all(|shard| shard.gauges.durable_seq.get() >= seq.0);
        if self.upkeep.replacing.take_if(is_durable).is_some() {
            self.storage.release_replaced();
        }
    }

    /// A follower that is catching up keeps its place in the log for as long as that is cheaper than a snapshot. So it
    /// converges under any load that its link can carry.
    pub(super) fn catch_up_log_bytes_max(&self) -> usize {
        2 * self.node.retained_log_bytes_per_shard() + self.node.gauges(self.id).size_bytes.get() as usize
    }

    /// Frees final entries that no follower is likely to need.
    fn trim_log(&mut self) {
        let final_index = self.final_index();
        let seats = self.seats();
        let share_bytes = self.node.retained_log_bytes_per_shard();

        let mut bytes = self.raft.log_bytes();
        let bytes_max = self.catch_up_log_bytes_max();
        let base = self.raft.base().index;
        let catching_up = seats.iter().filter(|seat| seat.is_active && seat.matched >= base).map(|seat| seat.matched);
        let needed_after = catching_up.chain(self.outgoing.iter().map(|outgoing| outgoing.base)).min();
        let held_by_all =
            if seats.len() > 1 { LogIndex(self.node.gauges(self.id).held_by_all_index.get()) } else { final_index };
        let mut through = base;
        while through < final_index && (bytes > share_bytes || through < held_by_all) {
            if bytes <= bytes_max && needed_after.is_some_and(|index| through >= index) {
                break;
            }
            through = through.next();
            let entry = self.raft.entry(through).expect("an applied entry after the base is in memory");
            bytes = bytes.saturating_sub(entry.size_bytes());
        }
        self.raft.compact(through);
    }
}
