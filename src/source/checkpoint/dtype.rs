//! Placeholder tensor types for the PyTorch dtypes that ggmill does not read as GGUF types.
//!
//! The readers of safetensors and PyTorch files give them to tensors, with ids that no GGUF type has. They never reach
//! a [`Source`](crate::source::Source): such a tensor is converted, left out or refused first.

use std::path::Path;
use std::sync::Arc;

use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::sys::bytes::Bytes;

/// Stands for any dtype that no text model's weights have, such as `bool`. It is an error only if the tensor is used.
pub(super) const UNSUPPORTED: TensorType = TensorType::from_id(u32::MAX);

/// Stands for `float64`, which [`new_tensor`] converts to F32 in memory. Only small, hand-made checkpoints have it.
pub(super) const F64: TensorType = TensorType::from_id(u32::MAX - 1);

/// Stands for `uint8`, which is of use only for the codes and scales of quantized matrices.
pub(super) const U8: TensorType = TensorType::from_id(u32::MAX - 16);

/// Wraps the bytes of a checkpoint's tensor, whose dimensions `torch_shape` gives in PyTorch's order. An [`F64`] tensor
/// is copied into F32.
pub(super) fn new_tensor(name: &str, torch_shape: &[usize], ty: TensorType, bytes: Bytes, file: &Arc<Path>) -> Tensor {
    let shape: Vec<usize> = torch_shape.iter().rev().copied().collect();
    if ty != F64 {
        return Tensor::new(name, &shape, ty, bytes, file.clone());
    }
    let (elements, _) = bytes.as_chunks();
    let values: Vec<f32> = elements
        .iter()
        .map(|&element| f64::from_le_bytes(element) as f32)
        .collect();
    bytes.release();
    Tensor::from_values(name, &shape, &values, file.clone())
}
