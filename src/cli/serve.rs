//! `flotilla serve`, which is also what the program does under the name `etcd`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::api::ETCD_VERSION;
use crate::config::{Config, LogFormat};
use crate::runtime;

/// The flags as they were written. They may yet be joined by variables, or replaced by a file.
pub struct Serve {
    matches: ArgMatches,
    /// What the program's name implies: etcd logs JSON even to a terminal.
    log_format: Option<LogFormat>,
}

impl Serve {
    /// The command line, if the program was started as `etcd`. It exits on a usage error.
    pub fn as_etcd() -> Option<Self> {
        let arguments: Vec<_> = std::env::args_os().collect();
        if Path::new(arguments.first()?).file_name()? != "etcd" {
            return None;
        }
        let version = format!("Version: {ETCD_VERSION}\nServed by Flotilla {}", env!("CARGO_PKG_VERSION"));
        let command = Config::with_flags(Command::new("etcd").version(version));
        let matches = command.get_matches_from(arguments.into_iter().map(with_two_dashes));
        Some(Self { matches, log_format: Some(LogFormat::Json) })
    }

    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut config = Config::load(&self.matches, std::env::vars_os())?;
        config.log.format = config.log.format.or(self.log_format);
        runtime::serve(config)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Go programs take `-name` as well as `--name`.
fn with_two_dashes(argument: OsString) -> OsString {
    match argument.as_encoded_bytes() {
        [b'-', b'a'..=b'z', _, ..] => OsString::from_iter(["-".into(), argument]),
        _ => argument,
    }
}

impl Args for Serve {
    fn augment_args(command: Command) -> Command {
        Config::with_flags(command)
            .after_help("Each flag can also be set by a variable: --data-dir by ETCD_DATA_DIR, and so on.")
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Serve {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { matches: matches.clone(), log_format: None })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.matches = matches.clone();
        Ok(())
    }
}
