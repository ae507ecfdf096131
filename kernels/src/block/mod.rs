//! The parts that the block formats in `formats/` are built from.
//!
//! | Module | What it holds |
//! |---|---|
//! | `layout` | The sizes of a type's blocks, and where their scales are |
//! | `codes` | One block, unpacked into scales and integer levels |
//! | `bits` | Scalar code that reads and writes bit fields |
//! | `strip` | SIMD code that unpacks a block from each of several rows at once, for the matrix product |
//! | `codebook` | The tables that IQ1, IQ2 and IQ3 index |

pub(crate) mod bits;
pub(crate) mod codebook;
mod codes;
mod layout;
pub(crate) mod strip;

pub use codes::Codes;
pub(crate) use layout::Interleaving;
pub use layout::Layout;
