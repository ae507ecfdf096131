//! Pins threads to CPUs, and moves memory pages to NUMA nodes.
//!
//! The engine uses this on a machine with several nodes, so that each thread multiplies weights that are in its own
//! node's memory. Only Linux is supported. A failure is ignored, because it costs only speed.

pub(crate) use system::{may_use, move_pages_to_node, pin};

#[cfg(target_os = "linux")]
mod system {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// Returns whether `cpu` is in the calling thread's affinity mask.
    pub fn may_use(cpu: usize) -> bool {
        cpu < CpuSet::MAX_CPU && sched_getaffinity(None).is_ok_and(|allowed| allowed.is_set(cpu))
    }

    /// Pins the calling thread to `cpu`.
    pub fn pin(cpu: usize) {
        let mut mask = CpuSet::new();
        mask.set(cpu);
        let _ = sched_setaffinity(None, &mask);
    }

    /// Moves the pages of `bytes` to the memory of the NUMA node `node`, with `move_pages(2)`.
    #[allow(unsafe_code)]
    pub fn move_pages_to_node(node: usize, bytes: &[u8]) {
        /// This flag moves only pages that no other process has mapped.
        const MPOL_MF_MOVE: libc::c_int = 2;
        /// As a process id, 0 means the calling process.
        const THIS_PROCESS: libc::pid_t = 0;
        /// No page is smaller than this, so a step of this size skips none.
        const MIN_PAGE_BYTES: usize = 4096;

        let mut pages = Vec::with_capacity(bytes.len().div_ceil(MIN_PAGE_BYTES));
        for page in bytes.chunks(MIN_PAGE_BYTES) {
            // Only a page that is resident can be moved, so each is faulted in by reading a byte of it.
            std::hint::black_box(page[0]);
            pages.push(page.as_ptr());
        }
        let target_nodes = vec![node as libc::c_int; pages.len()];
        let mut statuses = vec![0 as libc::c_int; pages.len()];
        // SAFETY: the three arrays have the length that is passed, and moving a page changes neither its address nor
        // its contents.
        unsafe {
            libc::syscall(
                libc::SYS_move_pages,
                THIS_PROCESS,
                pages.len(),
                pages.as_ptr(),
                target_nodes.as_ptr(),
                statuses.as_mut_ptr(),
                MPOL_MF_MOVE,
            )
        };
    }
}

/// On other systems ggmill finds no NUMA nodes, so these functions do nothing.
#[cfg(not(target_os = "linux"))]
mod system {
    pub fn may_use(_cpu: usize) -> bool {
        false
    }

    pub fn pin(_cpu: usize) {}

    pub fn move_pages_to_node(_node: usize, _bytes: &[u8]) {}
}
