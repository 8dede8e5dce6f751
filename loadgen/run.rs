//! The main thread: it prepares the store, starts the load threads and times them.

use std::io::{IsTerminal, stderr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use core_affinity::CoreId;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::backend::{Connection, Dialer};
use crate::options::{Load, Options};
use crate::report::{Clocks, Report};
use crate::tally::{Control, Tally};
use crate::worker::{LoadThread, Share, event_loop};
use crate::workload::{self, Workload};

const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const PREPARING_CONNECTIONS: usize = 4;

pub fn run<C: Connection>(options: Options) -> anyhow::Result<Report> {
    let files_max = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files_max, maximum: files_max })?;
    let cores = choose_cores(&options.load)?;
    let runtime = event_loop()?;
    let dialer = runtime.block_on(Dialer::new::<C>(&options.target))?;
    let connections = runtime.block_on(dialer.connect::<C>(0..PREPARING_CONNECTIONS))?;
    let workload = runtime.block_on(Workload::prepare(options, &connections))?;
    if let Some(report) = runtime.block_on(workload::run_once(&workload, &connections))? {
        return Ok(report);
    }
    // From here on nothing drives `runtime`, so nothing reads these watchers' socket.
    runtime.block_on(workload.open_stalled_watchers(&connections[0]))?;
    sustain::<C>(&Arc::new(workload), &dialer, &cores)
}

fn choose_cores(load: &Load) -> anyhow::Result<Vec<CoreId>> {
    let mut cores = core_affinity::get_core_ids().context("can't read the list of cores")?;
    if load.cores.is_empty() {
        cores.drain(..cores.len() / 2);
    } else {
        let chosen = load.cores.iter().map(|&id| {
            ensure!(cores.contains(&CoreId { id }), "--cores names core {id}, which this process may not use");
            Ok(CoreId { id })
        });
        cores = chosen.collect::<anyhow::Result<_>>()?;
    }
    cores.truncate(load.connections.min(load.in_flight));
    Ok(cores)
}

fn sustain<C: Connection>(workload: &Arc<Workload>, dialer: &Dialer, cores: &[CoreId]) -> anyhow::Result<Report> {
    let options = &workload.options;
    let control = Arc::new(Control::default());
    let barrier = Arc::new(tokio::sync::Barrier::new(cores.len()));
    let (ready, readiness) = mpsc::channel();
    let spawn = |(index, &core)| {
        let thread = LoadThread {
            workload: Arc::clone(workload),
            dialer: dialer.clone(),
            control: Arc::clone(&control),
            barrier: Arc::clone(&barrier),
            share: Share { index, count: cores.len() },
            core,
        };
        let ready = ready.clone();
        std::thread::Builder::new().name(format!("load-{index}")).spawn(move || thread.run::<C>(&ready))
    };
    let threads = cores.iter().enumerate().map(spawn).collect::<Result<Vec<_>, _>>()?;
    drop(ready);
    readiness.iter().take(cores.len()).collect::<anyhow::Result<()>>()?;

    std::thread::sleep(options.load.warm_up);
    let interrupted = Arc::new(AtomicBool::new(false));
    // A second interrupt finds the flag set, and ends the process.
    signal_hook::flag::register_conditional_default(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    let start = Clocks::read(&options.server_pids)?;
    control.warmed_up.store(true, Relaxed);
    eprintln!("measuring for {}", humantime::format_duration(options.load.duration));
    show_progress(&control, start.wall, options.load.duration, &interrupted);
    control.end.get_or_init(Instant::now);
    let end = Clocks::read(&options.server_pids)?;

    let mut total = Tally::default();
    for thread in threads {
        total.merge(thread.join().ok().flatten().context("a load thread failed")?);
    }
    Ok(Report::new(options, total, &start, &end))
}

/// Returns when the run is over. A terminal gets one line that is rewritten, and anything else a line a second.
fn show_progress(control: &Control, start: Instant, duration: Duration, interrupted: &AtomicBool) {
    let (erase, ending) = if stderr().is_terminal() { ("\r\x1b[K", "") } else { ("", "\n") };
    let (mut seconds_shown, mut ops_shown) = (0, 0);
    while let Some(left) = duration.checked_sub(start.elapsed())
        && !interrupted.load(Relaxed)
    {
        std::thread::sleep(left.min(INTERRUPT_CHECK_INTERVAL));
        let seconds = start.elapsed().as_secs();
        if seconds > seconds_shown {
            let (ops, errors) = (control.ops.load(Relaxed), control.errors.load(Relaxed));
            let rate = (ops - ops_shown) / (seconds - seconds_shown);
            eprint!("{erase}{seconds:>4} s  {rate:>9}/s  {errors} errors{ending}");
            (seconds_shown, ops_shown) = (seconds, ops);
        }
    }
    eprint!("{erase}");
}
