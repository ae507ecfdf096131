//! Lowers the importance-weighted error of blocks that have already been quantized, by searching for better scales.
//!
//! The bytes then differ from llama-quantize's, so this is used only for a mix that is fitted to a target size, which
//! llama-quantize has no counterpart of. The search itself is `Grid::refine` in the kernels crate.
//!
//! A target size is a limit on the file, such as `--target-size` sets, for which a type is chosen for each tensor.

use ggmill_kernels::{Isa, Trials};

use crate::gguf::TensorType;

/// Requantizes `bytes` in place, so that each group of weights gets the scale that gives it the least weighted squared
/// error. No group gets worse, and a type that does not support the search is left as it is.
///
/// `values` holds whole rows, and on entry `bytes` holds the same rows quantized to `ty`. `importance` has one weight
/// for each column.
pub(crate) fn refine(ty: TensorType, values: &[f32], importance: &[f32], bytes: &mut [u8]) {
    let Some(grid) = ty.encoder().and_then(|encoder| encoder.grid) else {
        return;
    };
    let codec = ty.codec();
    let mut scratch = Trials::default();
    // Every row has the same column weights.
    let importance = importance.chunks_exact(ty.block_len()).cycle();
    let inputs = values.chunks_exact(ty.block_len()).zip(importance);
    for ((values, importance), block) in inputs.zip(bytes.chunks_exact_mut(ty.block_bytes())) {
        let mut codes = codec.unpack(block);
        grid.refine(Isa::best(), ty.layout(), values, importance, &mut codes, &mut scratch);
        codec.pack(&codes, block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the importance-weighted squared error of `bytes` as an encoding of `values`.
    fn weighted_error(ty: TensorType, values: &[f32], importance: &[f32], bytes: &[u8]) -> f32 {
        let mut decoded = vec![0.0; values.len()];
        ty.decode(bytes, &mut decoded);
        let mut error = 0.0;
        for ((value, decoded), weight) in values.iter().zip(decoded).zip(importance.iter().cycle()) {
            error += weight * (value - decoded).powi(2);
        }
        error
    }

    #[test]
    fn no_type_gets_worse_and_the_coarse_ones_get_better() {
        let mut random = fastrand::Rng::with_seed(0);
        // These are 8 rows of 512 weights. A sum of four uniform values is roughly normal.
        let values: Vec<f32> = (0..4096).map(|_| (0..4).map(|_| random.f32() - 0.5).sum()).collect();
        let importance: Vec<f32> = (0..512).map(|_| (5.0 * random.f32()).exp()).collect();
        for &ty in TensorType::KNOWN.iter() {
            if ty.encoder().is_none_or(|encoder| encoder.grid.is_none()) || ty.is_interleaved() {
                continue;
            }
            let mut bytes = vec![0; ty.bytes_for(values.len())];
            ty.encode(&values, Some(&importance), &mut bytes);
            let before = weighted_error(ty, &values, &importance, &bytes);
            refine(ty, &values, &importance, &mut bytes);
            let after = weighted_error(ty, &values, &importance, &bytes);

            let must_improve = [TensorType::Q3_K, TensorType::IQ4_XS].contains(&ty);
            let max_ratio = if must_improve { 0.95 } else { 1.0 };
            assert!(after <= max_ratio * before, "{ty}: {after} of {before}");
        }
    }
}
