//! `lock` and `elect`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::{Command, ExitCode};

use anyhow::Context;
use clap::Args;
use futures::channel::mpsc::{self, UnboundedReceiver};
use futures::future::{Either, select};
use futures::{StreamExt, TryStreamExt};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::kv::{Style, result_json};
use crate::api::{Header, KeyValue, OpResult, Range, RangeResult, Span};
use crate::cli::exit::SIGNALLED;
use crate::cli::output::Printer;
use crate::client::{Client, Lock};

#[derive(Args)]
pub struct LockArguments {
    name: OsString,
    /// Run with ETCD_LOCK_KEY and ETCD_LOCK_REV, the fencing revision, set. It gets SIGTERM if the lock is lost
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    /// For how many seconds the lock outlives a holder that dies
    #[arg(long, default_value_t = 10)]
    ttl: i64,
}

#[derive(Args)]
pub struct ElectArguments {
    name: OsString,
    /// The value to lead with
    #[arg(required_unless_present = "listen")]
    proposal: Option<OsString>,
    /// Print each leader, and don't campaign
    #[arg(short, long, conflicts_with = "proposal")]
    listen: bool,
    /// For how many seconds the leadership outlives a leader that dies
    #[arg(long, default_value_t = 60)]
    ttl: i64,
}

fn receive_signals() -> std::io::Result<UnboundedReceiver<i32>> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGCHLD])?;
    let (sender, receiver) = mpsc::unbounded();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.unbounded_send(signal)));
    Ok(receiver)
}

fn print_holder(header: Header, holder: KeyValue, with_value: bool, out: &mut Printer) -> std::io::Result<()> {
    let result = OpResult::Range(RangeResult { kvs: vec![holder.clone()], more: false, count: 1 });
    let print =
        |out: &mut Printer| if with_value { Style::default().print_kv(&holder, out) } else { out.bytes(holder.key()) };
    out.show(|| result_json(header, &result), print)
}

/// Runs the command to its end, which a signal or the loss of the lock hastens. Gives its exit code.
async fn run_holding(
    lock: &Lock,
    program: &OsStr,
    arguments: &[OsString],
    signals: &mut UnboundedReceiver<i32>,
) -> anyhow::Result<ExitCode> {
    let mut child = Command::new(program)
        .args(arguments)
        .env("ETCD_LOCK_KEY", OsStr::from_bytes(lock.key()))
        .env("ETCD_LOCK_REV", lock.fence().to_string())
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    loop {
        if let Some(status) = child.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| i32::from(SIGNALLED) + signal));
            return Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
        }
        let event = select(signals.next(), lock.lost()).await;
        if !matches!(event, Either::Left((Some(SIGCHLD), _))) {
            kill_process(Pid::from_child(&child), Signal::TERM)?;
        }
        if let Either::Right((error, _)) = event {
            child.wait()?;
            return Err(error).context("lost the lock");
        }
    }
}

/// Campaigns, and then holds on while `command` runs or, if it is empty, until a signal comes.
async fn hold(
    client: Client,
    (name, proposal, ttl_seconds): (&OsStr, Option<&OsStr>, i64),
    command: &[OsString],
    out: &mut Printer,
) -> anyhow::Result<ExitCode> {
    let mut signals = receive_signals()?;
    let held = async {
        let campaign = pin!(client.campaign(name.as_bytes(), proposal.unwrap_or_default().as_bytes(), ttl_seconds));
        let lock = match select(campaign, signals.next()).await {
            Either::Left((lock, _)) => lock?,
            Either::Right((signal, _)) => return Ok(ExitCode::from(SIGNALLED + signal.unwrap_or(SIGINT) as u8)),
        };
        if let [program, arguments @ ..] = command {
            return run_holding(&lock, program, arguments, &mut signals).await;
        }
        let mut own = client.execute(Range::new(Span::key(lock.key().to_vec()))).await?;
        print_holder(own.header, own.result.kvs.pop().context("lost the lock")?, proposal.is_some(), out)?;
        match select(signals.next(), lock.lost()).await {
            Either::Left(_) => Ok(ExitCode::SUCCESS),
            Either::Right((error, _)) => Err(error).context("lost the lock"),
        }
    };
    let code = held.await;
    client.close().await;
    code
}

impl LockArguments {
    pub async fn run(self, client: Client, out: &mut Printer) -> anyhow::Result<ExitCode> {
        hold(client, (&self.name, None, self.ttl), &self.command, out).await
    }
}

impl ElectArguments {
    pub async fn run(self, client: Client, out: &mut Printer) -> anyhow::Result<ExitCode> {
        if !self.listen {
            return hold(client, (&self.name, self.proposal.as_deref(), self.ttl), &[], out).await;
        }
        let mut leaders = client.observe(self.name.as_bytes());
        while let Some(leader) = leaders.try_next().await? {
            print_holder(leader.header, leader.result, true, out)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
