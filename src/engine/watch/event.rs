//! Events as they are shared among watchers, on all cores.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use crate::api::{Event, KeyValue, Revision};
use crate::engine::account::{Account, Class, Reservation};
use crate::engine::sync::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Native,
    Protobuf,
    Json,
}

#[derive(Debug)]
pub struct SharedEvent {
    pub event: Event,
    encodings: [OnceLock<Box<[u8]>>; 3],
}

impl From<Event> for SharedEvent {
    fn from(event: Event) -> Self {
        Self { event, encodings: Default::default() }
    }
}

impl SharedEvent {
    pub(super) fn revision(&self) -> Revision {
        self.event.kv.mod_revision()
    }

    /// About the memory that it keeps alive unencoded, which is also more than its size in a binary response.
    pub(super) fn size_bytes(&self) -> usize {
        size_of::<Self>() + 4 * size_of::<usize>() + content_bytes(&self.event)
    }
}

pub fn content_bytes(event: &Event) -> usize {
    let bytes = |kv: &KeyValue| kv.key().len() + kv.value().len();
    bytes(&event.kv) + event.prev_kv.as_ref().map_or(0, bytes)
}

/// A change in the two forms that watchers ask for. Each is made when first needed.
pub struct Forms {
    event: Event,
    made: [Option<Arc<SharedEvent>>; 2],
}

impl Forms {
    pub fn new(event: Event) -> Self {
        Self { event, made: [None, None] }
    }

    pub fn get(&mut self, with_prev_kv: bool) -> Arc<SharedEvent> {
        let prev_kv = self.event.prev_kv.as_ref().filter(|_| with_prev_kv);
        let make = || Arc::new(Event { kv: self.event.kv.clone(), prev_kv: prev_kv.cloned() }.into());
        self.made[usize::from(prev_kv.is_some())].get_or_insert_with(make).clone()
    }
}

/// Events on their way to becoming a batch.
#[derive(Debug, Default)]
pub struct Gathered {
    pub events: Vec<Arc<SharedEvent>>,
    pub size_bytes: usize,
}

impl Gathered {
    pub fn push(&mut self, event: Arc<SharedEvent>) {
        self.size_bytes += event.size_bytes();
        self.events.push(event);
    }

    pub fn seal(self, account: &Arc<Account>) -> Arc<SharedBatch> {
        let mut reservation = account.open(Class::Events);
        reservation.set(self.size_bytes);
        Arc::new(SharedBatch { gathered: self, reservation: Mutex::new(reservation) })
    }
}

/// The events of whole revisions, in order, and at least one.
#[derive(Debug)]
pub struct SharedBatch {
    pub gathered: Gathered,
    /// For the events and their encodings.
    reservation: Mutex<Reservation>,
}

impl SharedBatch {
    pub fn last_revision(&self) -> Revision {
        self.gathered.events.last().expect("no batch is empty").revision()
    }
}

/// One core's hold on a batch. Its watchers count their references here, and so touch nothing that other cores do.
#[derive(Debug)]
pub struct Batch(pub Arc<SharedBatch>);

impl Deref for Batch {
    type Target = Gathered;

    fn deref(&self) -> &Gathered {
        &self.0.gathered
    }
}

impl Batch {
    /// How many of its events are below `revision`.
    pub fn count_below(&self, revision: Revision) -> usize {
        match self.events.first() {
            Some(first) if first.revision() < revision => self.events.partition_point(|e| e.revision() < revision),
            _ => 0,
        }
    }
}

/// The events of one response: a part of a batch.
#[derive(Clone, Debug)]
pub struct Events {
    pub(super) batch: Rc<Batch>,
    pub(super) range: Range<usize>,
}

impl Deref for Events {
    type Target = [Arc<SharedEvent>];

    fn deref(&self) -> &Self::Target {
        &self.batch.events[self.range.clone()]
    }
}

/// Two are equal only if they are one part of one batch, which takes no look at the events.
impl PartialEq for Events {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.batch, &other.batch) && self.range == other.range
    }
}

impl Events {
    /// `encode` must be the same function for every use of `encoding`.
    pub fn encoder<F: Fn(&Event) -> Vec<u8>>(&self, encoding: Encoding, encode: F) -> EventEncoder<'_, F> {
        EventEncoder { batch: &self.batch.0, encoding, encode, may_keep: OnceCell::new(), kept_bytes: Cell::new(0) }
    }
}

/// Encodes an event once, for all its watchers on all cores, and charges that to its batch. While the node can't spare
/// the memory it keeps nothing, and encodes an event whenever it is asked.
pub struct EventEncoder<'a, F> {
    batch: &'a SharedBatch,
    encoding: Encoding,
    encode: F,
    may_keep: OnceCell<bool>,
    kept_bytes: Cell<usize>,
}

impl<F: Fn(&Event) -> Vec<u8>> EventEncoder<'_, F> {
    #[inline]
    pub fn encoded<'e>(&self, shared: &'e SharedEvent) -> Cow<'e, [u8]> {
        self.kept(shared).map_or_else(|| Cow::Owned((self.encode)(&shared.event)), Cow::Borrowed)
    }

    /// `None` if the encoding would have to be made and can't be kept.
    #[inline]
    pub fn kept<'e>(&self, shared: &'e SharedEvent) -> Option<&'e [u8]> {
        let kept = &shared.encodings[self.encoding as usize];
        if kept.get().is_none()
            && !self.may_keep.get_or_init(|| self.batch.reservation.lock().account().can_spare(Class::Events, 0))
        {
            return None;
        }
        Some(kept.get_or_init(|| {
            let encoded = (self.encode)(&shared.event);
            self.kept_bytes.update(|total| total + encoded.len());
            encoded.into()
        }))
    }
}

impl<F> Drop for EventEncoder<'_, F> {
    fn drop(&mut self) {
        if self.kept_bytes.get() > 0 {
            self.batch.reservation.lock().grow(self.kept_bytes.get());
        }
    }
}
