//! Reads matrices in FP8.
//!
//! The format is E4M3 (Micikevicius et al., "FP8 Formats for Deep Learning", arXiv 2209.05433). A matrix is divided
//! into rectangular blocks, and a second tensor holds a scale for each. A weight is its FP8 value times the scale of
//! its block.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::{PackedMatrix, Tensors, packed_tensor, release_rows};
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// The size of the rectangle of weights that share one scale, as `[rows, columns]`.
pub(in crate::source::checkpoint) type BlockShape = [usize; 2];

/// Joins each FP8 tensor `NAME` in `tensors` to its scales, which are `NAME_scale_inv` or `NAME_scale`. Either kind
/// multiplies the weights.
pub(super) fn join(tensors: &mut Tensors, block_shape: Option<BlockShape>) -> Result<()> {
    let fp8_tensors: Vec<(String, Tensor)> = tensors
        .extract_if(.., |_, tensor| tensor.ty == TensorType::F8_E4M3)
        .collect();
    for (name, codes) in fp8_tensors {
        let scales = tensors
            .remove(&format!("{name}_scale_inv"))
            .or_else(|| tensors.remove(&format!("{name}_scale")));
        let scales = match scales {
            Some(scales) if scales.ty.is_float() => scales.values(0..scales.row_count()),
            _ => return Err(codes.error("it is FP8, but its scales are missing")),
        };
        let matrix = Fp8Matrix::new(codes.clone(), scales, block_shape).map_err(|problem| codes.error(problem))?;
        tensors.insert(name, packed_tensor(&codes, codes.shape.clone(), Arc::new(matrix)));
    }
    Ok(())
}

/// The value of each of the 256 bytes in E4M3.
///
/// A byte has a sign bit, four bits of exponent with a bias of 7, and three bits of mantissa. There is no infinity, and
/// all ones in both the exponent and the mantissa is NaN.
pub(super) static E4M3_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let exponent = (byte >> 3) & 0b1111;
        let mantissa = byte & 0b111;
        let magnitude = if exponent == 0b1111 && mantissa == 0b111 {
            f32::NAN
        } else if exponent == 0 {
            // A subnormal number is mantissa / 8 · 2^-6.
            mantissa as f32 / 512.0
        } else {
            // A normal number is (1 + mantissa / 8) · 2^(exponent - 7).
            (8.0 + mantissa as f32) * 2f32.powi(exponent as i32 - 10)
        };
        if byte < 0x80 { magnitude } else { -magnitude }
    })
});

struct Fp8Matrix {
    codes: Tensor,
    /// One scale for each block, in row-major order.
    scales: Vec<f32>,
    block_shape: BlockShape,
}

impl Fp8Matrix {
    /// Checks that `scales` cover `codes`. A single scale is for the whole matrix. Otherwise, if there is no
    /// `block_shape`, there is one scale for each row.
    fn new(codes: Tensor, scales: Vec<f32>, block_shape: Option<BlockShape>) -> Result<Self, String> {
        let (rows, row_len) = (codes.row_count(), codes.row_len());
        let block_shape = if scales.len() == 1 {
            [rows, row_len]
        } else {
            block_shape.unwrap_or([1, row_len])
        };
        let [block_rows, block_columns] = block_shape;
        if block_shape.contains(&0) || scales.len() != rows.div_ceil(block_rows) * row_len.div_ceil(block_columns) {
            return Err(format!(
                "{} scales do not cover {rows} × {row_len} weights in blocks of {block_shape:?}",
                scales.len()
            ));
        }
        Ok(Self {
            codes,
            scales,
            block_shape,
        })
    }
}

impl PackedMatrix for Fp8Matrix {
    fn lossy_scheme(&self) -> Option<&'static str> {
        None
    }

    fn exact_type(&self) -> TensorType {
        TensorType::F32
    }

    fn decode(&self, rows: Range<usize>, values: &mut [f32]) {
        let e4m3_values = &*E4M3_VALUES;
        let row_len = self.codes.row_len();
        let [block_rows, block_columns] = self.block_shape;
        for (row, row_values) in rows.zip(values.chunks_mut(row_len)) {
            let row_bytes = &self.codes.stored_bytes()[row * row_len..][..row_len];
            let row_scales = &self.scales[row / block_rows * row_len.div_ceil(block_columns)..];
            let blocks = row_bytes
                .chunks(block_columns)
                .zip(row_values.chunks_mut(block_columns));
            for ((block_bytes, block_values), scale) in blocks.zip(row_scales) {
                for (value, &byte) in block_values.iter_mut().zip(block_bytes) {
                    *value = e4m3_values[usize::from(byte)] * scale;
                }
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        release_rows(&self.codes, &rows, self.codes.row_count());
    }
}
