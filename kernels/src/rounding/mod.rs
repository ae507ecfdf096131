//! The searches that choose scales and levels when weights are quantized. The encoders in `formats/` call them through
//! the [`Rounder`] trait.
//!
//! All but the codebook search reproduce llama-quantize's results to the bit. A group is a sub-block: the 16 or 32
//! weights that share a scale. A level is the integer that a weight is rounded to.
//!
//! | Module | What it does |
//! |---|---|
//! | `direct` | Takes a block's scale from its extremes, with no search |
//! | `search`, `coordinate_descent` | Fit a group's scale and minimum by weighted least squares |
//! | `sub_scales` | Quantizes the scales and minimums of a K-quant's groups |
//! | `codebook` | Searches the codebooks of IQ2 and IQ3, by ggmill's own method |
//! | `rounder` | Defines the trait, and implements it in scalar code |
//! | `simd` | Implements the trait with one group in each SIMD lane |
//! | `iq4`, `numbers` | Hold IQ4's levels, and small numeric steps |

pub(crate) mod codebook;
pub(crate) mod codebook_grid;
mod coordinate_descent;
mod direct;
pub(crate) mod iq4;
pub(crate) mod numbers;
mod rounder;
mod search;
mod simd;
pub(crate) mod sub_scales;

pub(crate) use direct::Direct;
pub(crate) use rounder::{Rounder, ScalarRounder, round_groups};
pub(crate) use search::{Loss, Method};
pub(crate) use simd::SimdRounder;
