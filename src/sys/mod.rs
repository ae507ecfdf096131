//! The layer over the operating system: memory-mapped inputs, atomic outputs, free memory, CPUs and signals.
//!
//! The module `os` is `unix.rs` or `windows.rs`, depending on the target. Those two files must define the same items.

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

/// The kind of signal, or on Windows of console event, that asks the process to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The user pressed Ctrl-C.
    Interrupt,
    /// Another program asked the process to end, as with SIGTERM, or the terminal was closed.
    Terminate,
}
