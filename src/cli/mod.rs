//! The command line. Each subcommand lives in a file of its own.

pub mod connection;
mod dev;
mod doctor;
mod exit;
pub mod output;
mod serve;
mod snapshot;
mod store;
mod top;

use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::connection::ConnectionOptions;
use self::output::{Format, Printer};

/// The commands that connect to no cluster. `serve --cert FILE` must not look as if it had worked.
const LOCAL_COMMANDS: [&str; 5] = ["serve", "dev", "doctor", "version", "completions"];

/// A replicated, strictly serializable key-value store that speaks etcd's API and uses every core.
#[derive(Parser)]
#[command(name = "flotilla", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The format of the output
    #[arg(short, long, global = true, env = "ETCDCTL_WRITE_OUT", default_value = "simple", value_name = "FORMAT")]
    write_out: Format,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a member of a cluster; with no flags, one durable node on 127.0.0.1:2379
    Serve(serve::Serve),
    /// Runs a local cluster of three members, for development
    Dev(dev::Dev),
    #[command(flatten)]
    Store(store::StoreCommand),
    /// Backups, restores, and the move from etcd and back
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    /// Shows the members and their shards, live
    Top(top::TopArguments),
    /// Checks that this host is fit to run a node, and says what to change
    Doctor(doctor::DoctorArguments),
    /// Prints this program's version
    Version,
    /// Prints a completion script for a shell
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    fn run(self) -> anyhow::Result<ExitCode> {
        let out = &mut Printer::new(self.write_out);
        match self.command {
            Command::Serve(command) => command.run(),
            Command::Dev(command) => command.run(),
            Command::Store(command) => command.run(&self.connection, out),
            Command::Snapshot(command) => command.run(&self.connection, out),
            Command::Top(command) => command.run(&self.connection).map(|()| ExitCode::SUCCESS),
            Command::Doctor(command) => command.run(out),
            Command::Version => {
                let (version, protocol) = (env!("CARGO_PKG_VERSION"), crate::wire::VERSION);
                let text = format!("flotilla version: {version}\nnative protocol version: {protocol}");
                out.show(|| serde_json::json!({ "version": version, "protocol": protocol }), |out| out.line(text))?;
                Ok(ExitCode::SUCCESS)
            }
            Command::Completions { shell } => {
                // The generator panics if it can't write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "flotilla", &mut script);
                std::io::stdout().write_all(&script)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }

    /// Parses the arguments, or exits. The connection options are hidden from, and refused by, local commands.
    fn from_arguments(arguments: impl IntoIterator<Item = std::ffi::OsString>) -> Self {
        let is_local = |name: &str| LOCAL_COMMANDS.contains(&name);
        let mut command = Self::command();
        let connecting = command.get_arguments().filter(|option| option.get_help_heading().is_some());
        let hidden: Vec<_> = connecting.map(|option| option.clone().hide(true)).collect();
        command = command.mut_subcommands(|sub| if is_local(sub.get_name()) { sub.args(&hidden) } else { sub });
        let matches = command.try_get_matches_from_mut(arguments).unwrap_or_else(|error| error.exit());
        let is_given =
            |option: &&clap::Arg| matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine);
        if let Some(name) = matches.subcommand_name().filter(|name| is_local(name))
            && let Some(option) = hidden.iter().find(is_given).and_then(clap::Arg::get_long)
        {
            command.error(ErrorKind::UnknownArgument, format!("'{name}' has no option '--{option}'")).exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let as_flotilla = || Cli::from_arguments(std::env::args_os()).run();
    serve::Serve::as_etcd().map_or_else(as_flotilla, serve::Serve::run).unwrap_or_else(|error| exit::report(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        Cli::command().debug_assert();
    }
}
