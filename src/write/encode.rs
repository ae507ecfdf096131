//! Produces the output bytes of a planned tensor, by copying its source or by converting that to the output type.
//!
//! The writer divides each tensor into [`Piece`]s, and processes them on many threads. A piece is small, and its source
//! pages are released as soon as it is done, so memory use does not grow with the size of the tensor.
//!
//! `as_stored` returns a tensor's bytes without a copy, if they are already as a GGUF file would hold them. An output
//! tensor's `origin` is the tensor of the source model from which it is made.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ggmill_kernels::Isa;
use rayon::prelude::*;

use super::OutputTensor;
use super::exact_grid::{BlockCounts, restore_exact_blocks};
use super::refine::refine;
use crate::common::error::Result;
use crate::common::ranges::split_range;
use crate::source::Tensor;

/// The approximate number of weights in a piece. It is large enough that system calls cost little, and small enough
/// that a piece's output is still in the CPU's cache when it is written.
const PIECE_WEIGHTS: usize = 1 << 19;
/// The fewest blocks in a piece that is copied.
const MIN_COPY_BLOCKS: usize = 1 << 12;
/// The approximate number of weights in a batch, which is the part of a piece that is decoded to F32 at one time.
const BATCH_WEIGHTS: usize = 1 << 13;
/// Pieces and batches hold a multiple of this many rows, which fills whole SIMD vectors on every instruction set.
const ROW_MULTIPLE: usize = 16;

/// A part of one tensor, which is the unit of work for a thread.
pub(super) enum Piece {
    /// A range of the tensor's bytes, which are written exactly as the source stores them.
    Copy(Range<usize>),
    /// A range of the tensor's rows, which are converted or rearranged. They all belong to the same matrix (expert).
    Encode(Range<usize>),
}

/// Scratch space that a thread reuses from one piece to the next.
#[derive(Default)]
pub(super) struct Buffers {
    /// The decoded rows of the current batch.
    values: Vec<f32>,
    /// The encoded rows of the current piece.
    bytes: Vec<u8>,
}

/// Returns whether the source file already holds exactly the bytes that the output needs.
fn is_copy(tensor: &OutputTensor) -> bool {
    tensor.ty == tensor.origin.ty && tensor.origin.as_stored().is_some()
}

/// Fails if the tensor has to be converted, but ggmill cannot decode its source type or encode its output type.
pub(super) fn check_convertible(tensor: &OutputTensor) -> Result<()> {
    if is_copy(tensor) {
        return Ok(());
    }
    // Only writable types are ever chosen, so this is a tensor that keeps its type while an adapter is merged into it.
    if tensor.is_reencoded() && tensor.ty.plain().encoder().is_none() {
        return Err(tensor.origin.error(format!(
            "an adapter changes it, but ggmill cannot write its type, {}",
            tensor.ty
        )));
    }
    tensor.origin.check_readable()
}

