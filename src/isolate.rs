//! Runs a job in a child process. No limit within a process can stop a stack overflow, or one huge allocation.

use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// What a job may use, beyond what the process has already.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub cpu_seconds: u64,
    pub bytes: u64,
}

fn own_address_space() -> Option<u64> {
    let (mut system, own) = (System::new(), sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.virtual_memory())
}

/// Applies to the calling process, for good.
fn restrict(limits: Limits, address_space: Option<u64>) {
    for (resource, limit) in [
        (Resource::Core, Some(0)),
        (Resource::Cpu, Some(limits.cpu_seconds)),
        (Resource::As, address_space.map(|used| used + limits.bytes)),
    ] {
        let _lower_already = setrlimit(resource, Rlimit { current: limit, maximum: limit });
    }
    // The parent explains a death, so the runtime's last words are not wanted.
    let _only_tidiness = std::fs::File::create("/dev/null").map(rustix::stdio::dup2_stderr);
}

/// The result of `job`, or `None` if it passed a limit or crashed. The child has no thread but this one, so `job` must
/// only compute and allocate: a lock that another thread held would never come free.
#[allow(unsafe_code)]
pub(crate) fn run<T: Serialize + DeserializeOwned>(limits: Limits, job: impl FnOnce() -> T) -> io::Result<Option<T>> {
    let ((mut reader, writer), address_space) = (io::pipe()?, own_address_space());
    // SAFETY: the child makes system calls, computes on its own copy of memory, and allocates, which the C library
    // keeps usable across a fork. It never returns into the caller.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // If the parent dies, writing must fail rather than wait for this end to be read.
        drop(reader);
        restrict(limits, address_space);
        let _shows_as_no_answer =
            catch_unwind(AssertUnwindSafe(|| serde_json::to_writer(io::BufWriter::new(writer), &job())));
        // SAFETY: it ends the child at once, so none of the parent's destructors or exit handlers run twice.
        unsafe { libc::_exit(0) }
    }
    let child = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?;
    drop(writer);
    let mut answer = Vec::new();
    let read = reader.read_to_end(&mut answer);
    let _reaped_elsewhere = waitpid(Some(child), WaitOptions::empty());
    read.map(|_| serde_json::from_slice(&answer).ok())
}
