//! Many seeds, on all cores. Each run has one thread to itself.

use std::ops::Range;
use std::thread;

use parking_lot::Mutex;

use super::{Coverage, run};

#[derive(Debug, Default)]
pub struct Sweep {
    pub passed: u64,
    /// Each seed with its panic's first line.
    pub failed: Vec<(u64, String)>,
    pub revisions: i64,
    pub coverage: Coverage,
}

/// Runs the seeds in order until `failures_max` have failed. Each thread bears its seed as its name, so a panic
/// names the seed even where it aborts the process.
pub fn sweep(seeds: Range<u64>, failures_max: usize) -> Sweep {
    let (seeds, sweep) = (Mutex::new(seeds), Mutex::new(Sweep::default()));
    let next_seed = || seeds.lock().next().filter(|_| sweep.lock().failed.len() < failures_max);
    let work = || {
        while let Some(seed) = next_seed() {
            let runner = thread::Builder::new().name(format!("seed {seed}")).spawn(move || run(seed));
            let outcome = runner.expect("a thread starts").join();
            let mut sweep = sweep.lock();
            match outcome {
                Ok(report) => {
                    sweep.passed += 1;
                    sweep.revisions += report.revisions;
                    sweep.coverage.add(&report.coverage);
                }
                Err(panic) => {
                    let formatted = panic.downcast_ref::<String>().map(String::as_str);
                    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                    sweep.failed.push((seed, message.lines().next().unwrap_or_default().to_owned()));
                }
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    sweep.into_inner()
}
