//! Numbers that must not be swapped for one another.

use std::fmt;

wire_types! {
    /// The store's one counter of changes to keys. Signed, as on etcd's wire.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct Revision(pub i64);

    /// A Raft term. An epoch is a term in which one node leads every group.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct Term(pub u64);

    /// A member of the cluster. Never 0, and never reused.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct MemberId(pub u64);

    /// Tells one cluster from another.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct ClusterId(pub u64);

    /// A lease, or [`LeaseId::NONE`].
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct LeaseId(pub i64);

    /// A watch within one stream.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    pub struct WatchId(pub i64);
}

impl Revision {
    /// The revision of an empty store.
    pub const FIRST: Self = Self(1);

    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[must_use]
    pub const fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Term {
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl LeaseId {
    pub const NONE: Self = Self(0);
}

impl WatchId {
    /// Marks a response about the whole stream, or about a watch that was never created.
    pub const NONE: Self = Self(-1);
}

macro_rules! display_as {
    ($format:literal: $($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(formatter, $format, self.0)
            }
        }
    )*};
}
display_as!("{}": Revision, Term, WatchId);
display_as!("{:x}": MemberId, ClusterId);
display_as!("{:016x}": LeaseId);
