//! An etcd snapshot that is accepted restores as a backup does.

use std::io::Cursor;

use super::bolt::{META_BYTES, NODE_HEADER_BYTES, fnv1a};
use super::{export, import};
use crate::backup::fuzzing::{check_restore, example_file};
use crate::backup::read;
use crate::testing::fuzzing::Target;

/// The input is a database, whose first page gets a valid checksum.
pub const SNAPSHOT: Target = Target {
    example: |rng| {
        let mut file = Cursor::default();
        export(&read(&mut Cursor::new(example_file(rng))).unwrap(), &mut file).unwrap();
        file.into_inner()
    },
    check: |input| {
        let mut file = input.to_vec();
        if let Some(meta) = file.get_mut(NODE_HEADER_BYTES..NODE_HEADER_BYTES + META_BYTES) {
            let (fields, checksum) = meta.split_last_chunk_mut().unwrap();
            *checksum = fnv1a(fields).to_le_bytes();
        }
        import(Cursor::new(file)).and_then(check_restore).is_ok()
    },
};

#[test]
fn garbage_is_refused_or_restores() {
    SNAPSHOT.check_seeded(60);
}
