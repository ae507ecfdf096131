//! One tile of a forward pass, on one thread.
#![allow(unsafe_code)]

mod activations;
mod elementwise;
mod float;
mod panel;
mod quantized;

pub use activations::{ActivationFormat, QuantizedGroup};
pub use float::STRIP;
pub use panel::Panel;
pub use quantized::TOKEN_TILE;
pub(crate) use quantized::multiply_quantized;
