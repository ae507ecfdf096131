//! Reads matrices in NVFP4, as NVIDIA's ModelOpt and compressed-tensors save them.
//!
//! A weight is a 4-bit float (E2M1), times an FP8 scale for its group of 16, times one global scale. GGUF's type of the
//! same name holds the first two. llama.cpp takes the third from a tensor of its own, and only in some families.

use std::ops::Range;
use std::sync::Arc;

use super::fp8::E4M3_VALUES;
use super::{
    Module, PackedMatrix, Tensors, append_fp4_codes, check_matrix, floats, fp4_code, matrix_shape, packed_tensor,
    release_rows,
};
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::checkpoint::dtype;

/// The number of weights that share an FP8 scale.
const GROUP_LEN: usize = 16;
/// The bytes that the codes of one group take.
const GROUP_BYTES: usize = GROUP_LEN / 2;
/// The number of groups in a block of GGUF's type.
const GROUPS_PER_BLOCK: usize = 4;
/// The value of each code.
const E2M1_VALUES: [f32; 16] = [
    0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
];
/// The scale bytes from this one up are NaN or negative, which GGUF's type cannot hold.
const FIRST_UNUSUAL_SCALE: u8 = 0x7f;

/// Joins ModelOpt's `weight`, `weight_scale` and `weight_scale_2` in each layer that has them.
pub(super) fn join_modelopt(tensors: &mut Tensors) -> Result<()> {
    Module::join_each(tensors, "weight_scale_2", |module| {
        let global_scale = floats(&module.required("weight_scale_2")?, 1)?[0];
        join(
            module.required("weight")?,
            module.required("weight_scale")?,
            global_scale,
        )
    })
}

/// Builds a tensor from `codes`, which are `[outputs, inputs / 2]`, and `scales`, which are `[outputs, inputs / 16]`.
pub(super) fn join(codes: Tensor, scales: Tensor, global_scale: f32) -> Result<Tensor> {
    let [rows, groups] = matrix_shape(&scales, &[TensorType::F8_E4M3])?;
    check_matrix(&codes, &[dtype::U8], [rows, groups * GROUP_BYTES])?;
    let matrix = Nvfp4Matrix {
        codes: codes.clone(),
        scales,
        global_scale: Some(global_scale),
    };
    Ok(packed_tensor(&codes, vec![groups * GROUP_LEN, rows], Arc::new(matrix)))
}

#[derive(Clone)]
struct Nvfp4Matrix {
    /// Each byte holds two neighbouring weights, with the first in its low half.
    codes: Tensor,
    scales: Tensor,
    /// It is `None` once it has been split off.
    global_scale: Option<f32>,
}

impl Nvfp4Matrix {
    /// Returns the codes and the scale of each group in `rows`.
    fn groups(&self, rows: Range<usize>) -> (&[[u8; GROUP_BYTES]], &[u8]) {
        let groups = rows.start * self.scales.row_len()..rows.end * self.scales.row_len();
        let (codes, _) = self.codes.stored_bytes().as_chunks();
        (&codes[groups.clone()], &self.scales.stored_bytes()[groups])
    }
}

impl PackedMatrix for Nvfp4Matrix {
    fn lossy_scheme(&self) -> Option<&'static str> {
        Some("NVFP4")
    }

    fn exact_type(&self) -> TensorType {
        match self.global_scale {
            Some(_) => TensorType::F32,
            None => TensorType::NVFP4,
        }
    }

    fn decode(&self, rows: Range<usize>, values: &mut [f32]) {
        let (codes, scales) = self.groups(rows);
        let e4m3_values = &*E4M3_VALUES;
        for ((group, &scale), group_values) in codes.iter().zip(scales).zip(values.chunks_exact_mut(GROUP_LEN)) {
            let scale = e4m3_values[usize::from(scale)] * self.global_scale.unwrap_or(1.0);
            for (index, value) in group_values.iter_mut().enumerate() {
                *value = E2M1_VALUES[usize::from(fp4_code(group, index))] * scale;
            }
        }
    }

    /// A GGUF block is the scales of four groups, and then their codes.
    fn append_blocks(&self, rows: Range<usize>, blocks: &mut Vec<u8>) {
        let (codes, scales) = self.groups(rows);
        for (block_codes, block_scales) in codes.chunks(GROUPS_PER_BLOCK).zip(scales.chunks(GROUPS_PER_BLOCK)) {
            blocks.extend_from_slice(block_scales);
            for group in block_codes {
                append_fp4_codes(group, blocks);
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        release_rows(&self.codes, &rows, self.scales.row_count());
        release_rows(&self.scales, &rows, self.scales.row_count());
    }

    fn without_global_scale(&self) -> Option<(Arc<dyn PackedMatrix>, f32)> {
        let scales = self.scales.stored_bytes();
        let has_unusual_scale = scales.iter().any(|&scale| scale >= FIRST_UNUSUAL_SCALE);
        scales.release();
        if has_unusual_scale || !self.scales.row_len().is_multiple_of(GROUPS_PER_BLOCK) {
            return None;
        }
        let unscaled = Self {
            global_scale: None,
            ..self.clone()
        };
        Some((Arc::new(unscaled), self.global_scale?))
    }
}
