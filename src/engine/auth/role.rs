//! A role's permissions, and whether some roles together cover a span.

use std::ops::Bound;

use bytes::Bytes;

use crate::api::{Access, Permission, Span};
use crate::engine::types::End;

#[derive(Debug, PartialEq)]
pub(super) struct Role {
    /// Ascending by key, and in order of granting within a key. No span appears twice.
    permissions: Vec<Permission>,
    pub readable: Coverage,
    pub writable: Coverage,
}

impl Role {
    pub fn new(mut permissions: Vec<Permission>) -> Self {
        permissions.sort_by(|left, right| left.span.key.cmp(&right.span.key));
        let all_but = |access| Coverage::of(permissions.iter().filter(|each| each.access != access));
        Self { readable: all_but(Access::Write), writable: all_but(Access::Read), permissions }
    }

    pub fn permissions(&self) -> &[Permission] {
        &self.permissions
    }

    pub fn lists(&self, span: &Span) -> bool {
        self.permissions.iter().any(|each| each.span == *span)
    }

    /// Granting a listed span again replaces its access.
    pub fn with(&self, granted: &Permission) -> Self {
        let mut permissions = self.permissions.clone();
        match permissions.iter_mut().find(|each| each.span == granted.span) {
            Some(listed) => listed.access = granted.access,
            None => permissions.push(granted.clone()),
        }
        Self::new(permissions)
    }

    pub fn without(&self, span: &Span) -> Self {
        Self::new(self.permissions.iter().filter(|each| each.span != *span).cloned().collect())
    }
}

/// A set of keys, as ascending intervals that neither overlap nor touch.
#[derive(Debug, PartialEq)]
pub(super) struct Coverage(Vec<(Bytes, End)>);

impl Coverage {
    fn of<'a>(ascending: impl Iterator<Item = &'a Permission>) -> Self {
        let mut intervals: Vec<(Bytes, End)> = Vec::new();
        for Permission { span, .. } in ascending {
            match intervals.last_mut() {
                Some((_, End::Never)) => break,
                Some((_, end)) if End::Before(span.key.clone()) <= *end => *end = End::of(span).max(end.clone()),
                _ => intervals.push((span.key.clone(), End::of(span))),
            }
        }
        Self(intervals)
    }

    /// The end of the interval that holds `key`.
    fn reach_from(&self, key: &[u8]) -> Option<&End> {
        let (_, end) = self.0[..self.0.partition_point(|(start, _)| start <= key)].last()?;
        end.is_above(key).then_some(end)
    }
}

/// How far one of `sets` goes on from `key`, if any holds it.
pub(super) fn reach_from<'a>(sets: impl Iterator<Item = &'a Coverage>, key: &[u8]) -> Option<&'a End> {
    sets.filter_map(|set| set.reach_from(key)).max()
}

/// True if every key from `start` up to `end` is in one of `sets`. As in etcd, an empty span needs its start covered.
pub(super) fn covers<'a>(sets: impl Iterator<Item = &'a Coverage> + Clone, start: &[u8], end: Bound<&[u8]>) -> bool {
    // No key is empty, so a span from the empty key starts at the least one.
    let mut next = if start.is_empty() { b"\0" } else { start };
    loop {
        match (reach_from(sets.clone(), next), end) {
            (None, _) => return false,
            (Some(End::Never), _) => return true,
            (Some(End::Before(reach)), Bound::Included(last)) if reach > last => return true,
            (Some(End::Before(reach)), Bound::Excluded(end)) if reach >= end => return true,
            (Some(End::Before(reach)), _) => next = reach,
        }
    }
}
