//! Streams a snapshot from the leader's memory, and paces all that the shard sends.
//!
//! A chunk is sent again only if its connection broke, or if neither the link nor the follower has shown any life for
//! the stall timeout. A follower whose disk is slow repeats its last acknowledgement to show that it has.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Shard;
use crate::api::{MemberId, Term};
use crate::engine::meta::Format;
use crate::engine::node::image::ImageWriter;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::SnapshotPart;
use crate::engine::types::{LogIndex, Moment, ShardId};

/// Chunks sent and not yet taken, which bounds the memory at both ends.
pub(super) const WINDOW_CHUNKS: usize = 32;
/// Members that know only format 1 drop chunks beyond this.
const FORMAT_1_WINDOW_CHUNKS: usize = 8;
/// On a slow link chunks shrink, down to this fraction of their size.
const CHUNK_DIVISOR_MAX: usize = 8;

pub(super) struct Outgoing {
    transfer: u64,
    /// The follower will need the log after this.
    pub base: LogIndex,
    /// With more log than this, and as much history, held for it, a newer snapshot is cheaper.
    log_bytes_max: usize,
    to: MemberId,
    term: Term,
    /// `None` once the end is in the window.
    writer: Option<ImageWriter>,
    /// The chunks from number `taken` on, of which the first `sent` are on their way.
    window: VecDeque<Option<Bytes>>,
    window_chunks_max: usize,
    taken: u64,
    sent: usize,
    share_bytes: usize,
    delivered_bytes: usize,
    progressed: Moment,
    heard: Moment,
    /// When a connection broke, until the window is sent again.
    broke: Option<Moment>,
    /// The follower has it all. The log is held until it has said so through Raft.
    is_installed: bool,
}

impl Outgoing {
    fn in_flight_bytes(&self) -> usize {
        self.window.range(..self.sent).flatten().map(Bytes::len).sum()
    }

    fn is_all_taken(&self) -> bool {
        self.writer.is_none() && self.window.is_empty()
    }
}

impl Shard {
    pub(super) fn begin_transfer(&mut self, now: Moment, to: MemberId) {
        self.outgoing.retain(|outgoing| outgoing.to != to);
        let (head, writer) = self.image_writer();
        tracing::info!(shard = self.id.0, member = %to, revision = %head.position.revision, "sending a snapshot");
        self.node.shard_counters(self.id).snapshots_sent.add(1);
        let is_format_1 = self.node.policy().format == Format::V1;
        self.outgoing.push(Outgoing {
            // Only one process ever leads a term.
            transfer: self.raft.term().0.rotate_left(32) ^ self.node.shard_counters(self.id).snapshots_sent.get(),
            base: head.base.index,
            log_bytes_max: self.catch_up_log_bytes_max() + self.raft.log_bytes(),
            to,
            term: self.raft.term(),
            writer: Some(writer),
            window: VecDeque::new(),
            window_chunks_max: if is_format_1 { FORMAT_1_WINDOW_CHUNKS } else { WINDOW_CHUNKS },
            taken: 0,
            sent: 0,
            share_bytes: self.node.settings.limits.chunk_bytes,
            delivered_bytes: 0,
            progressed: now,
            heard: now,
            broke: None,
            is_installed: false,
        });
    }

    pub(super) fn is_sending_image(&self) -> bool {
        self.outgoing.iter().any(|outgoing| outgoing.writer.is_some())
    }

    /// How far the snapshot for `member` has come, if one is being sent.
    pub(super) fn snapshot_percent(&self, member: MemberId) -> Option<u8> {
        let outgoing = self.outgoing.iter().find(|outgoing| outgoing.to == member)?;
        Some(outgoing.writer.as_ref().map_or(100, ImageWriter::percent_written))
    }

    /// Gets this shard's share of the link to each follower.
    pub(super) fn pace_followers(&mut self, now: Moment) {
        if self.id == ShardId::META {
            self.node.flow.tick(now, &self.node.settings);
        }
        self.raft.pace(|to, mut usage| {
            let mut outgoing = self.outgoing.iter_mut().find(|outgoing| outgoing.to == to);
            if let Some(outgoing) = &mut outgoing {
                usage.in_flight_bytes += outgoing.in_flight_bytes();
                usage.delivered_bytes += std::mem::take(&mut outgoing.delivered_bytes);
            }
            let share_bytes = self.node.flow.share(to, self.id, usage, &self.node.settings);
            if let Some(outgoing) = outgoing {
                outgoing.share_bytes = share_bytes;
            }
            share_bytes
        });
    }

