//! The keys and values that requests carry.

use std::ops::RangeInclusive;

use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::Span;

use crate::options::Distribution;

const DIGITS: usize = 10;
const ZIPF_EXPONENT: f64 = 0.99;
/// Keys that don't fit in this are spelled each time.
const SPELLED_BYTES_MAX: usize = 256 << 20;

/// Numbered keys, dealt in turn to one or more prefixes. Within a prefix, they sort by number.
pub struct Keys {
    prefixes: Vec<Bytes>,
    count: usize,
    /// The first keys, end to end, so that using one costs neither an allocation nor a reference count.
    spelled: &'static [u8],
    key_bytes: usize,
    /// For Zipf's law: the weight of each key and all before it.
    cumulative_weights: Option<Vec<f64>>,
}

impl Keys {
    /// The prefixes are of one length.
    pub fn new(prefixes: Vec<Bytes>, count: usize, distribution: Distribution) -> Self {
        let cumulative_weights = (distribution != Distribution::Uniform).then(|| {
            let weights = (1..=count).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT));
            weights.scan(0.0, |sum, weight| Some(*sum + weight).inspect(|next| *sum = *next)).collect()
        });
        let key_bytes = prefixes[0].len() + DIGITS;
        let spelled_count = count.min(SPELLED_BYTES_MAX / key_bytes);
        let mut spelled = Vec::with_capacity(spelled_count * key_bytes);
        for (number, prefix) in prefixes.iter().cycle().take(spelled_count).enumerate() {
            spelled.extend_from_slice(prefix);
            spelled.extend_from_slice(&digits(number));
        }
        assert_eq!(spelled.len(), spelled_count * key_bytes, "the prefixes are of one length");
        Self { prefixes, count, spelled: spelled.leak(), key_bytes, cumulative_weights }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn prefixes(&self) -> &[Bytes] {
        &self.prefixes
    }

    /// A number below the count. Unless the distribution is uniform, 0 is the likeliest.
    #[inline]
    pub fn pick(&self, rng: &mut Rng) -> usize {
        let Some(sums) = &self.cumulative_weights else { return rng.usize(..self.count) };
        let point = rng.f64() * sums[self.count - 1];
        sums.partition_point(|&sum| sum < point)
    }

    #[inline]
    pub fn key(&self, number: usize) -> Bytes {
        match self.spelled.get(number * self.key_bytes..(number + 1) * self.key_bytes) {
            Some(key) => Bytes::from_static(key),
            None => numbered(&self.prefixes[number % self.prefixes.len()], number),
        }
    }

    /// From key `number` to the last numbered key, where there is one prefix.
    pub fn span_from(&self, number: usize) -> Span {
        Span::between(self.key(number), self.key(self.count))
    }
}

fn digits(mut number: usize) -> [u8; DIGITS] {
    let mut digits = [b'0'; DIGITS];
    for digit in digits.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
    }
    digits
}

pub fn numbered(prefix: &[u8], number: usize) -> Bytes {
    [prefix, &digits(number)].concat().into()
}

/// The inverse of [`numbered`].
pub fn number_of(key: &[u8]) -> Option<usize> {
    str::from_utf8(key.last_chunk::<DIGITS>()?).ok()?.parse().ok()
}

/// Values that differ and don't compress, yet cost neither a copy nor a reference count: windows on one pool.
pub struct Values {
    pool: &'static [u8],
    bytes_min: usize,
    bytes_max: usize,
}

impl Values {
    const OFFSETS: usize = 4096;

    pub fn new(sizes: &RangeInclusive<usize>) -> Self {
        let mut pool = vec![0; sizes.end() + Self::OFFSETS];
        fastrand::fill(&mut pool);
        Self { pool: pool.leak(), bytes_min: *sizes.start(), bytes_max: *sizes.end() }
    }

    #[inline]
    pub fn pick(&self, rng: &mut Rng) -> Bytes {
        let Self { pool, bytes_min, bytes_max } = *self;
        let length = if bytes_min == bytes_max { bytes_min } else { rng.usize(bytes_min..=bytes_max) };
        Bytes::from_static(&pool[rng.usize(..Self::OFFSETS)..][..length])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_by_number_and_give_it_back() {
        let keys = Keys::new(vec!["/k/".into()], 1000, Distribution::Uniform);
        assert_eq!(keys.key(42), "/k/0000000042");
        assert!(keys.key(99) < keys.key(100));
        assert_eq!(number_of(&keys.key(999)), Some(999));
        assert!(keys.span_from(5).contains(&keys.key(999)) && !keys.span_from(5).contains(&keys.key(4)));
    }

    #[test]
    fn a_key_is_the_same_whether_or_not_it_was_spelled_ahead() {
        let [few, many] = [3, 9].map(|count| Keys::new(vec!["/a/".into(), "/b/".into()], count, Distribution::Uniform));
        assert!((0..9).all(|number| few.key(number) == many.key(number)));
        assert_eq!(few.key(3), "/b/0000000003");
    }

    #[test]
    fn values_take_every_size_in_their_range() {
        let (values, mut rng) = (Values::new(&(2..=4)), Rng::with_seed(1));
        let sizes = std::collections::BTreeSet::from_iter((0..100).map(|_| values.pick(&mut rng).len()));
        assert_eq!(sizes, [2, 3, 4].into());
    }

    #[test]
    fn zipf_picks_keys_in_proportion_to_their_weight() {
        let keys = Keys::new(vec!["/k/".into()], 100, Distribution::Zipf);
        let mut rng = Rng::with_seed(1);
        let mut picks = [0.0_f64; 100];
        (0..200_000).for_each(|_| picks[keys.pick(&mut rng)] += 1.0);
        assert!((picks[0] / picks[9] - 10_f64.powf(ZIPF_EXPONENT)).abs() < 0.6, "{picks:?}");
        assert!(picks[99] > 0.0);
    }
}
