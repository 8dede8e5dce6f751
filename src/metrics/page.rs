//! The `/metrics` page: the cores' counts, and what the engine knows at this moment.

use itertools::Itertools;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::Families;
use super::families::add;
use crate::api::{AlarmKind, ETCD_VERSION, ShardStatus};
use crate::engine::account::{Account, Class};
use crate::engine::node::{Node, ShardCounters};
use crate::engine::types::ShardId;

pub(super) fn render(families: &Families, node: &Node, account: &Account) -> String {
    let page = Page(Registry::new());
    page.add_node(node);
    page.add_account(account);
    page.add_peers(families, node);
    let shared = families.registry.gather();
    for (name, alias) in [("process_open_fds", "os_fd_used"), ("process_max_fds", "os_fd_limit")] {
        for family in shared.iter().filter(|family| family.name() == name) {
            page.add(alias, family.help(), [], family.get_metric().iter().map(|one| ([], one.get_gauge().get_value())));
        }
    }
    let metrics = [shared, page.0.gather()].concat();
    let mut text = TextEncoder.encode_to_string(&metrics).expect("every gathered family has a name and a metric");
    let calls = families.calls.lock().clone();
    calls.write(&mut text).expect("a string takes any text");
    text
}

/// Holds one scrape's values. A name that ends in `_total` is a counter's, but for etcd's debugging gauges.
struct Page(Registry);

impl Page {
    fn add_node(&self, node: &Node) {
        let (status, header) = (node.status(), node.header());
        let flag = |is_set: bool| u64::from(is_set);
        let has_alarm = |kind| flag(status.alarms.iter().any(|alarm| alarm.kind == kind));
        let counters = node.counters();
        let shards = (0..)
            .map(ShardId)
            .zip(&status.shards)
            .map(|(id, shard)| (shard, node.shard_counters(id)))
            .collect::<Vec<_>>();
        let sum = |value: fn(&ShardStatus) -> u64| status.shards.iter().map(value).sum();
        let pending = shards.iter().map(|(_, counters)| counters.records_uncommitted.get()).sum();

        for (name, help, value) in [
            ("etcd_server_has_leader", "1 while there is a primary.", flag(status.primary.is_some())),
            ("etcd_server_is_leader", "1 on the primary.", flag(status.primary == Some(header.member))),
            ("etcd_server_is_learner", "1 on a learner.", flag(status.is_learner)),
            ("etcd_server_quota_backend_bytes", "The memory that data may take.", status.quota_bytes),
            ("etcd_mvcc_db_total_size_in_bytes", "The memory that data takes.", status.size_bytes),
            (
                "etcd_mvcc_db_total_size_in_use_in_bytes",
                "The same: nothing waits to be defragmented.",
                status.size_bytes,
            ),
            ("etcd_debugging_mvcc_keys_total", "Keys in the store.", sum(|shard| shard.keys)),
            ("etcd_debugging_mvcc_current_revision", "The store's revision.", header.revision.0.cast_unsigned()),
            ("etcd_debugging_mvcc_compact_revision", "The last compaction.", status.compact_revision.0.cast_unsigned()),
            ("etcd_server_leader_changes_seen_total", "Changes of primary.", counters.primary_changes.get()),
            ("etcd_server_proposals_committed_total", "Changes of state that are committed.", status.seq),
            ("etcd_server_proposals_applied_total", "The same: a change is exposed once it is applied.", status.seq),
            ("etcd_server_proposals_pending", "Records that wait to be committed.", pending),
            ("etcd_server_proposals_failed_total", "Writes whose outcome was unknown.", counters.writes_failed.get()),
            (
                "etcd_debugging_server_lease_expired_total",
                "Leases that this member expired.",
                counters.leases_expired.get(),
            ),
            ("flotilla_campaigns_total", "Elections that this member began.", counters.campaigns.get()),
            ("flotilla_handovers_total", "Times that it handed the primary's role over.", counters.handovers.get()),
            (
                "flotilla_resignations_total",
                "Times that it gave that role up for lack of progress.",
                counters.resignations.get(),
            ),
            (
                "flotilla_retries_deduplicated_total",
                "Retried writes that had been applied.",
                counters.retries_deduplicated.get(),
            ),
            ("flotilla_member_has_vote", "1 if it votes in every shard's group.", flag(node.has_vote(header.member))),
            (
                "flotilla_shards_awaiting_snapshot",
                "Shards that a new or rebuilt member has yet to be sent.",
                sum(|shard| u64::from(shard.applied_index == 0)),
            ),
            (
                "flotilla_members_replaced_total",
                "Members that it replaced, as primary.",
                counters.members_replaced.get(),
            ),
            ("flotilla_stores_set_aside", "Former stores in its data directory.", counters.stores_set_aside.get()),
            ("flotilla_term", "The epoch.", header.term.0),
        ] {
            self.add(name, help, [], [([], value as f64)]);
        }
        let percent = |id| status.catch_ups.iter().find(|it| it.member == id).map_or(100, |it| it.percent);
        let members = node.meta().members;
        let led = members.iter().filter(|_| status.primary == Some(header.member));
        self.add(
            "flotilla_member_catch_up_ratio",
            "On the primary: below 1 while a member is being sent the data.",
            ["member"],
            led.map(|member| ([member.id.to_string()], f64::from(percent(member.id)) / 100.0)),
        );
        let alarms = [("NOSPACE", AlarmKind::NoSpace), ("CORRUPT", AlarmKind::Corrupt)];
        self.add(
            "flotilla_alarm",
            "1 while it is raised.",
            ["alarm"],
            alarms.map(|(name, kind)| ([name.into()], has_alarm(kind) as f64)),
        );
        for (name, help, label, value) in [
            (
                "etcd_server_version",
                "The release of etcd whose API is served.",
                "server_version",
                ETCD_VERSION.to_owned(),
            ),
            (
                "etcd_cluster_version",
                "The same, in two parts.",
                "cluster_version",
                ETCD_VERSION.split('.').take(2).join("."),
            ),
            ("etcd_server_id", "This member's id.", "server_id", header.member.to_string()),
            ("flotilla_version", "This build.", "version", status.version),
        ] {
            self.add(name, help, [label], [([value], 1.0)]);
        }
        self.add_shards(&shards);
    }

