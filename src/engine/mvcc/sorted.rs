//! The inside of one tree node: a short sorted list that is searched without following its items' pointers.

use smallvec::SmallVec;

use crate::api::KeyValue;
use crate::prefetch::prefetch;

/// A list's memory grows and shrinks by this many items, so that a half-full node wastes little.
const CAPACITY_STEP: usize = 8;
/// About as many keys as are worth passing to [`warm`] at once.
pub const WARMED_KEYS: usize = 32;
/// Of a key whose length is not known, this much is loaded ahead.
pub const WARMED_KEY_BYTES: usize = 24;

pub trait Keyed {
    fn key(&self) -> &[u8];

    /// Starts loading the key.
    fn prefetch_key(&self);

    /// The key's [`fingerprint`], if the item holds it inline.
    fn fingerprint(&self) -> Option<u8> {
        None
    }
}

impl Keyed for KeyValue {
    fn key(&self) -> &[u8] {
        self.key()
    }

    fn prefetch_key(&self) {
        self.prefetch(WARMED_KEY_BYTES);
    }
}

impl Keyed for Box<[u8]> {
    fn key(&self) -> &[u8] {
        self
    }

    fn prefetch_key(&self) {
        prefetch(&**self);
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

/// The eight bytes of `key` from `start` on, padded with zeros.
#[inline]
fn head(key: &[u8], start: usize) -> u64 {
    let Some(last_start) = key.len().checked_sub(8) else {
        return key.iter().skip(start).enumerate().fold(0, |head, (at, &byte)| head | u64::from(byte) << (56 - 8 * at));
    };
    let loaded = start.min(last_start);
    let word = u64::from_be_bytes(*key[loaded..].first_chunk().expect("eight bytes follow"));
    word.unbounded_shl(8 * (start - loaded).min(8) as u32)
}

/// Compares by words. Prefixes are short, and calling `memcmp` would cost more than the comparison.
#[inline]
fn has_prefix(key: &[u8], prefix: &[u8]) -> bool {
    key.get(..prefix.len()).is_some_and(|start| match (start.last_chunk::<8>(), prefix.last_chunk::<8>()) {
        (Some(left), Some(right)) => left == right && start.as_chunks::<8>().0.iter().eq(prefix.as_chunks::<8>().0),
        _ => start.iter().eq(prefix),
    })
}

#[inline]
pub fn is_same_key(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len() && has_prefix(left, right)
}

/// Starts loading the items' keys into the cache together, where using them one by one would wait for each in turn.
pub fn warm<'a, T: Keyed + 'a>(items: impl IntoIterator<Item = &'a T>) {
    items.into_iter().for_each(T::prefetch_key);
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
        let heads = items.iter().map(|item| head(item.key(), prefix.len())).collect();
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

    /// Starts loading what a search reads.
    #[inline]
    pub fn prefetch_heads(&self) {
        prefetch(self.heads.as_slice());
    }

    /// For a key that is taken to have the list's prefix: how many heads are below its own, and how many equal that.
    #[inline]
    fn rank(&self, key: &[u8]) -> (usize, usize) {
        let sought = head(key, self.prefix.len());
        let below = self.heads.partition_point(|head| *head < sought);
        (below, self.heads[below..].iter().take_while(|head| **head == sought).count())
    }

    /// Where the key is if the list holds it, found without reading any key.
    #[inline]
    pub fn guess(&self, key: &[u8]) -> usize {
        match self.rank(key) {
            (below, 0 | 1) => below,
            (below, ties) => {
                let sought = Some(fingerprint(key));
                below
                    + self.items[below..below + ties].iter().position(|item| item.fingerprint() == sought).unwrap_or(0)
            }
        }
    }

    /// As [`Sorted::count_through`] for a key that is taken to have the list's prefix. It seldom needs to read a key.
    #[inline]
    pub fn guess_count_through(&self, key: &[u8]) -> usize {
        match self.rank(key) {
            (below, 0) => below,
            _ => self.count_through(key),
        }
    }

    /// As [`slice::binary_search`].
    #[inline]
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        if !has_prefix(key, &self.prefix) {
            return Err(if key < self.prefix.as_slice() { 0 } else { self.items.len() });
        }
        let (low, ties) = self.rank(key);
        let tied = &self.items[low..low + ties];
        match tied {
            [] => Err(low),
            [only] if is_same_key(only.key(), key) => Ok(low),
            _ => self.search_tied(low, ties, key),
        }
    }

    fn search_tied(&self, low: usize, ties: usize, key: &[u8]) -> Result<usize, usize> {
        let (tied, suffix) = (&self.items[low..low + ties], &key[self.prefix.len()..]);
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
        if self.items.is_empty() || !item.key().starts_with(&self.prefix) {
            self.items.insert(at, item);
            *self = Self::new(self.take());
            return;
        }
        if self.items.len() == self.items.capacity() {
            let more = CAPACITY_STEP - self.items.len() % CAPACITY_STEP;
            self.heads.reserve_exact(more);
            self.items.reserve_exact(more);
        }
        self.heads.insert(at, head(item.key(), self.prefix.len()));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_is_the_next_eight_bytes_padded_with_zeros() {
        for (length, start) in itertools::iproduct!(0..20, 0..30) {
            let key = Vec::from_iter(1..=length);
            let padded = std::array::from_fn(|at| key.get(start + at).copied().unwrap_or(0));
            assert_eq!(head(&key, start), u64::from_be_bytes(padded), "{length} {start}");
        }
    }
}
