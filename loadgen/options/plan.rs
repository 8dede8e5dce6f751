//! From the arguments to what is to be done, with the checks that no single option can make.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use itertools::Itertools;

use super::{Cli, Command, Kind, Merge, Options, Page, Protocol, Rate, STAMP_BYTES, name_of};
use crate::tally::Operation;
use crate::workload::Mix;

/// Every option that bears on a run, by name, as it was written or as its default is.
pub type Settings = BTreeMap<String, String>;

pub enum Task {
    Measure(Box<Plan>),
    Merge(Merge),
    Report(Page),
}

pub enum Goal {
    Single { rate: Option<usize>, start_at: Option<SystemTime> },
    Search { p99: Duration, step_duration: Duration },
    Sweep { rates: Vec<Rate> },
}

pub struct Plan {
    pub goal: Goal,
    pub options: Options,
    pub mix: Mix,
    pub settings: Settings,
}

impl Task {
    pub fn from_arguments(arguments: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut command = Cli::command();
        let matches = command.try_get_matches_from_mut(arguments)?;
        let Cli { command: subcommand, run } = Cli::from_arg_matches(&matches)?;
        let (goal, options) = match subcommand {
            None => (Goal::Single { rate: run.rate, start_at: run.start_at }, run.options),
            Some(Command::Search(it)) => (Goal::Search { p99: it.p99, step_duration: it.step_duration }, it.options),
            Some(Command::Sweep(it)) => (Goal::Sweep { rates: it.rates }, it.options),
            Some(Command::Merge(merge)) => return Ok(Self::Merge(merge)),
            Some(Command::Report(page)) => return Ok(Self::Report(page)),
        };
        let (command, matches) = match matches.subcommand() {
            Some((name, matches)) => (command.find_subcommand_mut(name).expect("it was matched"), matches),
            None => (&mut command, &matches),
        };
        let mut plan = Plan { goal, mix: Mix::of(&options), options, settings: Settings::new() };
        let checked = plan.check().and_then(|()| plan.take_settings(command, matches));
        checked.map_err(|error| command.error(ErrorKind::ArgumentConflict, error))?;
        let access = &mut plan.options.target.access;
        if access.user.is_some() && access.password.is_none() {
            access.password = std::env::var("FLOTILLA_PASSWORD").ok();
        }
        Ok(Self::Measure(Box::new(plan)))
    }
}

impl Kind {
    /// It has an end of its own, and no rate.
    pub fn runs_once(self) -> bool {
        matches!(self, Self::LeaseExpiry | Self::Fill | Self::Delete)
    }
}

impl Plan {
    /// Whether the keys are written before the run.
    pub fn fills(&self) -> bool {
        self.mix.needs_keys() && !self.options.data.no_fill
    }

    /// Whether the run adds anything to the store.
    pub fn grows(&self) -> bool {
        self.fills() || self.mix.grows_the_store() || self.options.shape.idle_leases > 0
    }

    fn check(&self) -> anyhow::Result<()> {
        let Options { workload, target, data, .. } = &self.options;
        let is_single = matches!(self.goal, Goal::Single { .. });
        ensure!(is_single || !workload.runs_once(), "{} runs once, so it has no rate to vary", name_of(*workload));
        ensure!(
            *workload != Kind::Watch || *data.value_size.start() >= STAMP_BYTES,
            "watch needs a --value-size of at least {STAMP_BYTES}, to carry the time of the write"
        );
        if target.protocol == Protocol::Valkey {
            ensure!(*workload != Kind::Delete, "Valkey has no ranges to delete; use --clean-up");
            if let Some(operation) = self.mix.operations().find(|operation| !operation.suits_valkey()) {
                bail!("Valkey has nothing like the operation {operation}");
            }
        }
        Ok(())
    }

    /// The password is left out, since results are passed around.
    fn take_settings(&mut self, command: &clap::Command, matches: &ArgMatches) -> anyhow::Result<()> {
        for id in command.get_arguments().map(|argument| argument.get_id().as_str()) {
            let Ok(Some(values)) = matches.try_get_raw(id) else { continue };
            let name = if id == "cert_key" { "key".into() } else { id.replace('_', "-") };
            let value = values.map(|value| value.to_string_lossy()).join(",");
            if let Some(ignorer) = self.ignorer(&name) {
                let is_given = matches.value_source(id) == Some(ValueSource::CommandLine);
                ensure!(!is_given, "--{name} has no effect with {ignorer}");
            } else if name == "user" {
                self.settings.insert(name, value.split(':').next().unwrap_or_default().into());
            } else if !matches!(id, "password" | "json" | "output" | "hdr_log" | "label") {
                self.settings.insert(name, value);
            }
        }
        Ok(())
    }

