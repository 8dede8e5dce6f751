//! `flotilla snapshot`: backups, restores, and the move from etcd and back.

use std::fs::File;
use std::io::{BufReader, IsTerminal, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, Subcommand, value_parser};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::connection::ConnectionOptions;
use super::output::Printer;
use crate::api::Term;
use crate::backup::{self, BackupError, Contents, TrailerCheck, etcd};
use crate::client::{self, Cause};
use crate::config::{Address, Founding, InitialCluster, PEER_URL_DEFAULT, default_data_dir, default_shard_count};
use crate::engine::meta::Numbering;
use crate::engine::types::SHARDS_MAX;
use crate::runtime::DataDir;

/// Enough of a file to tell its kind.
const START_BYTES: u64 = 64;

#[derive(Subcommand)]
pub enum Snapshot {
    /// Saves a backup of the running cluster, at one revision
    Save {
        /// The file to write, or - for standard output
        file: PathBuf,
        /// Take what the member holds, with no quorum to confirm that it has every acknowledged write
        #[arg(long)]
        stale: bool,
    },
    /// Checks a backup or an etcd snapshot, and says what it holds
    Status(Source),
    /// Makes the data directory of a new cluster's member from a backup or an etcd snapshot
    Restore(Restore),
    /// Converts a backup to a snapshot that `etcdutl snapshot restore` takes
    Export {
        #[command(flatten)]
        source: Source,
        /// The etcd snapshot to write
        output: PathBuf,
    },
}

#[derive(Args)]
pub struct Source {
    /// A backup, or a snapshot of etcd 3.4 to 3.7
    file: PathBuf,
    /// Take a copy of a stopped etcd's member/snap/db, which has no checksum
    #[arg(long)]
    skip_hash_check: bool,
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    source: Source,
    /// The data directory to make, which must hold no member [default: NAME.flotilla]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// This member's name
    #[arg(long, default_value = "default")]
    name: String,
    /// Every member of the new cluster, as NAME=URL,... [default: this one alone]
    #[arg(long, value_name = "MEMBERS")]
    initial_cluster: Option<InitialCluster>,
    /// Where other members reach this one [default: its URLs in --initial-cluster, or else http://127.0.0.1:2380]
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    initial_advertise_peer_urls: Vec<Address>,
    /// Tells the new cluster from others with the same URLs
    #[arg(long, value_name = "TEXT", default_value = Founding::TOKEN_DEFAULT)]
    initial_cluster_token: String,
    /// How many shards the new cluster has [default: as in the backup; from etcd, one fewer than the cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=SHARDS_MAX as i64))]
    shards: Option<u8>,
    /// Go on from the backup's revision, for a planned move in which nothing was written after it [default: jump
    /// past every revision that the old cluster can have given out]
    #[arg(long, conflicts_with = "bump_revision")]
    keep_revisions: bool,
    /// Add exactly this to the revision, as etcd does, in place of the jump
    #[arg(long, value_name = "N", requires = "mark_compacted", value_parser = value_parser!(u64).range(1..))]
    bump_revision: Option<u64>,
    /// Compact at the bumped revision, so that watchers must list again
    #[arg(long, requires = "bump_revision")]
    mark_compacted: bool,
}

