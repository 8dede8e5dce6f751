//! Makes a libFuzzer program of a [`Target`].

use std::path::PathBuf;
use std::{env, fs};

use fastrand::Rng;
use flotilla::testing::fuzzing::Target;

const EXAMPLES: u64 = 200;

/// Adds the target's examples to the directory that `FUZZ_CORPUS` names, if it is set.
pub fn seed_corpus(target: &Target) {
    let Some(corpus) = env::var_os("FUZZ_CORPUS").map(PathBuf::from) else { return };
    for seed in 0..EXAMPLES {
        let example = (target.example)(&mut Rng::with_seed(seed));
        fs::write(corpus.join(format!("example-{seed}")), example).expect("the corpus can be written");
    }
}

#[macro_export]
macro_rules! fuzz {
    ($target:path) => {
        libfuzzer_sys::fuzz_target!(init: $crate::seed_corpus(&$target), |input: &[u8]| {
            ($target.check)(input);
        });
    };
}
