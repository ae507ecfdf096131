//! One tile of a forward pass, on one thread.
#![allow(unsafe_code)]

mod activations;
#[cfg(target_arch = "x86_64")]
mod blockwise;
mod elementwise;
mod float;
#[cfg(target_arch = "x86_64")]
mod fused;
mod pairs;
mod panel;
mod quantized;
#[cfg(target_arch = "aarch64")]
mod sve;

pub use activations::{ActivationFormat, QuantizedGroup};
pub use float::STRIP;
pub use panel::Panel;
pub use quantized::TOKEN_TILE;
pub(crate) use quantized::multiply_quantized;
