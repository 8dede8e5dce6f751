//! What a failure prints, and the exit code that it gives.

use std::io::{self, Write};
use std::process::ExitCode;

use super::output::printable;
use crate::client;

/// The store refused, or anything else went wrong. Bad usage is 2, which clap gives.
const FAILED: u8 = 1;
/// No answer came, and nothing was changed.
const NOT_APPLIED: u8 = 3;
const OUTCOME_UNKNOWN: u8 = 4;
/// What a shell reports for a process that the signal `n` ended is this plus `n`.
pub const SIGNALLED: u8 = 128;

pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::from(SIGNALLED + signal_hook::consts::SIGPIPE as u8);
    }
    complain(format_args!("Error: {error:#}"));
    ExitCode::from(match error.downcast_ref() {
        Some(client::Error::NotApplied(_)) => NOT_APPLIED,
        Some(client::Error::OutcomeUnknown(_)) => OUTCOME_UNKNOWN,
        _ => FAILED,
    })
}

/// A line on standard error. If that is closed there is nobody left to tell.
pub fn complain(line: impl std::fmt::Display) {
    drop(writeln!(io::stderr(), "{}", printable(line.to_string().as_bytes())));
}
