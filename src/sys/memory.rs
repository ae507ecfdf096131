//! Memory: refuses a job before it starts, rather than let the system kill it halfway.

use std::fs::read_to_string;

use crate::common::error::{Error, Result};
use crate::common::text;

/// Where versions 2 and 1 of cgroups keep a container's limit.
const CONTAINER_LIMITS: [&str; 2] = [
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
];

/// What Linux could hand out without swapping.
fn available() -> Option<u64> {
    let facts = read_to_string("/proc/meminfo").ok()?;
    let kibibytes = facts
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}

#[allow(unsafe_code)]
fn installed() -> Option<u64> {
    // SAFETY: `sysconf` only reads the system's settings.
    let [pages, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    Some(u64::try_from(pages).ok()? * u64::try_from(page_size).ok()?)
}

/// Refuses `bytes` if the machine, or the container, does not have them free.
pub(crate) fn check_free(what: &str, bytes: u64) -> Result<()> {
    let limits = CONTAINER_LIMITS
        .iter()
        .filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    match limits.chain(available().or_else(installed)).min() {
        Some(free) if bytes > free => Err(Error::Request(format!(
            "{what} needs {} of memory, but {} is available",
            text::size(bytes),
            text::size(free)
        ))),
        _ => Ok(()),
    }
}

/// For a large buffer that is about to be filled: a fault for each small page would cost more than filling it.
#[allow(unsafe_code)]
pub(crate) fn prefer_huge_pages(_buffer: &mut [f32]) {
    #[cfg(target_os = "linux")]
    {
        #[repr(align(65536))]
        struct Pages(#[allow(dead_code)] [u8; 65536]);
        // SAFETY: any bytes are valid pages, and this advice changes none of them.
        unsafe {
            let (_, pages, _) = _buffer.align_to_mut::<Pages>();
            libc::madvise(pages.as_mut_ptr().cast(), size_of_val(pages), libc::MADV_HUGEPAGE);
        }
    }
}
