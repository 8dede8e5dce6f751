//! rkyv, as the engine uses it: checked on every read. It notices no flipped bit, so files add a checksum.

use std::num::NonZeroUsize;

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::Failure;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::validation::Validator;
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::TXN_DEPTH_MAX;

/// Bounds the checker's recursion, with room for the deepest transaction.
const DEPTH_MAX: Option<NonZeroUsize> = NonZeroUsize::new(2 * TXN_DEPTH_MAX + 16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytes are not a valid record of this format version")]
pub struct Undecodable;

pub trait Encode: for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, Failure>> + Sized {
    /// Appends the value to `buffer`. It can be read back from any slice that ends where it ends.
    fn encode_onto(&self, buffer: Vec<u8>) -> Vec<u8> {
        rkyv::api::high::to_bytes_in(self, buffer).expect("a value under 2 GiB can be archived")
    }

    fn encode(&self) -> Vec<u8> {
        self.encode_onto(Vec::new())
    }
}

impl<T: for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, Failure>>> Encode for T {}

/// Checks `bytes` and reads them in place.
pub fn access<T: Archive>(bytes: &[u8]) -> Result<&T::Archived, Undecodable>
where
    T::Archived: for<'a> CheckBytes<HighValidator<'a, Failure>>,
{
    let mut validator = Validator::new(ArchiveValidator::with_max_depth(bytes, DEPTH_MAX), SharedValidator::new());
    rkyv::api::access_with_context::<_, _, Failure>(bytes, &mut validator).map_err(|_| Undecodable)
}

/// Copies a value that [`access`] has checked out of its buffer.
pub fn owned<T>(archived: &impl Deserialize<T, HighDeserializer<Failure>>) -> T {
    rkyv::deserialize::<T, Failure>(archived).expect("a checked archive deserializes")
}

pub fn decode<T: Archive>(bytes: &[u8]) -> Result<T, Undecodable>
where
    T::Archived: for<'a> CheckBytes<HighValidator<'a, Failure>> + Deserialize<T, HighDeserializer<Failure>>,
{
    access::<T>(bytes).map(owned)
}

/// The next items for one message or chunk: up to the first that brings their size to `bytes`.
pub fn take_about<T>(items: &mut impl Iterator<Item = T>, bytes: usize, size_bytes: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut run, mut run_bytes) = (Vec::new(), 0);
    while run_bytes < bytes
        && let Some(item) = items.next()
    {
        run_bytes += size_bytes(&item);
        run.push(item);
    }
    run
}
