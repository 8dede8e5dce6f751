//! One connection, as the dispatcher knows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::job::Job;
use crate::api::{self, Event, Once, Op, Request, Term, WatchResponse};
use crate::client::Endpoint;
use crate::wire::{self, BatchWriter, Deframer, Frame, Info, Kind, REPEATED_BYTES_MAX, REPLY_BYTES_MAX};

/// A ping unanswered for this long starts a search. The server is left only for one that knows better.
pub(super) const SILENCE: Duration = Duration::from_millis(100);
/// A ping unanswered for this long makes the connection's watches stale.
const TOUCH_SILENCE: Duration = Duration::from_millis(500);
/// A batch's frame stays under the size from which a server has to reserve memory for it.
const BATCH_BYTES_MAX: usize = 60 << 10;
/// Any but 0, which the `INFO` of the handshake has.
const BIND_ID: u64 = 1;
/// No job's, so that the refusal of a server that doesn't know the frame is ignored.
const ALLOW_REPEATS_ID: u64 = 2;

/// One read may repeat a response for thousands of watches, so each copies the events only when it takes them.
pub(super) type SharedResponse = WatchResponse<Arc<Vec<Event>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::client) struct ConnectionId(pub(super) u32);

pub(super) struct Connection {
    pub id: ConnectionId,
    pub endpoint: Endpoint,
    pub is_dialled: bool,
    unwritten: Vec<u8>,
    /// Calls that go after `unwritten`: gets and swaps, and puts, which a server takes whole if they are by themselves.
    batches: [BatchWriter; 2],
    /// It has asked for a core, and may send nothing until it is there.
    is_binding: bool,
    pub deframer: Deframer,
    pub has_preface: bool,
    /// Set once the handshake is over.
    pub info: Option<Info>,
    pub login_number: u32,
    pub heard: Instant,
    /// Since when an answer has been due with not a byte heard.
    asked: Option<Instant>,
    awaits_info: bool,
    /// As of the last check, its watches may be missing changes.
    pub is_out_of_touch: bool,
    pub calls: usize,
    pub watches: usize,
    allows_repeats: bool,
    /// The last watch response and its body's length, if the server may repeat it.
    repeatable: Option<(SharedResponse, usize)>,
}

impl Connection {
    /// With a `shard`, it asks to be served by that shard's core.
    pub fn new(id: ConnectionId, endpoint: Endpoint, shard: Option<u32>, now: Instant) -> Self {
        let mut unwritten = Vec::new();
        wire::put_preface(&mut unwritten);
        if let Some(shard) = shard {
            wire::put_frame(&mut unwritten, Kind::BIND, BIND_ID, &shard.to_le_bytes());
        }
        Self {
            id,
            endpoint,
            is_dialled: false,
            unwritten,
            batches: Default::default(),
            is_binding: shard.is_some(),
            deframer: Deframer::new(REPLY_BYTES_MAX),
            has_preface: false,
            info: None,
            login_number: 0,
            heard: now,
            asked: Some(now),
            awaits_info: true,
            is_out_of_touch: false,
            calls: 0,
            watches: 0,
            allows_repeats: false,
            repeatable: None,
        }
    }

    /// Where to append a frame.
    #[inline]
    pub fn output(&mut self) -> &mut Vec<u8> {
        self.batches.iter_mut().for_each(|batch| batch.finish(&mut self.unwritten));
        &mut self.unwritten
    }

    /// It is 0 only if there is nothing to write, and rises with each call.
    #[inline]
    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.len() + self.batches.iter().map(BatchWriter::call_count).sum::<usize>()
    }

    /// False if the call needs a frame of its own.
    #[inline]
    pub fn add_to_batch(&mut self, id: u64, request: &Request, once: Option<Once>) -> bool {
        let calls_max = self.info.as_ref().map_or(0, |info| info.batch_calls_max as usize);
        let bytes_max = BATCH_BYTES_MAX.min(self.request_bytes_max());
        let has_room = |batch: &BatchWriter| batch.call_count() < calls_max && batch.next_body_bytes_max() <= bytes_max;
        let batch = &mut self.batches[usize::from(matches!(request, Request::Kv(Op::Put(_))))];
        if !has_room(batch) {
            batch.finish(&mut self.unwritten);
        }
        has_room(batch) && batch.push(id, request, once)
    }

    /// False for what a connection is told before it has moved to its core.
    pub fn take_info(&mut self, frame_id: u64, info: Info) -> bool {
        self.is_binding &= frame_id != BIND_ID;
        if !self.is_binding {
            (self.info, self.asked, self.awaits_info) = (Some(info), None, false);
        }
        !self.is_binding
    }

    /// A watch is about to be opened. Only with several can a response be another's too.
    pub fn prepare_for_watch(&mut self) {
        if self.watches > 0 && !std::mem::replace(&mut self.allows_repeats, true) {
            wire::put_frame(self.output(), Kind::ALLOW_REPEATS, ALLOW_REPEATS_ID, &[]);
        }
    }

    /// What a [`Kind::WATCH_RESPONSE`] or a [`Kind::REPEAT`] says, and the credit that it has taken. Every one must come
    /// here, even if its stream is closed: the next may repeat it.
    pub fn decode_watch_response(&mut self, frame: &Frame<'_>) -> Result<(SharedResponse, usize), api::Error> {
        if frame.kind == Kind::REPEAT {
            return self.repeatable.clone().ok_or(api::Error::Malformed);
        }
        let decoded = (frame.decode::<WatchResponse>()?.map_events(Arc::new), frame.body.len());
        self.repeatable = (self.allows_repeats && frame.body.len() <= REPEATED_BYTES_MAX).then(|| decoded.clone());
        Ok(decoded)
    }

    pub fn request_bytes_max(&self) -> usize {
        self.info.as_ref().map_or(0, |info| info.request_bytes_max as usize)
    }

    #[inline]
    pub fn count_of(&mut self, job: &Job) -> &mut usize {
        if job.is_watch() { &mut self.watches } else { &mut self.calls }
    }

    pub fn hear(&mut self, now: Instant) {
        self.heard = now;
        self.asked = self.asked.filter(|_| self.info.is_none());
    }

    pub fn ping(&mut self, now: Instant) {
        self.asked.get_or_insert(now);
        if !std::mem::replace(&mut self.awaits_info, true) {
            wire::put_frame(self.output(), Kind::PING, 0, &[]);
        }
    }

    pub fn is_silent_for(&self, duration: Duration, now: Instant) -> bool {
        self.asked.is_some_and(|asked| asked + duration <= now)
    }

    pub fn has_primary(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.primary.is_some())
    }

    pub fn is_primary(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.primary == Some(info.header.member))
    }

    pub fn is_working(&self, now: Instant) -> bool {
        self.has_primary() && !self.is_silent_for(SILENCE, now)
    }

    /// True if `is_out_of_touch` has changed.
    pub fn check_touch(&mut self, now: Instant) -> bool {
        let is_out_of_touch = self.info.is_some() && (!self.has_primary() || self.is_silent_for(TOUCH_SILENCE, now));
        std::mem::replace(&mut self.is_out_of_touch, is_out_of_touch) != is_out_of_touch
    }

    /// Higher is better. A silent primary keeps its rank, since the others could only forward to it.
    pub fn rank(&self, now: Instant) -> Option<(bool, Term, bool)> {
        let term = self.info.as_ref()?.header.term;
        let is_trusted = self.is_working(now) || self.is_primary();
        Some(if is_trusted { (true, term, self.is_primary()) } else { (false, Term(0), false) })
    }
}
