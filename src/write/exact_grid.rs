//! Preserves weights that the output type can represent exactly, as it can after quantization-aware training (QAT).
//!
//! A block's *grid* is the set of values that it can hold, which are its scale times each integer level. The standard
//! encoder derives the scale from the block's largest weight. That need not be the scale that the model was trained
//! with, and the encoder then changes weights that it could have kept. Calibration calls [`OutputTensor::on_grid`] to
//! detect such tensors, and the writer calls [`restore_exact_blocks`] to encode them without loss.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use ggmill_kernels::Isa;

use super::OutputTensor;
use crate::gguf::TensorType;

/// The most rows of a tensor that [`OutputTensor::on_grid`] examines.
const SAMPLED_ROWS: usize = 16;
/// The most weights that it examines at the start of each of those rows.
const SAMPLED_COLUMNS: usize = 256;
/// A tensor may have one inexact block for this many exact ones, and one more, and still count as lying on a grid.
const EXACT_BLOCKS_PER_OUTLIER: usize = 16;

/// Whether a tensor's weights already lie on a quantization grid of its output type.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnGrid {
    /// They do not, which is the usual case.
    No,
    /// They do, and the standard encoder preserves them.
    PreservedByEncoder,
    /// They do, but the standard encoder picks other scales and so changes them.
    MissedByEncoder,
}

/// Counts the blocks that [`restore_exact_blocks`] has seen, apart from those that are all zero.
#[derive(Default)]
pub(super) struct BlockCounts {
    /// The number of blocks that have no exact encoding.
    off_grid: usize,
    /// The number of blocks that the standard encoder had already encoded exactly.
    already_exact: usize,
    /// The number of blocks that were replaced by their exact encoding.
    restored: usize,
}

/// Replaces each block of `bytes` by its exact encoding, if it has one and that lowers its error. On entry, `bytes`
/// must hold `values` as the standard encoder of `ty` quantized them.
pub(super) fn restore_exact_blocks(ty: TensorType, values: &[f32], bytes: &mut [u8], counts: &mut BlockCounts) {
    let Some(grid) = ty.encoder().and_then(|encoder| encoder.grid) else {
        return;
    };
    let mut decoded = vec![0.0; ty.block_len()];
    let mut exact_block = vec![0; ty.block_bytes()];
    let blocks = bytes.chunks_exact_mut(ty.block_bytes());
    for (weights, block) in values.chunks_exact(ty.block_len()).zip(blocks) {
        if Isa::best().largest_magnitude(weights) == 0.0 {
            continue;
        }
        let Some(codes) = grid.find_exact(weights) else {
            counts.off_grid += 1;
            continue;
        };
        ty.codec().pack(&codes, &mut exact_block);

        // Even the exact block can have a small error, since the weights were rounded to 16 bits when they were saved.
        let standard_error = squared_error(ty, weights, block, &mut decoded);
        let exact_error = squared_error(ty, weights, &exact_block, &mut decoded);
        if standard_error <= exact_error {
            counts.already_exact += 1;
        } else {
            block.copy_from_slice(&exact_block);
            counts.restored += 1;
        }
    }
}

/// Returns the sum of squared differences between `weights` and the dequantized `block`. `decoded` is scratch space.
fn squared_error(ty: TensorType, weights: &[f32], block: &[u8], decoded: &mut [f32]) -> f32 {
    ty.decode(block, decoded);
    weights.iter().zip(&*decoded).map(|(x, y)| (x - y).powi(2)).sum()
}

impl OutputTensor {
    /// Tests a sample of evenly spaced rows to tell whether the tensor lies on a grid of its output type. This is cheap
    /// for ordinary weights, which the first row already rules out.
    pub fn on_grid(&self) -> OnGrid {
        let origin = &self.origin;
        let ty = self.ty.plain();
        if !self.is_reencoded() || !ty.is_quantized() || !origin.ty.is_readable() || origin.weight_count() == 0 {
            return OnGrid::No;
        }
        let Some(encoder) = ty.encoder() else {
            return OnGrid::No;
        };

        let mut counts = BlockCounts::default();
        let row_step = origin.row_count().div_ceil(SAMPLED_ROWS);
        for row in (0..origin.row_count()).step_by(row_step) {
            let mut values = origin.values(row..row + 1);
            origin.release(row..row + 1);
            values.truncate(SAMPLED_COLUMNS);
            if !values.iter().all(|x| x.abs() < encoder.limit) {
                return OnGrid::No;
            }
            let mut bytes = vec![0; ty.bytes_for(values.len())];
            // `None` means that there is no importance matrix.
            ty.encode(&values, None, &mut bytes);
            restore_exact_blocks(ty, &values, &mut bytes, &mut counts);
            let exact_blocks = counts.already_exact + counts.restored;
            if counts.off_grid > 1 + exact_blocks / EXACT_BLOCKS_PER_OUTLIER {
                return OnGrid::No;
            }
        }

        if counts.restored > 0 {
            OnGrid::MissedByEncoder
        } else if counts.already_exact > 0 {
            OnGrid::PreservedByEncoder
        } else {
            OnGrid::No
        }
    }
}
