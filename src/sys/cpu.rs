//! Finds out how many CPUs this process may use, which sets the number of threads, and the CPU's model name.

/// The number of threads that may be asked for on any machine, so that a command such as `-t 8` runs as it was written
/// on a smaller one. The exact value is not critical.
const THREADS_ALWAYS_ALLOWED: usize = 8;

/// Returns the default number of compute threads: one for each physical core, but no more than the process's affinity
/// mask and its container's CPU quota allow. On Apple silicon, only the performance cores count.
pub fn default_threads() -> usize {
    let cores = super::os::performance_cores().unwrap_or_else(num_cpus::get_physical);
    usable_cpus().min(cores)
}

/// Returns the number of logical CPUs that the process's affinity mask and its container's CPU quota allow.
pub(crate) fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Returns the most threads that are worth starting, which is the number of usable CPUs but at least eight. Threads
/// beyond the CPUs can only take turns, but a few spare ones cost nothing.
pub fn max_threads() -> usize {
    usable_cpus().max(THREADS_ALWAYS_ALLOWED)
}

/// Returns the CPU's model name, such as "AMD EPYC 7B13". It is empty where `/proc/cpuinfo` does not give one.
pub(crate) fn name() -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    for line in cpuinfo.lines() {
        if line.starts_with("model name")
            && let Some((_, name)) = line.split_once(':')
        {
            return name.trim().to_owned();
        }
    }
    String::new()
}
