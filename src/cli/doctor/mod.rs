//! `flotilla doctor`: is this host fit to run a node, and what should change?

mod disk;
mod host;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::output::Printer;
use crate::config::available_memory_bytes;

#[derive(Args)]
pub struct DoctorArguments {
    /// The data directory, or where it will be. A temporary directory is made there, and removed
    #[arg(long, env = "ETCD_DATA_DIR", value_name = "DIR", default_value = ".")]
    data_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Ok,
    /// A node would run, but slower or less steadily than it could.
    Warn,
    /// A node would not start, or could lose data.
    Fail,
}

#[derive(Debug)]
struct Finding {
    subject: &'static str,
    observed: String,
    verdict: Verdict,
    remedy: Option<String>,
}

impl Finding {
    fn new(subject: &'static str, observed: impl Into<String>) -> Self {
        Self { subject, observed: observed.into(), verdict: Verdict::Ok, remedy: None }
    }

    fn failed(subject: &'static str, error: &anyhow::Error) -> Self {
        Self::new(subject, "not usable").fail_if(true, format!("{error:#}"))
    }

    fn warn_if(self, is_so: bool, remedy: impl Into<String>) -> Self {
        self.judge(if is_so { Verdict::Warn } else { Verdict::Ok }, remedy)
    }

    fn fail_if(self, is_so: bool, remedy: impl Into<String>) -> Self {
        self.judge(if is_so { Verdict::Fail } else { Verdict::Ok }, remedy)
    }

    /// Keeps the first of the worst verdicts.
    fn judge(self, verdict: Verdict, remedy: impl Into<String>) -> Self {
        if verdict > self.verdict { Self { verdict, remedy: Some(remedy.into()), ..self } } else { self }
    }

    fn label(&self) -> &'static str {
        match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        }
    }
}

/// Reads the kernel's settings. One that this kernel or container lacks is `None`.
struct Kernel<'a> {
    /// The directory that holds `sys` and `proc`.
    root: &'a Path,
}

impl Kernel<'_> {
    /// Of a file such as `[none] kyber`, which lists the choices, only the one in force.
    fn setting(&self, path: &str) -> Option<String> {
        let text = std::fs::read_to_string(self.root.join(path)).ok()?;
        let chosen = text.split_once('[').and_then(|(_, rest)| rest.split_once(']'));
        Some(chosen.map_or(text.trim(), |(chosen, _)| chosen).to_owned())
    }
}

impl DoctorArguments {
    pub fn run(self, out: &mut Printer) -> anyhow::Result<ExitCode> {
        let (kernel, memory_bytes) = (Kernel { root: Path::new("/") }, available_memory_bytes());
        let mut findings = host::examine(&kernel, memory_bytes);
        findings.extend(disk::examine(&kernel, &self.data_dir, memory_bytes));
        let count = |verdict| findings.iter().filter(|finding| finding.verdict == verdict).count();
        let one = |finding: &Finding| {
            let Finding { subject, observed, remedy, .. } = finding;
            json!({ "check": subject, "verdict": finding.label().to_lowercase(), "observed": observed, "remedy": remedy })
        };
        let print = |out: &mut Printer| {
            for finding in &findings {
                out.line(format_args!("{:<5} {:<15} {}", finding.label(), finding.subject, finding.observed))?;
                finding.remedy.iter().try_for_each(|remedy| out.line(format_args!("      -> {remedy}")))?;
            }
            out.line(format_args!("\n{} to fix, {} to consider", count(Verdict::Fail), count(Verdict::Warn)))
        };
        out.show(|| findings.iter().map(one).collect(), print)?;
        Ok(if count(Verdict::Fail) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
