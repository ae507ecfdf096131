//! All that differs between operating systems. `unix` and `windows` have the same functions.

pub(crate) mod affinity;
pub(crate) mod atomic;
pub(crate) mod bytes;
pub(crate) mod cpu;
pub(crate) mod mapped;
pub(crate) mod memory;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
pub(crate) mod os;
pub(crate) mod rename_log;
pub(crate) mod sync;
#[cfg(feature = "server")]
pub(crate) mod threads;

/// A request from outside that the program end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The user pressed Ctrl-C.
    Interrupt,
    /// Another program asked, as with SIGTERM, or the terminal was closed.
    Terminate,
}
