//! Runs a range of simulator seeds, or replays one with its trace.

use std::process::ExitCode;

use flotilla::testing::sim;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const USAGE: &str = "usage: simulate FIRST..END   run the seeds on all cores
       simulate SEED         replay one seed, with a line for each request, answer and fault
       simulate SEED --all   the same, with every peer message too";

const FAILURES_MAX: usize = 20;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [seeds] if let Some((first, end)) = seeds.split_once("..") => {
            first.parse().and_then(|first| Ok(sweep(first..end.parse()?))).ok()
        }
        [seed] => seed.parse().ok().map(|seed| replay(seed, tracing::Level::DEBUG)),
        [seed, "--all"] => seed.parse().ok().map(|seed| replay(seed, tracing::Level::TRACE)),
        _ => None,
    };
    outcome.unwrap_or_else(|| {
        eprintln!("{USAGE}");
        ExitCode::from(2)
    })
}

fn replay(seed: u64, level: tracing::Level) -> ExitCode {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_ansi(false)
        .without_time()
        .with_level(false)
        .with_target(false)
        .init();
    let sim::Report { trace, revisions, elapsed, coverage } = sim::run(seed);
    println!("{coverage}seed {seed} passed: {revisions} revisions in {elapsed:?} of virtual time, trace {trace:016x}");
    ExitCode::SUCCESS
}

fn sweep(seeds: std::ops::Range<u64>) -> ExitCode {
    let sim::Sweep { passed, failed, revisions, coverage } = sim::sweep(seeds, FAILURES_MAX);
    println!("{coverage}{passed} seeds passed, with {revisions} revisions");
    for (seed, message) in &failed {
        println!("seed {seed} failed: {message}");
    }
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