    /// What would ignore the option, if anything.
    fn ignorer(&self, option: &str) -> Option<String> {
        use Operation::*;
        let Options { workload, target, shape, .. } = &self.options;
        let suits_protocol = match option {
            "no-exactly-once" => target.protocol == Protocol::Native,
            "serializable" | "compact" | "idle-watchers" | "stalled-watchers" | "idle-leases" | "keep-leases" => {
                target.protocol != Protocol::Valkey
            }
            _ => true,
        };
        if !suits_protocol {
            return Some(format!("--protocol {}", name_of(target.protocol)));
        }
        let has = |operations: &[Operation]| self.mix.has_any(operations);
        let has_other_than = |operations: &[Operation]| self.mix.operations().any(|each| !operations.contains(&each));
        let is_sustained = !workload.runs_once();
        let suits_workload = match option {
            "rate" | "start-at" | "connections" | "in-flight" | "warm-up" | "timeout" => is_sustained,
            "idle-watchers" | "stalled-watchers" => is_sustained,
            "duration" => is_sustained || *workload == Kind::LeaseExpiry,
            "keys" | "clean-up" => has_other_than(&[Lease, LeaseKeepalive, Expiry]),
            "prefix" => has_other_than(&[Lease, LeaseKeepalive]) || shape.idle_watchers + shape.stalled_watchers > 0,
            "value-size" => self.fills() || has(&[Put, Insert, Cas, ReadModifyWrite, Txn, Event, Expiry, Fill]),
            "distribution" => is_sustained && has_other_than(&[Lease, LeaseKeepalive, Txn, Insert, List]),
            "no-fill" => self.mix.needs_keys(),
            "size-limit" => self.grows(),
            "mix" => *workload == Kind::Mix,
            "read-percent" => *workload == Kind::Mixed,
            "serializable" => has(&[Get, Range, Scan, List, ReadModifyWrite]),
            "page-size" => has(&[Range, List]),
            "txn-keys" => has(&[Txn]),
            "watchers" => has(&[Event]),
            "leases" => has(&[LeaseKeepalive, Expiry]),
            "keep-leases" => has(&[Lease, LeaseKeepalive, Expiry]) || shape.idle_leases > 0,
            _ => true,
        };
        (!suits_workload).then(|| format!("the workload {}", name_of(*workload)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Distribution;

    fn plan(line: &str) -> Result<Plan, String> {
        match Task::from_arguments(["flotilla-loadgen"].into_iter().chain(line.split(' ')).map(OsString::from)) {
            Ok(Task::Measure(plan)) => Ok(*plan),
            Ok(_) => panic!("{line} measures nothing"),
            Err(error) => Err(error.to_string()),
        }
    }

    #[test]
    fn no_two_options_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn what_would_be_ignored_or_cannot_work_is_refused() {
        for (line, cause) in [
            ("put --watchers 5", "--watchers has no effect with the workload put"),
            ("fill --rate 10k", "--rate has no effect with the workload fill"),
            ("sweep --rates 1k txn --distribution zipf", "--distribution has no effect"),
            ("mix --mix put=1,add=1 --serializable", "--serializable has no effect"),
            ("put --protocol etcd --no-exactly-once", "no effect with --protocol etcd"),
            ("ycsb-e --protocol valkey", "nothing like the operation scan"),
            ("search --p99 5ms delete", "no rate to vary"),
            ("search --p99 5ms put --rate 5", "--rate"),
            ("get --no-fill --size-limit 1GB", "--size-limit has no effect"),
            ("mix", "--mix"),
        ] {
            let error = plan(line).err().unwrap_or_default();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }

    #[test]
    fn ycsb_has_its_own_defaults_which_options_override() {
        let data = |line| plan(line).map(|plan| (plan.options.data.value_size, plan.options.data.distribution));
        assert_eq!(data("put"), Ok((256..=256, Distribution::Uniform)));
        assert_eq!(data("search --p99 1s ycsb-a"), Ok((1000..=1000, Distribution::Zipf)));
        assert_eq!(data("ycsb-d --value-size 1-1KiB"), Ok((1..=1024, Distribution::Latest)));
    }

    #[test]
    fn settings_hold_the_defaults_and_no_password() {
        for line in ["get --keys 10k --user ada:secret", "sweep --rates 1 get --keys 10k --user ada --password secret"]
        {
            let settings = plan(line).unwrap().settings;
            assert_eq!(["keys", "in-flight", "user"].map(|name| &*settings[name]), ["10k", "512", "ada"]);
            assert!(!format!("{settings:?}").contains("secret") && !settings.contains_key("watchers"));
        }
    }
}
