//! The ways in which llama-quantize rounds a group of weights, in scalar code and with a group in each lane; and
//! ggmill's own search of codebooks.

pub(crate) mod codebook;
mod direct;
pub(crate) mod iq4;
mod lanes;
pub(crate) mod multiples;
pub(crate) mod numbers;
mod polish;
mod rounder;
mod search;

pub(crate) use direct::Direct;
pub(crate) use lanes::Lanes;
pub(crate) use rounder::{Rounder, Scalar, round_groups};
pub(crate) use search::{Loss, Method};
