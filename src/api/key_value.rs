//! One version of one key.

use std::fmt;

use triomphe::ThinArc;

use super::{LeaseId, Revision};

wire_types! {
    /// What the store knows of a version besides its bytes. A deletion has only `mod_revision`.
    #[derive(Copy, Default)]
    pub struct Stamp {
        pub create_revision: Revision,
        pub mod_revision: Revision,
        /// 1 at creation; 0 marks a deletion.
        pub version: i64,
        pub lease: LeaseId,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Head {
    stamp: Stamp,
    key_length: u32,
    sub_revision: u32,
}

/// A key, its value and its [`Stamp`], in one shared allocation: the indexes, responses and events all hold the
/// same one, so a read copies nothing until it is encoded.
#[derive(Clone)]
pub struct KeyValue(ThinArc<Head, u8>);

impl KeyValue {
    pub fn new(key: &[u8], value: &[u8], stamp: Stamp) -> Self {
        Self::with_sub_revision(key, value, stamp, 0)
    }

    /// As [`KeyValue::new`], for the version written by operation number `sub_revision` of its revision.
    pub fn with_sub_revision(key: &[u8], value: &[u8], stamp: Stamp, sub_revision: u32) -> Self {
        let key_length = u32::try_from(key.len()).expect("a key fits in a request");
        let mut joined = smallvec::SmallVec::<[u8; 1024]>::with_capacity(key.len() + value.len());
        joined.extend_from_slice(key);
        joined.extend_from_slice(value);
        Self(ThinArc::from_header_and_slice(Head { stamp, key_length, sub_revision }, &joined))
    }

    fn head(&self) -> &Head {
        &self.0.header.header
    }

    pub fn key(&self) -> &[u8] {
        &self.0.slice[..self.head().key_length as usize]
    }

    pub fn value(&self) -> &[u8] {
        &self.0.slice[self.head().key_length as usize..]
    }

    pub fn stamp(&self) -> Stamp {
        self.head().stamp
    }

    pub fn create_revision(&self) -> Revision {
        self.head().stamp.create_revision
    }

    pub fn mod_revision(&self) -> Revision {
        self.head().stamp.mod_revision
    }

    pub fn version(&self) -> i64 {
        self.head().stamp.version
    }

    pub fn lease(&self) -> LeaseId {
        self.head().stamp.lease
    }

    /// With the key, orders the changes of one revision across shards. No protocol carries it, so it takes no part
    /// in equality.
    pub fn sub_revision(&self) -> u32 {
        self.head().sub_revision
    }

    pub fn is_deletion(&self) -> bool {
        self.version() == 0
    }

    /// The memory that the version takes, rounded up to the allocator's size classes: four to each doubling.
    pub fn size_bytes(&self) -> u64 {
        let exact = (2 * size_of::<usize>() + size_of::<Head>() + self.0.slice.len()) as u64;
        exact.next_multiple_of((exact.next_power_of_two() / 8).clamp(16, 64 << 10))
    }
}

impl PartialEq for KeyValue {
    fn eq(&self, other: &Self) -> bool {
        (self.stamp(), self.key(), self.value()) == (other.stamp(), other.key(), other.value())
    }
}

impl Eq for KeyValue {}

impl fmt::Debug for KeyValue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={} {:?}", self.key().escape_ascii(), self.value().escape_ascii(), self.stamp())
    }
}

#[cfg(feature = "engine")]
pub use archive::ArchivedKeyValue;

#[cfg(feature = "engine")]
mod archive {
    use rkyv::rancor::Fallible;
    use rkyv::ser::{Allocator, Writer};
    use rkyv::vec::{ArchivedVec, VecResolver};
    use rkyv::{Archive, Deserialize, Place, Serialize};

    use super::{KeyValue, Stamp};

    #[derive(rkyv::Portable, rkyv::bytecheck::CheckBytes)]
    #[bytecheck(crate = rkyv::bytecheck)]
    #[repr(C)]
    pub struct ArchivedKeyValue {
        key: ArchivedVec<u8>,
        value: ArchivedVec<u8>,
        stamp: rkyv::Archived<Stamp>,
        sub_revision: rkyv::Archived<u32>,
    }

    impl Archive for KeyValue {
        type Archived = ArchivedKeyValue;
        type Resolver = (VecResolver, VecResolver, rkyv::Resolver<Stamp>);

        fn resolve(&self, resolver: Self::Resolver, out: Place<ArchivedKeyValue>) {
            rkyv::munge::munge!(let ArchivedKeyValue { key, value, stamp, sub_revision } = out);
            ArchivedVec::resolve_from_len(self.key().len(), resolver.0, key);
            ArchivedVec::resolve_from_len(self.value().len(), resolver.1, value);
            self.stamp().resolve(resolver.2, stamp);
            self.sub_revision().resolve((), sub_revision);
        }
    }

    impl<S: Fallible + Allocator + Writer + ?Sized> Serialize<S> for KeyValue {
        fn serialize(&self, serializer: &mut S) -> Result<Self::Resolver, S::Error> {
            Ok((
                ArchivedVec::serialize_from_slice(self.key(), serializer)?,
                ArchivedVec::serialize_from_slice(self.value(), serializer)?,
                self.stamp().serialize(serializer)?,
            ))
        }
    }

    impl<D: Fallible + ?Sized> Deserialize<KeyValue, D> for ArchivedKeyValue {
        fn deserialize(&self, deserializer: &mut D) -> Result<KeyValue, D::Error> {
            let stamp = self.stamp.deserialize(deserializer)?;
            Ok(KeyValue::with_sub_revision(&self.key, &self.value, stamp, self.sub_revision.to_native()))
        }
    }
}
