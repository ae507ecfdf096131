//! Keeps the server's many worker threads from taking the CPU time and the address space that the model needs.

/// Lowers the calling thread's priority, so that it gets about a quarter of a core that another thread also wants, and
/// still all of an idle one. This does nothing except on Linux, where each thread has its own nice value.
pub(crate) fn lower_priority() {
    // A failure costs only speed.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(5);
}

/// Limits glibc's `malloc` to four arenas, which the threads that start later share. It does nothing without glibc.
///
/// By default, glibc reserves an arena of 64 MiB of address space for each thread that allocates, which counts against
/// `ulimit -v`. The limit applies to the whole process, so the library never sets it by itself. A program should call
/// this before it starts a server.
#[allow(unsafe_code)]
pub fn share_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's own lock, and this setting changes no memory that is in use.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}
