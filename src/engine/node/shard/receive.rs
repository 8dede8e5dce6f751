//! Takes in a snapshot. Each chunk goes to a new checkpoint file and a new partition; the shard changes over only
//! when the file is durable, so a crash leaves it wholly on the old state or the new.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Shard;
use super::send::WINDOW_CHUNKS;
use crate::api::{MemberId, Term};
use crate::engine::node::image::ImageReader;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::SnapshotPart;
use crate::engine::types::Moment;

pub(super) struct Incoming {
    from: MemberId,
    term: Term,
    transfer: u64,
    /// The number of the next chunk to take.
    next: u64,
    waiting: BTreeMap<u64, Option<Bytes>>,
    reader: ImageReader,
    pub taken_bytes: u64,
    /// Storage has every chunk, and is making the file durable. There is no way back.
    is_complete: bool,
    progressed: Moment,
    acknowledged: Moment,
}

impl Shard {
    pub(super) fn begin_incoming(&mut self, now: Moment, from: MemberId, transfer: u64) {
        if self.incoming.as_ref().is_some_and(|incoming| incoming.transfer != transfer) {
            self.abandon_incoming();
        }
        self.incoming.get_or_insert_with(|| Incoming {
            from,
            term: self.raft.term(),
            transfer,
            next: 0,
            waiting: BTreeMap::new(),
            reader: ImageReader::default(),
            taken_bytes: 0,
            is_complete: false,
            progressed: now,
            acknowledged: now,
        });
    }

    pub(super) fn receive_chunk(
        &mut self,
        from: MemberId,
        transfer: u64,
        number: u64,
        data: Option<Bytes>,
        out: &mut Outbox,
    ) {
        let Some(incoming) = self.incoming.as_mut().filter(|it| (it.from, it.transfer) == (from, transfer)) else {
            // The sender starts another at once, which would be refused too while the last is being synced.
            if self.incoming.as_ref().is_none_or(|incoming| !incoming.is_complete) {
                out.send_snapshot(from, self.id, SnapshotPart::Over { transfer });
            }
            return;
        };
        if number < incoming.next {
            out.send_snapshot(from, self.id, SnapshotPart::Ack { transfer, next: incoming.next });
        } else if number - incoming.next < WINDOW_CHUNKS as u64 {
            incoming.waiting.insert(number, data);
        }
    }

    /// Takes the next chunk, if it is here and storage has room. True if it did.
    pub(super) fn step_incoming(&mut self, now: Moment, out: &mut Outbox) -> bool {
        let Some(next) = self.incoming.as_ref().map(|incoming| incoming.next) else { return false };
        let has_room = if next == 0 {
            self.abandon_checkpoint() && self.storage.can_begin_checkpoint()
        } else {
            self.storage.wants_chunk()
        };
        let Some(incoming) = self.incoming.as_mut().filter(|incoming| has_room && !incoming.is_complete) else {
            return false;
        };
        let Some(data) = incoming.waiting.remove(&next) else { return false };
        let (from, transfer) = (incoming.from, incoming.transfer);
        let is_valid = data.as_ref().is_none_or(|chunk| incoming.reader.load(self.id, chunk).is_ok());
        let base = incoming.reader.head().map(|head| head.base);
        let Some(base) = base.filter(|base| is_valid && base.index > self.raft.commit()) else {
            self.abandon_incoming();
            out.send_snapshot(from, self.id, SnapshotPart::Over { transfer });
            return true;
        };
        if next == 0 {
            self.storage.begin_checkpoint(base);
        }
        incoming.is_complete = data.is_none();
        incoming.taken_bytes += data.as_ref().map_or(0, |chunk| chunk.len() as u64);
        match data {
            Some(chunk) => self.storage.push_chunk(chunk),
            None => self.storage.finish_checkpoint(),
        }
        (incoming.next, incoming.progressed, incoming.acknowledged) = (next + 1, now, now);
        out.send_snapshot(from, self.id, SnapshotPart::Ack { transfer, next: next + 1 });
        true
    }

    pub(super) fn time_incoming(&mut self, now: Moment, out: &mut Outbox) {
        let Some(incoming) = &mut self.incoming else { return };
        let settings = &self.node.settings;
        let waits_for_disk = incoming.is_complete || incoming.waiting.contains_key(&incoming.next);
        if waits_for_disk && now - incoming.acknowledged >= settings.election_timeout {
            incoming.acknowledged = now;
            let ack = SnapshotPart::Ack { transfer: incoming.transfer, next: incoming.next };
            out.send_snapshot(incoming.from, self.id, ack);
        }
        if incoming.term != self.raft.term() || now - incoming.progressed >= settings.snapshot_timeout() {
            self.abandon_incoming();
        }
    }

    fn abandon_incoming(&mut self) {
        if self.incoming.take_if(|incoming| !incoming.is_complete).is_some_and(|incoming| incoming.next > 0) {
            self.storage.abort_checkpoint();
        }
    }

    pub(super) fn install_incoming(&mut self, out: &mut Outbox) {
        let incoming = self.incoming.take().expect("a checkpoint is the shard's own or a snapshot");
        let image = incoming.reader.finish();
        let (position, base) = (image.head.position, image.head.base);
        self.leave_ended_epoch(out);
        self.raft.restore(base, image.head.configuration.clone());
        // The log may have overtaken the snapshot while the file was being synced.
        if self.lead.is_none() && self.applier.applied() < base.index {
            tracing::info!(shard = self.id.0, revision = %position.revision, "installed a snapshot");
            self.end_transfers(|_| true);
            self.install(image);
            self.node.shard_counters(self.id).snapshots_installed.add(1);
            self.node.expose_reached(out);
        } else {
            self.upkeep.note_checkpoint(position, base);
        }
        out.send_snapshot(incoming.from, self.id, SnapshotPart::Over { transfer: incoming.transfer });
    }
}
