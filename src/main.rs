//! The `flotilla` program: the server and its command line.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    flotilla::cli::main()
}

/// glommio refuses to start with under 512 KiB of lockable memory, which Linux has not needed for io_uring since 5.12,
/// and a pod can't raise its limit. glommio asks by this function of the C library, so the program brings its own,
/// which states at least that much. Where the kernel does need more, setting up a ring fails, with its remedy.
///
/// # Safety
/// `limit` is valid for writes.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrlimit64(resource: std::ffi::c_uint, limit: *mut libc::rlimit64) -> std::ffi::c_int {
    // SAFETY: this is what the library's own function does, and `limit` is read only once it has been written.
    unsafe {
        let result = libc::prlimit64(0, resource as _, std::ptr::null(), limit);
        if result == 0 && resource == libc::RLIMIT_MEMLOCK as std::ffi::c_uint {
            (*limit).rlim_cur = (*limit).rlim_cur.max(512 << 10);
        }
        result
    }
}
