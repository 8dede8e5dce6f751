//! Where a cluster's data came from, and which revisions were lost on the way.
//!
//! A restore or a forcing may lose writes that clients have seen, and nothing says how many. So the new cluster's first
//! primary logs a jump to a revision that the lost cluster can't have reached, and the revisions between are refused.

use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{ClusterId, Error, Op, Revision};

/// A jump lands on the count of 50 ns since 2025. No cluster sustains a write in each, so whatever descends from an
/// earlier jump is still below it. Until 2039 it is also below 2^53, and so exact in programs that have only doubles.
const REVISIONS_PER_MICROSECOND: u64 = 20;
const UNIX_MICROS_AT_REVISION_0: u64 = 1_735_689_600_000_000;
/// The least jump, and half the greatest, if the clock is behind the data. It is a million writes a second for 12 days.
const BLIND_JUMP: u64 = 1 << 40;

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Lineage {
    /// Drawn by the first primary. With none, the cluster goes by the id that its founders derived.
    pub cluster: Option<ClusterId>,
    /// The cluster that was backed up or forced, if that is known.
    pub origin: Option<ClusterId>,
    /// In order. Those below the compaction mark are dropped by the next backup.
    pub gaps: Vec<Gap>,
    /// What the first primary has yet to log. Until it has, nothing is served.
    pub due: Option<Numbering>,
    /// It was founded on empty directories, which may have been wiped ones.
    pub began_empty: bool,
    /// By its first primary's clock. 0 until then, and for a cluster that began in format 1.
    pub began_unix_micros: u64,
}

/// The revisions strictly between these two are not of this cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Gap {
    pub last_kept: Revision,
    pub resumed: Revision,
}

/// How a new cluster numbers its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Numbering {
    Jump,
    /// The operator knows that no write was lost.
    Continue,
}

impl Lineage {
    /// Of a cluster that is about to be founded with no data. It draws an id too, so that members which were wiped and
    /// found another can't pass for the one that was there.
    pub fn empty() -> Self {
        Self { due: Some(Numbering::Continue), began_empty: true, ..Self::default() }
    }

    /// Orders clusters by when they began. One that has yet to is the last.
    pub fn beginning(&self) -> u64 {
        if self.due.is_some() { u64::MAX } else { self.began_unix_micros }
    }

    /// Of a cluster that is about to be founded on another's data.
    pub fn descending_from(origin: Option<ClusterId>, gaps: Vec<Gap>, numbering: Numbering) -> Self {
        Self { origin, gaps, due: Some(numbering), ..Self::default() }
    }

    /// What the first primary logs, and the revision that it logs it at. `None` if nothing is due.
    pub fn begun(&self, present: Revision, unix_micros: u64, entropy: [u8; 32]) -> Option<(Self, Revision)> {
        let [id, jitter] = [0, 1].map(|at| u64::from_le_bytes(entropy.as_chunks().0[at]));
        let mut begun =
            Self { cluster: Some(ClusterId(id.max(1))), due: None, began_unix_micros: unix_micros, ..self.clone() };
        if self.due? == Numbering::Continue {
            return Some((begun, present));
        }
        let by_clock = unix_micros.saturating_sub(UNIX_MICROS_AT_REVISION_0) * REVISIONS_PER_MICROSECOND;
        let mut resumed = Revision(by_clock.cast_signed());
        if resumed <= present {
            tracing::warn!(%present, "the clock is behind the data's revision, so the jump is of a random length");
            resumed = Revision(present.0 + (BLIND_JUMP + jitter % BLIND_JUMP).cast_signed());
        }
        begun.gaps.push(Gap { last_kept: present, resumed });
        Some((begun, resumed))
    }

    /// If `revision` is in a gap, where history resumes.
    pub fn resumption_after(&self, revision: Revision) -> Option<Revision> {
        self.gaps.iter().find(|gap| gap.last_kept < revision && revision < gap.resumed).map(|gap| gap.resumed)
    }

    /// The revision that is `count` of this cluster's own before `present`, so never one in a gap.
    pub fn count_back(&self, present: Revision, count: i64) -> Revision {
        let passed = self.gaps.iter().rev().filter(|gap| gap.resumed <= present);
        passed.fold(Revision(present.0.saturating_sub(count)), |revision, gap| {
            let lost = gap.resumed.0 - gap.last_kept.0 - 1;
            if revision < gap.resumed { Revision(revision.0.saturating_sub(lost)) } else { revision }
        })
    }

    pub fn check(&self, revision: Revision) -> Result<(), Error> {
        self.resumption_after(revision).map_or(Ok(()), |_| Err(Error::Compacted))
    }

    /// Refuses an operation that names a lost revision anywhere.
    #[inline]
    pub fn check_op(&self, op: &Op) -> Result<(), Error> {
        match op {
            _ if self.gaps.is_empty() => Ok(()),
            Op::Range(range) => self.check(range.revision).and(self.check(range.min_revision)),
            Op::Txn(txn) => txn.success.iter().chain(&txn.failure).try_for_each(|op| self.check_op(op)),
            Op::Put(_) | Op::Delete(_) | Op::Add(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000_000_000;

    fn jump(present: Revision, unix_micros: u64, entropy: u8) -> (Lineage, Revision) {
        Lineage::descending_from(None, Vec::new(), Numbering::Jump).begun(present, unix_micros, [entropy; 32]).unwrap()
    }

    #[test]
    fn a_later_jump_passes_all_that_an_earlier_one_led_to_whichever_backup_it_starts_from() {
        let (_, first) = jump(Revision(50), NOW, 1);
        let written_in_a_second = Revision(first.0 + 10_000_000);
        for backup in [Revision(7), Revision(50), first.next()] {
            assert!(jump(backup, NOW + 1_000_000, 2).1 > written_in_a_second);
        }
        assert!(first.0 < 1 << 53);
    }

    #[test]
    fn a_clock_that_is_behind_still_gives_a_long_jump_and_not_the_same_twice() {
        let [first, second] = [1, 2].map(|entropy| jump(Revision(50), 0, entropy).1.0);
        assert!(first.min(second) > 1 << 40 && first != second);
    }

    #[test]
    fn counting_back_passes_over_gaps() {
        let gap = |last_kept, resumed| Gap { last_kept: Revision(last_kept), resumed: Revision(resumed) };
        let lineage = Lineage { gaps: vec![gap(50, 1000), gap(1001, 5000)], ..Lineage::default() };
        let back = |present, count| lineage.count_back(Revision(present), count).0;
        assert_eq!([0, 1, 2, 3, 4, 5].map(|count| back(5001, count)), [5001, 5000, 1001, 1000, 50, 49]);
        assert_eq!(back(1001, 2), 50);
        assert!(back(5001, i64::MAX) < 0);
    }

    #[test]
    fn only_the_revisions_inside_a_gap_are_refused() {
        let (lineage, resumed) = jump(Revision(50), NOW, 1);
        let is_refused = |revision| lineage.check(Revision(revision)).is_err();
        assert_eq!([0, 50, 51, resumed.0 - 1, resumed.0].map(is_refused), [false, false, true, true, false]);
        assert_eq!(lineage.begun(resumed, NOW, [3; 32]), None, "it is logged once");
    }
}
