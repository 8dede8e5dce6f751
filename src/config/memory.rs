//! How much memory this process may use.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The machine's memory, or the lowest limit on this process's data, its control group or that group's ancestors.
pub fn available_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let machine_bytes = system.totalram as u64 * u64::from(system.mem_unit);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = [cgroup_limit_bytes(Path::new("/sys/fs/cgroup"), &groups), getrlimit(Resource::Data).current];
    limits.into_iter().flatten().fold(machine_bytes, u64::min)
}

/// `groups` has a line `ID:CONTROLLERS:PATH` for each hierarchy. That of cgroup v2 names no controller.
pub(super) fn cgroup_limit_bytes(mount: &Path, groups: &str) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit_of = |group: &Path| fs::read_to_string(hierarchy.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit_of).min()
    });
    limits.min()
}
