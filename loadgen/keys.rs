//! The keys and values that requests carry.

use std::ops::RangeInclusive;

use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::Span;

use crate::options::Distribution;

const DIGITS: usize = 10;
const ZIPF_EXPONENT: f64 = 0.99;

/// Numbered keys, dealt in turn to one or more prefixes. Within a prefix, they sort by number.
pub struct Keys {
    prefixes: Vec<Bytes>,
    count: usize,
    /// For Zipf's law: the weight of each key and all before it.
    cumulative_weights: Option<Vec<f64>>,
}

impl Keys {
    pub fn new(prefixes: Vec<Bytes>, count: usize, distribution: Distribution) -> Self {
        let cumulative_weights = (distribution != Distribution::Uniform).then(|| {
            let weights = (1..=count).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT));
            weights.scan(0.0, |sum, weight| Some(*sum + weight).inspect(|next| *sum = *next)).collect()
        });
        Self { prefixes, count, cumulative_weights }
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
        match self.prefixes.as_slice() {
            [only] => numbered(only, number),
            prefixes => numbered(&prefixes[number % prefixes.len()], number),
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
    let mut key = Vec::with_capacity(prefix.len() + DIGITS);
    key.extend_from_slice(prefix);
    key.extend_from_slice(&digits(number));
    key.into()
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
    fn keys_are_dealt_to_the_prefixes_in_turn() {
        let keys = Keys::new(vec!["/a/".into(), "/b/".into()], 9, Distribution::Uniform);
        assert_eq!([keys.key(2), keys.key(3)], ["/a/0000000002", "/b/0000000003"]);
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
