//! Memory: refuses a job before it starts, rather than let the system kill it halfway.

use std::fs::read_to_string;
use std::path::Path;

use crate::common::diagnostic::Diagnostic;
use crate::common::error::{Error, Result};

/// The least limit of the process's own cgroup and those above it. `memberships` is as in `/proc/self/cgroup`.
fn cgroup_limit(root: &Path, memberships: &str) -> Option<u64> {
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (folder, name) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|controller| controller == "memory") => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        // In a container, the root may be the group itself, under whatever name.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let limit = |group: &Path| {
            read_to_string(root.join(folder).join(group).join(name))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        groups.filter_map(limit).min()
    });
    limits.min()
}

/// The number that follows `label` at the start of a line of `table`.
fn number_after(label: &str, table: &str) -> Option<u64> {
    let rest = table.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// What Linux could hand out without swapping.
fn available() -> Option<u64> {
    Some(1024 * number_after("MemAvailable:", &read_to_string("/proc/meminfo").ok()?)?)
}

/// What is left under the caps that `ulimit -v` and `ulimit -d` set. The texts are as in `/proc/self/limits` and
/// `/proc/self/status`.
fn left_under_rlimits(limits: &str, status: &str) -> Option<u64> {
    let left = |(limit, used): (&str, &str)| {
        let used = 1024 * number_after(used, status).unwrap_or(0);
        Some(number_after(limit, limits)?.saturating_sub(used))
    };
    let caps = [("Max address space", "VmSize:"), ("Max data size", "VmData:")];
    caps.into_iter().filter_map(left).min()
}

/// Refuses `bytes` if the machine, the container or the process's own limits do not leave them free. `what` is the
/// subject of the error's sentence.
pub(crate) fn check_free(what: impl Into<Diagnostic>, bytes: u64) -> Result<()> {
    let about_self = |name: &str| read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let limits = [
        cgroup_limit(Path::new("/sys/fs/cgroup"), &about_self("cgroup")),
        left_under_rlimits(&about_self("limits"), &about_self("status")),
        available().or_else(super::os::installed_memory),
    ];
    match limits.into_iter().flatten().min() {
        Some(available) if bytes > available => Err(Error::OutOfMemory {
            what: what.into(),
            needed: bytes,
            available,
        }),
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
