//! A file that is accepted restores to a store that can be checkpointed, and backed up and restored again unchanged.

use std::io::Cursor;

use fastrand::Rng;
use sha2::{Digest, Sha256};

use super::trailer::{BODY_MULTIPLE_BYTES, TRAILER_BYTES};
use super::{BackupError, Contents, TrailerCheck, Writer, read};
use crate::api::ClusterId;
use crate::engine::meta::{Format, Meta, Numbering};
use crate::engine::node::Image;
use crate::engine::node::fuzzing::example_meta;
use crate::testing::fixture::Store;
use crate::testing::fuzzing::{Target, pieces};

/// The input is a file's body, which gets a valid trailer.
pub const BACKUP: Target = Target {
    example: |rng| {
        let mut file = example_file(rng);
        file.truncate(file.len() - TRAILER_BYTES);
        file
    },
    check: |input| {
        let mut file = input.to_vec();
        file.resize(input.len().next_multiple_of(BODY_MULTIPLE_BYTES as usize), 0);
        file.extend(Sha256::digest(&file));
        let mut trailer = TrailerCheck::default();
        pieces(&file).for_each(|piece| trailer.update(piece));
        trailer.finish().expect("the trailer holds however the file is cut");
        read(&mut Cursor::new(file)).and_then(check_restore).is_ok()
    },
};

pub(super) fn example_file(rng: &mut Rng) -> Vec<u8> {
    let store = Store::random(rng, 2);
    file_of(&store, Meta { format: Format::shared_with(rng.u32(1..=2)), ..example_meta(store.compacted) })
}

fn file_of(store: &Store, meta: Meta) -> Vec<u8> {
    let mut writer = Writer::new(ClusterId(1), store.newest, meta);
    std::iter::from_fn(|| writer.next_chunk(store).unwrap()).collect::<Vec<_>>().concat()
}

pub(super) fn restored(contents: Contents, shard_count: usize) -> Result<(Store, Meta), BackupError> {
    let Image { position, meta, partitions } = contents.into_image(shard_count, Vec::new(), Numbering::Continue)?;
    Ok((Store { partitions, newest: position.revision, compacted: meta.compacted, ..Store::new(0) }, meta))
}

pub(super) fn check_restore(contents: Contents) -> Result<(), BackupError> {
    let (mut store, meta) = restored(contents, 2)?;
    let expected = (store.hash(store.newest, usize::MAX), meta.leases.clone());
    store.reload(1000);
    let again = read(&mut Cursor::new(file_of(&store, meta))).and_then(|contents| restored(contents, 1));
    let (copy, meta) = again.expect("a backup of the restored store restores");
    assert_eq!((copy.hash(store.newest, usize::MAX), meta.leases), expected);
    Ok(())
}

#[test]
fn garbage_behind_a_valid_checksum_is_refused_or_restores() {
    BACKUP.check_seeded(100);
}
