//! The file system and the device under the data directory.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytesize::ByteSize;

use super::{Finding, Kernel};
use crate::api::Term;
use crate::config::QUOTA_SHARE_OF_MEMORY;
use crate::engine::node::{self, Image};
use crate::engine::storage::{BLOCK_BYTES, Files};
use crate::runtime::disk::files::RealFiles;

const TRIAL_WRITES_MAX: usize = 2000;
const TRIAL_TIME_MAX: Duration = Duration::from_secs(3);
/// An NVMe disk with a protected cache stays far below this.
const WRITE_P99_ADVISED: Duration = Duration::from_millis(2);
/// A checkpoint, the one that replaces it, and a log about as large.
const DISK_BYTES_PER_QUOTA_BYTE: u64 = 4;

pub(super) fn examine(kernel: &Kernel, data_dir: &Path, memory_bytes: u64) -> Vec<Finding> {
    examine_nearest(kernel, data_dir, memory_bytes)
        .unwrap_or_else(|error| vec![Finding::failed("data directory", &error)])
}

/// Before the first start the directory is missing, and its nearest ancestor stands in for it.
fn examine_nearest(kernel: &Kernel, data_dir: &Path, memory_bytes: u64) -> anyhow::Result<Vec<Finding>> {
    let data_dir = std::path::absolute(data_dir)?;
    let directory = data_dir.ancestors().find(|path| !matches!(path.try_exists(), Ok(false))).unwrap_or(&data_dir);
    let metadata = directory.metadata().with_context(|| format!("cannot examine {directory:?}"))?;
    anyhow::ensure!(metadata.is_dir(), "{directory:?} is not a directory");
    let volume = rustix::fs::statfs(directory)?;
    let (free_bytes, advised_bytes) =
        (volume.f_bavail * volume.f_frsize as u64, memory_bytes / QUOTA_SHARE_OF_MEMORY * DISK_BYTES_PER_QUOTA_BYTE);
    let mut findings = vec![
        file_system(volume.f_type as u32, directory),
        Finding::new("free space", ByteSize(free_bytes).to_string()).warn_if(
            free_bytes < advised_bytes,
            format!("a store at the default quota can take {}: add space, or lower the quota", ByteSize(advised_bytes)),
        ),
    ];
    findings.extend(device(kernel, rustix::fs::major(metadata.dev()), rustix::fs::minor(metadata.dev())));
    let trial = tempfile::Builder::new().prefix(".flotilla-doctor").tempdir_in(directory);
    let trial = trial.with_context(|| format!("cannot write to {directory:?}"))?;
    let files = &mut RealFiles::new(trial.path());
    let can_exchange =
        ["a", "b"].iter().try_for_each(|name| files.create_directory(name)).and_then(|()| files.exchange("a", "b"));
    findings.push(
        Finding::new("atomic exchange", if can_exchange.is_ok() { "works" } else { "not supported" })
            .warn_if(can_exchange.is_err(), "--force-new-cluster and --wal-dir need it: put --data-dir on ext4 or XFS"),
    );
    let timed = found_store(files).and_then(|()| time_durable_writes(files, trial.path()).context("O_DIRECT fails"));
    findings.push(timed.map_or_else(|error| Finding::failed("durable write", &error), write_latency));
    Ok(findings)
}

/// `magic` is one of the numbers in statfs(2).
pub(super) fn file_system(magic: u32, directory: &Path) -> Finding {
    let named = |name: &str| Finding::new("file system", format!("{name}, at {directory:?}"));
    let remedy = "put --data-dir on ext4 or XFS, on a local disk";
    match magic {
        0xef53 => named("ext4"),
        0x5846_5342 => named("XFS"),
        0x0102_1994 | 0x8584_58f6 => named("memory").fail_if(true, format!("a reboot loses everything: {remedy}")),
        0x794c_7630 => named("overlay").warn_if(true, format!("it goes with its container: {remedy}")),
        0x9123_683e | 0x2fc1_2fc1 => named("copy-on-write").warn_if(true, format!("log writes are slow: {remedy}")),
        _ => named(&format!("type {magic:#x}")).warn_if(true, format!("its durability is unknown: {remedy}")),
    }
}

pub(super) fn device(kernel: &Kernel, major: u32, minor: u32) -> Option<Finding> {
    // A partition has no queue of its own; its parent is the whole disk.
    let queue = |name| {
        ["", "../"].iter().find_map(|up| kernel.setting(&format!("sys/dev/block/{major}:{minor}/{up}queue/{name}")))
    };
    let (scheduler, is_rotational) = (queue("scheduler")?, queue("rotational")? == "1");
    let finding = Finding::new("I/O scheduler", &scheduler);
    Some(
        finding
            .warn_if(!is_rotational && scheduler != "none", "it delays log writes: set the disk's scheduler to none"),
    )
}

/// Does what a first start does.
fn found_store(files: &mut RealFiles) -> anyhow::Result<()> {
    node::found(files, &Image::empty(1, Vec::new()), Term(1)).context("cannot make a store")
}

/// Writes as the log does: a block at a time, direct and synchronous, over blocks that are already written.
fn time_durable_writes(files: &mut RealFiles, directory: &Path) -> std::io::Result<Vec<Duration>> {
    files.create("segment", (TRIAL_WRITES_MAX * BLOCK_BYTES) as u64)?;
    let flags = libc::O_DIRECT | libc::O_DSYNC;
    let file = File::options().write(true).custom_flags(flags).open(directory.join("segment"))?;
    let mut memory = vec![0; (TRIAL_WRITES_MAX + 1) * BLOCK_BYTES];
    let aligned = memory.as_ptr().align_offset(BLOCK_BYTES);
    let blocks = &mut memory[aligned..][..TRIAL_WRITES_MAX * BLOCK_BYTES];
    // Some disks skip the work for zeros.
    fastrand::fill(blocks);
    file.write_all_at(blocks, 0)?;
    let (started, mut latencies) = (Instant::now(), Vec::new());
    for (number, block) in blocks.rchunks(BLOCK_BYTES).enumerate() {
        let before = Instant::now();
        file.write_all_at(block, (number * BLOCK_BYTES) as u64)?;
        latencies.push(before.elapsed());
        if started.elapsed() > TRIAL_TIME_MAX {
            break;
        }
    }
    Ok(latencies)
}

pub(super) fn write_latency(mut latencies: Vec<Duration>) -> Finding {
    latencies.sort();
    let [median, p99, worst] = [50, 99, 100].map(|percent| latencies[(latencies.len() * percent).div_ceil(100) - 1]);
    let observed = format!("p50 {median:.0?}, p99 {p99:.0?}, max {worst:.0?} ({} writes of 4 KiB)", latencies.len());
    Finding::new("durable write", observed)
        .warn_if(p99 > WRITE_P99_ADVISED, "every write waits for this: use an NVMe disk that nothing else uses")
}
