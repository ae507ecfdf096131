//! The types that the search for a target size may give a tensor, and the type in which it measures the tensor's
//! sensitivity.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor. An
//! output tensor's `origin` is the tensor of the source model from which it is made.

use crate::arch::{Head, Hyperparameters};
use crate::gguf::TensorType as T;
use crate::quantize::mix;
use crate::write::{OutputTensor, compatibility};

/// Every type that the search considers. The smallest comes first, and among types of equal size, the fastest.
const TYPES: [T; 20] = [
    T::IQ2_XXS,
    T::IQ2_XS,
    T::IQ2_S,
    T::Q2_K,
    T::IQ3_XXS,
    T::Q3_K,
    T::IQ3_S,
    T::IQ4_XS,
    T::Q4_0,
    T::Q4_K,
    T::IQ4_NL,
    T::Q4_1,
    T::Q5_K,
    T::Q5_0,
    T::Q5_1,
    T::Q6_K,
    T::Q8_0,
    T::F16,
    T::BF16,
    T::F32,
];

/// A type that one tensor could have, with what it would cost in size and in quality.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub ty: T,
    /// The tensor's size in this type, including the padding to the file's alignment.
    pub bytes: u64,
    /// The estimated KL divergence that this tensor alone, in this type, would add to the model's.
    pub divergence: f64,
}

/// Lists the candidates for `tensor`, smallest first, with divergences of zero. They are the types whose blocks divide
/// its rows and, with `for_arclight`, that the ArcLight runtime accepts for it. The list is never empty.
pub(super) fn for_tensor(tensor: &OutputTensor, for_arclight: bool, alignment: u64) -> Vec<Candidate> {
    let row_len = tensor.origin.row_len();
    let mut candidates = Vec::new();
    for ty in TYPES {
        let suits_runtime = !for_arclight || compatibility::arclight_type(&tensor.name, ty, row_len) == ty;
        if ty.fits(row_len) && suits_runtime {
            candidates.push(Candidate {
                ty,
                bytes: (ty.bytes_for(tensor.origin.weight_count()) as u64).next_multiple_of(alignment),
                divergence: 0.0,
            });
        }
    }
    candidates
}

/// The type of a tensor that is left out of the search, or `None` for a tensor that takes part in it.
pub(super) fn unmeasured_type(tensor: &OutputTensor, hyperparameters: &Hyperparameters) -> Option<T> {
    // Experts that were released in MXFP4 are kept as they are.
    if tensor.origin.ty == T::MXFP4 && !tensor.origin.is_patched() {
        return Some(T::MXFP4);
    }
    // No logit depends on the head of a reranker or on a block for multi-token prediction, so they cannot be measured.
    if Head::has_tensor(&tensor.name) {
        return Some(T::F16);
    }
    if hyperparameters.is_mtp_tensor(&tensor.name) {
        return Some(mix::draft_type(tensor.origin.row_len()));
    }
    None
}

/// The type that `tensor` is rounded to while its sensitivity is measured.
///
/// It is coarse, so that its effect stands out from floating-point noise, and it is rounded like the types that it
/// stands for. It is not the type that the tensor already has, which would give no error to measure.
pub(super) fn probe_type(tensor: &OutputTensor) -> T {
    [T::Q3_K, T::Q4_0, T::Q4_1]
        .into_iter()
        .find(|&ty| ty.fits(tensor.origin.row_len()) && ty != tensor.origin.ty)
        .unwrap_or(T::BF16)
}
