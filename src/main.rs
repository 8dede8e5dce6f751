//! The `flotilla` program: the server and its command line.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, which the bindings don't name.
const PURGE_DELAY_OPTION: libmimalloc_sys::mi_option_t = 15;
/// How long freed memory is kept before it goes back to the kernel. What one compaction frees, the next writes need,
/// and at mimalloc's default of one second, faulting it in again takes a tenth of a busy server's time.
const PURGE_DELAY_MILLIS: std::ffi::c_long = 30_000;

#[expect(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: the option exists, and no other thread has started that could be reading it.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY_OPTION, PURGE_DELAY_MILLIS) };
    flotilla::cli::main()
}
