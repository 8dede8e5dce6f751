//! The commands that are etcdctl's: each sends requests to a cluster and prints what comes back.

mod auth;
mod cache;
pub mod endpoint;
mod kv;
mod lease;
mod lock;
mod member;
mod quorum;
mod txn;
mod watch;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use bytes::Bytes;
use clap::{Args, Subcommand};

use super::connection::ConnectionOptions;
use super::output::Printer;
use crate::api::{Request, Revision, Span};
use crate::client::Client;

#[derive(Subcommand)]
pub enum StoreCommand {
    #[command(flatten)]
    Kv(kv::KvCommand),
    /// Deletes the first key of a range and prints it, in one step
    Take(SpanArguments),
    /// Runs a transaction read from standard input
    #[command(after_long_help = txn::EXAMPLE)]
    Txn(txn::TxnArguments),
    /// Prints the changes to a key or a range as they happen
    Watch(watch::WatchArguments),
    /// Prints all the keys of a range, and again whenever they change; it outlasts compactions and restores
    Cache(SpanArguments),
    /// Discards the history below a revision
    #[command(alias = "compact")]
    Compaction {
        revision: i64,
        /// Wait until the memory has been given back
        #[arg(long)]
        physical: bool,
    },
    /// Grants, renews, inspects and revokes leases
    #[command(subcommand)]
    Lease(lease::LeaseCommand),
    /// Takes a lock, and holds it while a command runs or until interrupted
    Lock(lock::LockArguments),
    /// Campaigns in an election, or listens to one
    Elect(lock::ElectArguments),
    /// Lists and changes the cluster's members
    #[command(subcommand)]
    Member(member::MemberCommand),
    /// Makes another member the primary
    MoveLeader {
        /// Its name, or its id in hex
        member: String,
    },
    /// Lists and disarms alarms
    #[command(subcommand)]
    Alarm(member::AlarmCommand),
    /// Asks each endpoint about itself
    Endpoint(endpoint::EndpointArguments),
    /// Shows every member, and the primary's shards
    Status,
    /// Checks that each endpoint answers; there is never anything to defragment
    Defrag(endpoint::Targets),
    /// Turns authentication on and off
    #[command(subcommand)]
    Auth(auth::AuthCommand),
    /// Manages users
    #[command(subcommand)]
    User(auth::UserCommand),
    /// Manages roles and their permissions
    #[command(subcommand)]
    Role(auth::RoleCommand),
}

impl StoreCommand {
    pub fn run(self, options: &ConnectionOptions, out: &mut Printer) -> anyhow::Result<ExitCode> {
        let mut config = options.config()?;
        config.follow_primary = match &self {
            Self::Kv(command) => !command.is_local_read(),
            Self::Status => false,
            _ => true,
        };
        let client = Client::blocking(config.clone())?;
        if config.follow_primary {
            quorum::warn_if_waiting(config.clone())?;
        }
        let outcome = futures::executor::block_on(async {
            match self {
                Self::Lock(lock) => return lock.run(client, out).await,
                Self::Elect(elect) => return elect.run(client, out).await,
                Self::Kv(command) => command.run(&client, out).await?,
                Self::Take(span) => kv::take(span.into(), &client, out).await?,
                Self::Txn(txn) => txn.run(&client, out).await?,
                Self::Watch(watch) => watch.run(&client, out).await?,
                Self::Cache(span) => cache::run(span.into(), &client, out).await?,
                Self::Compaction { revision, physical } => {
                    let reply = client.call(Request::Compact { revision: Revision(revision), physical }).await?;
                    out.done(reply.header, format_args!("compacted revision {revision}"))?;
                }
                Self::Lease(command) => command.run(&client, out).await?,
                Self::Member(command) => command.run(&client, out).await?,
                Self::MoveLeader { member } => member::move_leader(&client, &member, out).await?,
                Self::Alarm(command) => command.run(&client, out).await?,
                Self::Endpoint(endpoint) => endpoint.run(&client, &config, out).await?,
                Self::Status => endpoint::status(&client, &config, out).await?,
                Self::Defrag(targets) => endpoint::defragment(targets, &client, &config, out).await?,
                Self::Auth(command) => command.run(&client, out).await?,
                Self::User(command) => command.run(&client, out).await?,
                Self::Role(command) => command.run(&client, out).await?,
            }
            Ok(ExitCode::SUCCESS)
        });
        outcome.map_err(|error| quorum::explain(error, &config))
    }
}

fn bytes_of(argument: OsString) -> Bytes {
    argument.into_vec().into()
}

#[derive(Args)]
pub struct SpanArguments {
    /// The key, or the start of the range
    key: OsString,
    /// Every key from KEY up to, but not including, this one
    #[arg(conflicts_with_all = ["prefix", "from_key"])]
    range_end: Option<OsString>,
    /// Every key that starts with KEY
    #[arg(long, conflicts_with = "from_key")]
    prefix: bool,
    /// Every key from KEY on
    #[arg(long)]
    from_key: bool,
}

impl From<SpanArguments> for Span {
    fn from(arguments: SpanArguments) -> Self {
        let key = bytes_of(arguments.key);
        match arguments.range_end {
            Some(end) => Self::between(key, bytes_of(end)),
            None if arguments.prefix || arguments.from_key && key.is_empty() => Self::prefix(key),
            None if arguments.from_key => Self::from_key(key),
            None => Self::key(key),
        }
    }
}
