//! What the runtime needs of the kernel, checked before anything is written.

use std::io;

use anyhow::{Context, anyhow, ensure};
use io_uring::{IoUring, Probe, opcode};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The error says what to change.
pub fn probe_io_uring() -> anyhow::Result<()> {
    // Some kernels count a ring's memory as locked.
    raise(Resource::Memlock).context("can't raise the limit on locked memory")?;
    let mut probe = Probe::new();
    IoUring::new(2).and_then(|ring| ring.submitter().register_probe(&mut probe)).map_err(explain_io_uring)?;
    let needed = [opcode::Write::CODE, opcode::Recv::CODE, opcode::OpenAt::CODE, opcode::Fallocate::CODE];
    ensure!(
        needed.into_iter().all(|code| probe.is_supported(code)),
        "this kernel's io_uring is too old: use Linux 5.8 or later"
    );
    Ok(())
}

const SECCOMP_REMEDY: &str = "the default seccomp profiles of Docker and containerd block it. Use Flotilla's, \
    tuning/container/seccomp.json, which the image has at /usr/share/flotilla/seccomp.json. With `docker run`, add \
    `--security-opt seccomp=seccomp.json`; in Compose, `security_opt: [seccomp=seccomp.json]`; in Kubernetes, copy it \
    to /var/lib/kubelet/seccomp/flotilla.json and set the pod's `securityContext.seccompProfile` to `{type: Localhost, \
    localhostProfile: flotilla.json}`. Any other filter must allow io_uring_setup, io_uring_enter and io_uring_register";

pub(super) fn explain_io_uring(error: io::Error) -> anyhow::Error {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let is_filtered = status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"]));
    let is_disabled =
        std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|text| text.trim() != "0");
    anyhow!("io_uring is not available ({error}): {}", remedy(&error, is_filtered && !is_disabled))
}

fn remedy(error: &io::Error, is_seccomp_suspected: bool) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::NOSYS) if is_seccomp_suspected => SECCOMP_REMEDY,
        Some(Errno::PERM | Errno::ACCESS) => {
            "on the host, run `sysctl kernel.io_uring_disabled=0`, and see that no SELinux or AppArmor policy forbids it"
        }
        Some(Errno::NOMEM) => {
            "raise the limit on locked memory (memlock) to 8 MiB, with ulimit -l, LimitMEMLOCK= in a systemd unit, or \
             --ulimit memlock= for a container"
        }
        Some(Errno::MFILE | Errno::NFILE) => "raise the limit on open files (ulimit -n)",
        _ => "use Linux 5.8 or later, built with io_uring",
    }
}

pub(in crate::runtime) fn raise(resource: Resource) -> io::Result<u64> {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: maximum, maximum })?;
    Ok(maximum.unwrap_or(u64::MAX))
}

pub(in crate::runtime) struct Cores {
    pub numbers: Vec<usize>,
    /// False under a CPU quota that is worth fewer cores than the process may use. Every such container sees the same
    /// cores, so pinning would crowd them all onto a few.
    pub are_own: bool,
}

/// The cores to run on. It must be read before any thread is pinned, since new threads inherit the pinning.
pub(in crate::runtime) fn choose_cores(wanted: &[usize]) -> anyhow::Result<Cores> {
    let allowed = core_affinity::get_core_ids().context("can't read the list of cores")?;
    let worth = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
    choose_among(allowed.into_iter().map(|core| core.id).collect(), worth, wanted)
}

fn choose_among(mut allowed: Vec<usize>, worth: usize, wanted: &[usize]) -> anyhow::Result<Cores> {
    if let Some(core) = wanted.iter().find(|core| !allowed.contains(core)) {
        anyhow::bail!("--cores names core {core}, and this process may only use {allowed:?}");
    }
    let are_own = !wanted.is_empty() || worth >= allowed.len();
    allowed.truncate(worth);
    Ok(Cores { numbers: if wanted.is_empty() { allowed } else { wanted.to_vec() }, are_own })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_lacking_io_uring_has_its_remedy() {
        for (errno, is_filtered, words) in [
            (Errno::PERM, false, "io_uring_disabled"),
            (Errno::PERM, true, "--security-opt"),
            (Errno::NOSYS, true, "--security-opt"),
            (Errno::NOSYS, false, "Linux 5.8"),
            (Errno::NOMEM, true, "ulimit -l"),
        ] {
            assert!(remedy(&errno.into(), is_filtered).contains(words));
        }
    }

    #[test]
    fn under_a_quota_only_named_cores_are_pinned() {
        let chosen = |worth, wanted: &[usize]| {
            let Cores { numbers, are_own } = choose_among((0..8).collect(), worth, wanted).unwrap();
            (numbers.len(), are_own)
        };
        assert_eq!([chosen(8, &[]), chosen(4, &[]), chosen(4, &[6, 7])], [(8, true), (4, false), (2, true)]);
    }
}
