//! `flotilla-loadgen`: one tool that measures Flotilla, etcd and Valkey under the same load.

mod backend;
mod keys;
mod options;
mod pacer;
mod report;
mod run;
mod tally;
mod worker;
mod workload;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::backend::{Gateway, Grpc, Native, Valkey};
use crate::options::{Options, Protocol};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    measure(Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {}", tally::describe(&error));
        ExitCode::FAILURE
    })
}

fn measure(options: Options) -> anyhow::Result<ExitCode> {
    options.validate()?;
    let json = options.json;
    let report = match options.target.protocol {
        Protocol::Native => run::run::<Native>(options),
        Protocol::Etcd => run::run::<Grpc>(options),
        Protocol::Gateway => run::run::<Gateway>(options),
        Protocol::Valkey => run::run::<Valkey>(options),
    }?;
    let text = if json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(if report.ops == 0 && report.errors > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
