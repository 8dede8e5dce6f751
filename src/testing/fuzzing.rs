//! What the properties of the parsers have in common.
//!
//! Each parser has a [`Target`] in a `fuzzing` module beside it. `tests/fuzz` drives it with libFuzzer, and
//! `cargo test` with seeded damage.

use bytes::Bytes;
use fastrand::Rng;

pub struct Target {
    /// An input that is accepted, made by our own encoders.
    pub example: fn(&mut Rng) -> Vec<u8>,
    /// Panics if the input breaks a property, and otherwise says whether the parser accepted it.
    pub check: fn(&[u8]) -> bool,
}

#[cfg(test)]
impl Target {
    /// Checks `seeds` examples, and several damaged copies of each.
    pub fn check_seeded(&self, seeds: u64) {
        let mut refused = 0;
        for seed in 0..seeds {
            let outcome = std::panic::catch_unwind(|| {
                let rng = &mut Rng::with_seed(seed);
                let example = (self.example)(rng);
                assert!((self.check)(&example), "an example is refused");
                (0..8).filter(|_| !(self.check)(&damaged(rng, &example))).count() as u64
            });
            refused += outcome.unwrap_or_else(|_| panic!("seed {seed}"));
        }
        assert!((seeds..8 * seeds).contains(&refused), "{refused} refused: some damage is noticed, and some harmless");
    }
}

/// Changes, removes or inserts a few bytes, near ones that are not padding.
#[cfg(test)]
pub fn damaged(rng: &mut Rng, bytes: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..4) {
        let Some(last) = bytes.len().checked_sub(1) else { break };
        let used = (0..100).map(|_| rng.usize(..=last)).find(|&at| bytes[at] != 0);
        let at = last.min(used.unwrap_or(0) + rng.usize(..4));
        match rng.u8(..12) {
            0..=3 => bytes[at] ^= 1 << rng.u8(..8),
            4..=6 => bytes[at] = rng.choice([0, 4, 8, 0x7f, 0x80, 0xff]).unwrap(),
            7..=9 => bytes[at] = bytes[rng.usize(..=last)],
            10 => _ = bytes.splice(at..bytes.len().min(at + rng.usize(..3)), random_bytes(rng, 2)),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes.into()
}

pub fn random_bytes(rng: &mut Rng, length_max: usize) -> Bytes {
    (0..rng.usize(..=length_max)).map(|_| rng.u8(..)).collect()
}

/// Cuts `input` as a network might, and the same way each time, so that a failure replays.
pub fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rng = Rng::with_seed(input.len() as u64);
    let piece_bytes_max = 2 << rng.u32(..10);
    std::iter::from_fn(move || {
        let piece_bytes = rng.usize(1..=piece_bytes_max).min(input.len());
        input.split_off(..piece_bytes).filter(|piece| !piece.is_empty())
    })
}
