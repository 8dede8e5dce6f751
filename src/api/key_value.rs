//! One version of one key.

use std::fmt;

use triomphe::{Arc, HeaderWithLength, ThinArc, UniqueArc};

use super::{LeaseId, Revision};
use crate::prefetch::prefetch_bytes;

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

/// Selects how the version and `create_revision` are kept: both are 0 unless one of the next three is set.
const FORM: u32 = 3;
/// The version is 1 and `create_revision` is `mod_revision`.
const CREATED: u32 = 1;
/// One stored number holds the version and the revisions since creation, in 31 bits each.
const PACKED: u32 = 2;
/// Each is a stored number.
const WIDE: u32 = 3;
/// The lease is a stored number, ahead of any other.
const LEASED: u32 = 4;
const FLAG_BITS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Head {
    mod_revision: Revision,
    key_length: u32,
    sub_revision_and_flags: u32,
}

/// The count of references, the head and the length.
const FIXED_BYTES: usize = 2 * size_of::<usize>() + size_of::<Head>();

const SUCCESSOR_DISTANCE: usize = 4;
/// The processor itself loads ahead within a longer copy.
const SUCCESSOR_BYTES_MAX: usize = 1024;

/// A key, its value and its [`Stamp`], in one shared allocation: the indexes, responses and events all hold the
/// same one, so a read copies nothing until it is encoded.
///
/// After the head come those numbers of the stamp that the flags do not imply, then the key, then the value.
#[derive(Clone)]
pub struct KeyValue(ThinArc<Head, u8>);

impl KeyValue {
    pub fn new(key: &[u8], value: &[u8], stamp: Stamp) -> Self {
        Self::with_sub_revision(key, value, stamp, 0)
    }

    /// As [`KeyValue::new`], for the version written by operation number `sub_revision` of its revision. That is
    /// below 2^29, as a request has fewer operations than bytes.
    pub fn with_sub_revision(key: &[u8], value: &[u8], stamp: Stamp, sub_revision: u32) -> Self {
        let Stamp { create_revision, mod_revision, version, lease } = stamp;
        let age = mod_revision.0.wrapping_sub(create_revision.0);
        let (form, first) = match (version, age) {
            (0, _) if create_revision.0 == 0 => (0, 0),
            (1, 0) => (CREATED, 0),
            _ if (version | age) >> 31 == 0 => (PACKED, version << 32 | age),
            _ => (WIDE, version),
        };
        let flags = if lease == LeaseId::NONE { form } else { form | LEASED };
        let key_length = u32::try_from(key.len()).expect("a key fits in a request");
        let head = Head { mod_revision, key_length, sub_revision_and_flags: sub_revision << FLAG_BITS | flags };
        let stored = [lease.0, first, create_revision.0].map(i64::to_ne_bytes);
        let numbers = &stored[usize::from(!head.is_leased())..].as_flattened()[..head.numbers_bytes()];
        Self::from_parts(head, [numbers, key, value])
    }

    /// The safe ways to make one either write every byte twice, or write them one at a time in a debug build.
    #[expect(unsafe_code)]
    #[inline]
    fn from_parts(head: Head, [numbers, key, value]: [&[u8]; 3]) -> Self {
        let length = numbers.len() + key.len() + value.len();
        let mut unwritten = UniqueArc::from_header_and_uninit_slice(HeaderWithLength::new(head, length), length);
        let (for_numbers, rest) = unwritten.slice.split_at_mut(numbers.len());
        let (for_key, for_value) = rest.split_at_mut(key.len());
        for_numbers.write_copy_of_slice(numbers);
        for_key.write_copy_of_slice(key);
        for_value.write_copy_of_slice(value);
        // SAFETY: the three pieces are the whole slice, and a copy into one fills it or panics.
        Self(Arc::into_thin(unsafe { unwritten.assume_init_slice_with_header() }.shareable()))
    }

    /// Starts loading the stamp, and about `content_bytes` of the key and the value after it.
    #[inline]
    pub fn prefetch(&self, content_bytes: usize) {
        prefetch_bytes(self.0.heap_ptr(), FIXED_BYTES + size_of::<i64>() + content_bytes);
    }

