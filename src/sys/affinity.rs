//! Keeps threads on CPUs, and pages on NUMA nodes.

pub(crate) use system::{may_use, move_to, pin};

#[cfg(target_os = "linux")]
mod system {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    pub fn may_use(cpu: usize) -> bool {
        cpu < CpuSet::MAX_CPU && sched_getaffinity(None).is_ok_and(|allowed| allowed.is_set(cpu))
    }

    /// Keeps the calling thread on `cpu`.
    pub fn pin(cpu: usize) {
        let mut only = CpuSet::new();
        only.set(cpu);
        let _costs_only_speed = sched_setaffinity(None, &only);
    }

    #[allow(unsafe_code)]
    pub fn move_to(node: usize, bytes: &[u8]) {
        const MOVE_OWN_PAGES: libc::c_int = 2;
        // Only a page that is mapped can move, so each is read first.
        let touch = |page: &[u8]| (std::hint::black_box(page[0]), page.as_ptr()).1;
        let pages = Vec::from_iter(bytes.chunks(4096).map(touch));
        let targets = vec![node as libc::c_int; pages.len()];
        let mut statuses = vec![0 as libc::c_int; pages.len()];
        // SAFETY: the three arrays have the length that is passed, and moving a page changes neither its address nor
        // its contents.
        unsafe {
            libc::syscall(
                libc::SYS_move_pages,
                0,
                pages.len(),
                pages.as_ptr(),
                targets.as_ptr(),
                statuses.as_mut_ptr(),
                MOVE_OWN_PAGES,
            )
        };
    }
}

/// Other systems show no nodes.
#[cfg(not(target_os = "linux"))]
mod system {
    pub fn may_use(_cpu: usize) -> bool {
        false
    }

    pub fn pin(_cpu: usize) {}

    pub fn move_to(_node: usize, _bytes: &[u8]) {}
}
