//! The end of a backup and of an etcd snapshot alike: the SHA-256 of a body that is a multiple of 512 bytes long.

use std::io::{self, Read, Seek};

use sha2::{Digest, Sha256};

use super::BackupError;

pub(super) const TRAILER_BYTES: usize = 32;
/// etcd's clients tell that a snapshot has a trailer by its length modulo this.
pub(super) const BODY_MULTIPLE_BYTES: u64 = 512;

/// Checks a file's trailer as its bytes go by.
#[derive(Default)]
pub struct TrailerCheck {
    hash: Sha256,
    body_bytes: u64,
    /// The last bytes seen, which may be the trailer.
    held: Vec<u8>,
}

impl TrailerCheck {
    pub fn update(&mut self, bytes: &[u8]) {
        let passed = (self.held.len() + bytes.len()).saturating_sub(TRAILER_BYTES);
        let from_held = passed.min(self.held.len());
        let (body, rest) = bytes.split_at(passed - from_held);
        self.hash.update(self.held.drain(..from_held));
        self.hash.update(body);
        self.held.extend_from_slice(rest);
        self.body_bytes += passed as u64;
    }

    /// Returns the length of the body.
    pub fn finish(self) -> Result<u64, BackupError> {
        let is_sound = self.body_bytes.is_multiple_of(BODY_MULTIPLE_BYTES) && *self.hash.finalize() == *self.held;
        is_sound.then_some(self.body_bytes).ok_or(BackupError::Checksum)
    }
}

impl io::Write for TrailerCheck {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the whole file and rewinds it. Returns the length of its body.
pub fn verify(file: &mut (impl Read + Seek)) -> Result<u64, BackupError> {
    let mut check = TrailerCheck::default();
    file.rewind()?;
    io::copy(file, &mut check)?;
    file.rewind()?;
    check.finish()
}
