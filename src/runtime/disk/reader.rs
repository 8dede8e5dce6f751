//! Reads files past the page cache: that shows what the disk really holds, saves a copy, and leaves no pages for the
//! log's direct writes to evict. The kernel then reads nothing ahead, so this does.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread::JoinHandle;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::engine::storage::BLOCK_BYTES;

#[derive(Clone)]
pub struct Extent {
    pub path: PathBuf,
    /// A multiple of [`BLOCK_BYTES`].
    pub offset: u64,
    pub bytes_max: usize,
}

impl Extent {
    /// How far into this extent `inner` starts, if it lies wholly within.
    fn locate(&self, inner: &Self) -> Option<usize> {
        let skipped = usize::try_from(inner.offset.checked_sub(self.offset)?).ok()?;
        (self.path == inner.path && inner.bytes_max <= self.bytes_max.checked_sub(skipped)?).then_some(skipped)
    }

    /// Returns where in `buffer` the bytes are.
    fn read_into(&self, buffer: &mut Vec<u8>) -> io::Result<Range<usize>> {
        let file = File::open(&self.path)?;
        match rustix::fs::fcntl_setfl(&file, OFlags::DIRECT) {
            // tmpfs has no direct I/O before Linux 6.6, and nothing behind its cache.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
        let wanted = file.metadata()?.len().saturating_sub(self.offset).min(self.bytes_max as u64) as usize;
        let padded = wanted.next_multiple_of(BLOCK_BYTES);
        if buffer.len() < padded + BLOCK_BYTES {
            *buffer = vec![0; padded + BLOCK_BYTES];
        }
        let start = buffer.as_ptr().align_offset(BLOCK_BYTES);
        let mut filled = 0;
        while filled < wanted {
            match file.read_at(&mut buffer[start + filled..start + padded], self.offset + filled as u64)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => filled += count,
            }
        }
        Ok(start..start + wanted)
    }
}

type Fetch = JoinHandle<(Vec<u8>, io::Result<Range<usize>>)>;

#[derive(Default)]
pub struct Reader {
    buffer: Vec<u8>,
    expected: Option<Extent>,
    /// It serves the very next read, or none.
    ahead: Option<(Extent, Fetch)>,
}

impl Reader {
    /// The next read starts fetching `extent` before it returns.
    pub fn expect(&mut self, extent: Extent) {
        self.expected = Some(extent);
    }

    pub fn read(&mut self, extent: Extent) -> io::Result<&[u8]> {
        let expected = self.expected.take();
        let (filled, mut spare) =
            match self.ahead.take().and_then(|(ahead, fetch)| Some((ahead.locate(&extent)?, fetch))) {
                Some((skipped, fetch)) => {
                    let (buffer, filled) = fetch.join().expect("a panic ends the process");
                    let Range { start, end } = filled?;
                    let start = end.min(start + skipped);
                    (start..end.min(start + extent.bytes_max), std::mem::replace(&mut self.buffer, buffer))
                }
                None => (extent.read_into(&mut self.buffer)?, Vec::new()),
            };
        if let Some(expected) = expected {
            let wanted = expected.clone();
            let fetch = move || {
                let filled = wanted.read_into(&mut spare);
                (spare, filled)
            };
            self.ahead = Some((expected, std::thread::Builder::new().name("flotilla-files".into()).spawn(fetch)?));
        }
        Ok(&self.buffer[filled])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_gives_the_same_bytes_whatever_was_expected() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut content = vec![0; 10 * BLOCK_BYTES + 17];
        let mut random = fastrand::Rng::with_seed(1);
        random.fill(&mut content);
        std::fs::write(&file, &content).unwrap();
        let mut draw = || {
            let (offset, bytes_max) = (random.usize(..13) * BLOCK_BYTES, random.usize(..13 * BLOCK_BYTES));
            Extent { path: file.path().into(), offset: offset as u64, bytes_max }
        };
        let mut reader = Reader::default();
        for _ in 0..200 {
            reader.expect(draw());
            let extent = draw();
            let rest = content.get(extent.offset as usize..).unwrap_or_default();
            assert!(reader.read(extent.clone()).unwrap() == &rest[..rest.len().min(extent.bytes_max)]);
        }
    }
}
