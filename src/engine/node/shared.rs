//! What the cores of a node share.
//!
//! Locks are taken in this order: the matcher, slots in ascending order, an epoch's newest state, the visibility. Every other lock
//! is held alone or last.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::MutexGuard;

use super::compactions::Compactions;
use super::epoch::Epoch;
use super::flow::FlowControl;
use super::mail::{COORDINATOR_CORE, CoordinatorEvent, GroupOrder, Mail, Outbox};
use super::quota::Usage;
use super::repair::Unsound;
use super::report::Report;
use super::shard_state::{Loan, Loans, ShardState};
use super::status::{Counters, Gauges};
use super::visibility::Visibility;
use super::{Halt, Host, Identity, Settings};
use crate::api::{ClusterId, Header, MemberId, Revision, Term};
use crate::engine::auth::TokenUses;
use crate::engine::meta::Format;
use crate::engine::order::{AtomicPosition, PositionCell};
use crate::engine::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex};
use crate::engine::types::{Moment, Position, ShardId, ShardSet};
use crate::engine::watch::Matcher;

pub struct Node {
    pub(super) identity: Identity,
    pub(super) settings: Settings,
    pub(super) host: Arc<dyn Host>,
    pub(super) shards: Box<[SharedShard]>,
    pub(super) cores: Box<[CachePadded<SharedCore>]>,
    pub(super) matcher: Arc<Matcher>,
    pub(super) visibility: Mutex<Visibility>,
    pub(super) compactions: Compactions,
    pub(super) flow: FlowControl,
    pub(super) unsound: OnceLock<Unsound>,
    /// Copies of the visibility's position and of whether it may be served, for readers that take no lock.
    pub(super) exposed: CachePadded<AtomicPosition>,
    pub(super) is_serving: AtomicBool,
    /// The id that clients are shown.
    pub(super) cluster: AtomicU64,
    /// Each grows when the thing it names changes, so that a core can keep its own copy.
    pub(super) policy_version: Version,
    pub(super) notices_version: CachePadded<Version>,
    pub(super) standing_version: Version,
    pub(super) reports_version: Version,
    standing: Mutex<Standing>,
    /// The newest format that each member reads, as it last said in this life of the process.
    formats: Mutex<BTreeMap<MemberId, Format>>,
    /// The highest epoch that this node has known. Clients rely on it never falling.
    term: AtomicU64,
    /// The first epoch of this process as primary, or 0. It knows nothing of calls forwarded to earlier ones.
    pub(super) first_term_led: AtomicU64,
    pub(super) refuses_pre_votes: AtomicBool,
    pub(super) usage: CachePadded<Usage>,
    pub(super) token_uses: TokenUses,
    /// The shards that a large write holds, one bit each. A bit changes only while its shard is borrowed.
    pub(super) applying_shards: AtomicU64,
    pub(super) drained_cores: AtomicUsize,
    pub(super) counters: CachePadded<Counters>,
}

pub(super) struct SharedShard {
    pub slot: CachePadded<Mutex<ShardState>>,
    pub report: Mutex<Report>,
    pub gauges: CachePadded<Gauges>,
}

pub(super) struct SharedCore {
    pub mail: Mutex<Vec<Mail>>,
    /// The core wants waking once this `seq` is exposed.
    pub awaited_seq: AtomicU64,
}

#[derive(Default)]
pub(super) struct Version(AtomicU64);

impl Version {
    pub fn bump(&self) {
        self.0.fetch_add(1, AcqRel);
    }

