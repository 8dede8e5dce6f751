//! Writing a watch response a chunk at a time. One revision may be of any size and have any number of watchers, so a
//! stream copies out only as much of the shared encodings as its client has room for.

use std::ops::Range;
use std::sync::Arc;

use super::excerpt::Excerpt;
use super::outbound::{Chunk, Writer};
use super::status::Status;
use crate::api::Event;
use crate::engine::account::Account;
use crate::engine::watch::{Encoding, Events, SharedEvent};

/// One step measures events of this many bytes, each counted as at least `EVENT_BYTES_MIN`.
const STEP_BYTES: usize = 1 << 20;
const EVENT_BYTES_MIN: usize = 256;

/// Is given the protobuf of all the response's other fields, and the size of its events.
type PutHead = fn(&[u8], usize, &mut Vec<u8>) -> Result<(), Status>;

/// How a transport spells a response: a head, each event, and a tail.
pub struct Layout {
    pub encoding: Encoding,
    pub head: PutHead,
    /// It begins with `separator_bytes` that the first event leaves out.
    pub event: fn(&Event) -> Vec<u8>,
    /// The same bytes.
    pub excerpt: fn(&Event, &mut Excerpt),
    pub separator_bytes: usize,
    pub tail_after_events: &'static [u8],
    /// A larger response is spread over several chunks.
    pub chunk_bytes_max: usize,
    pub responses_share_chunks: bool,
}

/// How far a stream has got with its present response.
#[derive(Default)]
pub struct WatchWriter {
    measured_count: usize,
    /// Of the events measured, less what has been written.
    left_bytes: usize,
    /// Once the head is written: the next event, and how much of that is written.
    next: Option<(usize, usize)>,
}

impl WatchWriter {
    /// Goes on with the response whose other fields are `fields`. False if it must be called again with the same one.
    pub fn write(
        &mut self,
        layout: &Layout,
        fields: &[u8],
        events: &Events,
        chunk: &mut Chunk,
        account: &Arc<Account>,
    ) -> Result<bool, Status> {
        let (encoder, mut work) = (events.encoder(layout.encoding, layout.event), 0);
        let copy = |shared: &SharedEvent, part: Range<usize>, out: &mut Vec<u8>| {
            Excerpt::take(part, out, |excerpt| match encoder.kept(shared) {
                Some(encoded) => excerpt.raw(encoded),
                None => (layout.excerpt)(&shared.event, excerpt),
            })
        };
        for event in &events[self.measured_count..] {
            if work >= STEP_BYTES {
                return Ok(false);
            }
            let bytes = copy(event, 0..0, &mut Vec::new());
            (self.measured_count, self.left_bytes) = (self.measured_count + 1, self.left_bytes + bytes);
            work += bytes.max(EVENT_BYTES_MIN);
        }
        if self.next.is_none() {
            self.left_bytes -= layout.separator_bytes;
            (layout.head)(fields, self.left_bytes, chunk.buffer())?;
        }
        let (index, offset) = self.next.get_or_insert((0, layout.separator_bytes));
        let mut room = chunk.make_room(account, self.left_bytes, layout.chunk_bytes_max);
        while let Some(event) = events.get(*index) {
            if room == 0 {
                return Ok(false);
            }
            let length = copy(event, *offset..offset.saturating_add(room), chunk.buffer());
            let copied = room.min(length - *offset);
            (room, self.left_bytes, *offset) = (room - copied, self.left_bytes - copied, *offset + copied);
            if *offset == length {
                (*index, *offset) = (*index + 1, 0);
            }
        }
        chunk.buffer().extend_from_slice(layout.tail_after_events);
        *self = Self::default();
        Ok(true)
    }
}
