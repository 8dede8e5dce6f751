//! The main thread: it prepares the store, measures, publishes the result and tidies up.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{bail, ensure};
use itertools::Itertools;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::LocalRuntime;

use crate::backend::{Connection, Dialer};
use crate::clock::{now_ns, seconds};
use crate::guard::Guard;
use crate::halt::Halt;
use crate::options::{Goal, Options, Plan};
use crate::results::{Findings, Interval, Origin, Report, Run, Summary, Timeline};
use crate::search::{self, Search};
use crate::terminal::say;
use crate::trial::{Rig, Trial};
use crate::usage::{self, CpuTime};
use crate::worker::event_loop;
use crate::workload::Workload;

const PREPARING_CONNECTIONS: usize = 4;

pub fn run<C: Connection>(plan: Plan) -> anyhow::Result<()> {
    let (fills, grows) = (plan.fills(), plan.grows());
    let Plan { goal, options, mix, mut settings } = plan;
    options.output.check()?;
    usage::check_processes(&options.server_pids)?;
    let files_max = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files_max, maximum: files_max })?;
    let config = options.target.access.config()?;
    let cores = crate::cores::choose(&options, &config.endpoints)?;
    if options.workload.runs_once() {
        crate::cores::pin(cores.iter().flatten().copied())?;
    }
    settings.insert("cores".into(), cores.iter().flatten().unique().join(","));

    let runtime = event_loop()?;
    let dialer = runtime.block_on(Dialer::new::<C>(&options.target, config))?;
    let connections = runtime.block_on(dialer.connect::<C>(0..PREPARING_CONNECTIONS))?;
    let workload = Arc::new(Workload::new(options, mix, Halt::on_signals()?)?);
    let guard = runtime.block_on(Guard::new(&workload, &connections, grows))?;
    let rig = Rig { workload: &workload, dialer: &dialer, guard: &guard, cores: &cores };

    let options = &workload.options;
    let outcome = runtime.block_on(guard.beside(workload.prepare(&connections, fills))).and_then(|()| {
        let mut findings = measure(&runtime, &rig, &connections, &goal)?;
        findings.failure = workload.halt.failure().map(String::from).or(findings.failure);
        let origin = Origin::here(settings, guard.server_version());
        let report = Report::new(options.workload, options.target.protocol, origin, findings);
        let verdict = judge(&report.findings, options, &goal);
        report.publish(&options.output).and(verdict)
    });
    match (outcome, runtime.block_on(tidy(&workload, &guard, &connections))) {
        (Err(error), Err(untidy)) => {
            say(format_args!("error: {untidy:#}"));
            Err(error)
        }
        (outcome, tidied) => outcome.and(tidied),
    }
}

fn measure<C: Connection>(
    runtime: &LocalRuntime,
    rig: &Rig<'_, C>,
    connections: &[C],
    goal: &Goal,
) -> anyhow::Result<Findings> {
    let (workload, load) = (rig.workload, &rig.workload.options.load);
    if workload.options.workload.runs_once() {
        return runtime.block_on(rig.guard.beside(run_once(rig, connections))).map(Findings::from);
    }
    // Once the watchers are open nothing drives this loop, so nothing reads their socket.
    let stalled = event_loop()?;
    let _unread = stalled.block_on(async {
        let count = workload.options.shape.stalled_watchers.min(1);
        let unread = rig.dialer.connect::<C>(0..count).await?;
        for connection in &unread {
            workload.open_stalled_watchers(connection).await?;
        }
        anyhow::Ok(unread)
    })?;
    let run = async |trial| {
        let run = rig.run(trial).await?;
        Ok((run, workload.halt.is_due()))
    };
    let ops_per_request = workload.ops_per_request();
    runtime.block_on(rig.guard.beside(async {
        match *goal {
            Goal::Single { rate, start_at } => {
                rig.run(Trial { rate, duration: load.duration, start_at, is_live: true }).await.map(Findings::from)
            }
            Goal::Search { p99, step_duration } => {
                let (duration, in_flight) = (load.duration, load.in_flight);
                Search { p99, step_duration, duration, in_flight, ops_per_request }.run(run).await
            }
            Goal::Sweep { ref rates } => search::sweep(rates, load.duration, ops_per_request, run).await,
        }
    }))
}

async fn run_once<C: Connection>(rig: &Rig<'_, C>, connections: &[C]) -> anyhow::Result<Run> {
    let pids = &rig.workload.options.server_pids;
    let (started, start_ns, cpu_time) = (SystemTime::now(), now_ns(), CpuTime::read(pids));
    let tally = rig.workload.run_once(connections).await?;
    let (seconds, cpu_time) = (seconds(now_ns() - start_ns), CpuTime::read(pids).since(cpu_time));
    let mut timeline = Timeline::default();
    timeline.add(Interval {
        at_seconds: 0,
        summary: Summary::new(&tally, seconds),
        store_bytes: rig.guard.size_bytes(),
        server_resident_bytes: usage::resident_bytes(pids),
    })?;
    Ok(Run::new(started, &tally, timeline, cpu_time))
}

/// Decides the exit status.
fn judge(findings: &Findings, options: &Options, goal: &Goal) -> anyhow::Result<()> {
    if let Some(failure) = &findings.failure {
        bail!("{failure}");
    }
    let summary = &findings.run.summary;
    ensure!(summary.ops > 0 || summary.errors == 0, "every operation failed");
    // A search overloads the store on purpose.
    let steps = findings.steps.iter().filter(|_| matches!(goal, Goal::Sweep { .. }));
    for Run { summary, .. } in steps.chain([&findings.run]).filter(|_| options.strict) {
        let (errors, unsent) = (summary.errors, summary.incidents.unsent);
        ensure!(errors == 0 && unsent == 0, "--strict allows none of the {errors} errors and {unsent} unsent requests");
    }
    Ok(())
}

async fn tidy<C: Connection>(workload: &Workload, guard: &Guard<'_, C>, connections: &[C]) -> anyhow::Result<()> {
    let care = &workload.options.care;
    if !care.keep_leases {
        workload.revoke_leases(connections).await?;
    }
    if care.clean_up {
        workload.delete_keys(connections).await?;
    }
    if care.compact {
        guard.compact_all().await?;
    }
    Ok(())
}
