//! The longest prefix of the order that is complete on one member's disk, from which a new cluster can be forced.
//!
//! No frontier that a shard remembers says anything of the other shards here: a quorum held those records, and this
//! disk need not have. So the prefix is found in three steps.
//!
//! 1. Pick a checkpoint for each shard. The highest of their positions is the *start*.
//! 2. Every shard must be known to hold all its records up to the start. Numbering cannot show that, since the
//!    checkpoints hide which shard a `seq` belonged to. See [`Branch::complete`] and [`trust_released`].
//! 3. From the start, go on while the next `seq` is present in every shard that it names.
//!
//! A shard whose log stops in an earlier epoch than another's may end in records that were voided elsewhere and whose
//! numbers were taken again. See [`distrust_stale`].

use std::collections::BTreeSet;

use super::Image;
use super::image::{ImageReader, read_head};
use crate::api::{Member, Term};
use crate::engine::meta::{Members, MetaChange};
use crate::engine::order::{ArchivedCommand, ArchivedRecord, Command, Ledger, cut};
use crate::engine::storage::{Fault, Files, Retained, StorageError, shard_directory};
use crate::engine::types::{EntryId, EntryKind, Position, RecoveredLog, ShardId, ShardSet, Undecodable, access, owned};

#[derive(Debug, thiserror::Error)]
pub enum SalvageError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(
        "no revision is complete in every shard of this member, which was being caught up by a snapshot when it \
         stopped: use another member, or restore a backup"
    )]
    NoCompletePrefix,
}

pub struct Salvage {
    pub image: Image,
    /// Above every term on the disk.
    pub term: Term,
}

/// One retained checkpoint, and the log after it.
struct Branch {
    /// In [`Retained::bases`].
    place: usize,
    position: Position,
    base_term: Term,
    /// Its log runs through the newest checkpoint's base, so it holds every entry that is durable.
    is_current: bool,
    /// Those above `position` that no `Begin` in this log voids, in order.
    records: Vec<(Position, ShardSet)>,
    begins: Vec<(Term, Position)>,
    /// The terms in which it holds records: epochs that certainly opened.
    opened: BTreeSet<Term>,
    /// It holds all the shard's records up to here, and every later epoch keeps them: a published frontier.
    settled: Position,
    /// It holds all the shard's records up to here. A log has no holes, so a record or a `Begin` shows as much.
    complete: Position,
}

/// Reads the disk, changing nothing. The image lists `member` alone.
pub fn salvage(files: &mut dyn Files, shard_count: usize, member: Member) -> Result<Salvage, SalvageError> {
    let (mut retained, mut shards, mut term) = (Vec::new(), Vec::new(), Term::default());
    for shard in ShardSet::all(shard_count).iter() {
        let kept = Retained::open(files, shard)?;
        let (mut branches, newest) = (Vec::new(), kept.bases().pop().unwrap_or_default());
        for place in 0..kept.bases().len() {
            let mut head = None;
            let log = kept.recover(files, place, &mut |chunk| {
                head = Some(head.map_or_else(|| read_head(shard, chunk).map(|head| head.position), Ok)?);
                Ok(())
            })?;
            term = term.max(log.hard_state.term);
            // A joining member's first checkpoint is empty, and stands for no state at all.
            branches.push(
                head.map(|position| Branch::of(place, position, &log, newest)).transpose().map_err(damaged(shard))?,
            );
        }
        retained.push(kept);
        shards.push(branches);
    }

    let released = shards.iter().filter_map(|branches| Some(branches[0].as_ref()?.position)).max();
    let mut shards: Vec<Vec<Branch>> =
        shards.into_iter().map(|branches| branches.into_iter().flatten().collect()).collect();
    trust_released(&mut shards, released.unwrap_or_default());
    distrust_stale(&mut shards);
    let starts = shards.iter().flatten().map(|branch| branch.position);
    let longest = starts.filter_map(|start| prefix_from(&shards, start)).max();
    let (position, parts) = longest.ok_or(SalvageError::NoCompletePrefix)?;

    let mut image = Image { position, ..Image::empty(0, Vec::new()) };
    for ((shard, kept), (place, last)) in (0..).map(ShardId).zip(&retained).zip(parts) {
        let mut reader = ImageReader::default();
        let log = kept.recover(files, place, &mut |chunk| reader.load(shard, chunk))?;
        let mut state = reader.finish();
        let records = walk(&log, state.head.position, |_, _| {}).map_err(damaged(shard))?;
        for record in records.into_iter().take_while(|record| position_of(record) <= last.min(position)) {
            record.effects.iter().for_each(|effect| state.partition.apply(position_of(record).revision, effect));
            record.meta.iter().for_each(|change| state.meta.apply(&owned(change.get())));
        }
        if shard == ShardId::META {
            image.meta = state.meta;
        }
        image.partitions.push(state.partition);
    }
    let others: Vec<_> = image.meta.alarms.iter().filter(|alarm| alarm.member != member.id).collect();
    others.into_iter().for_each(|alarm| image.meta.apply(&MetaChange::DisarmAlarm(alarm)));
    image.meta.members = Members::default();
    image.meta.apply(&MetaChange::PutMember(member));
    Ok(Salvage { image, term: term.next() })
}

