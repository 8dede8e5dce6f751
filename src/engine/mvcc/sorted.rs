//! The inside of one tree node: a short sorted list that is searched without following its items' pointers.

use std::hint::{black_box, select_unpredictable};

use smallvec::SmallVec;

use crate::api::KeyValue;

/// A list's memory grows and shrinks by this many items, so that a half-full node wastes little.
const CAPACITY_STEP: usize = 8;
/// About as many keys as are worth passing to [`warm`] at once.
pub const WARMED_KEYS: usize = 32;

const CACHE_LINE_BYTES: usize = 64;
const WARMED_VALUE_LINES: usize = 4;

pub trait Keyed {
    fn key(&self) -> &[u8];

    /// The key's [`fingerprint`], if the item holds it inline.
    fn fingerprint(&self) -> Option<u8> {
        None
    }
}

impl Keyed for KeyValue {
    fn key(&self) -> &[u8] {
        self.key()
    }
}

impl Keyed for Box<[u8]> {
    fn key(&self) -> &[u8] {
        self
    }
}

/// Invariant: every item's key starts with `prefix`, and `heads[i]` is the next eight bytes of item `i`'s key, padded
/// with zeros. Heads therefore order as keys do, and only equal heads need the keys themselves.
pub struct Sorted<T> {
    prefix: SmallVec<[u8; 40]>,
    heads: Vec<u64>,
    items: Vec<T>,
}

impl<T> Default for Sorted<T> {
    fn default() -> Self {
        Self { prefix: SmallVec::new(), heads: Vec::new(), items: Vec::new() }
    }
}

fn head(suffix: &[u8]) -> u64 {
    match suffix.first_chunk() {
        Some(&bytes) => u64::from_be_bytes(bytes),
        None => suffix.iter().enumerate().fold(0, |head, (at, &byte)| head | u64::from(byte) << (56 - 8 * at)),
    }
}

/// Compares by words. Prefixes are short, and calling `memcmp` would cost more than the comparison.
fn strip_prefix<'k>(key: &'k [u8], prefix: &[u8]) -> Option<&'k [u8]> {
    let (start, suffix) = key.split_at_checked(prefix.len())?;
    let is_same = match (start.last_chunk::<8>(), prefix.last_chunk::<8>()) {
        (Some(left), Some(right)) => left == right && start.as_chunks::<8>().0.iter().eq(prefix.as_chunks::<8>().0),
        _ => start.iter().eq(prefix),
    };
    is_same.then_some(suffix)
}

#[inline]
pub fn is_same_key(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len() && strip_prefix(left, right).is_some()
}

/// A binary search of a list's heads, one probe at a time, so that the cache misses of several can overlap.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    heads: &'a [u64],
    sought: u64,
    /// This many heads are known to be below the one sought.
    below: usize,
}

impl Probe<'_> {
    /// Together they pass 63 heads. A list seldom has more, and those are then read one by one.
    pub const STRIDES: [usize; 6] = [32, 16, 8, 4, 2, 1];

    #[inline]
    pub fn step(&mut self, stride: usize) {
        let next = (self.below + stride).min(self.heads.len());
        let is_below = self.heads.get(next.wrapping_sub(1)).is_some_and(|head| *head < self.sought);
        self.below = select_unpredictable(is_below, next, self.below);
    }

    /// After every stride: how many heads are below the one sought, and how many equal it.
    #[inline]
    fn finish(self) -> (usize, usize) {
        let below = self.below + self.heads[self.below..].iter().take_while(|head| **head < self.sought).count();
        (below, self.heads[below..].iter().take_while(|head| **head == self.sought).count())
    }
}

/// Starts loading the items' keys into the cache together, where using them one by one would wait for each in turn.
pub fn warm<'a, T: Keyed + 'a>(items: impl IntoIterator<Item = &'a T>) {
    black_box(items.into_iter().fold(0, |sum, item| sum ^ item.key().last().unwrap_or(&0)));
}

/// As [`warm`], and the start of each value too. The processor fetches the rest of a long one as it is copied.
pub fn warm_values<'a>(kvs: impl Iterator<Item = &'a KeyValue> + Clone) {
    warm(kvs.clone());
    let lines = kvs.flat_map(|kv| kv.value().iter().step_by(CACHE_LINE_BYTES).take(WARMED_VALUE_LINES));
    black_box(lines.fold(0, |sum, byte| sum ^ byte));
}