    /// Sends one more chunk of each transfer that has room. True if any did.
    pub(super) fn step_transfers(&mut self, out: &mut Outbox) -> bool {
        let mut has_sent = false;
        for outgoing in &mut self.outgoing {
            if outgoing.broke.is_some() || outgoing.in_flight_bytes() > outgoing.share_bytes {
                continue;
            }
            if outgoing.sent == outgoing.window.len()
                && outgoing.sent < outgoing.window_chunks_max
                && let Some(writer) = &mut outgoing.writer
            {
                let full_bytes = self.node.settings.limits.chunk_bytes;
                let chunk_bytes = (outgoing.share_bytes / 2).clamp(full_bytes / CHUNK_DIVISOR_MAX, full_bytes);
                let chunk = writer.next_chunk(&self.node.slot(self.id).partition, chunk_bytes);
                outgoing.writer.take_if(|_| chunk.is_none());
                outgoing.window.push_back(chunk.map(Bytes::from));
            }
            let Some(data) = outgoing.window.get(outgoing.sent).cloned() else { continue };
            let (term, transfer, number) = (outgoing.term, outgoing.transfer, outgoing.taken + outgoing.sent as u64);
            out.send_snapshot(outgoing.to, self.id, SnapshotPart::Chunk { term, transfer, number, data });
            outgoing.sent += 1;
            has_sent = true;
        }
        has_sent
    }

    pub(super) fn handle_chunks_taken(&mut self, now: Moment, transfer: u64, next: u64) {
        let Some(outgoing) = self.outgoing.iter_mut().find(|outgoing| outgoing.transfer == transfer) else { return };
        outgoing.heard = now;
        // Once no history is pinned for it, the follower's disk may take as long as it likes.
        if outgoing.writer.is_none() {
            outgoing.progressed = now;
        }
        while let Some(chunk) = outgoing.window.pop_front_if(|_| outgoing.taken < next) {
            (outgoing.taken, outgoing.sent) = (outgoing.taken + 1, outgoing.sent.saturating_sub(1));
            outgoing.delivered_bytes += chunk.map_or(0, |chunk| chunk.len());
            outgoing.progressed = now;
            self.health.link_progress += 1;
        }
    }

    pub(super) fn handle_transfer_over(&mut self, now: Moment, transfer: u64) {
        let Some(outgoing) = self.outgoing.iter_mut().find(|outgoing| outgoing.transfer == transfer) else { return };
        if !outgoing.is_all_taken() {
            self.end_transfers(|outgoing| outgoing.transfer == transfer);
        } else if outgoing.term == self.raft.term() {
            (outgoing.is_installed, outgoing.heard) = (true, now);
            self.raft.snapshot_ended(outgoing.to);
        }
    }

    pub(in crate::engine::node) fn handle_unreachable(&mut self, now: Moment, peer: MemberId) {
        self.raft.handle_unreachable(peer);
        self.outgoing.iter_mut().filter(|outgoing| outgoing.to == peer).for_each(|outgoing| outgoing.broke = Some(now));
    }

    /// This core's connection to the peer is busy carrying data, so what waits in it is slow and not lost.
    pub(in crate::engine::node) fn handle_link_moved(&mut self, now: Moment, peer: MemberId) {
        let is_awaited = self.raft.configuration().voters.contains(&peer)
            && self.raft.matched(peer).is_some_and(|matched| matched <= self.raft.commit());
        self.health.link_progress += u64::from(is_awaited && self.raft.commit() < self.raft.last().index);
        for outgoing in self.outgoing.iter_mut().filter(|outgoing| outgoing.to == peer) {
            outgoing.heard = now;
        }
    }

    pub(super) fn time_transfers(&mut self, now: Moment) {
        let settings = &self.node.settings;
        for outgoing in &mut self.outgoing {
            // The pause lets the news of one break, from each of its connections, cause one resending.
            let has_broken = outgoing.broke.take_if(|broke| now - *broke >= settings.heartbeat).is_some();
            if !outgoing.is_all_taken() && (has_broken || now - outgoing.heard >= settings.stall_timeout()) {
                (outgoing.sent, outgoing.heard) = (0, now);
            }
        }
        while let Some(transfer) = self.outgoing.iter().find(|it| self.is_spent(now, it)).map(|it| it.transfer) {
            self.end_transfers(|outgoing| outgoing.transfer == transfer);
        }
    }

    fn is_spent(&self, now: Moment, outgoing: &Outgoing) -> bool {
        let settings = &self.node.settings;
        !self.leads_in(outgoing.term)
            || self.raft.matched(outgoing.to).is_none_or(|matched| matched >= outgoing.base)
            || self.raft.base().index > outgoing.base
            || self.raft.log_bytes() > outgoing.log_bytes_max
            || now - outgoing.progressed >= settings.snapshot_timeout()
            || (outgoing.is_all_taken() && now - outgoing.heard >= settings.stall_timeout())
    }

    pub(super) fn end_transfers(&mut self, is_over: impl Fn(&Outgoing) -> bool) {
        for outgoing in self.outgoing.extract_if(.., |outgoing| is_over(outgoing)) {
            if outgoing.term == self.raft.term() && !outgoing.is_installed {
                self.raft.snapshot_ended(outgoing.to);
            }
        }
    }
}
