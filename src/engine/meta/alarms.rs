//! The alarms that are raised.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::{Alarm, AlarmKind, MemberId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Alarms(Arc<BTreeSet<Alarm>>);

impl Alarms {
    /// Far more than two for each member. A client may name any member id in an alarm.
    pub const COUNT_MAX: usize = 1024;

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Alarm> {
        self.0.iter().copied()
    }

    pub fn contains(&self, alarm: Alarm) -> bool {
        self.0.contains(&alarm)
    }

    /// True if any member has an alarm of this kind.
    pub fn is_raised(&self, kind: AlarmKind) -> bool {
        self.0.iter().any(|alarm| alarm.kind == kind)
    }

    pub(super) fn raise(&mut self, alarm: Alarm) {
        Arc::make_mut(&mut self.0).insert(alarm);
    }

    pub(super) fn disarm(&mut self, alarm: Alarm) {
        Arc::make_mut(&mut self.0).remove(&alarm);
    }

    pub(super) fn disarm_all_of(&mut self, member: MemberId) {
        Arc::make_mut(&mut self.0).retain(|alarm| alarm.member != member);
    }
}