/// Tells most keys with equal heads apart. Its bits are not those that choose a key's shard.
pub fn fingerprint(key: &[u8]) -> u8 {
    (xxhash_rust::xxh3::xxh3_64(key) >> 56) as u8
}

pub fn shared_length(left: &[u8], right: &[u8]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

impl<T: Keyed> Sorted<T> {
    /// `items` must ascend by key.
    pub fn new(mut items: Vec<T>) -> Self {
        items.shrink_to_fit();
        warm(&items);
        let [first, .., last] = items.as_slice() else {
            let prefix = items.first().map_or_else(SmallVec::new, |only| only.key().into());
            return Self { prefix, heads: vec![0; items.len()], items };
        };
        let prefix = &first.key()[..shared_length(first.key(), last.key())];
        let heads = items.iter().map(|item| head(&item.key()[prefix.len()..])).collect();
        Self { prefix: prefix.into(), heads, items }
    }

    pub fn items(&self) -> &[T] {
        &self.items
    }

    /// The caller leaves each item's key as it is.
    pub fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    pub fn take(&mut self) -> Vec<T> {
        std::mem::take(self).items
    }

    /// Begins a search for a key that is taken to have the list's prefix.
    #[inline]
    pub fn probe(&self, key: &[u8]) -> Probe<'_> {
        Probe { heads: &self.heads, sought: head(key.get(self.prefix.len()..).unwrap_or_default()), below: 0 }
    }

    /// Where the probe's key is if the list holds it, found without reading any key.
    #[inline]
    pub fn guess(&self, probe: Probe<'_>, key: &[u8]) -> usize {
        match probe.finish() {
            (below, 0 | 1) => below,
            (below, ties) => {
                let sought = Some(fingerprint(key));
                below
                    + self.items[below..below + ties].iter().position(|item| item.fingerprint() == sought).unwrap_or(0)
            }
        }
    }

    /// As [`Sorted::count_through`] for the probe's key, which it seldom needs to read.
    #[inline]
    pub fn guess_count_through(&self, probe: Probe<'_>, key: &[u8]) -> usize {
        match probe.finish() {
            (below, 0) => below,
            _ => self.count_through(key),
        }
    }

    /// As [`slice::binary_search`].
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let Some(suffix) = strip_prefix(key, &self.prefix) else {
            return Err(if key < self.prefix.as_slice() { 0 } else { self.items.len() });
        };
        let mut probe = Probe { heads: &self.heads, sought: head(suffix), below: 0 };
        Probe::STRIDES.into_iter().for_each(|stride| probe.step(stride));
        let (low, ties) = probe.finish();
        let tied = &self.items[low..low + ties];
        if matches!(tied, [only] if is_same_key(only.key(), key)) {
            return Ok(low);
        }
        if ties > 1 && tied[0].fingerprint().is_some() {
            let sought = Some(fingerprint(key));
            if let Some(at) = tied.iter().position(|item| item.fingerprint() == sought && item.key() == key) {
                return Ok(low + at);
            }
        }
        if (3..=WARMED_KEYS).contains(&ties) {
            warm(tied);
        }
        let found = tied.binary_search_by(|item| item.key()[self.prefix.len()..].cmp(suffix));
        found.map(|at| low + at).map_err(|at| low + at)
    }

    /// How many items have a key below `key`.
    pub fn count_below(&self, key: &[u8]) -> usize {
        self.search(key).unwrap_or_else(|at| at)
    }

    /// How many items have a key at or below `key`.
    pub fn count_through(&self, key: &[u8]) -> usize {
        self.search(key).map_or_else(|at| at, |at| at + 1)
    }

    pub fn insert(&mut self, at: usize, item: T) {
        let Some(suffix) = item.key().strip_prefix(self.prefix.as_slice()).filter(|_| !self.items.is_empty()) else {
            self.items.insert(at, item);
            *self = Self::new(self.take());
            return;
        };
        if self.items.len() == self.items.capacity() {
            let more = CAPACITY_STEP - self.items.len() % CAPACITY_STEP;
            self.heads.reserve_exact(more);
            self.items.reserve_exact(more);
        }
        self.heads.insert(at, head(suffix));
        self.items.insert(at, item);
    }

    pub fn remove(&mut self, at: usize) -> T {
        self.heads.remove(at);
        let item = self.items.remove(at);
        if self.items.capacity() > self.items.len() + 2 * CAPACITY_STEP {
            self.heads.shrink_to_fit();
            self.items.shrink_to_fit();
        }
        item
    }
}
