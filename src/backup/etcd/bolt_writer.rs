//! Writes a bbolt file from sorted buckets, leaves first.

use std::collections::BTreeMap;
use std::io::{self, Write};

use bytes::BufMut;

use super::bolt::*;

const PAGE_BYTES: usize = 4096;
const FREELIST_PAGE: u64 = 2;
const CHILDREN_MAX: usize = 100;

pub(super) type Pair = (Vec<u8>, Vec<u8>);
/// A node's first key and its page.
type Child = (Vec<u8>, u64);

pub(super) struct BoltWriter<F> {
    file: F,
    page_count: u64,
    buckets: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl<F: Write> BoltWriter<F> {
    /// `file` gets all but the first two pages, which [`Self::finish`] gives.
    pub fn new(file: F) -> io::Result<Self> {
        let mut writer = Self { file, page_count: FREELIST_PAGE, buckets: BTreeMap::new() };
        writer.write_node(FREELIST_NODE, 0, &[])?;
        Ok(writer)
    }

    /// The pairs come in ascending order of key.
    pub fn bucket(&mut self, name: &[u8], pairs: impl IntoIterator<Item = Pair>) -> io::Result<()> {
        let root = self.write_tree(0, pairs)?;
        self.buckets.insert(name.to_vec(), [root, 0].map(u64::to_le_bytes).concat());
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        let buckets = std::mem::take(&mut self.buckets);
        let (root, page_count) = (self.write_tree(BUCKET_ELEMENT, buckets)?, self.page_count);
        let mut head = BoltWriter { file: Vec::new(), page_count: 0, buckets: BTreeMap::new() };
        for transaction in [0, 1] {
            let meta = Meta { page_bytes: PAGE_BYTES as u32, root, freelist: FREELIST_PAGE, page_count, transaction };
            head.write_node(META_NODE, 0, &meta.encode())?;
        }
        Ok(head.file)
    }

    /// Returns its root's page.
    fn write_tree(&mut self, flags: u32, pairs: impl IntoIterator<Item = Pair>) -> io::Result<u64> {
        let (mut level, mut leaf, mut leaf_bytes) = (Vec::new(), Vec::new(), NODE_HEADER_BYTES);
        for (key, value) in pairs {
            let bytes = ELEMENT_BYTES + key.len() + value.len();
            if !leaf.is_empty() && leaf_bytes + bytes > PAGE_BYTES {
                level.push(self.write_leaf(flags, &std::mem::take(&mut leaf))?);
                leaf_bytes = NODE_HEADER_BYTES;
            }
            leaf.push((key, value));
            leaf_bytes += bytes;
        }
        level.push(self.write_leaf(flags, &leaf)?);
        while level.len() > 1 {
            // Shared out evenly, because bbolt requires two children of every branch.
            let (children, branches) = (level.len(), level.len().div_ceil(CHILDREN_MAX));
            let share = |branch: usize| &level[branch * children / branches..(branch + 1) * children / branches];
            level = (0..branches).map(|branch| self.write_branch(share(branch))).collect::<Result<_, _>>()?;
        }
        Ok(level[0].1)
    }

    fn write_leaf(&mut self, flags: u32, pairs: &[Pair]) -> io::Result<Child> {
        let mut body = vec![0; pairs.len() * ELEMENT_BYTES];
        for ((key, value), offset) in pairs.iter().zip((0..).step_by(ELEMENT_BYTES)) {
            let element = [flags, (body.len() - offset) as u32, key.len() as u32, value.len() as u32];
            (&mut body[offset..]).put_slice(element.map(u32::to_le_bytes).as_flattened());
            body.put_slice(key);
            body.put_slice(value);
        }
        let first_key = pairs.first().map(|(key, _)| key.clone()).unwrap_or_default();
        Ok((first_key, self.write_node(LEAF_NODE, pairs.len(), &body)?))
    }

    fn write_branch(&mut self, children: &[Child]) -> io::Result<Child> {
        let mut body = vec![0; children.len() * ELEMENT_BYTES];
        for ((key, page), offset) in children.iter().zip((0..).step_by(ELEMENT_BYTES)) {
            let distance = body.len() - offset;
            let mut element = &mut body[offset..];
            element.put_u32_le(distance as u32);
            element.put_u32_le(key.len() as u32);
            element.put_u64_le(*page);
            body.put_slice(key);
        }
        Ok((children[0].0.clone(), self.write_node(BRANCH_NODE, children.len(), &body)?))
    }

    /// Returns its page.
    fn write_node(&mut self, kind: u16, count: usize, body: &[u8]) -> io::Result<u64> {
        let (page, pages) = (self.page_count, (NODE_HEADER_BYTES + body.len()).div_ceil(PAGE_BYTES));
        let mut node = vec![0; pages * PAGE_BYTES];
        let mut rest = &mut node[..];
        rest.put_u64_le(page);
        rest.put_u16_le(kind);
        rest.put_u16_le(count as u16);
        rest.put_u32_le(pages as u32 - 1);
        rest.put_slice(body);
        self.file.write_all(&node)?;
        self.page_count += pages as u64;
        Ok(page)
    }
}
