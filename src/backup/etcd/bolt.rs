//! bbolt's file format, version 2, as little-endian machines write it.
//!
//! A file is an array of pages, and a node of a B+ tree takes one or more in a row. Pages 0 and 1 each hold a [`Meta`];
//! the valid one with the later transaction counts. The tree at its root maps bucket names to the buckets' own trees.
//!
//! ```text
//! node            u64 page number, u16 kind, u16 element count, u32 further pages; the elements; their bytes
//! branch element  u32 distance to its key, u32 key bytes, u64 the child's page
//! leaf element    u32 flags, u32 distance to its key, u32 key bytes, u32 value bytes
//! bucket value    u64 root page, u64 sequence; if the root is 0, its one leaf follows
//! ```

use bytes::{Buf, BufMut};

pub(super) const NODE_HEADER_BYTES: usize = 16;
pub(super) const ELEMENT_BYTES: usize = 16;
pub(super) const BUCKET_HEADER_BYTES: usize = 16;
pub(super) const META_BYTES: usize = 64;

pub(super) const BRANCH_NODE: u16 = 0x01;
pub(super) const LEAF_NODE: u16 = 0x02;
pub(super) const META_NODE: u16 = 0x04;
pub(super) const FREELIST_NODE: u16 = 0x10;
/// The flag of a leaf element whose value is a bucket.
pub(super) const BUCKET_ELEMENT: u32 = 0x01;

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;

/// Whether a file that begins with these bytes is meant to be a bbolt database.
pub fn is_snapshot(start: &[u8]) -> bool {
    start.get(NODE_HEADER_BYTES..).is_some_and(|meta| meta.starts_with(&MAGIC.to_le_bytes()))
}

#[derive(Clone, Copy)]
pub(super) struct Meta {
    pub page_bytes: u32,
    pub root: u64,
    pub freelist: u64,
    pub page_count: u64,
    pub transaction: u64,
}

impl Meta {
    /// `None` unless its magic, version and checksum hold.
    pub fn decode(bytes: &[u8; META_BYTES]) -> Option<Self> {
        let mut rest = &bytes[..];
        let (magic, version, page_bytes, _flags) =
            (rest.get_u32_le(), rest.get_u32_le(), rest.get_u32_le(), rest.get_u32_le());
        let [root, _sequence, freelist, page_count, transaction, stated] = std::array::from_fn(|_| rest.get_u64_le());
        let is_valid = (magic, version, stated) == (MAGIC, VERSION, fnv1a(&bytes[..META_BYTES - 8]));
        is_valid.then_some(Self { page_bytes, root, freelist, page_count, transaction })
    }

    pub fn encode(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for number in [MAGIC, VERSION, self.page_bytes, 0] {
            bytes.put_u32_le(number);
        }
        for number in [self.root, 0, self.freelist, self.page_count, self.transaction] {
            bytes.put_u64_le(number);
        }
        bytes.put_u64_le(fnv1a(&bytes));
        bytes
    }
}

pub(super) fn fnv1a(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    std::hash::Hasher::write(&mut hasher, bytes);
    std::hash::Hasher::finish(&hasher)
}
