//! Reads checkpoints whose weights are FP8, and refuses those that are quantized in a way that ggmill cannot decode.
//!
//! The format is E4M3 (Micikevicius et al., "FP8 Formats for Deep Learning", arXiv 2209.05433). A matrix is divided
//! into rectangular blocks, and a second tensor holds a scale for each. A weight is its FP8 value times the scale of
//! its block. Such a matrix appears as F32 to the rest of ggmill, and is dequantized when its rows are read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use crate::arch::Config;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::segment::Encoding;

/// The size of the rectangle of weights that share one scale, as `[rows, columns]`.
pub(super) type BlockShape = [usize; 2];

/// Reads the block shape from the `quantization_config` in config.json. It returns `None` if the config gives none,
/// and fails if the checkpoint is quantized to anything other than FP8 or MXFP4.
pub(super) fn read_block_shape(config: &Config) -> Result<Option<BlockShape>, String> {
    let unsupported = |method: &str| {
        format!(
            "the checkpoint is already quantized with {method}, which ggmill cannot decode; use the original, or an FP8 copy"
        )
    };
    if config.child("quantization")?.optional::<u32>("bits")?.is_some() {
        return Err(unsupported("MLX"));
    }
    let Some(quantization) = config.optional::<Config>("quantization_config")? else {
        return Ok(None);
    };
    match quantization.optional::<String>("quant_method")?.as_deref() {
        Some("fp8" | "fbgemm_fp8") => quantization.optional("weight_block_size"),
        Some("mxfp4") => Ok(None),
        Some("compressed-tensors") => compressed_tensors_block_shape(&quantization)
            .map_err(|variant| unsupported(&format!("compressed-tensors ({variant})"))),
        Some(method) => Err(unsupported(method)),
        None => Err(unsupported("an unnamed method")),
    }
}

/// Reads the block shape of a checkpoint from the compressed-tensors library. That label covers many ways to store
/// weights, of which only FP8 is supported. For any other, the error is a phrase that says which it is, such as "int4".
fn compressed_tensors_block_shape(quantization: &Config) -> Result<Option<BlockShape>, String> {
    if quantization.child("transform_config")?.entries().next().is_some() {
        return Err("with a transform_config".into());
    }
    let groups: BTreeMap<String, Config> = quantization.optional("config_groups")?.unwrap_or_default();
    let mut block_shapes = BTreeSet::new();
    for group in groups.values() {
        let weights = group.child("weights")?;
        let number_type = weights.optional("type")?.unwrap_or_else(|| "float".to_owned());
        let bits = weights.optional("num_bits")?.unwrap_or(8u32);
        if number_type != "float" || bits != 8 {
            return Err(format!("{number_type}{bits}"));
        }
        let group_size: Option<i64> = weights.optional("group_size")?;
        if let Some(block_shape) = weights.optional("block_structure")? {
            block_shapes.insert(block_shape);
        } else if let Some(columns @ 1..) = group_size {
            block_shapes.insert([1, columns as usize]);
        }
    }
    if block_shapes.len() > 1 {
        return Err("with blocks of several sizes".into());
    }
    Ok(block_shapes.pop_first())
}

/// Joins each FP8 tensor `NAME` in `tensors` to its scales, which are `NAME_scale_inv` or `NAME_scale`. Either kind
/// multiplies the weights. The tensor of scales is removed, and the type of the weights becomes F32.
pub(super) fn attach_scales(tensors: &mut BTreeMap<String, Tensor>, block_shape: Option<BlockShape>) -> Result<()> {
    let fp8_names: Vec<String> = tensors
        .values()
        .filter(|tensor| tensor.ty == TensorType::F8_E4M3)
        .map(|tensor| tensor.name.clone())
        .collect();
    for name in fp8_names {
        let scales = tensors
            .remove(&format!("{name}_scale_inv"))
            .or_else(|| tensors.remove(&format!("{name}_scale")));
        let Some(tensor) = tensors.get_mut(&name) else {
            continue;
        };
        let scales = match scales {
            Some(scales) if scales.ty.is_float() => scales.values(0..scales.row_count()),
            _ => return Err(tensor.error("it is FP8, but its scales are missing")),
        };
        let scales = Fp8Scales::new(scales, block_shape, tensor.row_count(), tensor.row_len())
            .map_err(|problem| tensor.error(problem))?;
        tensor.segments[0].encoding = Encoding::Fp8(scales);
        tensor.ty = TensorType::F32;
    }
    Ok(())
}

/// The value of each of the 256 bytes in E4M3.
///
/// A byte has a sign bit, four bits of exponent with a bias of 7, and three bits of mantissa. There is no infinity, and
/// all ones in both the exponent and the mantissa is NaN.
static E4M3_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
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

/// The scales of an FP8 matrix, as they apply to a view of some of its rows.
#[derive(Clone)]
pub(in crate::source) struct Fp8Scales {
    /// One scale for each block of the whole matrix, in row-major order.
    scales: Arc<[f32]>,
    block_shape: BlockShape,
    /// The number of columns in the matrix.
    row_len: usize,
    /// The row of the matrix at which the view starts.
    first_row: usize,
}

impl Fp8Scales {
    /// Checks that `scales` cover a matrix of `rows × row_len`. A single scale is for the whole matrix. Otherwise, if
    /// there is no `block_shape`, there is one scale for each row.
    fn new(scales: Vec<f32>, block_shape: Option<BlockShape>, rows: usize, row_len: usize) -> Result<Self, String> {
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
            scales: scales.into(),
            block_shape,
            row_len,
            first_row: 0,
        })
    }

    /// Returns the scales for a view that starts `rows` rows later.
    pub fn skip_rows(&self, rows: usize) -> Self {
        Self {
            first_row: self.first_row + rows,
            ..self.clone()
        }
    }

    /// Dequantizes `bytes`, which are whole rows from the start of the view, into `values`.
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        let e4m3_values = &*E4M3_VALUES;
        let [block_rows, block_columns] = self.block_shape;
        let blocks_per_row = self.row_len.div_ceil(block_columns);
        let rows = bytes.chunks(self.row_len).zip(values.chunks_mut(self.row_len));
        for (row, (row_bytes, row_values)) in rows.enumerate() {
            let block_row = (self.first_row + row) / block_rows;
            let row_scales = &self.scales[block_row * blocks_per_row..];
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
}
