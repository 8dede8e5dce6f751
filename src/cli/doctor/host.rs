//! The kernel, this process's limits, the cores and the memory.

use bytesize::ByteSize;
use itertools::Itertools;
use rustix::process::{Resource, getrlimit};

use super::{Finding, Kernel};
use crate::config::QUOTA_SHARE_OF_MEMORY;
use crate::runtime::process::executor;
use crate::runtime::process::preflight::probe_io_uring;

const OPEN_FILES_ADVISED: u64 = 65_536;
const ACCEPT_QUEUE_ADVISED: u64 = 4096;

pub(super) fn examine(kernel: &Kernel, memory_bytes: u64) -> Vec<Finding> {
    let system = rustix::system::uname();
    let version = [system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy()).join(" ");
    let cores = core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect_vec();
    let usable_count = std::thread::available_parallelism().map_or(cores.len(), usize::from);
    let quota = ByteSize(memory_bytes / QUOTA_SHARE_OF_MEMORY);
    let mut findings = vec![
        Finding::new("kernel", version),
        probe_io_uring()
            .and_then(|()| executor::make(None).map(drop))
            .map_or_else(|error| Finding::failed("io_uring", &error), |()| Finding::new("io_uring", "works")),
        open_files(),
        Finding::new("cores", format!("{usable_count} usable"))
            .warn_if(usable_count < cores.len(), "a CPU quota pauses all shards at once: give whole cores instead"),
        Finding::new("memory", format!("{}, so the default quota is {quota}", ByteSize(memory_bytes))),
    ];
    findings.extend(tuning(kernel, &cores));
    findings
}

/// A node raises its soft limit to the hard one, so only that counts.
fn open_files() -> Finding {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let remedy = format!("each client takes one: raise ulimit -n or LimitNOFILE= to {OPEN_FILES_ADVISED}");
    Finding::new("open files", limit.to_string()).warn_if(limit < OPEN_FILES_ADVISED, remedy)
}

pub(super) fn tuning(kernel: &Kernel, cores: &[usize]) -> impl Iterator<Item = Finding> + use<> {
    let governor_of = |core| kernel.setting(&format!("sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"));
    let governors = cores.iter().filter_map(governor_of).unique().join(", ");
    let governor = (!governors.is_empty()).then(|| {
        Finding::new("CPU governor", &governors)
            .warn_if(governors != "performance", "cores slow down between requests: set it to performance")
    });
    // The first line holds the columns' titles.
    let swap = kernel.setting("proc/swaps").map(|table| table.lines().count() > 1).map(|is_on| {
        Finding::new("swap", if is_on { "on" } else { "off" })
            .warn_if(is_on, "a swapped page stalls a shard: turn swap off, or set MemorySwapMax=0")
    });
    let accept_queue =
        kernel.setting("proc/sys/net/core/somaxconn").and_then(|text| text.parse().ok()).map(|length: u64| {
            let remedy = format!("clients reconnect all at once: raise net.core.somaxconn to {ACCEPT_QUEUE_ADVISED}");
            Finding::new("accept queue", length.to_string()).warn_if(length < ACCEPT_QUEUE_ADVISED, remedy)
        });
    [governor, swap, accept_queue].into_iter().flatten()
}