fn damaged(shard: ShardId) -> impl Fn(Undecodable) -> StorageError {
    move |_| StorageError {
        path: shard_directory(shard),
        offset: None,
        fault: Fault::Damaged("a log entry can't be decoded"),
    }
}

fn position_of(record: &ArchivedRecord) -> Position {
    owned(&record.position)
}

/// Shows `visit` each command with its term, and returns the records above `kept` that no later `Begin` voids.
fn walk(
    log: &RecoveredLog,
    kept: Position,
    mut visit: impl FnMut(Term, &ArchivedCommand),
) -> Result<Vec<&ArchivedRecord>, Undecodable> {
    let mut standing: Vec<&ArchivedRecord> = Vec::new();
    for entry in log.entries.iter().filter(|entry| entry.kind == EntryKind::Command) {
        let command = access::<Command>(&entry.data)?;
        visit(entry.id.term, command);
        match command {
            ArchivedCommand::Begin { cut } => {
                standing.truncate(standing.partition_point(|record| position_of(record) <= owned(cut)));
            }
            ArchivedCommand::Batch { records, .. } => {
                standing.extend(records.iter().filter(|record| position_of(record) > kept))
            }
        }
    }
    Ok(standing)
}

impl Branch {
    fn of(place: usize, position: Position, log: &RecoveredLog, newest: EntryId) -> Result<Self, Undecodable> {
        let is_current = log.base == newest || log.entries.iter().any(|entry| entry.id == newest);
        let (mut begins, mut opened, mut settled) = (Vec::new(), BTreeSet::new(), position);
        let records = walk(log, position, |term, command| match command {
            ArchivedCommand::Begin { cut } => begins.push((term, owned(cut))),
            ArchivedCommand::Batch { frontier, .. } => {
                opened.insert(term);
                settled = settled.max(owned(frontier));
            }
        })?;
        let records: Vec<_> = records.iter().map(|record| (position_of(record), owned(&record.shards))).collect();
        let ends = records.last().map(|(last, _)| *last).into_iter().chain(begins.last().map(|(_, cut)| *cut));
        let complete = ends.fold(settled, Position::max);
        Ok(Self { place, position, base_term: log.base.term, is_current, records, begins, opened, settled, complete })
    }

    /// The latest epoch that it has any part of.
    fn term(&self) -> Term {
        self.begins.last().map_or(self.base_term, |(term, _)| *term)
    }
}

/// A checkpoint's predecessor is removed only once every shard is durable up to its position, and the founding ones
/// all share theirs. That is all that speaks for a shard to which nothing has been written lately.
fn trust_released(shards: &mut [Vec<Branch>], released: Position) {
    for branch in shards.iter_mut().flatten().filter(|branch| branch.is_current) {
        branch.settled = branch.settled.max(released);
        branch.complete = branch.complete.max(released);
    }
}

/// Cuts each branch that lacks the latest epoch back to what that epoch is known to have kept: what is settled, or
/// what lies below the cut of every `Begin` since, if a branch of the latest epoch goes back far enough to show them.
fn distrust_stale(shards: &mut [Vec<Branch>]) {
    let branches = || shards.iter().flatten();
    let opened: BTreeSet<Term> = branches().flat_map(|branch| &branch.opened).copied().collect();
    let latest = branches().map(Branch::term).max();
    let witness = branches().filter(|branch| Some(branch.term()) == latest).min_by_key(|branch| branch.base_term);
    let Some((witnessed_since, begins)) = witness.map(|witness| (witness.base_term, witness.begins.clone())) else {
        return;
    };

    for branch in shards.iter_mut().flatten().filter(|branch| Some(branch.term()) < latest) {
        let last_opened = branch.begins.iter().map(|(term, _)| *term).rfind(|term| opened.contains(term));
        let since = last_opened.unwrap_or(branch.base_term);
        let lowest_cut = begins.iter().filter(|(term, _)| *term > since).map(|(_, cut)| *cut).min();
        let kept = lowest_cut.filter(|_| witnessed_since <= since).unwrap_or_default().max(branch.settled);
        branch.records.retain(|(position, _)| *position <= kept);
        branch.complete = branch.complete.min(kept);
    }
}

/// The end of the complete prefix from `start`, and for each shard its checkpoint and the last record that is trusted.
/// The prefix may go on past that record through other shards, under numbers that the rest of its log had too.
fn prefix_from(shards: &[Vec<Branch>], start: Position) -> Option<(Position, Vec<(usize, Position)>)> {
    let reaches_start = |branch: &&Branch| (branch.position..=branch.complete).contains(&start);
    let chosen: Vec<&Branch> =
        shards.iter().map(|branches| branches.iter().rfind(reaches_start)).collect::<Option<_>>()?;
    let ledger = |branch: &&Branch| {
        let mut ledger = Ledger::default();
        ledger.state(start);
        branch.records.iter().for_each(|(position, shards)| ledger.record(*position, *shards));
        ledger
    };
    let ledgers: Vec<Ledger> = chosen.iter().map(ledger).collect();
    let part = |branch: &&Branch| (branch.place, branch.records.last().map_or(branch.position, |(last, _)| *last));
    Some((cut(&Vec::from_iter(&ledgers)), chosen.iter().map(part).collect()))
}

#[cfg(test)]
#[path = "salvage_tests.rs"]
mod tests;
