//! The command line. Each subcommand lives in a file of its own.

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A replicated, strictly serializable key-value store that speaks etcd's API and uses every core.
#[derive(Parser)]
#[command(name = "flotilla", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prints a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self.command {
            Command::Completions { shell } => {
                clap_complete::generate(shell, &mut Cli::command(), "flotilla", &mut std::io::stdout());
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("Error: {error:#}");
        ExitCode::FAILURE
    })
}
