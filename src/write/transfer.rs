//! Turns a piece of a source tensor into bytes of the output, in memory that does not grow with the tensor.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ggmill_kernels::Isa;
use rayon::prelude::*;

use super::refine::refine;
use super::{Planned, exact};
use crate::common::error::Result;
use crate::common::ranges::cut;
use crate::source::Tensor;

/// Large enough that system calls cost little, and small enough that a piece's output is still in the cache when it is
/// written.
const PIECE_WEIGHTS: usize = 1 << 19;
/// Rows are decoded this many at a time, at least: a whole number of vectors for every instruction set.
const RUN_ROWS: usize = 16;
const RUN_WEIGHTS: usize = 1 << 13;

/// A share of one tensor, for one thread.
pub(super) enum Piece {
    /// Bytes that go out as they came in.
    Copy(Range<usize>),
    /// Rows of one matrix.
    Encode(Range<usize>),
}

#[derive(Default)]
pub(super) struct Buffers {
    values: Vec<f32>,
    bytes: Vec<u8>,
}

fn is_copy(tensor: &Planned) -> bool {
    tensor.ty == tensor.origin.ty && tensor.origin.as_stored().is_some()
}

/// Refuses a conversion that cannot be done.
pub(super) fn check(tensor: &Planned) -> Result<()> {
    if is_copy(tensor) {
        return Ok(());
    }
    if tensor.is_rounded() && tensor.ty.plain().encoder().is_none() {
        return Err(tensor.origin.fault(format!(
            "an adapter changes it, but ggmill cannot write its type, {}",
            tensor.ty
        )));
    }
    tensor.origin.check_readable()
}

impl Planned {
    /// The tensor as it will be written.
    pub fn in_memory(&self) -> Result<Tensor> {
        check(self)?;
        let bytes = Mutex::new(vec![0; self.byte_len() as usize]);
        let put = |at: u64, piece: &[u8]| {
            bytes.lock().unwrap_or_else(PoisonError::into_inner)[at as usize..][..piece.len()].copy_from_slice(piece);
            Ok(())
        };
        pieces(self)
            .par_bridge()
            .try_for_each_init(Buffers::default, |buffers, piece| {
                piece.produce(self, true, buffers, put)
            })?;
        let bytes = bytes.into_inner().unwrap_or_else(PoisonError::into_inner);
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

pub(super) fn pieces(tensor: &Planned) -> Box<dyn Iterator<Item = Piece> + Send> {
    let origin = &tensor.origin;
    if is_copy(tensor) || origin.weight_count() == 0 {
        let step = tensor
            .ty
            .bytes_for(PIECE_WEIGHTS)
            .max(tensor.ty.block_bytes().max(1) << 12);
        return Box::new(cut(0..tensor.byte_len() as usize, step).map(Piece::Copy));
    }
    let rows = rows_for(PIECE_WEIGHTS, tensor);
    Box::new(
        cut(0..origin.row_count(), origin.matrix_rows())
            .flat_map(move |matrix| cut(matrix, rows))
            .map(Piece::Encode),
    )
}

/// About `weights` weights, in whole runs unless rows are so long that a run would be large.
fn rows_for(weights: usize, tensor: &Planned) -> usize {
    let row_len = tensor.origin.row_len();
    (weights / row_len)
        .max(1)
        .next_multiple_of(if row_len * RUN_ROWS > PIECE_WEIGHTS {
            tensor.ty.interleaved_rows()
        } else {
            RUN_ROWS
        })
}

impl Piece {
    /// Passes the piece's offset within the output tensor, and its bytes, to `write`.
    pub fn produce(
        self,
        tensor: &Planned,
        checks_copies: bool,
        buffers: &mut Buffers,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let origin = &tensor.origin;
        let ty = tensor.ty;
        match self {
            Self::Copy(range) => {
                let bytes = origin
                    .as_stored()
                    .expect("only stored tensors are copied")
                    .slice(range.clone());
                if let Some(at) = checks_copies.then(|| ty.first_non_finite(&bytes)).flatten() {
                    let position = origin.position(range.start / ty.block_bytes() * ty.block_len() + at);
                    return Err(origin.fault(format!("NaN or infinity at {position}")));
                }
                write(range.start as u64, &bytes)?;
                bytes.release();
                Ok(())
            }
            Self::Encode(rows) => {
                let row_bytes = ty.bytes_for(origin.row_len());
                if buffers.bytes.len() < rows.len() * row_bytes {
                    buffers.bytes.resize(rows.len() * row_bytes, 0);
                }
                let bytes = &mut buffers.bytes[..rows.len() * row_bytes];
                let run_rows = rows_for(RUN_WEIGHTS, tensor);
                let importance = tensor.importance_of(rows.start / origin.matrix_rows());
                for (run, bytes) in cut(rows.clone(), run_rows).zip(bytes.chunks_mut(run_rows * row_bytes)) {
                    if ty.is_quantized() && !tensor.is_rounded() {
                        ty.layout().interleave(origin.row_len(), &origin.plain_rows(run), bytes);
                        continue;
                    }
                    encode_rows(tensor, run, importance.as_deref(), &mut buffers.values, bytes)?;
                    if ty.is_interleaved() {
                        ty.layout().interleave(origin.row_len(), &Vec::from(&*bytes), bytes);
                    }
                }
                origin.release(rows.clone());
                write((rows.start * row_bytes) as u64, bytes)
            }
        }
    }
}

fn encode_rows(
    tensor: &Planned,
    rows: Range<usize>,
    importance: Option<&[f32]>,
    values: &mut Vec<f32>,
    bytes: &mut [u8],
) -> Result<()> {
    let origin = &tensor.origin;
    let ty = tensor.ty.plain();
    let isa = Isa::best();
    let row_len = origin.row_len();
    let position = |at: usize| origin.position(rows.start * row_len + at);
    values.resize(rows.len() * row_len, 0.0);
    origin.decode_rows(rows.clone(), values);

    let limit = ty.encoder().expect("only writable types are planned").limit;
    let in_range = |x: f32| x.abs() < limit;
    if !in_range(isa.largest_magnitude(values)) {
        let at = values.iter().position(|&x| !in_range(x)).unwrap_or(0);
        let advice = if values[at].is_finite() {
            format!(" is too large for {ty}; keep this tensor in BF16 or F32")
        } else {
            String::new()
        };
        return Err(origin.fault(format!("the value {} at {}{advice}", values[at], position(at))));
    }

    ty.encode(values, importance, bytes);
    if let Some(importance) = importance.filter(|_| tensor.is_refined) {
        refine(ty, values, importance, bytes);
    }
    if tensor.keeps_grid {
        exact::restore(ty, values, bytes, &mut exact::Tally::default());
    }
    // Only a search can turn values in range into a scale that is not.
    match (importance.is_some() && ty.is_quantized())
        .then(|| ty.first_non_finite(bytes))
        .flatten()
    {
        Some(at) => Err(origin.fault(format!(
            "its importance data makes the block at {} overflow",
            position(at)
        ))),
        None => Ok(()),
    }
}
