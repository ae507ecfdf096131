//! Recognises swapped arguments, as in `quantize small.gguf original.gguf`, which would cost the original.

use std::path::Path;

use ggmill_kernels::Isa;

use super::plan::Plan;
use crate::common::error::{Error, Result};
use crate::source::{Source, Tensor, shards};

/// With a row from this many matrices, unrelated models cannot seem alike by chance.
const SAMPLED_MATRICES: usize = 16;
/// The cosine between a model's weights and even their coarsest rounding is far above this.
const MIN_COSINE: f32 = 0.3;

/// Refuses to write `plan` over the model in floats that its own, quantized tensors were rounded from.
pub(super) fn check(plan: &Plan, output: &Path) -> Result<()> {
    let reads_quantized = plan.tensors.iter().any(|tensor| tensor.origin.ty.is_quantized());
    if reads_quantized && shards::open(output).is_ok_and(|older| was_rounded_from(plan, &older)) {
        let problem = "it holds the unquantized form of the model that is being read, which cannot be made again from \
            that; are the arguments swapped? If it is to go, remove it first";
        return Err(Error::file(output, problem));
    }
    Ok(())
}

fn first_row(tensor: &Tensor) -> Vec<f32> {
    let row = tensor.values(0..1);
    tensor.release(0..1);
    row
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let isa = Isa::best();
    isa.dot(a, b) / (isa.dot(a, a) * isa.dot(b, b)).sqrt().max(f32::MIN_POSITIVE)
}

/// Whether `older` has the same model in floats, with detail that the plan's quantized tensors have lost.
fn was_rounded_from(plan: &Plan, older: &Source) -> bool {
    let mut shared = 0;
    let mut in_floats = Vec::new();
    for quantized in plan.tensors.iter().map(|tensor| &tensor.origin) {
        if quantized.ty.is_quantized()
            && let Some(twin) = older.tensor(&quantized.name)
            && twin.trimmed_shape() == quantized.trimmed_shape()
            && twin.weight_count() > 0
        {
            shared += 1;
            if twin.ty.is_float() {
                in_floats.push((quantized, twin));
            }
        }
    }
    // A quantized file may keep some matrices in floats, but not most.
    if 2 * in_floats.len() <= shared {
        return false;
    }

    let mut cosines = Vec::new();
    let mut has_more_detail = false;
    for (quantized, twin) in in_floats.iter().step_by(in_floats.len().div_ceil(SAMPLED_MATRICES)) {
        if !quantized.ty.is_readable() {
            return true;
        }
        let rounded = first_row(quantized);
        cosines.push(cosine(&rounded, &first_row(twin)));
        // A copy in floats that was itself made from the quantized file has nothing to lose.
        let mut widened = vec![0; twin.ty.bytes_for(rounded.len())];
        twin.ty.encode(&rounded, None, &mut widened);
        has_more_detail |= widened != *twin.encoded_rows(0..1);
    }
    has_more_detail && cosines.iter().sum::<f32>() > MIN_COSINE * cosines.len() as f32
}
