//! Streams a snapshot from the leader's memory, a few chunks at a time.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Shard;
use crate::api::{MemberId, Term};
use crate::engine::node::image::ImageWriter;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::SnapshotPart;
use crate::engine::types::{LogIndex, Moment};

/// Chunks sent and not yet taken, which bounds the memory at both ends.
pub(super) const WINDOW_CHUNKS: usize = 8;

pub(super) struct Outgoing {
    pub transfer: u64,
    /// The follower will need the log after this.
    pub base: LogIndex,
    to: MemberId,
    term: Term,
    /// `None` once the end has been sent.
    writer: Option<ImageWriter>,
    /// The chunks from number `taken` on.
    window: VecDeque<Option<Bytes>>,
    taken: u64,
    progressed: Moment,
    resent: Moment,
}

impl Outgoing {
    fn chunk(&self, at: usize) -> SnapshotPart {
        let (number, data) = (self.taken + at as u64, self.window[at].clone());
        SnapshotPart::Chunk { term: self.term, transfer: self.transfer, number, data }
    }
}

impl Shard {
    pub(super) fn begin_transfer(&mut self, now: Moment, to: MemberId) {
        self.outgoing.retain(|outgoing| outgoing.to != to);
        let (head, writer) = self.image_writer();
        tracing::info!(shard = self.id.0, member = %to, revision = %head.position.revision, "sending a snapshot");
        self.node.shard_counters(self.id).snapshots_sent.add(1);
        self.outgoing.push(Outgoing {
            // Only one process ever leads a term.
            transfer: self.raft.term().0.rotate_left(32) ^ self.node.shard_counters(self.id).snapshots_sent.get(),
            base: head.base.index,
            to,
            term: self.raft.term(),
            writer: Some(writer),
            window: VecDeque::new(),
            taken: 0,
            progressed: now,
            resent: now,
        });
    }

    pub(super) fn is_sending_image(&self) -> bool {
        self.outgoing.iter().any(|outgoing| outgoing.writer.is_some())
    }

    /// Sends one more chunk of each transfer whose window has room. True if any did.
    pub(super) fn step_transfers(&mut self, out: &mut Outbox) -> bool {
        let mut has_sent = false;
        for outgoing in self.outgoing.iter_mut().filter(|outgoing| outgoing.window.len() < WINDOW_CHUNKS) {
            let Some(writer) = &mut outgoing.writer else { continue };
            let chunk = writer.next_chunk(&self.node.slot(self.id).partition, self.node.settings.limits.chunk_bytes);
            if chunk.is_none() {
                outgoing.writer = None;
            }
            outgoing.window.push_back(chunk.map(Bytes::from));
            out.send_snapshot(outgoing.to, self.id, outgoing.chunk(outgoing.window.len() - 1));
            has_sent = true;
        }
        has_sent
    }

    pub(super) fn handle_chunks_taken(&mut self, now: Moment, transfer: u64, next: u64) {
        let Some(outgoing) = self.outgoing.iter_mut().find(|outgoing| outgoing.transfer == transfer) else { return };
        while outgoing.taken < next && outgoing.window.pop_front().is_some() {
            outgoing.taken += 1;
            (outgoing.progressed, outgoing.resent) = (now, now);
            self.health.snapshot_chunks_taken += 1;
        }
    }

    pub(super) fn time_transfers(&mut self, now: Moment, out: &mut Outbox) {
        let (stall_timeout, resend_after) = (self.node.settings.stall_timeout(), self.node.settings.heartbeat * 4);
        let led_term = self.leads_in(self.raft.term()).then_some(self.raft.term());
        self.end_transfers(|outgoing| Some(outgoing.term) != led_term || now - outgoing.progressed >= stall_timeout);
        for outgoing in self.outgoing.iter_mut().filter(|outgoing| now - outgoing.resent >= resend_after) {
            outgoing.resent = now;
            (0..outgoing.window.len()).for_each(|at| out.send_snapshot(outgoing.to, self.id, outgoing.chunk(at)));
        }
    }

    pub(super) fn end_transfers(&mut self, is_over: impl Fn(&Outgoing) -> bool) {
        for outgoing in self.outgoing.extract_if(.., |outgoing| is_over(outgoing)) {
            if outgoing.term == self.raft.term() {
                self.raft.snapshot_ended(outgoing.to);
            }
        }
    }
}
