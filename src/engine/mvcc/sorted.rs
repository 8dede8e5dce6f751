//! The inside of one tree node: a short sorted list that is searched without following its items' pointers.

use std::hint::black_box;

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

    fn count_heads_below(&self, sought: u64) -> usize {
        // Two rounds of independent loads, where a binary search would wait for one cache miss after another.
        let group = 8 * self.heads.chunks_exact(8).filter(|group| group[7] < sought).count();
        group + self.heads[group..].iter().take(7).filter(|&&head| head < sought).count()
    }

    /// Starts loading what a search reads first.
    pub fn warm_heads(&self) -> u64 {
        self.heads.chunks_exact(8).fold(0, |sum, group| sum ^ group[7])
    }

    /// The item that a search for `key` is likely to end at, found without reading any item.
    pub fn guess(&self, key: &[u8]) -> Option<&T> {
        self.items.get(self.count_heads_below(head(key.get(self.prefix.len()..)?)))
    }

    /// As [`Sorted::count_through`] for a key that has the list's prefix, which it seldom needs to read.
    pub fn guess_count_through(&self, key: &[u8]) -> usize {
        let sought = head(key.get(self.prefix.len()..).unwrap_or_default());
        let below = self.count_heads_below(sought);
        if self.heads.get(below) == Some(&sought) { self.count_through(key) } else { below }
    }

    /// As [`slice::binary_search`].
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let Some(suffix) = strip_prefix(key, &self.prefix) else {
            return Err(if key < self.prefix.as_slice() { 0 } else { self.items.len() });
        };
        let sought = head(suffix);
        let low = self.count_heads_below(sought);
        let ties = self.heads[low..].iter().take_while(|&&head| head == sought).count();
        let tied = &self.items[low..low + ties];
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
