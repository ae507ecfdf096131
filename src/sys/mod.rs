//! All that differs between operating systems.

pub(crate) mod affinity;
pub(crate) mod atomic;
pub(crate) mod bytes;
pub(crate) mod cpu;
pub(crate) mod memory;