    /// True if there has been a bump since `seen` was last passed in.
    pub fn has_moved(&self, seen: &mut u64) -> bool {
        let version = self.0.load(Acquire);
        std::mem::replace(seen, version) != version
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Primary {
    pub member: MemberId,
    pub term: Term,
}

/// This node's part in the cluster.
#[derive(Clone, Default)]
pub(super) struct Standing {
    pub primary: Option<Primary>,
    /// When the primary before this one, or before there was none, was last heard.
    pub former_heard: Moment,
    /// Present if this node is the primary.
    pub epoch: Option<Arc<Epoch>>,
    /// The node takes no more calls, and will halt for this reason.
    pub draining: Option<Halt>,
}

impl Node {
    pub fn new(identity: Identity, settings: Settings, host: Arc<dyn Host>) -> Arc<Self> {
        assert!((1..=identity.shard_count).contains(&identity.core_count), "every core owns a shard");
        let shard = |_| SharedShard { slot: Default::default(), report: Mutex::default(), gauges: Default::default() };
        let core = |_| CachePadded::new(SharedCore { mail: Mutex::default(), awaited_seq: AtomicU64::new(u64::MAX) });
        let token_uses = TokenUses::new(settings.token_ttl);
        let waker = host.clone();
        Arc::new(Self {
            shards: (0..identity.shard_count).map(shard).collect(),
            cores: (0..identity.core_count).map(core).collect(),
            cluster: AtomicU64::new(identity.cluster.0),
            matcher: Matcher::new(identity.core_count, move |core| waker.wake(core)),
            formats: Mutex::new([(identity.member, Format::NEWEST)].into()),
            identity,
            settings,
            host,
            visibility: Mutex::default(),
            compactions: Compactions::default(),
            flow: FlowControl::default(),
            unsound: OnceLock::new(),
            exposed: CachePadded::new(AtomicPosition::new(Position::default())),
            is_serving: AtomicBool::new(false),
            policy_version: Version::default(),
            notices_version: CachePadded::default(),
            standing_version: Version::default(),
            reports_version: Version::default(),
            standing: Mutex::default(),
            term: AtomicU64::new(0),
            first_term_led: AtomicU64::new(0),
            refuses_pre_votes: AtomicBool::new(false),
            usage: CachePadded::default(),
            token_uses,
            applying_shards: AtomicU64::new(0),
            drained_cores: AtomicUsize::new(0),
            counters: CachePadded::default(),
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// For the hub of each core, which must be pumped after every poll of that core.
    pub fn matcher(&self) -> Arc<Matcher> {
        self.matcher.clone()
    }

    /// Has the core's driver take a turn soon. Any thread may call it.
    pub fn wake(&self, core: usize) {
        self.host.wake(core);
    }

    pub fn primary(&self) -> Option<MemberId> {
        self.standing.lock().primary.map(|primary| primary.member)
    }

    /// Takes what a member has said in a handshake.
    pub fn note_format_of(&self, member: MemberId, format: Format) {
        self.formats.lock().insert(member, format);
    }

    /// The newest format that all of them are known to read.
    pub fn format_read_by(&self, members: impl Iterator<Item = MemberId>) -> Format {
        let formats = self.formats.lock();
        members.map(|member| formats.get(&member).copied().unwrap_or_default()).min().unwrap_or(Format::NEWEST)
    }

    /// The header of a reply about the present.
    pub fn header(&self) -> Header {
        self.header_at(self.exposed.load().revision)
    }

    pub(super) fn header_at(&self, revision: Revision) -> Header {
        let (cluster, member) = (ClusterId(self.cluster.load(Acquire)), self.identity.member);
        Header { cluster, member, revision, term: Term(self.term.load(Acquire)) }
    }

    /// True if the term is new to this node.
    pub(super) fn raise_term(&self, term: Term) -> bool {
        self.term.fetch_max(term.0, AcqRel) < term.0
    }

    pub(super) fn retained_log_bytes_per_shard(&self) -> usize {
        self.settings.limits.retained_log_bytes / self.shards.len()
    }

    pub(super) fn all_shards(&self) -> ShardSet {
        ShardSet::all(self.identity.shard_count)
    }

    pub(super) fn slot(&self, shard: ShardId) -> MutexGuard<'_, ShardState> {
        self.shards[shard.index()].slot.lock()
    }

    pub(super) fn gauges(&self, shard: ShardId) -> &Gauges {
        &self.shards[shard.index()].gauges
    }

    pub(super) fn borrow(&self, shards: ShardSet) -> Loans<'_> {
        let mut loans = Loans::new();
        shards.iter().for_each(|shard| loans.push(Loan(self.slot(shard))));
        loans
    }

    pub(super) fn every_report(&self, holds: impl Fn(&Report) -> bool) -> bool {
        self.shards.iter().all(|shard| holds(&shard.report.lock()))
    }

    pub(super) fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    pub(super) fn change_standing(&self, out: &mut Outbox, change: impl FnOnce(&mut Standing)) {
        change(&mut self.standing.lock());
        self.standing_version.bump();
        out.wake_all();
    }

    /// Freezes the epoch's frontier for every core. Only then may a shard undo what lies above it.
    pub(super) fn end_epoch(&self, epoch: &Epoch, out: &mut Outbox) {
        {
            let _no_frontier_is_being_published = self.visibility.lock();
            epoch.mark_ended();
        }
        self.change_standing(out, |standing| {
            if standing.epoch.take_if(|own| own.term == epoch.term).is_some() {
                standing.primary = None;
            }
        });
    }

    pub(super) fn post(&self, core: usize, mail: Mail, out: &mut Outbox) {
        self.cores[core].mail.lock().push(mail);
        out.wake(core);
    }

    pub(super) fn order_groups(&self, order: GroupOrder, out: &mut Outbox) {
        (0..self.cores.len()).for_each(|core| self.post(core, Mail::Groups(order), out));
    }

    pub(super) fn tell_coordinator(&self, event: CoordinatorEvent, out: &mut Outbox) {
        self.post(COORDINATOR_CORE, Mail::Coordinator(event), out);
    }

    pub(super) fn set_refuses_pre_votes(&self, refuses: bool) {
        if self.refuses_pre_votes.load(Acquire) != refuses {
            self.refuses_pre_votes.store(refuses, Release);
        }
    }
}
