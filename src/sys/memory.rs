//! Finds out how much memory the process can still use, and asks for huge pages for large buffers.
//!
//! A job calls [`check_free`] before a large allocation, such as a KV cache. It then fails at the start with a clear
//! error, instead of being killed halfway by the system. Most of the limits come from Linux's `/proc` and `/sys`. Where
//! those are missing, only the installed memory counts.

use std::fs::read_to_string;
use std::path::Path;

use crate::common::diagnostic::Diagnostic;
use crate::common::error::{Error, Result};

/// The files in `/proc` give sizes in "kB", by which they mean this many bytes.
const KIB: u64 = 1024;

/// Returns the lowest memory limit, in bytes, of the process's own cgroups and their ancestors.
///
/// `root` is where the cgroup file systems are mounted. `memberships` is the text of `/proc/self/cgroup`, each line of
/// which has the form `id:controllers:path`.
fn cgroup_limit(root: &Path, memberships: &str) -> Option<u64> {
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let columns: Vec<&str> = line.splitn(3, ':').collect();
        let [_id, controllers, group] = columns[..] else {
            continue;
        };
        // cgroup v2 has one hierarchy, which lists no controllers. In v1, the memory controller has its own.
        let (hierarchy, limit_file) = if controllers.is_empty() {
            ("", "memory.max")
        } else if controllers.split(',').any(|controller| controller == "memory") {
            ("memory", "memory.limit_in_bytes")
        } else {
            continue;
        };
        // The last ancestor is the root of the hierarchy. In a container that may be the process's own group, whatever
        // path the line gives.
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            // A group without a limit has no such file, or has "max" in it.
            if let Ok(text) = read_to_string(root.join(hierarchy).join(ancestor).join(limit_file))
                && let Ok(limit) = text.trim().parse::<u64>()
            {
                limits.push(limit);
            }
        }
    }
    limits.into_iter().min()
}

/// Returns the number that follows `label` at the start of a line of `table`, which is the text of a file in `/proc`.
fn number_after(label: &str, table: &str) -> Option<u64> {
    let rest = table.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Returns how many bytes Linux could hand out without swapping.
fn available_without_swapping() -> Option<u64> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    Some(KIB * number_after("MemAvailable:", &meminfo)?)
}

/// Returns how many more bytes the process may allocate under the resource limits that `ulimit -v` and `ulimit -d` set,
/// or `None` if neither is set. The arguments are the texts of `/proc/self/limits` and `/proc/self/status`.
fn left_under_rlimits(limits: &str, status: &str) -> Option<u64> {
    let mut remainders = Vec::new();
    for (limit_label, usage_label) in [("Max address space", "VmSize:"), ("Max data size", "VmData:")] {
        if let Some(limit) = number_after(limit_label, limits) {
            let used = KIB * number_after(usage_label, status).unwrap_or(0);
            remainders.push(limit.saturating_sub(used));
        }
    }
    remainders.into_iter().min()
}

/// Fails if `bytes` is more than the machine has available, or than the container or the process's resource limits
/// allow. `what` names the thing that needs the memory, and is the subject of the error's sentence.
pub(crate) fn check_free(what: impl Into<Diagnostic>, bytes: u64) -> Result<()> {
    let read_proc_self = |name: &str| read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let limits = [
        cgroup_limit(Path::new("/sys/fs/cgroup"), &read_proc_self("cgroup")),
        left_under_rlimits(&read_proc_self("limits"), &read_proc_self("status")),
        available_without_swapping().or_else(super::os::installed_memory),
    ];
    if let Some(available) = limits.into_iter().flatten().min()
        && bytes > available
    {
        return Err(Error::OutOfMemory {
            what: what.into(),
            needed: bytes,
            available,
        });
    }
    Ok(())
}

/// Asks Linux to back a large buffer with transparent huge pages, and does nothing on other systems. Call it before the
/// buffer is first filled, when a page fault for each small page would cost more than the filling itself.
#[allow(unsafe_code)]
pub(crate) fn prefer_huge_pages(_buffer: &mut [f32]) {
    #[cfg(target_os = "linux")]
    {
        /// `madvise` needs a range of whole pages, and 64 KiB is a multiple of every common page size.
        #[repr(align(65536))]
        struct AlignedBlock(#[allow(dead_code)] [u8; 65536]);
        // SAFETY: any bytes are a valid `AlignedBlock`, and this advice changes none of them.
        unsafe {
            let (_, blocks, _) = _buffer.align_to_mut::<AlignedBlock>();
            libc::madvise(blocks.as_mut_ptr().cast(), size_of_val(blocks), libc::MADV_HUGEPAGE);
        }
    }
}

#[cfg(test)]
#[test]
fn the_least_limit_of_the_own_cgroup_and_those_above_it_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, limit) in [
        ("user/memory.max", "500\n"),
        ("user/job/memory.max", "max\n"),
        ("user/tight/memory.max", "200\n"),
        ("memory/memory.limit_in_bytes", "900\n"),
    ] {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, limit).unwrap();
    }
    for (memberships, expected) in [
        ("0::/user/job\n", Some(500)),
        ("0::/user/tight\n", Some(200)),
        ("0::/\n", None),
        ("5:cpu:/user/tight\n4:memory:/docker/1\n", Some(900)),
    ] {
        assert_eq!(cgroup_limit(root.path(), memberships), expected);
    }
}

#[cfg(test)]
#[test]
fn the_tighter_of_the_two_resource_limits_counts_less_what_is_in_use() {
    let status = "VmSize:\t     100 kB\nVmData:\t      10 kB\n";
    let limits =
        |space: &str, data: &str| format!("Max data size  {data}  unlimited\nMax address space  {space}  unlimited");
    assert_eq!(left_under_rlimits(&limits("unlimited", "unlimited"), status), None);
    assert_eq!(
        left_under_rlimits(&limits("204800", "unlimited"), status),
        Some(102_400)
    );
    assert_eq!(left_under_rlimits(&limits("204800", "20480"), status), Some(10_240));
}
