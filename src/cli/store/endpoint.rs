//! The commands that ask every endpoint at once: `endpoint`, `status` and `defrag`.

use std::io;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use futures::future::join_all;
use serde_json::{Value, json};

use super::member::alarm_text;
use super::quorum::is_for_no_primary;
use crate::api::{
    Alarm, AlarmKind, AlarmRequest, CatchUp, Error, Member, MemberRequest, ReplicaHash, Revision, ShardStatus, Status,
};
use crate::cli::connection::connect_to;
use crate::cli::exit::complain;
use crate::cli::output::{Format, Printer, header_json};
use crate::client::{self, Answer, Cause, Client, Config};

/// Long enough to learn that nothing listens at an address.
const FIRST_TRY: Duration = Duration::from_millis(300);

#[derive(Args)]
pub struct Targets {
    /// Ask every member, at the URLs that it advertises
    #[arg(long, global = true)]
    cluster: bool,
}

#[derive(Args)]
pub struct EndpointArguments {
    #[command(flatten)]
    targets: Targets,
    #[command(subcommand)]
    question: Question,
}

#[derive(Subcommand)]
enum Question {
    /// Shows each endpoint's role, size and place in the log
    Status,
    /// Checks that each endpoint can do a linearizable read, and that no alarm is raised
    Health {
        /// Pass even if this alarm is raised, as a rolling restart that raises the quota must
        #[arg(long, value_name = "ALARM", value_parser = ["NOSPACE"])]
        exclude: Option<String>,
    },
    /// Shows the hash of each endpoint's keys and history
    Hashkv {
        /// Hash up to this revision, to compare members that are taking writes
        #[arg(long, default_value_t, hide_default_value = true)]
        rev: i64,
    },
}

/// A member that has had a quorum since it started needs none now, so that a broken cluster can be looked at.
pub async fn known_members(client: &Client) -> client::Result<Vec<Member>> {
    Ok(client.execute(MemberRequest::List { linearizable: false }).await?.result.members)
}

async fn ask<T>(url: &str, config: &Config, question: impl AsyncFn(&Client) -> client::Result<T>) -> anyhow::Result<T> {
    Ok(question(&connect_to(&url.parse()?, config)?).await?)
}

/// The answers that came, and how many did not.
struct Survey<T> {
    answers: Vec<(String, T)>,
    failed: usize,
}

impl Targets {
    async fn urls(&self, client: &Client, config: &Config) -> client::Result<Vec<String>> {
        if !self.cluster {
            return Ok(config.endpoints.iter().map(ToString::to_string).collect());
        }
        Ok(known_members(client).await?.into_iter().flat_map(|member| member.client_urls).collect())
    }
}

impl<T> Survey<T> {
    async fn take(urls: Vec<String>, config: &Config, question: impl AsyncFn(&Client) -> client::Result<T>) -> Self {
        let outcomes = join_all(urls.iter().map(|url| ask(url, config, &question))).await;
        let mut survey = Self { answers: Vec::new(), failed: 0 };
        for (url, outcome) in urls.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => survey.answers.push((url, answer)),
                Err(error) => {
                    survey.failed += 1;
                    complain(format_args!("Failed to ask endpoint {url} ({error:#})"));
                }
            }
        }
        survey
    }

    fn show<const N: usize>(
        self,
        (name, json): (&str, impl Fn(&T) -> Value),
        (titles, row): ([&str; N], impl Fn(&str, &T) -> [String; N]),
        out: &mut Printer,
    ) -> anyhow::Result<()> {
        let list = || self.answers.iter().map(|(url, answer)| json!({ "Endpoint": url, name: json(answer) })).collect();
        out.show(list, |out| out.rows(titles, self.answers.iter().map(|(url, answer)| row(url, answer))))?;
        all_well(self.failed)
    }
}

