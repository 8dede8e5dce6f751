//! Starts, stops and observes real nodes.

mod cluster;
pub mod grpc;
mod load;
mod node;
pub mod pki;
pub mod snapshot;

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use load::Load;
pub use node::{CAP_MIB, Node, http};
use tempfile::TempDir;

/// Only a fault makes a test wait this long, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The program under test: this build's, unless `FLOTILLA_TEST_BINARY` names another.
pub fn program() -> PathBuf {
    let named = std::env::var_os("FLOTILLA_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_flotilla").into());
    std::fs::canonicalize(named).expect("FLOTILLA_TEST_BINARY names a program")
}

pub fn flotilla() -> std::process::Command {
    let mut command = std::process::Command::new(program());
    command.env_clear();
    command
}

/// On the build's file system, since /tmp may be a tmpfs, which hides misaligned writes.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Tries until there is a value, and panics with the last error if none comes.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting until {what}: {error:?}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()).ok_or("it is still not so"));
}

/// `flotilla serve` under a limit, given as to the shell's `ulimit`.
pub fn under_limit(limit: &str) -> std::process::Command {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", &format!("ulimit {limit} && exec \"$0\" serve \"$@\"")]).arg(program());
    command
}
