//! Signal handling for a program that wants it. The library installs no handler unless one of these is called.

use std::sync::OnceLock;

use crate::common::error::Error;
pub use crate::sys::Stop;
use crate::sys::{atomic, mapped, os};

/// Calls `handle`, on a thread of its own, for each request that the process end, such as Ctrl-C. Its second argument
/// ends the process as the request would have.
pub fn on_stop(handle: fn(Stop, &dyn Fn())) {
    os::on_stop(handle);
}

/// Removes the temporary files of all jobs in this process, and then calls `exit`, which should end the process.
pub fn abandon_outputs(exit: &dyn Fn()) {
    atomic::abandon_all(exit);
}

/// Turns the SIGBUS of a mapped file that another program has cut short into an error that names the file. The
/// temporary files of all jobs are removed first. `exit` must end the process, since the faulting thread cannot go on.
pub fn on_truncated_input(exit: fn(&Error) -> !) {
    static EXIT: OnceLock<fn(&Error) -> !> = OnceLock::new();
    EXIT.get_or_init(|| exit);
    os::on_lost_page(|address| {
        atomic::abandon_all(|| match (mapped::explain_sigbus(address), EXIT.get()) {
            (Some(error), Some(exit)) => exit(&error),
            _ => std::process::abort(),
        })
    });
}