fn all_well(failed: usize) -> anyhow::Result<()> {
    ensure!(failed == 0, "unhealthy cluster: {failed} of the endpoints failed");
    Ok(())
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

pub fn is_primary(status: &Answer<Status>) -> bool {
    status.primary == Some(status.header.member)
}

/// `catch_ups` are the primary's.
pub fn role(member: &Member, status: Option<&Answer<Status>>, catch_ups: &[CatchUp]) -> String {
    let catch_up = catch_ups.iter().find(|catch_up| catch_up.member == member.id);
    let role = match status {
        None if member.name.is_empty() && catch_up.is_some_and(|it| it.percent > 0) => "joining",
        None if member.name.is_empty() => "unstarted",
        // A successor is listed with its forerunner's name, and publishes its URLs once it has caught up.
        None if member.client_urls.is_empty() => "rebuilding",
        None if catch_up.is_some_and(|it| it.percent > 0) => "catching up",
        None => "unreachable",
        Some(status) if is_primary(status) => "primary",
        Some(status) if status.is_learner => "learner",
        Some(_) => "follower",
    };
    match catch_up.filter(|catch_up| catch_up.percent > 0) {
        Some(CatchUp { percent, .. }) => format!("{role} {percent}%"),
        None => role.into(),
    }
}

pub fn troubles(status: &Status) -> Vec<String> {
    let no_primary = status.primary.is_none().then(|| Error::NoPrimary.to_string());
    no_primary.into_iter().chain(status.alarms.iter().map(alarm_text)).collect()
}

fn status_json(status: &Answer<Status>) -> Value {
    let shard = |shard: &ShardStatus| {
        json!({
            "core": shard.core, "term": shard.term.0, "lastIndex": shard.last_index, "commitIndex": shard.commit_index,
            "appliedIndex": shard.applied_index, "keys": shard.keys, "size": shard.size_bytes, "diskSize": shard.disk_bytes,
        })
    };
    json!({
        "header": header_json(status.header),
        "version": status.version,
        "dbSize": status.size_bytes,
        "dbSizeInUse": status.size_bytes,
        "dbSizeQuota": status.quota_bytes,
        "leader": status.primary.unwrap_or_default().0,
        "isLearner": status.is_learner,
        "raftTerm": status.header.term.0,
        "raftIndex": status.seq,
        "raftAppliedIndex": status.seq,
        "errors": troubles(status),
        "shards": Value::from_iter(status.shards.iter().map(shard)),
    })
}

const STATUS_TITLES: [&str; 10] = [
    "ENDPOINT",
    "ID",
    "VERSION",
    "DB SIZE",
    "IS LEADER",
    "IS LEARNER",
    "RAFT TERM",
    "RAFT INDEX",
    "RAFT APPLIED INDEX",
    "ERRORS",
];

fn status_row(url: &str, status: &Answer<Status>) -> [String; 10] {
    [
        url.into(),
        status.header.member.to_string(),
        status.version.clone(),
        size(status.size_bytes),
        is_primary(status).to_string(),
        status.is_learner.to_string(),
        status.header.term.to_string(),
        status.seq.to_string(),
        status.seq.to_string(),
        troubles(status).join(", "),
    ]
}

/// How long the check took, and what is wrong.
async fn check_health(url: &str, config: &Config, allows_no_space: bool) -> (Duration, Option<String>) {
    let started = Instant::now();
    let alarms = ask(url, config, async |client| {
        match client.get("health").await {
            // The read reached the point of being refused.
            Ok(_) | Err(client::Error::Refused(Error::PermissionDenied)) => client.execute(AlarmRequest::List).await,
            Err(error) => Err(error),
        }
    });
    let counts = |alarm: &Alarm| !(allows_no_space && alarm.kind == AlarmKind::NoSpace);
    let trouble = match alarms.await.map(|alarms| Vec::from_iter(alarms.result.into_iter().filter(counts))) {
        Ok(alarms) if alarms.is_empty() => None,
        Ok(alarms) => Some(format!("Active Alarm(s): {}", Vec::from_iter(alarms.iter().map(alarm_text)).join(", "))),
        Err(error) => Some(format!("{error:#}")),
    };
    (started.elapsed(), trouble)
}

async fn health(urls: &[String], config: &Config, allows_no_space: bool, out: &mut Printer) -> anyhow::Result<()> {
    let checks = join_all(urls.iter().map(|url| check_health(url, config, allows_no_space))).await;
    let results = || urls.iter().zip(&checks).map(|(url, (took, trouble))| (url, format!("{took:?}"), trouble));
    let json = |(url, took, trouble): (_, _, &Option<_>)| json!({ "endpoint": url, "health": trouble.is_none(), "took": took, "error": trouble });
    let print = |out: &mut Printer| {
        if out.format == Format::Table {
            let rows = results().map(|(url, took, trouble)| {
                [url.clone(), trouble.is_none().to_string(), took, trouble.clone().unwrap_or_default()]
            });
            return out.rows(["ENDPOINT", "HEALTH", "TOOK", "ERROR"], rows);
        }
        results().try_for_each(|(url, took, trouble)| match trouble {
            None => out.line(format_args!("{url} is healthy: successfully committed proposal: took = {took}")),
            Some(trouble) => out.line(format_args!("{url} is unhealthy: failed to commit proposal: {trouble}")),
        })
    };
    out.show(|| results().map(json).collect(), print)?;
    all_well(checks.iter().filter(|(_, trouble)| trouble.is_some()).count())
}

impl EndpointArguments {
    pub async fn run(self, client: &Client, config: &Config, out: &mut Printer) -> anyhow::Result<()> {
        let urls = self.targets.urls(client, config).await?;
        match self.question {
            Question::Health { exclude } => health(&urls, config, exclude.is_some(), out).await,
            Question::Status => Survey::take(urls, config, Client::status).await.show(
                ("Status", status_json),
                (STATUS_TITLES, status_row),
                out,
            ),
            Question::Hashkv { rev } => {
                let json = |Answer { header, result }: &Answer<ReplicaHash>| {
                    json!({
                        "header": header_json(*header), "hash": result.hash, "hash_revision": result.revision.0,
                        "compact_revision": result.compact_revision.0,
                    })
                };
                let row = |url: &str, hash: &Answer<ReplicaHash>| {
                    [url.into(), hash.hash.to_string(), hash.revision.to_string()]
                };
                let survey = Survey::take(urls, config, async |client| client.hash(Revision(rev)).await).await;
                survey.show(("HashKV", json), (["ENDPOINT", "HASH", "HASH REVISION"], row), out)
            }
        }
    }
}

pub async fn defragment(targets: Targets, client: &Client, config: &Config, out: &mut Printer) -> anyhow::Result<()> {
    let survey = Survey::take(targets.urls(client, config).await?, config, Client::status).await;
    for (url, status) in &survey.answers {
        out.done(status.header, format_args!("Finished defragmenting etcd member[{url}]"))?;
    }
    all_well(survey.failed)
}

fn print_overview(members: &[Member], statuses: &[(String, Answer<Status>)], out: &mut Printer) -> io::Result<()> {
    let primary = statuses.iter().map(|(_, status)| status).find(|status| is_primary(status));
    let rows = members.iter().map(|member| {
        let status = statuses.iter().map(|(_, status)| status).find(|status| status.header.member == member.id);
        let cell = |show: fn(&Answer<Status>) -> String| status.map(show).unwrap_or_default();
        [
            member.name.clone(),
            member.id.to_string(),
            member.client_urls.join(","),
            role(member, status, primary.map_or(&[], |primary| &primary.catch_ups)),
            cell(|status| status.header.term.to_string()),
            cell(|status| status.header.revision.to_string()),
            cell(|status| format!("{} of {}", size(status.size_bytes), size(status.quota_bytes))),
            cell(|status| troubles(status).join(", ")),
        ]
    });
    out.rows(["NAME", "ID", "CLIENT ADDRS", "ROLE", "TERM", "REVISION", "SIZE", "ERRORS"], rows)?;
    let Some(primary) = primary else { return Ok(()) };
    let rows = primary.shards.iter().enumerate().map(|(number, shard)| {
        let [number, core, keys, commit] =
            [number as u64, shard.core.into(), shard.keys, shard.commit_index].map(|count| count.to_string());
        [number, core, keys, size(shard.size_bytes), size(shard.disk_bytes), commit]
    });
    out.rows(["SHARD", "CORE", "KEYS", "MEMORY", "DISK", "COMMIT INDEX"], rows)
}

/// A member that refuses connections is reported at once. One that is silent gets the whole timeout.
async fn unless_down<T>(client: &Client, question: impl AsyncFn(&Client) -> client::Result<T>) -> client::Result<T> {
    match question(&client.with_timeout(FIRST_TRY)).await {
        Err(client::Error::NotApplied(Cause::Deadline)) => question(client).await,
        outcome => outcome,
    }
}

pub async fn status(client: &Client, config: &Config, out: &mut Printer) -> anyhow::Result<()> {
    let members = match unless_down(client, known_members).await {
        Err(error) if is_for_no_primary(&error) => Vec::new(),
        members => members?,
    };
    let mut urls = Vec::from_iter(members.iter().filter_map(|member| member.client_urls.first().cloned()));
    if urls.is_empty() {
        urls.extend(config.endpoints.iter().map(ToString::to_string));
    }
    let survey = Survey::take(urls, config, async |client| unless_down(client, Client::status).await).await;
    let has_primary = survey.answers.iter().any(|(_, status)| status.primary.is_some());
    let shown = if out.is_json() {
        survey.show(("Status", status_json), (STATUS_TITLES, status_row), out)
    } else {
        out.format = Format::Table;
        print_overview(&members, &survey.answers, out)?;
        out.flush()?;
        all_well(survey.failed)
    };
    ensure!(has_primary, "{}: no member that answers knows a primary", Error::NoPrimary);
    shown
}