    /// Starts loading the memory that a version of this size is likely to get a few allocations from now: an allocator
    /// hands a page out in order. A new version's first count of references would otherwise wait for all its lines.
    #[inline]
    pub fn prefetch_successor(&self) {
        let bytes = self.size_bytes() as usize;
        if bytes <= SUCCESSOR_BYTES_MAX {
            prefetch_bytes(self.0.heap_ptr().wrapping_byte_add(SUCCESSOR_DISTANCE * bytes), bytes);
        }
    }

    #[inline]
    fn head(&self) -> &Head {
        &self.0.header.header
    }

    #[inline]
    fn number(&self, index: usize) -> i64 {
        i64::from_ne_bytes(self.0.slice.as_chunks().0[index])
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.0.slice[self.head().numbers_bytes()..][..self.head().key_length as usize]
    }

    #[inline]
    pub fn value(&self) -> &[u8] {
        &self.0.slice[self.head().numbers_bytes() + self.head().key_length as usize..]
    }

    #[inline]
    pub fn stamp(&self) -> Stamp {
        Stamp {
            create_revision: self.create_revision(),
            mod_revision: self.mod_revision(),
            version: self.version(),
            lease: self.lease(),
        }
    }

    #[inline]
    pub fn create_revision(&self) -> Revision {
        self.creation_and_version().0
    }

    #[inline]
    fn creation_and_version(&self) -> (Revision, i64) {
        let (head, first) = (self.head(), usize::from(self.head().is_leased()));
        match head.form() {
            CREATED => (head.mod_revision, 1),
            PACKED => {
                let age = self.number(first) & i64::from(u32::MAX);
                (Revision(head.mod_revision.0.wrapping_sub(age)), self.number(first) >> 32)
            }
            WIDE => (Revision(self.number(first + 1)), self.number(first)),
            _ => (Revision(0), 0),
        }
    }

    #[inline]
    pub fn mod_revision(&self) -> Revision {
        self.head().mod_revision
    }

    #[inline]
    pub fn version(&self) -> i64 {
        self.creation_and_version().1
    }

    #[inline]
    pub fn lease(&self) -> LeaseId {
        if self.head().is_leased() { LeaseId(self.number(0)) } else { LeaseId::NONE }
    }

    /// With the key, orders the changes of one revision across shards. No protocol carries it, so it takes no part
    /// in equality.
    #[inline]
    pub fn sub_revision(&self) -> u32 {
        self.head().sub_revision_and_flags >> FLAG_BITS
    }

    #[inline]
    pub fn is_deletion(&self) -> bool {
        self.version() == 0
    }

    /// The memory that the version takes, rounded up to the allocator's size classes: four to each doubling.
    #[inline]
    pub fn size_bytes(&self) -> u64 {
        let exact = (FIXED_BYTES + self.0.slice.len()) as u64;
        let step = (exact.next_power_of_two() / 8).clamp(16, 64 << 10);
        (exact + step - 1) & !(step - 1)
    }
}

impl Head {
    #[inline]
    fn form(&self) -> u32 {
        self.sub_revision_and_flags & FORM
    }

    #[inline]
    fn is_leased(&self) -> bool {
        self.sub_revision_and_flags & LEASED != 0
    }

    #[inline]
    fn numbers_bytes(&self) -> usize {
        size_of::<i64>() * (self.form().saturating_sub(CREATED) as usize + usize::from(self.is_leased()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_stamp_comes_back_as_it_went_in() {
        for (create, version) in [(0, 0), (7, 1), (3, 1), (7, 2), (3, 0), (9, 1), (3, 1 << 31), (i64::MIN, i64::MAX)] {
            for lease in [0, -5].map(LeaseId) {
                let stamp = Stamp { create_revision: Revision(create), mod_revision: Revision(7), version, lease };
                let kv = KeyValue::with_sub_revision(b"key", b"value", stamp, 1 << 28);
                assert_eq!((kv.key(), kv.value()), (&b"key"[..], &b"value"[..]));
                assert_eq!((kv.stamp(), kv.sub_revision()), (stamp, 1 << 28));
            }
        }
    }
}
