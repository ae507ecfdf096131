//! ggmill's block formats, and the kernels that do one tile of work on one thread.
//!
//! This crate takes long to compile and changes seldom, so nothing generic leaves it. It is not a public interface.
//!
//! Scalar code defines what is correct. Encoding reproduces llama-quantize's bytes, so there each f32 operation is
//! rounded on its own, in the order written: do not regroup the arithmetic, and do not use `mul_add`.
#![allow(missing_docs)]

// Each group imports only from the groups below it.

mod formats;

mod codec;

mod tiles;

mod format;

mod grid;

mod rounding;

mod block;
mod floats;

mod isa;
mod view;

#[cfg(test)]
mod tests;

pub use block::{Codes, Layout};
pub use codec::{Codec, Encoder};
pub use floats::Float;
pub use formats::codec;
pub use grid::{Grid, Rounding, TRIALS, Trials};
pub use isa::Isa;
pub use tiles::{ActivationFormat, Panel, QuantizedGroup, STRIP, TOKEN_TILE};
pub use view::{View, ViewMut};
