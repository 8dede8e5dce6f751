//! `flotilla-loadgen`: one tool that measures Flotilla, etcd and Valkey under the same load.

mod backend;
mod clock;
mod cores;
mod guard;
mod halt;
mod keys;
mod options;
mod pacer;
mod page;
mod recorder;
mod results;
mod search;
mod session;
mod tally;
mod terminal;
mod trial;
mod usage;
mod worker;
mod workload;

use std::process::ExitCode;

use crate::backend::{Gateway, Grpc, Native, Valkey};
use crate::options::{Protocol, Task};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match Task::from_arguments(std::env::args_os()).unwrap_or_else(|error| error.exit()).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::say(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

impl Task {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Measure(plan) => match plan.options.target.protocol {
                Protocol::Native => session::run::<Native>(*plan),
                Protocol::Etcd => session::run::<Grpc>(*plan),
                Protocol::Gateway => session::run::<Gateway>(*plan),
                Protocol::Valkey => session::run::<Valkey>(*plan),
            },
            Self::Merge(merge) => results::merge_files(&merge.files)?.publish(&merge.output),
            Self::Report(report) => page::write(&report),
        }
    }
}