impl Snapshot {
    pub fn run(self, connection: &ConnectionOptions, out: &mut Printer) -> anyhow::Result<ExitCode> {
        match self {
            Self::Save { file, stale } => save(connection, &file, stale, out),
            Self::Status(source) => status(&source, out),
            Self::Restore(restore) => restore.run(out),
            Self::Export { source, output } => {
                let contents = source.read()?;
                write_whole(&output, |file| Ok(etcd::export(&contents, file)?))?;
                report(out, "etcd snapshot saved at", &output)
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

fn report(out: &mut Printer, sentence: &str, path: &Path) -> anyhow::Result<()> {
    let path = path.display().to_string();
    Ok(out.show(|| json!({ "path": path }), |out| out.line(format_args!("{sentence} {path}")))?)
}

/// On standard error, if that is a terminal.
fn progress(verb: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bytes} ({bytes_per_sec})").expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(verb).with_finish(ProgressFinish::AndClear)
}

fn save(connection: &ConnectionOptions, path: &Path, may_be_stale: bool, out: &mut Printer) -> anyhow::Result<()> {
    let client = connection.connect()?;
    let download = |file: &mut dyn Write| -> anyhow::Result<()> {
        let (mut check, progress) = (TrailerCheck::default(), progress("saved"));
        let backup = if may_be_stale { client.stale_backup().left_stream() } else { client.backup().right_stream() };
        for bytes in futures::executor::block_on_stream(backup) {
            let bytes = bytes.map_err(|error| match error {
                client::Error::NotApplied(Cause::Deadline | Cause::Server(_)) if !may_be_stale => {
                    anyhow!("no quorum has confirmed the backup ({error}); --stale takes what this member holds")
                }
                error => error.into(),
            })?;
            check.update(&bytes);
            file.write_all(&bytes)?;
            progress.inc(bytes.len() as u64);
        }
        check.finish()?;
        Ok(file.flush()?)
    };
    if path == Path::new("-") {
        ensure!(!std::io::stdout().is_terminal(), "a backup is not text: redirect standard output, or name a file");
        return download(&mut std::io::stdout().lock());
    }
    write_whole(path, |file| download(file))?;
    report(out, "Snapshot saved at", path)
}

/// The file is private, and takes its name only once it is whole and durable.
fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let attempt = || {
        ensure!(!path.exists() || path.is_file(), "it is not a regular file");
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut partial = tempfile::Builder::new().prefix("flotilla-").suffix(".part").tempfile_in(directory)?;
        write(partial.as_file_mut())?;
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        Ok(File::open(directory)?.sync_all()?)
    };
    attempt().with_context(|| format!("can't save {path:?}"))
}

impl Source {
    fn read(&self) -> anyhow::Result<Contents> {
        let attempt = || {
            let mut file = File::open(&self.file)?;
            let mut start = Vec::new();
            (&mut file).take(START_BYTES).read_to_end(&mut start)?;
            file.rewind()?;
            let mut file = progress("read").wrap_read(file);
            if start.starts_with(backup::MAGIC) {
                return backup::read(&mut BufReader::with_capacity(1 << 20, file));
            }
            if !etcd::is_snapshot(&start) {
                return Err(BackupError::Unrecognised);
            }
            if !self.skip_hash_check {
                backup::verify(&mut BufReader::with_capacity(1 << 20, &mut file))?;
            }
            etcd::import(file)
        };
        attempt().with_context(|| format!("can't read {:?}", self.file))
    }
}

fn status(source: &Source, out: &mut Printer) -> anyhow::Result<()> {
    let (contents, bytes) = (source.read()?, source.file.metadata()?.len());
    let Contents { revision, compacted, shard_count, is_auth_enabled, .. } = contents;
    let format = if shard_count.is_some() { "flotilla" } else { "etcd" };
    let (keys, versions, leases) = (contents.key_count(), contents.version_count(), contents.leases.len());
    let (users, roles) = (contents.user_names().len(), contents.role_names().len());
    let json = || {
        json!({
            "format": format, "revision": revision.0, "compactRevision": compacted.0, "totalKey": keys,
            "totalVersion": versions, "leases": leases, "users": users, "roles": roles,
            "authEnabled": is_auth_enabled, "shards": shard_count, "totalSize": bytes,
        })
    };
    let facts = [
        ("format", format.to_owned()),
        ("revision", revision.to_string()),
        ("compacted", compacted.to_string()),
        ("keys", keys.to_string()),
        ("versions", versions.to_string()),
        ("leases", leases.to_string()),
        ("users", users.to_string()),
        ("roles", roles.to_string()),
        ("auth", if is_auth_enabled { "on" } else { "off" }.to_owned()),
        ("shards", shard_count.map_or("-".to_owned(), |count| count.to_string())),
        ("size", ByteSize(bytes).to_string()),
    ];
    Ok(out.show(json, |out| match out.format {
        super::output::Format::Table => {
            out.rows(facts.each_ref().map(|(title, _)| *title), [facts.each_ref().map(|(_, value)| value.clone())])
        }
        _ => facts.iter().try_for_each(|(title, value)| out.line(format_args!("{title}: {value}"))),
    })?)
}

impl Restore {
    fn run(self, out: &mut Printer) -> anyhow::Result<()> {
        let founding = self.founding();
        founding.check()?;
        let path = self.data_dir.unwrap_or_else(|| default_data_dir(&self.name));
        let (directory, contents) = DataDir::begin_restore(&path, || {
            let mut contents = self.source.read()?;
            self.bump_revision.map_or(Ok(()), |revisions| contents.bump(revisions))?;
            Ok(contents)
        })?;
        let jumps = !self.keep_revisions && self.bump_revision.is_none();
        let shard_count = match self.shards.map(usize::from).or(contents.shard_count) {
            Some(count) => count,
            None => default_shard_count(std::thread::available_parallelism()?.get(), false),
        };
        let numbering = if jumps { Numbering::Jump } else { Numbering::Continue };
        let image = contents.into_image(shard_count, founding.members(), numbering)?;
        let member = directory.found(&founding, &image, Term(1))?.member();

        let (revision, path) = (image.position.revision, path.display().to_string());
        let sequel = if jumps { "jump past any that were lost" } else { "go on from there" };
        Ok(out.show(
            || json!({ "path": path, "revision": revision.0, "shards": shard_count, "member_id": member.0 }),
            |out| out.line(format_args!("Restored revision {revision} to {path}: member {member}, shards: {shard_count}. Revisions will {sequel}")),
        )?)
    }

    fn founding(&self) -> Founding {
        let given = Some(self.initial_advertise_peer_urls.clone()).filter(|urls| !urls.is_empty());
        let listed = || self.initial_cluster.as_ref()?.addresses_of(&self.name);
        Founding {
            name: self.name.clone(),
            peer_urls: given.or_else(listed).unwrap_or_else(|| Vec::from_iter(PEER_URL_DEFAULT.parse())),
            cluster: self.initial_cluster.clone(),
            token: self.initial_cluster_token.clone(),
        }
    }
}
