//! The operations of a forward pass, with their tiling and threads. They know no model.
//!
//! Work is always cut the same way, whatever the number of threads, so results never depend on it.

mod attention;
mod cache;
mod convolution;
mod delta;
mod matmul;
pub(crate) mod numa;
mod packed;
mod pool;
mod rope;
mod rows;
mod softmax;
#[cfg(test)]
mod tests;

pub(crate) use attention::{Queries, Scoring, attend};
pub(crate) use cache::{CacheShape, LayerCache};
pub(crate) use convolution::{Continuation, convolve};
#[cfg(feature = "server")]
pub(crate) use delta::CHUNK as DELTA_CHUNK;
pub(crate) use delta::{DeltaInputs, delta_memory_len, delta_rule};
pub(crate) use matmul::{Gate, Linear, Product, multiply};
pub(crate) use packed::Packed;
pub(crate) use pool::Pool;
pub(crate) use rope::Angles;
pub(crate) use rows::Rows;
pub(crate) use softmax::Softmax;

pub(crate) fn sigmoid(z: f32) -> f32 {
    1.0 / (1.0 + (-z).exp())
}
