//! Memory: refuses a job before it starts, rather than let the system kill it halfway.

use std::fs::read_to_string;
use std::path::Path;

use crate::common::error::{Error, Result};
use crate::common::text;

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

/// What Linux could hand out without swapping.
fn available() -> Option<u64> {
    let facts = read_to_string("/proc/meminfo").ok()?;
    let kibibytes = facts
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}

/// Refuses `bytes` if the machine, or the container, does not have them free.
pub(crate) fn check_free(what: &str, bytes: u64) -> Result<()> {
    let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships);
    match limit
        .into_iter()
        .chain(available().or_else(super::os::installed_memory))
        .min()
    {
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
