//! Refuses a job before it starts, rather than let the system kill it halfway.

use crate::error::{Error, Result};
use crate::text;

/// Refuses `bytes` if the machine, or the container, does not have them free.
pub(crate) fn check_free(what: &str, bytes: u64) -> Result<()> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let free = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.available_memory());
    if free > 0 && bytes > free {
        let (needed, free) = (text::size(bytes), text::size(free));
        return Err(Error::Request(format!("{what} needs {needed} of memory, but {free} is available")));
    }
    Ok(())
}
