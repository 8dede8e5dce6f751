//! Runs at several rates: a search for the highest that holds a target, and a sweep over a list.

use std::time::Duration;

use crate::options::{RATES, Rate};
use crate::results::{Findings, Run, Step};
use crate::terminal::{rate, say, time};
use crate::trial::Trial;

/// An open loop has no more requests in flight than a closed one, so it is seldom much faster.
const CEILING_PERCENT: usize = 110;
/// The search ends when its bounds are this close.
const PRECISION_PERCENT: usize = 5;
/// It gives up below this share of the ceiling.
const FLOOR_PERCENT: usize = 1;
/// After each miss for the whole duration, the next try is at this share of what was served.
const RETREAT_PERCENTS: [usize; 5] = [90, 90, 80, 70, 50];

/// Runs a trial, and says whether it was halted.
pub trait Runner: AsyncFn(Trial) -> anyhow::Result<(Run, bool)> {}

impl<F: AsyncFn(Trial) -> anyhow::Result<(Run, bool)>> Runner for F {}

fn share(rate: usize, percent: usize) -> usize {
    (rate * percent / 100).clamp(*RATES.start(), *RATES.end())
}

/// The requests that were served in a second.
fn served(run: &Run, ops_per_request: usize) -> usize {
    (run.summary.ops_per_s / ops_per_request as f64) as usize
}

fn trial(rate: Option<usize>, duration: Duration, is_live: bool) -> Trial {
    Trial { rate, duration, start_at: None, is_live }
}

/// Only the run that is reported keeps its timeline.
fn step_of(run: &Run) -> Run {
    say(Step(run));
    Run { timeline: Default::default(), ..run.clone() }
}

pub async fn sweep(
    rates: &[Rate],
    duration: Duration,
    ops_per_request: usize,
    runner: impl Runner,
) -> anyhow::Result<Findings> {
    let needs_top = rates.iter().any(|rate| matches!(rate, Rate::Percent(_)));
    let (mut steps, mut best) = (Vec::<Run>::new(), None::<Run>);
    for wanted in needs_top.then_some(None).into_iter().chain(rates.iter().copied().map(Some)) {
        let rate = wanted.map(|wanted| match wanted {
            Rate::PerSecond(rate) => rate,
            Rate::Percent(percent) => share(served(&steps[0], ops_per_request), percent),
        });
        let (run, is_halted) = runner(trial(rate, duration, false)).await?;
        steps.push(step_of(&run));
        if best.as_ref().is_none_or(|best| run.kept_up() && (!best.kept_up() || run.rate > best.rate)) {
            best = Some(run);
        }
        if is_halted {
            break;
        }
    }
    Ok(Findings { steps, ..best.expect("a sweep has a rate").into() })
}

pub struct Search {
    pub p99: Duration,
    pub step_duration: Duration,
    pub duration: Duration,
    pub in_flight: usize,
    pub ops_per_request: usize,
}

/// A search under way.
struct Progress<'a, R> {
    search: &'a Search,
    runner: R,
    findings: Findings,
    is_halted: bool,
}

impl Search {
    fn target_us(&self) -> f64 {
        self.p99.as_secs_f64() * 1e6
    }

    pub async fn run(&self, runner: impl Runner) -> anyhow::Result<Findings> {
        let (top, is_halted) = runner(trial(None, self.step_duration, false)).await?;
        let top_rate = served(&top, self.ops_per_request);
        let findings = Findings { steps: vec![step_of(&top)], target_p99_us: Some(self.target_us()), ..top.into() };
        let mut progress = Progress { search: self, runner, findings, is_halted };
        let candidate = if top_rate > 0 { progress.bisect(share(top_rate, CEILING_PERCENT)).await? } else { None };
        let found_rate = match candidate {
            Some(candidate) => progress.confirm(candidate).await?,
            None => None,
        };

        let Progress { mut findings, is_halted, .. } = progress;
        findings.found_rate = found_rate;
        match found_rate {
            Some(found) => findings.run.bottleneck = self.bottleneck(&findings, found, top_rate),
            None if is_halted => findings.failure = Some("the search was stopped before it confirmed a rate".into()),
            None => findings.failure = Some(format!("no rate that was tried held p99 to {}", time(self.target_us()))),
        }
        Ok(findings)
    }

    /// What, on the generator's side, may have kept the rate from being higher.
    fn bottleneck(&self, findings: &Findings, found: usize, top_rate: usize) -> Option<String> {
        let next_above = findings.steps.iter().filter(|step| step.rate > Some(found)).min_by_key(|step| step.rate);
        let busy = findings.run.bottleneck.clone().or_else(|| next_above?.bottleneck.clone());
        // By Little's law, this is the mean latency with every slot in use.
        let has_slack = self.in_flight as f64 / (top_rate as f64) < self.p99.as_secs_f64() / 2.0;
        let lacks_slots = has_slack && found >= share(top_rate, 85);
        let slots = || format!("--in-flight {} allows about {}; try more", self.in_flight, rate(top_rate as f64));
        busy.or_else(|| lacks_slots.then(slots))
    }
}

