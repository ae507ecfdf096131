//! Detects a command whose input and output were swapped, as in `quantize small.gguf original.gguf`.
//!
//! Such a command would replace a full-precision model by a copy of its own quantization, and the original could not be
//! recovered. The overwrite check calls this for an existing output file, and no consent overrides the result.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::path::Path;

use ggmill_kernels::Isa;

use super::plan::Plan;
use crate::common::error::{Error, Result};
use crate::source::{Source, Tensor, shards};

/// The most matrices of which one row is compared. With this many, unrelated models cannot seem alike by chance.
const SAMPLED_MATRICES: usize = 16;
/// Two models count as the same above this mean cosine similarity. Even the coarsest quantization stays far above it.
const MIN_COSINE_SIMILARITY: f32 = 0.3;

/// Fails if the file at `output` is the floating-point model that the quantized input of `plan` was made from.
pub(super) fn check(plan: &Plan, output: &Path) -> Result<()> {
    let has_quantized_input = plan.tensors.iter().any(|tensor| tensor.origin.ty.is_quantized());
    if has_quantized_input
        && let Ok(existing) = shards::open(output)
        && is_original_of_input(&existing, plan)
    {
        let problem = "it holds the unquantized form of the model that is being read, which cannot be made again from \
            that; are the arguments swapped? If it is to go, remove it first";
        return Err(Error::file(output, problem));
    }
    Ok(())
}

/// Returns whether `existing` holds the same model as the input of `plan`, but in floating point, and with precision
/// that the quantized input has lost.
fn is_original_of_input(existing: &Source, plan: &Plan) -> bool {
    // Pair each quantized input tensor with the existing tensor of the same name and shape.
    let mut pair_count = 0;
    let mut float_pairs = Vec::new();
    for tensor in &plan.tensors {
        let quantized = &tensor.origin;
        if quantized.ty.is_quantized()
            && let Some(counterpart) = existing.tensor(&quantized.name)
            && counterpart.trimmed_shape() == quantized.trimmed_shape()
            && counterpart.weight_count() > 0
        {
            pair_count += 1;
            if counterpart.ty.is_float() {
                float_pairs.push((quantized, counterpart));
            }
        }
    }
    // A quantized file may keep some matrices in floating point, but not most of them.
    if 2 * float_pairs.len() <= pair_count {
        return false;
    }

    let mut similarities = Vec::new();
    let mut has_more_precision = false;
    let step = float_pairs.len().div_ceil(SAMPLED_MATRICES);
    for (quantized, counterpart) in float_pairs.iter().step_by(step) {
        // If the weights cannot be compared, the safe answer is the one that protects the existing file.
        if !quantized.ty.is_readable() {
            return true;
        }
        let dequantized = first_row(quantized);
        similarities.push(cosine_similarity(&dequantized, &first_row(counterpart)));

        // A floating-point file that was itself dequantized from the input has nothing to lose.
        let mut reencoded = vec![0; counterpart.ty.bytes_for(dequantized.len())];
        // `None` means that there is no importance matrix.
        counterpart.ty.encode(&dequantized, None, &mut reencoded);
        has_more_precision |= reencoded != *counterpart.encoded_rows(0..1);
    }
    has_more_precision && similarities.iter().sum::<f32>() > MIN_COSINE_SIMILARITY * similarities.len() as f32
}

/// Decodes the first row of a tensor, and releases the mapped pages behind it.
fn first_row(tensor: &Tensor) -> Vec<f32> {
    let row = tensor.values(0..1);
    tensor.release(0..1);
    row
}

/// Returns the cosine of the angle between two vectors, or 0 if either is all zero.
fn cosine_similarity(a: &[f32], b: &[f32]) -> f32 {
    let isa = Isa::best();
    isa.dot(a, b) / (isa.dot(a, a) * isa.dot(b, b)).sqrt().max(f32::MIN_POSITIVE)
}
