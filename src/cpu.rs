//! The processor that jobs run on: its threads, its instruction set and its NUMA nodes.
//!
//! A job uses as many threads as the rayon pool that it is called in, so two jobs in two pools can have different numbers.

pub use crate::ops::numa::{Node, Nodes};
pub use crate::sys::cpu::{default_threads, max_threads};

/// The instruction set of the kernels in use, such as `avx2`: the best that the CPU has, or the one that the environment
/// variable `GGMILL_ISA` names if the CPU has that.
pub fn instruction_set() -> &'static str {
    ggmill_kernels::Isa::best().name()
}
