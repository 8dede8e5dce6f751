//! Reading the shards' changes as one sequence, in steps that may end inside a revision.

use super::event::content_bytes;
use crate::api::{Event, KeyValue, Revision, Span};
use crate::engine::mvcc::{Order, Replica, shards_of_span};
use crate::engine::types::ShardSet;

/// A shard's share of a step is at least this fraction of it, since one shard may have all the changes.
const SHARES_MAX: usize = 8;
const BYTES_PER_WORK: usize = 1024;

/// The history below this revision is gone.
pub struct Lost(pub Revision);

pub struct Feed {
    /// Every change up to here has been handed out, and no revision is half read.
    complete: Revision,
    /// The next change to hand out, if a step ended early. The next step goes only to the end of its revision.
    interrupted: Option<KeyValue>,
}

/// What one step reads.
pub struct Reading<'a> {
    /// Changes outside it need not be looked at.
    pub span: Option<&'a Span>,
    pub present: Revision,
    /// Events at or below it have no `prev_kv`.
    pub compacted: Revision,
    pub work_max: usize,
}

/// The wanted events of one step, in order, for [`Feed::hand_out`].
pub struct Haul {
    events: Vec<Event>,
    /// The first change that some shard left unread. No event here comes after it.
    horizon: Option<KeyValue>,
    through: Revision,
    work_max: usize,
    /// How many changes were looked at.
    pub work: usize,
}

impl Feed {
    pub fn after(revision: Revision) -> Self {
        Self { complete: revision, interrupted: None }
    }

    pub fn complete(&self) -> Revision {
        self.complete
    }

    /// The highest revision of which something may have been handed out.
    pub fn begun(&self) -> Revision {
        self.interrupted.as_ref().map_or(self.complete, KeyValue::mod_revision)
    }

    pub fn read(
        &self,
        replica: &impl Replica,
        reading: Reading,
        wanted: impl Fn(&KeyValue) -> bool,
    ) -> Result<Haul, Lost> {
        let Reading { span, present, compacted, work_max } = reading;
        let from = self.interrupted.as_ref().map_or(Order::start_of(self.complete.next()), Order::of);
        let through = if self.interrupted.is_some() { from.revision } else { present.max(self.complete) };
        let shard_count = replica.shard_count();
        let shards = span.map_or(ShardSet::all(shard_count), |span| shards_of_span(span, shard_count));
        let share = work_max.div_ceil(shards.len().min(SHARES_MAX)).max(1);
        let mut haul = Haul { events: Vec::new(), horizon: None, through, work_max, work: 0 };
        let mut discarded = Revision(0);
        for shard in shards.iter() {
            replica.inspect(shard, &mut |partition| {
                discarded = discarded.max(partition.discarded());
                let mut horizon = None;
                let end = haul.horizon.as_ref().map_or(Order::start_of(through.next()), Order::of);
                let changes = partition.changes_from(from, span).take_while(|changed| changed.order() < end);
                for (read, changed) in changes.enumerate() {
                    if read == share {
                        horizon = Some(changed.kv().clone());
                        break;
                    }
                    if wanted(changed.kv()) {
                        haul.events.push(changed.to_event(compacted));
                    }
                    haul.work += 1;
                }
                haul.horizon = horizon.or(haul.horizon.take());
            });
        }
        if discarded > from.revision {
            return Err(Lost(discarded));
        }
        if let Some(horizon) = &haul.horizon {
            haul.events.retain(|event| Order::of(&event.kv) < Order::of(horizon));
        }
        // A stable sort merges the shards' runs.
        haul.events.sort_by(|left, right| Order::of(&left.kv).cmp(&Order::of(&right.kv)));
        Ok(haul)
    }

    /// Passes events to `take`, which returns the work that each cost, until the step's work is spent. Returns true if
    /// all that has been handed out so far makes whole revisions.
    pub fn hand_out(&mut self, haul: Haul, mut take: impl FnMut(Event) -> usize) -> bool {
        self.interrupted = haul.horizon;
        let mut work = 0;
        for event in haul.events {
            if work > haul.work_max {
                self.interrupted = Some(event.kv);
                break;
            }
            work += content_bytes(&event) / BYTES_PER_WORK + take(event);
        }
        if self.interrupted.is_none() {
            self.complete = haul.through;
        }
        self.interrupted.is_none()
    }
}
