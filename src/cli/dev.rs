//! `flotilla dev`: a cluster on this machine, of real `flotilla serve` processes.

use std::net::Ipv4Addr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, value_parser};
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::client::{self, Client, Wait};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Members' ports are this far apart.
const PORT_STEP: u16 = 10;

#[derive(Args)]
pub struct Dev {
    /// How many members to run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=9))]
    members: u16,
    /// Where the members keep their data, which a later run takes up again
    #[arg(long, value_name = "DIR", default_value = "dev.flotilla")]
    data_dir: PathBuf,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST)]
    host: Ipv4Addr,
    /// The first member's client port. Its peer port is the next, and each further member's are 10 higher
    #[arg(long, default_value_t = 2379, value_parser = value_parser!(u16).range(1..=65_000))]
    port: u16,
    /// Flags for every member's `flotilla serve`
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

impl Dev {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let mut members = (0..self.members).map(|index| self.start(index)).collect::<Result<Vec<_>, _>>()?;
        let endpoints = (0..self.members).map(|index| self.url(index, 0)).collect_vec();
        let mut unready = endpoints.iter().map(|endpoint| connect(endpoint)).collect::<Result<Vec<_>, _>>()?;
        let mut is_ready = false;
        while !is_interrupted.load(Ordering::Relaxed) {
            std::thread::sleep(POLL_INTERVAL);
            for index in (0..members.len()).rev() {
                let Some(status) = members[index].process.try_wait()? else { continue };
                let name = &members.remove(index).name;
                // A member may be stopped or killed, to see a failover. Any other end is a failure.
                let was_stopped = status.success() || status.signal() == Some(SIGKILL);
                if !is_ready || !was_stopped || members.is_empty() {
                    bail!("member {name} has ended ({status})");
                }
                println!("Member {name} has ended ({status}). The others go on.");
            }
            unready.retain(|client| !has_primary(client));
            if !is_ready && unready.is_empty() {
                is_ready = true;
                for (Member { name, process }, endpoint) in members.iter().zip(&endpoints) {
                    println!("{name}  {endpoint}  pid {}", process.id());
                }
                println!("The cluster is ready. Ctrl-C stops it, and its data stays in {:?}. Try:", self.data_dir);
                println!("  flotilla status --endpoints {}", endpoints.join(","));
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn url(&self, index: u16, port_offset: u16) -> String {
        format!("http://{}:{}", self.host, self.port + index * PORT_STEP + port_offset)
    }

    fn start(&self, index: u16) -> anyhow::Result<Member> {
        let name = |index: u16| format!("dev{}", index + 1);
        let cluster = (0..self.members).map(|index| format!("{}={}", name(index), self.url(index, 1))).join(",");
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "serve",
            "--log-level=error",
            "--log-format=console",
            "--name",
            &name(index),
            "--initial-cluster",
            &cluster,
        ]);
        command.args(["--listen-client-urls", &self.url(index, 0), "--listen-peer-urls", &self.url(index, 1)]);
        command.arg("--data-dir").arg(self.data_dir.join(name(index))).args(&self.flags);
        // Out of the terminal's process group, each is stopped once and in turn, and can hand over.
        let process = command.stdin(Stdio::null()).process_group(0).spawn().context("can't start a member")?;
        Ok(Member { name: name(index), process })
    }
}

fn connect(endpoint: &str) -> anyhow::Result<Client> {
    let mut config = client::Config::new([endpoint])?;
    (config.follow_primary, config.timeout) = (false, POLL_INTERVAL * 5);
    Ok(Client::blocking(config)?)
}

/// With auth on, a refusal shows it too.
fn has_primary(client: &Client) -> bool {
    match client.status().wait() {
        Ok(answer) => answer.result.primary.is_some(),
        Err(error) => matches!(error, client::Error::Refused(crate::api::Error::UserNameEmpty)),
    }
}

struct Member {
    name: String,
    process: Child,
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            kill_process(Pid::from_child(&self.process), Signal::TERM).ok();
            self.process.wait().ok();
        }
    }
}
