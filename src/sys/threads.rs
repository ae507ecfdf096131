//! Keeps a server's many threads from taking the model's processor time and address space.

/// Lets the calling thread have about a quarter of a core that another thread wants, and all of an idle one.
/// Only Linux keeps a priority for each thread.
pub(crate) fn lower_priority() {
    #[cfg(target_os = "linux")]
    let _costs_only_speed = rustix::process::nice(5);
}

/// glibc reserves 64 MiB of address space for each thread that allocates, which counts against `ulimit -v`.
/// This makes the threads that start later share a few such arenas. It holds for the whole process, so it is for a
/// program to call, before it starts a server.
#[allow(unsafe_code)]
pub fn share_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's own lock, and this setting changes no memory that is in use.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}
