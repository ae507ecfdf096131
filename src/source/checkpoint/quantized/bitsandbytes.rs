//! Reads the 4-bit matrices of bitsandbytes, in NF4 (Dettmers et al., "QLoRA", arXiv 2305.14314) or FP4.
//!
//! The matrix is flattened, and cut into blocks that may cross its rows. A weight is the entry for its code in a stored
//! table, times its block's `absmax`. With double quantization, the `absmax` values are stored in the same way, with
//! 8-bit codes and an offset.

use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};
use serde::Deserialize;

use super::{Module, PackedMatrix, Tensors, floats, packed_tensor};
use crate::common::error::Result;
use crate::common::ranges::aligned_chunks;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::checkpoint::dtype;
use crate::sys::bytes::Bytes;

/// The limit on the JSON of a [`QuantState`]. A real one takes about 170 bytes.
const MAX_STATE_BYTES: usize = 4096;

/// The settings of one matrix, which are stored as JSON in a tensor of bytes.
#[derive(Deserialize)]
struct QuantState {
    blocksize: usize,
    /// The type that the library rounds each dequantized weight to.
    dtype: String,
    shape: [usize; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// Joins the tensors of each layer that has a `quant_state`.
pub(super) fn join(tensors: &mut Tensors) -> Result<()> {
    for scheme in ["NF4", "FP4"] {
        let state_part = format!("weight.quant_state.bitsandbytes__{}", scheme.to_lowercase());
        Module::join_each(tensors, &state_part, |module| {
            let state = module.required(&state_part)?;
            join_layer(module, &state, scheme)
        })?;
    }
    Ok(())
}

fn join_layer(module: &mut Module, state_tensor: &Tensor, scheme: &'static str) -> Result<Tensor> {
    let json = state_tensor.stored_bytes();
    let state: QuantState = serde_json::from_slice(&json[..json.len().min(MAX_STATE_BYTES)])
        .map_err(|error| state_tensor.error(format!("it does not describe a matrix: {error}")))?;
    json.release();
    let ty = match &*state.dtype {
        "float32" => TensorType::F32,
        "float16" => TensorType::F16,
        "bfloat16" => TensorType::BF16,
        other => return Err(state_tensor.error(format!("its dtype {other:.40} is not a type of weights"))),
    };

    // The codes are bytes, whatever type `bnb_4bit_quant_storage` has declared them as.
    let codes = module.required("weight")?;
    let [rows, row_len] = state.shape;
    let weight_count = rows.saturating_mul(row_len);
    if weight_count == 0 || state.blocksize == 0 || codes.stored_bytes().len() != weight_count.div_ceil(2) {
        return Err(codes.error(format!("it does not hold {rows} × {row_len} codes of 4 bits")));
    }
    let matrix = BitsAndBytesMatrix {
        scheme,
        ty,
        row_len,
        codes: codes.stored_bytes().clone(),
        table: floats(&module.required("weight.quant_map")?, 16)?,
        block_len: state.blocksize,
        absmax: Absmax::read(module, &state, weight_count.div_ceil(state.blocksize))?,
    };
    Ok(packed_tensor(&codes, vec![row_len, rows], Arc::new(matrix)))
}

/// The scale of each block.
enum Absmax {
    /// The bytes are one F32 for each block.
    Plain(Bytes),
    /// Each byte is the code of one block's scale.
    Nested {
        codes: Bytes,
        table: Vec<f32>,
        scales: Vec<f32>,
        blocks_per_scale: usize,
        offset: f32,
    },
}

impl Absmax {
    fn read(module: &mut Module, state: &QuantState, block_count: usize) -> Result<Self> {
        let absmax = module.required("weight.absmax")?;
        let bytes = absmax.stored_bytes().clone();
        let has_all_blocks = absmax.weight_count() == block_count;
        match (state.nested_blocksize, state.nested_offset) {
            (None, _) if has_all_blocks && absmax.ty == TensorType::F32 => Ok(Self::Plain(bytes)),
            (Some(blocks_per_scale @ 1..), Some(offset)) if has_all_blocks && absmax.ty == dtype::U8 => {
                let scale_count = block_count.div_ceil(blocks_per_scale);
                Ok(Self::Nested {
                    codes: bytes,
                    table: floats(&module.required("weight.nested_quant_map")?, 256)?,
                    scales: floats(&module.required("weight.nested_absmax")?, scale_count)?,
                    blocks_per_scale,
                    offset,
                })
            }
            _ => Err(absmax.error(format!("it does not hold the scales of {block_count} blocks"))),
        }
    }

    fn of_block(&self, block: usize) -> f32 {
        match self {
            Self::Plain(bytes) => f32::from_le_bytes(bytes.as_chunks().0[block]),
            Self::Nested {
                codes,
                table,
                scales,
                blocks_per_scale,
                offset,
            } => table[usize::from(codes[block])] * scales[block / blocks_per_scale] + offset,
        }
    }

    fn release(&self, blocks: Range<usize>) {
        match self {
            Self::Plain(bytes) => bytes.slice(4 * blocks.start..4 * blocks.end).release(),
            Self::Nested { codes, .. } => codes.slice(blocks).release(),
        }
    }
}

struct BitsAndBytesMatrix {
    scheme: &'static str,
    /// The float type that each weight is rounded to. An adapter was trained on the rounded values.
    ty: TensorType,
    row_len: usize,
    /// Each byte holds two neighbouring weights, with the first in its high half.
    codes: Bytes,
    /// The value of each of the 16 codes.
    table: Vec<f32>,
    block_len: usize,
    absmax: Absmax,
}

impl BitsAndBytesMatrix {
    /// Returns the weight that each code stands for in one block.
    fn levels_of_block(&self, block: usize) -> [f32; 16] {
        let absmax = self.absmax.of_block(block);
        std::array::from_fn(|code| {
            let level = self.table[code] * absmax;
            match self.ty {
                TensorType::F16 => f16::from_f32(level).to_f32(),
                TensorType::BF16 => bf16::from_f32(level).to_f32(),
                _ => level,
            }
        })
    }
}

impl PackedMatrix for BitsAndBytesMatrix {
    fn lossy_scheme(&self) -> Option<&'static str> {
        Some(self.scheme)
    }

    fn exact_type(&self) -> TensorType {
        self.ty
    }

    fn decode(&self, rows: Range<usize>, values: &mut [f32]) {
        let codes: &[u8] = &self.codes;
        let first = rows.start * self.row_len;
        for weights in aligned_chunks(first..rows.end * self.row_len, self.block_len) {
            let levels = self.levels_of_block(weights.start / self.block_len);
            for index in weights {
                let code = (codes[index / 2] >> (4 - index % 2 * 4)) & 0x0f;
                values[index - first] = levels[usize::from(code)];
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        let (first, end) = (rows.start * self.row_len, rows.end * self.row_len);
        self.codes.slice(first / 2..end / 2).release();
        self.absmax.release(first / self.block_len..end / self.block_len);
    }
}