impl<R: Runner> Progress<'_, R> {
    async fn holds(&mut self, trial: Trial) -> anyhow::Result<bool> {
        if self.is_halted {
            return Ok(false);
        }
        let (mut run, is_halted) = (self.runner)(trial).await?;
        let holds = run.holds(self.search.target_us())?;
        run.held = (!is_halted).then_some(holds);
        self.findings.steps.push(step_of(&run));
        (self.findings.run, self.is_halted) = (run, is_halted);
        Ok(holds && !is_halted)
    }

    async fn bisect(&mut self, ceiling: usize) -> anyhow::Result<Option<usize>> {
        let (mut low, mut high, mut has_missed) = (0, ceiling + 1, false);
        let is_narrow = |low: usize, high: usize| high - low <= share(high, PRECISION_PERCENT);
        while !is_narrow(low, high) && high > share(ceiling, FLOOR_PERCENT) {
            let middle = low.midpoint(high);
            let step = trial(Some(middle), self.search.step_duration, false);
            // One hiccup must not halve the answer, so a rate that was served, but late, gets a second try.
            let holds = self.holds(step).await? || (self.findings.run.kept_up() && self.holds(step).await?);
            *(if holds { &mut low } else { &mut high }) = middle;
            has_missed |= !holds;
            // The closed loop met a slow moment, and its rate is no ceiling.
            if !has_missed && is_narrow(low, high) {
                high = share(high, 200);
            }
        }
        Ok(Some(low).filter(|&low| low > 0))
    }

    async fn confirm(&mut self, mut rate: usize) -> anyhow::Result<Option<usize>> {
        let mut retreats = RETREAT_PERCENTS.into_iter();
        while !self.holds(trial(Some(rate), self.search.duration, true)).await? {
            let Some(percent) = retreats.next() else { return Ok(None) };
            rate = share(rate.min(served(&self.findings.run, self.search.ops_per_request)), percent);
        }
        Ok(Some(rate))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::executor::block_on;

    use super::*;
    use crate::results::tests::run_of;
    use crate::tally::{Operation, Tally};

    const STEP: Duration = Duration::from_secs(1);
    const SEARCH: Search = Search {
        p99: Duration::from_millis(5),
        step_duration: STEP,
        duration: Duration::from_secs(9),
        in_flight: 512,
        ops_per_request: 1,
    };

    /// A store that serves at most 100,000 a second, in the milliseconds that `latency` gives.
    fn store(latency: impl Fn(usize, Duration) -> u64) -> impl Runner {
        async move |trial: Trial| {
            let (mut tally, offered) = (Tally::default(), trial.rate.unwrap_or(100_000));
            tally.record(Operation::Put, offered.min(100_000) as u64, latency(offered, trial.duration) * 1_000_000);
            tally.incidents.unsent = offered.saturating_sub(100_000) as u64;
            Ok((Run { rate: trial.rate, ..run_of(&[tally]) }, false))
        }
    }

    fn search(latency: impl Fn(usize, Duration) -> u64) -> Findings {
        block_on(SEARCH.run(store(latency))).unwrap()
    }

    #[test]
    fn a_search_finds_the_knee_in_spite_of_a_hiccup_and_reports_the_confirming_run() {
        let hiccup = Cell::new(true);
        let found = search(|rate, _| if rate > 70_000 || hiccup.replace(false) { 9 } else { 1 });
        assert!((66_500..=70_000).contains(&found.found_rate.unwrap()), "{:?}", found.found_rate);
        assert_eq!((found.run.rate, found.run.held, found.failure), (found.found_rate, Some(true), None));
    }

    #[test]
    fn a_rate_that_holds_only_briefly_is_lowered() {
        let found = search(|rate, duration| if rate > if duration == STEP { 70_000 } else { 58_000 } { 9 } else { 1 });
        assert!((50_000..=58_000).contains(&found.found_rate.unwrap()), "{:?}", found.found_rate);
    }

    #[test]
    fn quick_answers_do_not_excuse_unsent_requests() {
        assert!((95_000..=101_000).contains(&search(|_, _| 1).found_rate.unwrap()));
    }

    #[test]
    fn a_slow_moment_in_the_closed_loop_does_not_cap_the_answer() {
        let store = store(|_, _| 1);
        let runner = async |trial: Trial| store(Trial { rate: trial.rate.or(Some(20_000)), ..trial }).await;
        assert!(block_on(SEARCH.run(runner)).unwrap().found_rate >= Some(95_000));
    }

    #[test]
    fn rates_count_requests_where_each_is_many_operations() {
        let store = store(|_, _| 1);
        let watched = async |trial: Trial| {
            let (mut run, is_halted) = store(trial).await?;
            (run.summary.ops, run.summary.ops_per_s) = (run.summary.ops * 1000, run.summary.ops_per_s * 1e3);
            anyhow::Ok((run, is_halted))
        };
        let found = block_on(Search { ops_per_request: 1000, ..SEARCH }.run(&watched)).unwrap();
        assert!((95_000..=101_000).contains(&found.found_rate.unwrap()), "{:?}", found.found_rate);
        let swept = block_on(sweep(&[Rate::Percent(50), Rate::Percent(200)], STEP, 1000, &watched)).unwrap();
        assert_eq!(swept.run.rate, Some(50_000));
    }

    #[test]
    fn a_target_that_nothing_holds_fails() {
        let found = search(|_, _| 9);
        assert!(found.found_rate.is_none() && found.failure.unwrap().contains("no rate"));
    }

    #[test]
    fn a_sweep_reports_the_highest_rate_that_was_served() {
        let rates = [Rate::PerSecond(1000), Rate::Percent(50), Rate::Percent(200)];
        let swept = block_on(sweep(&rates, STEP, 1, store(|_, _| 1))).unwrap();
        let rates = Vec::from_iter(swept.steps.iter().map(|step| step.rate));
        assert_eq!((rates, swept.run.rate), (vec![None, Some(1000), Some(50_000), Some(200_000)], Some(50_000)));
    }
}
