//! Events as they are shared among watchers.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use bytes::Bytes;

use crate::api::{Event, KeyValue, Revision};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Native,
    Protobuf,
    Json,
}

/// An event that is encoded at most once for each protocol, however many watchers get it.
#[derive(Debug)]
pub struct SharedEvent {
    pub event: Event,
    encodings: [OnceCell<Bytes>; 3],
}

impl From<Event> for SharedEvent {
    fn from(event: Event) -> Self {
        Self { event, encodings: Default::default() }
    }
}

/// Two are equal only if they are one, which takes no look at their bytes.
impl PartialEq for SharedEvent {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl SharedEvent {
    pub fn encoded(&self, encoding: Encoding, encode: impl FnOnce(&Event) -> Bytes) -> &Bytes {
        self.encodings[encoding as usize].get_or_init(|| encode(&self.event))
    }

    pub(super) fn revision(&self) -> Revision {
        self.event.kv.mod_revision()
    }

    /// About the memory that it keeps alive, which is also more than its size in a binary response.
    pub(super) fn size_bytes(&self) -> usize {
        size_of::<Self>() + content_bytes(&self.event)
    }
}

pub fn content_bytes(event: &Event) -> usize {
    let bytes = |kv: &KeyValue| kv.key().len() + kv.value().len();
    bytes(&event.kv) + event.prev_kv.as_ref().map_or(0, bytes)
}

/// A change in the two forms that watchers ask for. Each is made when first needed.
pub struct Forms {
    event: Event,
    made: [Option<Rc<SharedEvent>>; 2],
}

impl Forms {
    pub fn new(event: Event) -> Self {
        Self { event, made: [None, None] }
    }

    pub fn get(&mut self, with_prev_kv: bool) -> Rc<SharedEvent> {
        let prev_kv = self.event.prev_kv.as_ref().filter(|_| with_prev_kv);
        let make = || Rc::new(Event { kv: self.event.kv.clone(), prev_kv: prev_kv.cloned() }.into());
        self.made[usize::from(prev_kv.is_some())].get_or_insert_with(make).clone()
    }
}

/// The bytes of all of a hub's batches.
pub type Meter = Rc<Cell<usize>>;

/// The events of whole revisions, in order, shared by the watchers that get them.
pub struct Batch {
    pub events: Vec<Rc<SharedEvent>>,
    pub size_bytes: usize,
    meter: Meter,
}

impl Batch {
    pub fn new(events: Vec<Rc<SharedEvent>>, meter: &Meter) -> Rc<Self> {
        let size_bytes = events.iter().map(|event| event.size_bytes()).sum();
        meter.set(meter.get() + size_bytes);
        Rc::new(Self { events, size_bytes, meter: meter.clone() })
    }

    /// How many of its events are below `revision`.
    pub fn count_below(&self, revision: Revision) -> usize {
        match self.events.first() {
            Some(first) if first.revision() < revision => self.events.partition_point(|e| e.revision() < revision),
            _ => 0,
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.meter.set(self.meter.get() - self.size_bytes);
    }
}
