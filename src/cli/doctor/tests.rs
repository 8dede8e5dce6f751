use std::time::Duration;

use super::*;

fn fake_kernel(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    root
}

#[test]
fn each_setting_that_is_there_is_judged() {
    let judge = |texts: [&str; 3]| {
        let paths =
            ["sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", "proc/swaps", "proc/sys/net/core/somaxconn"];
        let root = fake_kernel(&Vec::from_iter(paths.into_iter().zip(texts)));
        Vec::from_iter(host::tuning(&Kernel { root: root.path() }, &[0, 1]).map(|finding| finding.verdict))
    };
    assert_eq!(judge(["performance", "Filename", "4096"]), [Verdict::Ok; 3]);
    assert_eq!(judge(["powersave", "Filename\n/swap", "128"]), [Verdict::Warn; 3]);
    assert_eq!(host::tuning(&Kernel { root: fake_kernel(&[]).path() }, &[0]).count(), 0);
}

#[test]
fn a_partition_has_the_scheduler_of_its_disk() {
    let root = fake_kernel(&[
        ("sys/disk/queue/scheduler", "none [mq-deadline]"),
        ("sys/disk/queue/rotational", "0"),
        ("sys/disk/part/partition", "1"),
        ("sys/dev/block/other", ""),
    ]);
    std::os::unix::fs::symlink("../../disk/part", root.path().join("sys/dev/block/259:1")).unwrap();
    let finding = disk::device(&Kernel { root: root.path() }, 259, 1).unwrap();
    assert_eq!((finding.observed.as_str(), finding.verdict), ("mq-deadline", Verdict::Warn));
}

#[test]
fn data_in_memory_is_a_failure() {
    let verdict = |magic| disk::file_system(magic as u32, Path::new("/")).verdict;
    let magics = [libc::EXT4_SUPER_MAGIC, libc::NFS_SUPER_MAGIC, libc::TMPFS_MAGIC];
    assert_eq!(magics.map(verdict), [Verdict::Ok, Verdict::Warn, Verdict::Fail]);
}

#[test]
fn the_disk_is_judged_by_its_99th_percentile() {
    let verdict = |slow_count| {
        let millis = (0..100).map(|number| if number < slow_count { 50 } else { 1 });
        disk::write_latency(millis.map(Duration::from_millis).collect()).verdict
    };
    assert_eq!([1, 2].map(verdict), [Verdict::Ok, Verdict::Warn]);
}

#[test]
fn a_file_in_place_of_the_directory_is_a_failure() {
    let root = fake_kernel(&[("file", "")]);
    for path in ["file", "file/data"] {
        let findings = disk::examine(&Kernel { root: root.path() }, &root.path().join(path), 1 << 30);
        assert!(matches!(&findings[..], [Finding { verdict: Verdict::Fail, .. }]), "{findings:?}");
    }
}
