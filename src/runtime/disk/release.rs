//! Giving a removed file's space back. Freeing a large file at once can hold up the log's writes for a good part of a
//! second, above all where the file system discards what it frees. So one thread frees it in steps.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Instant;

use crate::runtime::net::descriptors::patiently;

const STEP_BYTES: u64 = 4 << 20;
/// After a step the disk is left alone this many times as long, unless another file waits.
const PAUSE_FACTOR: u32 = 3;
/// One that finds this many waiting is freed at once. So are they all when the process exits.
const WAITING_FILES_MAX: usize = 8;

static RELEASER: LazyLock<SyncSender<File>> = LazyLock::new(|| {
    let (sender, files) = mpsc::sync_channel(WAITING_FILES_MAX);
    // With no thread the queue is closed, which frees each file at once.
    std::thread::Builder::new().name("flotilla-release".into()).spawn(move || release_all(&files)).ok();
    sender
});

/// Returns once the name is gone. A large file's name goes durably first, so that no crash shows it shortened.
pub fn remove_file(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.len() <= STEP_BYTES {
        return fs::remove_file(path);
    }
    let file = patiently(|| OpenOptions::new().write(true).open(path))?;
    fs::remove_file(path)?;
    patiently(|| File::open(path.parent().expect("a file is in a directory")))?.sync_all()?;
    // Another name for the file is someone's copy of it.
    if file.metadata()?.nlink() == 0 {
        RELEASER.try_send(file).ok();
    }
    Ok(())
}

fn release_all(files: &Receiver<File>) {
    let mut next = None;
    while let Some(file) = next.take().or_else(|| files.recv().ok()) {
        let steps = file.metadata().map_or(0, |metadata| metadata.len() / STEP_BYTES);
        for step in (1..=steps).rev() {
            let started = Instant::now();
            if file.set_len(step * STEP_BYTES).and_then(|()| file.sync_all()).is_err() {
                break;
            }
            next = next.or_else(|| files.recv_timeout(started.elapsed() * PAUSE_FACTOR).ok());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_file_shrinks_unless_it_has_another_name() {
        let directory = tempfile::tempdir().unwrap();
        let [linked, copy, lone] = ["linked", "copy", "lone"].map(|name| directory.path().join(name));
        let [linked_file, lone_file] = [&linked, &lone].map(|path| File::create(path).unwrap());
        [&linked_file, &lone_file].iter().for_each(|file| file.set_len(3 * STEP_BYTES).unwrap());
        fs::hard_link(&linked, &copy).unwrap();
        [&linked, &lone].iter().for_each(|path| remove_file(path).unwrap());
        assert!(!linked.exists() && !lone.exists());

        // Files are freed in their order, so the first would have shrunk by the time that the second has.
        let started = Instant::now();
        while lone_file.metadata().unwrap().len() > STEP_BYTES {
            assert!(started.elapsed().as_secs() < 120, "the file is never freed");
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert_eq!(fs::metadata(copy).unwrap().len(), 3 * STEP_BYTES);
    }
}