    fn add_account(&self, account: &Account) {
        let add = |name, help, value: &dyn Fn(Class) -> usize| {
            self.add(name, help, ["class"], Class::ALL.map(|class| ([class.name().into()], value(class) as f64)));
        };
        add("flotilla_client_memory_bytes", "The memory held for clients.", &|class| account.held_bytes(class));
        add("flotilla_client_memory_free_bytes", "How much more the class can be granted.", &|class| {
            account.free_bytes(class)
        });
    }

    fn add_peers(&self, families: &Families, node: &Node) {
        let (own, members) = (node.header().member, node.meta().members);
        let links = members.iter().map(|member| [own, member.id].map(|id| id.to_string())).collect_vec();
        let known = links.iter().map(|link| (link.clone(), 1.0));
        self.add("etcd_network_known_peers", "1 for each member.", ["Local", "Remote"], known);
        let others = links.iter().filter(|[own, other]| own != other);
        let active = others.map(|link| (link.clone(), f64::from(families.is_active(&link[1]))));
        self.add("etcd_network_active_peers", "1 while another member answers pings.", ["Local", "Remote"], active);
    }

    fn add_shards(&self, shards: &[(&ShardStatus, &ShardCounters)]) {
        let add = |name, help, value: fn(&ShardStatus, &ShardCounters) -> f64| {
            let values = shards.iter().map(|(status, counters)| value(status, counters));
            self.add(name, help, ["shard"], values.enumerate().map(|(index, value)| ([index.to_string()], value)));
        };
        add("flotilla_shard_records_total", "Writes logged.", |status, _| status.records_total as f64);
        add("flotilla_shard_batches_total", "Log entries that held records.", |status, _| status.batches_total as f64);
        add("flotilla_shard_keys", "Keys in the shard.", |status, _| status.keys as f64);
        add("flotilla_shard_memory_bytes", "The memory that its data takes.", |status, _| status.size_bytes as f64);
        add("flotilla_shard_disk_bytes", "Its log and checkpoints on disk.", |status, _| status.disk_bytes as f64);
        add("flotilla_shard_log_memory_bytes", "Its log in memory.", |_, counters| counters.log_bytes.get() as f64);
        add("flotilla_shard_incoming_snapshot_bytes", "What has come of a snapshot.", |_, counters| {
            counters.incoming_bytes.get() as f64
        });
        add("flotilla_shard_queue_depth", "Records that wait to be committed.", |_, counters| {
            counters.records_uncommitted.get() as f64
        });
        add(
            "flotilla_shard_frontier_wait_seconds_total",
            "Time that committed batches waited for other shards.",
            |_, counters| counters.frontier_wait_micros.get() as f64 / 1e6,
        );
        add("flotilla_shard_frontier_waits_total", "The batches so timed.", |_, counters| {
            counters.frontier_waits.get() as f64
        });
        add("flotilla_shard_checkpoints_total", "Checkpoints written.", |_, counters| {
            counters.checkpoints.get() as f64
        });
        add("flotilla_shard_snapshots_sent_total", "Snapshots sent.", |_, counters| {
            counters.snapshots_sent.get() as f64
        });
        add("flotilla_shard_snapshots_installed_total", "Snapshots installed.", |_, counters| {
            counters.snapshots_installed.get() as f64
        });
    }

    fn add<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([String; N], f64)>,
    ) {
        let (options, values) = (Opts::new(name, help), values.into_iter());
        if name.ends_with("_total") && !name.starts_with("etcd_debugging_") {
            let family = add(&self.0, CounterVec::new(options, &labels));
            values.for_each(|(labels, value)| family.with_label_values(&labels).inc_by(value));
        } else {
            let family = add(&self.0, GaugeVec::new(options, &labels));
            values.for_each(|(labels, value)| family.with_label_values(&labels).set(value));
        }
    }
}
