//! Reads stacks of experts in MXFP4, as gpt-oss has them.
//!
//! MXFP4 is a 4-bit float format in which each block of 32 weights shares a one-byte scale. A checkpoint keeps the
//! codes in `NAME_blocks` and the scales in `NAME_scales`, both as `uint8`. GGUF has the same numbers in one tensor, so
//! the conversion loses nothing.

use std::ops::Range;
use std::sync::Arc;

use super::{PackedMatrix, Tensors, append_fp4_codes, packed_tensor, release_rows};
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::checkpoint::dtype;

/// The number of weights that share one scale.
const BLOCK_LEN: usize = 32;
/// The bytes that the 4-bit codes of one block take.
const CODE_BYTES: usize = BLOCK_LEN / 2;

/// Replaces each pair `NAME_blocks` and `NAME_scales` in `tensors` by one MXFP4 tensor called `NAME`.
pub(super) fn join(tensors: &mut Tensors) -> Result<()> {
    let code_tensors: Vec<(String, Tensor)> = tensors
        .extract_if(.., |name, tensor| name.ends_with("_blocks") && tensor.ty == dtype::U8)
        .collect();
    for (codes_name, codes) in code_tensors {
        let name = codes_name.trim_end_matches("_blocks");
        let scales = match tensors.remove(&format!("{name}_scales")) {
            Some(scales) if scales.ty == dtype::U8 => scales,
            _ => return Err(codes.error("it is MXFP4, but its scales are missing")),
        };
        let shape = match codes.shape[..] {
            [CODE_BYTES, blocks_per_row, rows, experts] if scales.shape == [blocks_per_row, rows, experts] => {
                vec![blocks_per_row * BLOCK_LEN, rows, experts]
            }
            _ => return Err(codes.error(format!("its shape does not fit that of its scales, {:?}", scales.shape))),
        };
        let matrix = Mxfp4Matrix {
            codes: codes.clone(),
            scales,
        };
        let joined = Tensor {
            name: name.into(),
            ..packed_tensor(&codes, shape, Arc::new(matrix))
        };
        if let Some(duplicate) = tensors.insert(name.into(), joined) {
            return Err(duplicate.error("the checkpoint has it in MXFP4 too"));
        }
    }
    Ok(())
}

struct Mxfp4Matrix {
    /// Each byte holds two neighbouring weights, with the first in its low half.
    codes: Tensor,
    /// One byte for each block, with a row for each row of weights.
    scales: Tensor,
}

impl PackedMatrix for Mxfp4Matrix {
    fn lossy_scheme(&self) -> Option<&'static str> {
        Some("MXFP4")
    }

    fn exact_type(&self) -> TensorType {
        TensorType::MXFP4
    }

    fn decode(&self, rows: Range<usize>, values: &mut [f32]) {
        let mut blocks = Vec::new();
        self.append_blocks(rows, &mut blocks);
        TensorType::MXFP4.decode(&blocks, values);
    }

    /// A GGUF block is the scale and then the codes.
    fn append_blocks(&self, rows: Range<usize>, blocks: &mut Vec<u8>) {
        let blocks_per_row = self.scales.row_len();
        let (code_blocks, _) = self.codes.stored_bytes().as_chunks::<CODE_BYTES>();
        let scales: &[u8] = self.scales.stored_bytes();
        for block in rows.start * blocks_per_row..rows.end * blocks_per_row {
            blocks.push(scales[block]);
            append_fp4_codes(&code_blocks[block], blocks);
        }
    }

    fn release(&self, rows: Range<usize>) {
        release_rows(&self.codes, &rows, self.scales.row_count());
        release_rows(&self.scales, &rows, self.scales.row_count());
    }
}