impl OutputTensor {
    /// Encodes the whole tensor in memory, with the same bytes that the writer would put in the file.
    pub fn in_memory(&self) -> Result<Tensor> {
        check_convertible(self)?;
        let output = Mutex::new(vec![0; self.byte_len() as usize]);
        let store = |offset: u64, bytes: &[u8]| {
            let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
            output[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        };
        pieces(self)
            .par_bridge()
            .try_for_each_init(Buffers::default, |buffers, piece| {
                piece.produce(self, /* checks_copies_for_nan */ true, buffers, store)
            })?;
        let bytes = output.into_inner().unwrap_or_else(PoisonError::into_inner);
        let origin = &self.origin;
        Ok(Tensor::new(
            &self.name,
            &origin.shape,
            self.ty,
            bytes.into(),
            origin.file.clone(),
        ))
    }
}

/// Divides a tensor into pieces, in the order of their offsets.
pub(super) fn pieces(tensor: &OutputTensor) -> Box<dyn Iterator<Item = Piece> + Send> {
    let origin = &tensor.origin;
    if is_copy(tensor) || origin.weight_count() == 0 {
        // A type that ggmill does not know has no block size, so its bytes count as blocks.
        let min_bytes = tensor.ty.block_bytes().max(1) * MIN_COPY_BLOCKS;
        let piece_bytes = tensor.ty.bytes_for(PIECE_WEIGHTS).max(min_bytes);
        return Box::new(split_range(0..tensor.byte_len() as usize, piece_bytes).map(Piece::Copy));
    }
    // No piece spans two experts, since each expert has its own importance weights.
    let matrices = split_range(0..origin.row_count(), origin.matrix_rows());
    let piece_rows = rows_holding(PIECE_WEIGHTS, tensor);
    Box::new(
        matrices
            .flat_map(move |rows| split_range(rows, piece_rows))
            .map(Piece::Encode),
    )
}

/// Returns a number of rows that holds about `weight_count` weights. It is a multiple of [`ROW_MULTIPLE`], unless that
/// many rows would exceed a piece. In that case it only keeps the rows of an interleaved type together.
fn rows_holding(weight_count: usize, tensor: &OutputTensor) -> usize {
    let row_len = tensor.origin.row_len();
    let multiple = if row_len * ROW_MULTIPLE > PIECE_WEIGHTS {
        tensor.ty.interleaved_rows()
    } else {
        ROW_MULTIPLE
    };
    (weight_count / row_len).max(1).next_multiple_of(multiple)
}

impl Piece {
    /// Produces this piece of `tensor`, and calls `write` with its byte offset within the output tensor and its bytes.
    /// If `checks_copies_for_nan` is true, even a piece that is only copied is scanned for NaN and infinity.
    pub fn produce(
        self,
        tensor: &OutputTensor,
        checks_copies_for_nan: bool,
        buffers: &mut Buffers,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let origin = &tensor.origin;
        let ty = tensor.ty;
        match self {
            Self::Copy(range) => {
                let stored = origin.as_stored().expect("only stored tensors are copied");
                let bytes = stored.slice(range.clone());
                if checks_copies_for_nan && let Some(index) = ty.first_non_finite(&bytes) {
                    let first_weight = range.start / ty.block_bytes() * ty.block_len();
                    let position = origin.describe_position(first_weight + index);
                    return Err(origin.error(format!("NaN or infinity at {position}")));
                }
                write(range.start as u64, &bytes)?;
                bytes.release();
                Ok(())
            }
            Self::Encode(rows) => {
                let offset = rows.start * ty.bytes_for(origin.row_len());
                let bytes = convert_rows(tensor, rows, buffers)?;
                write(offset as u64, bytes)
            }
        }
    }
}

/// Converts the rows of one piece to the output's type and layout, a batch at a time, and returns their bytes.
fn convert_rows<'a>(tensor: &OutputTensor, rows: Range<usize>, buffers: &'a mut Buffers) -> Result<&'a [u8]> {
    let origin = &tensor.origin;
    let ty = tensor.ty;
    let row_len = origin.row_len();
    let row_bytes = ty.bytes_for(row_len);
    let piece_bytes = rows.len() * row_bytes;
    if buffers.bytes.len() < piece_bytes {
        buffers.bytes.resize(piece_bytes, 0);
    }
    let output = &mut buffers.bytes[..piece_bytes];
    if ty.is_quantized() && !tensor.is_reencoded() {
        // The source already has the right numbers, and only their order changes.
        ty.layout()
            .interleave(row_len, &origin.plain_rows(rows.clone()), output);
        origin.release(rows);
        return Ok(output);
    }

    let batch_rows = rows_holding(BATCH_WEIGHTS, tensor);
    let importance = tensor.importance_of(rows.start / origin.matrix_rows());
    for (batch, bytes) in split_range(rows.clone(), batch_rows).zip(output.chunks_mut(batch_rows * row_bytes)) {
        encode_batch(tensor, batch, importance.as_deref(), &mut buffers.values, bytes)?;
        if ty.is_interleaved() {
            let plain_blocks = bytes.to_vec();
            ty.layout().interleave(row_len, &plain_blocks, bytes);
        }
    }
    origin.release(rows);
    Ok(output)
}

/// Decodes `rows` of the source into the scratch buffer `values`, and encodes them into `bytes` in the plain
/// (not interleaved) form of the output type. Fails if a value or a scale does not fit that type.
fn encode_batch(
    tensor: &OutputTensor,
    rows: Range<usize>,
    importance: Option<&[f32]>,
    values: &mut Vec<f32>,
    bytes: &mut [u8],
) -> Result<()> {
    let origin = &tensor.origin;
    let ty = tensor.ty.plain();
    let first_weight = rows.start * origin.row_len();
    values.resize(rows.len() * origin.row_len(), 0.0);
    origin.decode_rows(rows, values);

    // NaN fails this comparison too.
    let limit = ty.encoder().expect("only writable types are planned").limit;
    let is_in_range = |x: f32| x.abs() < limit;
    if !is_in_range(Isa::best().largest_magnitude(values)) {
        let index = values.iter().position(|&x| !is_in_range(x)).unwrap_or(0);
        let value = values[index];
        let position = origin.describe_position(first_weight + index);
        let advice = if value.is_finite() {
            format!(" is too large for {ty}; keep this tensor in BF16 or F32")
        } else {
            String::new()
        };
        return Err(origin.error(format!("the value {value} at {position}{advice}")));
    }

    ty.encode(values, importance, bytes);
    if tensor.is_refined
        && let Some(importance) = importance
    {
        refine(ty, values, importance, bytes);
    }
    if tensor.preserves_exact_blocks {
        restore_exact_blocks(ty, values, bytes, &mut BlockCounts::default());
    }

    // Only the importance-weighted search for a scale can overflow when all values are in range.
    if importance.is_some()
        && ty.is_quantized()
        && let Some(index) = ty.first_non_finite(bytes)
    {
        let position = origin.describe_position(first_weight + index);
        return Err(origin.error(format!("its importance data makes the block at {position} overflow")));
    }
    Ok(())
}
