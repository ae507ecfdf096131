//! What the CPU is, and how much of it this process may use.

/// One thread for each physical core that this process may use, within its affinity mask and its container's quota.
pub fn default_threads() -> usize {
    usable_cpus().min(super::os::performance_cores().unwrap_or_else(num_cpus::get_physical))
}

pub(crate) fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The most threads that are worth starting. More than the CPUs could only take turns, but a few spare ones cost nothing.
pub fn max_threads() -> usize {
    usable_cpus().max(8)
}

/// Such as "AMD EPYC 7B13". Empty where the system does not say.
pub(crate) fn name() -> String {
    let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = facts
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or("", |(_, name)| name.trim()).to_owned()
}
