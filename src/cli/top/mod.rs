//! `flotilla top`: a live view of every member and of the primary's shards.

mod screen;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use futures::future::join_all;

use super::connection::{ConnectionOptions, connect_to};
use super::store::endpoint::known_members;
use crate::api::{Member, Status};
use crate::client::{Answer, Client, Config, Wait};

const INTERVAL_MIN: Duration = Duration::from_millis(100);
/// A member that is down holds each screen up for this long, or for one interval if that is longer.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct TopArguments {
    /// The time between two screens
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Stop after this many screens [default: at Ctrl-C]
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
}

/// What one member said in one round, or why it said nothing.
struct Sample {
    member: Member,
    status: Result<Answer<Status>, String>,
    round_trip: Duration,
    taken: Instant,
}

struct Poller {
    config: Config,
    members: Vec<Member>,
    /// By URL.
    clients: HashMap<String, Client>,
}

impl Poller {
    fn poll(&mut self) -> Vec<Sample> {
        self.members.sort_by(|left, right| left.name.cmp(&right.name));
        self.clients.retain(|url, _| self.members.iter().any(|member| member.client_urls.first() == Some(url)));
        let clients: Vec<_> = self.members.clone().iter().map(|member| self.client_of(member)).collect();
        let samples = join_all(self.members.iter().zip(&clients).map(|(member, client)| sample(member, client))).wait();
        // The member that is furthest ahead has the newest list. If it can't say, the last list serves another round.
        let seq = |sample: &Sample| sample.status.as_ref().ok().map(|status| status.seq);
        if let Some((_, Ok(client))) =
            samples.iter().map(seq).zip(&clients).filter(|(seq, _)| seq.is_some()).max_by_key(|(seq, _)| *seq)
            && let Ok(members) = known_members(client).wait()
        {
            self.members = members;
        }
        samples
    }

    fn client_of(&mut self, member: &Member) -> anyhow::Result<Client> {
        let Some(url) = member.client_urls.first() else { anyhow::bail!("it has no client URL yet") };
        if !self.clients.contains_key(url) {
            self.clients.insert(url.clone(), connect_to(&url.parse()?, &self.config)?);
        }
        Ok(self.clients[url].clone())
    }
}

async fn sample(member: &Member, client: &anyhow::Result<Client>) -> Sample {
    let asked = Instant::now();
    let status = match client {
        Ok(client) => client.status().await.map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    };
    Sample { member: member.clone(), status, round_trip: asked.elapsed(), taken: Instant::now() }
}

/// On a terminal each screen overwrites the last, cut to fit. No mode is changed, so Ctrl-C has nothing to restore.
fn draw(screen: &str, is_first: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let size = out.is_terminal().then(|| rustix::termios::tcgetwinsize(&out)).transpose()?;
    let Some(size) = size.filter(|size| size.ws_row > 1 && size.ws_col > 1) else { return writeln!(out, "{screen}\n") };
    let (clear_screen, home, clear_line, clear_below) = ("\x1b[2J", "\x1b[H", "\x1b[K", "\x1b[J");
    let mut frame = format!("{}{home}", if is_first { clear_screen } else { "" });
    for line in screen.lines().take(usize::from(size.ws_row) - 1) {
        frame.extend(line.chars().take(usize::from(size.ws_col) - 1));
        frame.extend([clear_line, "\n"]);
    }
    write!(out, "{frame}{clear_below}")?;
    out.flush()
}

impl TopArguments {
    pub fn run(self, connection: &ConnectionOptions) -> anyhow::Result<()> {
        ensure!(self.interval >= INTERVAL_MIN, "--interval must be at least {INTERVAL_MIN:?}");
        let mut config = connection.config()?;
        let members = known_members(&Client::blocking(config.clone())?).wait()?;
        config.timeout = config.timeout.min(self.interval.max(POLL_TIMEOUT));
        let mut poller = Poller { config, members, clients: HashMap::new() };
        let (mut earlier, mut began) = (Vec::new(), Instant::now());
        for number in 0..self.count.unwrap_or(u64::MAX) {
            if number > 0 {
                std::thread::sleep(self.interval.saturating_sub(began.elapsed()));
            }
            began = Instant::now();
            let samples = poller.poll();
            draw(&screen::render(&samples, &earlier), number == 0)?;
            earlier = samples;
        }
        Ok(())
    }
}
