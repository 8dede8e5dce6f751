//! Two rounds of samples, as text.

use std::collections::BTreeMap;

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;

use super::Sample;
use crate::api::{CatchUp, Member, ShardStatus, Status};
use crate::cli::output::printable;
use crate::cli::store::endpoint::{is_primary, role, size, troubles};
use crate::client::Answer;

const UNKNOWN: &str = "-";

/// A member's status, and its status of the round before if it answered then too.
#[derive(Clone, Copy)]
struct Trend<'a> {
    now: &'a Answer<Status>,
    before: Option<&'a Answer<Status>>,
    seconds: f64,
}

impl<'a> Trend<'a> {
    fn of(sample: &'a Sample, earlier: &'a [Sample]) -> Option<Self> {
        let before = earlier.iter().find(|each| each.member.id == sample.member.id);
        Some(Self {
            now: sample.status.as_ref().ok()?,
            before: before.and_then(|before| before.status.as_ref().ok()),
            seconds: before.map_or(0.0, |before| (sample.taken - before.taken).as_secs_f64()),
        })
    }

    /// `None` if the counter fell, as it does when the member restarts.
    fn growth(self, counter: impl Fn(&Answer<Status>) -> Option<u64>) -> Option<u64> {
        counter(self.now)?.checked_sub(counter(self.before?)?)
    }

    fn rate(self, growth: Option<u64>) -> String {
        growth.map_or(UNKNOWN.into(), |growth| format!("{:.0}", growth as f64 / self.seconds))
    }
}

pub(super) fn render(samples: &[Sample], earlier: &[Sample]) -> String {
    let trends = samples.iter().filter_map(|sample| Some((sample, Trend::of(sample, earlier)?)));
    // A deposed primary may not know yet, so the highest term decides.
    let lead = trends.max_by_key(|(_, trend)| (trend.now.header.term, is_primary(trend.now), trend.now.seq));
    let mut parts = Vec::new();
    parts.push(lead.map_or("No member answers.".into(), |(_, trend)| headline(trend)));
    let catch_ups = lead.map_or(&[][..], |(_, trend)| &trend.now.catch_ups);
    parts.push(members(samples, lead.map_or(0, |(_, trend)| trend.now.seq), catch_ups));
    parts.push(complaints(samples, catch_ups));
    parts.extend(lead.map(|(sample, trend)| format!("Shards on {}\n{}", name(&sample.member), shards(trend))));
    parts.iter().filter(|part| !part.is_empty()).join("\n\n")
}

fn headline(trend: Trend) -> String {
    let Answer { header, result: status } = trend.now;
    // A node that has just started reports revision 0, which is no base for a rate.
    let revision = |status: &Answer<Status>| u64::try_from(status.header.revision.0).ok().filter(|&number| number > 0);
    format!(
        "Cluster {}   term {}   keys {}\nRevision {}   {} writes/s   compacted at {}",
        header.cluster,
        header.term,
        status.shards.iter().map(|shard| shard.keys).sum::<u64>(),
        header.revision,
        trend.rate(trend.growth(revision)),
        status.compact_revision,
    )
}

fn members(samples: &[Sample], newest_seq: u64, catch_ups: &[CatchUp]) -> String {
    let rows = samples.iter().map(|Sample { member, status, round_trip, .. }| {
        let status = status.as_ref().ok();
        let cell = |show: &dyn Fn(&Status) -> String| status.map_or(UNKNOWN.into(), |status| show(status));
        [
            name(member),
            role(member, status, catch_ups),
            cell(&|status| one_line(&status.version)),
            cell(&|status| newest_seq.saturating_sub(status.seq).to_string()),
            cell(&|status| size(status.size_bytes)),
            cell(&|status| format!("{:.0}%", 100.0 * status.size_bytes as f64 / status.quota_bytes as f64)),
            cell(&|status| size(status.shards.iter().map(|shard| shard.disk_bytes).sum())),
            cell(&|_| format!("{:.1} ms", round_trip.as_secs_f64() * 1e3)),
        ]
    });
    table(["MEMBER", "ROLE", "VERSION", "BEHIND", "MEMORY", "QUOTA", "DISK", "PING"], 3, rows)
}

/// Every member reports every alarm, so each text is shown once, with all who said it.
fn complaints(samples: &[Sample], catch_ups: &[CatchUp]) -> String {
    let mut sayers = BTreeMap::<String, Vec<String>>::new();
    // One that is being sent the data can't answer yet, and its role says so.
    let is_expected = |it: &&Sample| it.status.is_ok() || catch_ups.iter().all(|other| other.member != it.member.id);
    for Sample { member, status, .. } in samples.iter().filter(is_expected) {
        for text in status.as_ref().map_or_else(|error| vec![error.clone()], |status| troubles(status)) {
            sayers.entry(one_line(&text)).or_default().push(name(member));
        }
    }
    sayers.iter().map(|(text, names)| format!("! {}: {text}", names.join(", "))).join("\n")
}

fn name(member: &Member) -> String {
    if member.name.is_empty() { member.id.to_string() } else { one_line(&member.name) }
}

fn shards(trend: Trend) -> String {
    let rows = trend.now.shards.iter().enumerate().map(|(number, shard)| {
        let growth = |counter: fn(&ShardStatus) -> u64| trend.growth(|status| status.shards.get(number).map(counter));
        let (records, batches) = (growth(|shard| shard.records_total), growth(|shard| shard.batches_total));
        let batch_size =
            records.zip(batches.filter(|&count| count > 0)).map(|(records, batches)| records as f64 / batches as f64);
        [
            number.to_string(),
            shard.core.to_string(),
            shard.keys.to_string(),
            size(shard.size_bytes),
            size(shard.disk_bytes),
            trend.rate(records),
            batch_size.map_or(UNKNOWN.into(), |records| format!("{records:.1}")),
            shard.last_index.saturating_sub(shard.commit_index).to_string(),
        ]
    });
    table(["SHARD", "CORE", "KEYS", "MEMORY", "DISK", "RECORDS/S", "BATCH", "UNCOMMITTED"], 0, rows)
}

/// The columns after the first `text_count` hold numbers.
fn table<const N: usize>(titles: [&str; N], text_count: usize, rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(titles).add_rows(rows);
    for (number, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if number < text_count { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}

fn one_line(text: &str) -> String {
    printable(text.as_bytes()).replace(['\n', '\t'], " ")
}
