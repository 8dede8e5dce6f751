//! Walks a bbolt file one node at a time, trusting none of its numbers.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};

use bytes::Buf;

use super::bolt::*;
use crate::backup::BackupError;
use crate::backup::error::ensure;

/// Every branch has two children or more, so no tree that fits a file is deeper.
const DEPTH_MAX: usize = 64;
const PAGE_BYTES: std::ops::RangeInclusive<u32> = 512..=1 << 20;
const OUT_OF_BOUNDS: BackupError = BackupError::Damaged("a database element lies outside its page");

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<(), BackupError>;

pub(super) struct BoltReader<F> {
    file: F,
    meta: Meta,
    /// Each bucket's value in the root tree.
    buckets: BTreeMap<Vec<u8>, Vec<u8>>,
    /// A sound tree names no page twice, so this ends the walk of one that does.
    pages_left: u64,
}

impl<F: Read + Seek> BoltReader<F> {
    pub fn open(mut file: F) -> Result<Self, BackupError> {
        let file_bytes = file.seek(SeekFrom::End(0))?;
        let mut read_meta = |page_offset: u64| -> Result<Option<Meta>, BackupError> {
            let (offset, mut bytes) = (page_offset + NODE_HEADER_BYTES as u64, [0; META_BYTES]);
            ensure(offset + META_BYTES as u64 <= file_bytes, "the database is cut short")?;
            file.seek(SeekFrom::Start(offset))?;
            file.read_exact(&mut bytes)?;
            Ok(Meta::decode(&bytes).filter(|meta| PAGE_BYTES.contains(&meta.page_bytes)))
        };
        let first = read_meta(0)?.ok_or(BackupError::Damaged("the database's first page fails its checksum"))?;
        let second = read_meta(first.page_bytes.into())?;
        let meta = second.filter(|second| second.transaction > first.transaction).unwrap_or(first);
        ensure(meta.page_count <= file_bytes / u64::from(meta.page_bytes), "the database is cut short")?;

        let mut reader = Self { file, meta, buckets: BTreeMap::new(), pages_left: meta.page_count };
        let mut buckets = BTreeMap::new();
        reader.walk_page(meta.root, 0, &mut |name, bucket| {
            buckets.insert(name.to_vec(), bucket.to_vec());
            Ok(())
        })?;
        Ok(Self { buckets, ..reader })
    }

    pub fn has_bucket(&self, name: &[u8]) -> bool {
        self.buckets.contains_key(name)
    }

    /// Visits a bucket's keys and values in order, once. One that doesn't exist is empty.
    pub fn take_bucket(
        &mut self,
        name: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), BackupError>,
    ) -> Result<(), BackupError> {
        let Some(bucket) = self.buckets.remove(name) else { return Ok(()) };
        let (mut header, inline) = bucket.split_at_checked(BUCKET_HEADER_BYTES).ok_or(OUT_OF_BOUNDS)?;
        match header.get_u64_le() {
            0 => self.walk_node(inline, 0, &mut visit),
            root => self.walk_page(root, 0, &mut visit),
        }
    }

    fn walk_page(&mut self, page: u64, depth: usize, visit: Visit<'_>) -> Result<(), BackupError> {
        const STRAY: &str = "the database's tree leads to a page that is not part of it";
        ensure(page < self.meta.page_count && depth < DEPTH_MAX, STRAY)?;
        let page_bytes = self.meta.page_bytes as usize;
        let mut node = vec![0; page_bytes];
        self.file.seek(SeekFrom::Start(page * page_bytes as u64))?;
        self.file.read_exact(&mut node)?;

        let (stated_page, pages) = ((&node[..]).get_u64_le(), 1 + u64::from((&node[12..]).get_u32_le()));
        ensure(stated_page == page && pages <= self.pages_left.min(self.meta.page_count - page), STRAY)?;
        self.pages_left -= pages;
        node.resize(pages as usize * page_bytes, 0);
        self.file.read_exact(&mut node[page_bytes..])?;
        self.walk_node(&node, depth, visit)
    }

    fn walk_node(&mut self, node: &[u8], depth: usize, visit: Visit<'_>) -> Result<(), BackupError> {
        let mut header = node.get(8..NODE_HEADER_BYTES).ok_or(OUT_OF_BOUNDS)?;
        let (kind, count) = (header.get_u16_le(), usize::from(header.get_u16_le()));
        ensure(matches!(kind, BRANCH_NODE | LEAF_NODE), "a database page is of the wrong kind")?;
        // Elements' bytes don't overlap, so a node yields no more than it holds.
        let mut used = NODE_HEADER_BYTES + count * ELEMENT_BYTES;
        let elements = node.get(NODE_HEADER_BYTES..used).ok_or(OUT_OF_BOUNDS)?;
        for (mut element, offset) in elements.chunks(ELEMENT_BYTES).zip((NODE_HEADER_BYTES..).step_by(ELEMENT_BYTES)) {
            if kind == BRANCH_NODE {
                self.walk_page((&element[8..]).get_u64_le(), depth + 1, visit)?;
                continue;
            }
            let [_flags, distance, key_bytes, value_bytes] = std::array::from_fn(|_| element.get_u32_le() as usize);
            let start = offset + distance;
            let bytes =
                node.get(start..start + key_bytes + value_bytes).filter(|_| start >= used).ok_or(OUT_OF_BOUNDS)?;
            used = start + bytes.len();
            visit(&bytes[..key_bytes], &bytes[key_bytes..])?;
        }
        Ok(())
    }
}
