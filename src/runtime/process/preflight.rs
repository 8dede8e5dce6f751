//! What the runtime needs of the kernel, checked before anything is written.

use std::io;

use anyhow::{Context, anyhow, ensure};
use io_uring::{IoUring, Probe, opcode};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What an executor needs to start.
pub const MEMLOCK_BYTES_MIN: u64 = 512 << 10;

/// The error says what to change.
pub fn probe_io_uring() -> anyhow::Result<()> {
    let mut probe = Probe::new();
    IoUring::new(2).and_then(|ring| ring.submitter().register_probe(&mut probe)).map_err(explain_io_uring)?;
    let needed = [opcode::Write::CODE, opcode::Recv::CODE, opcode::OpenAt::CODE, opcode::Fallocate::CODE];
    ensure!(
        needed.into_iter().all(|code| probe.is_supported(code)),
        "this kernel's io_uring is too old: use Linux 5.8 or later"
    );
    Ok(())
}

fn explain_io_uring(error: io::Error) -> anyhow::Error {
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "set the sysctl kernel.io_uring_disabled to 0, and in a container use a seccomp profile that allows \
             io_uring_setup, io_uring_enter and io_uring_register"
        }
        Some(Errno::NOMEM) => "raise the limit on locked memory (ulimit -l, or LimitMEMLOCK= in a systemd unit)",
        Some(Errno::MFILE | Errno::NFILE) => "raise the limit on open files (ulimit -n)",
        _ => "use Linux 5.8 or later built with io_uring, and in a container a seccomp profile that allows its calls",
    };
    anyhow!("io_uring is not available ({error}): {remedy}")
}

/// Raises the limit on locked memory as far as this process may. The error says what to change.
pub fn check_memlock() -> anyhow::Result<()> {
    let bytes = raise(Resource::Memlock).context("can't raise the limit on locked memory")?;
    ensure!(
        bytes >= MEMLOCK_BYTES_MIN,
        "the limit on locked memory (memlock) is {} KiB, and io_uring needs {} KiB: raise it with ulimit -l, \
         LimitMEMLOCK= in a systemd unit, or --ulimit memlock= for a container",
        bytes >> 10,
        MEMLOCK_BYTES_MIN >> 10,
    );
    Ok(())
}

pub(in crate::runtime) fn raise(resource: Resource) -> io::Result<u64> {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: maximum, maximum })?;
    Ok(maximum.unwrap_or(u64::MAX))
}

/// The cores to run on. It must be read before any thread is pinned, since new threads inherit the pinning.
pub(in crate::runtime) fn choose_cores(wanted: &[usize]) -> anyhow::Result<Vec<usize>> {
    let allowed = core_affinity::get_core_ids().context("can't read the list of cores")?;
    let mut allowed: Vec<_> = allowed.into_iter().map(|core| core.id).collect();
    if let Some(core) = wanted.iter().find(|core| !allowed.contains(core)) {
        anyhow::bail!("--cores names core {core}, and this process may only use {allowed:?}");
    }
    // A container's share of CPU time may be worth fewer cores than it can see.
    allowed.truncate(std::thread::available_parallelism().map_or(usize::MAX, usize::from));
    Ok(if wanted.is_empty() { allowed } else { wanted.to_vec() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_lacking_io_uring_has_its_remedy() {
        for (errno, remedy) in
            [(Errno::PERM, "io_uring_disabled"), (Errno::NOSYS, "Linux 5.8"), (Errno::NOMEM, "ulimit -l")]
        {
            assert!(explain_io_uring(errno.into()).to_string().contains(remedy));
        }
    }
}
