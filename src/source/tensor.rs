//! One tensor of a [`Source`](super::Source), as a lazy view of the bytes in a mapped file.
//!
//! Callers read a tensor by ranges of rows, either as `f32` values or in the bytes of its GGUF type. Whatever a
//! checkpoint's tensor needs to become a GGUF tensor is done during that read: dequantizing, gathering experts,
//! permuting rows or columns, and applying adapters. So memory use does not grow with the size of the tensor.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::patch::Patch;
use super::segment::{Encoding, Segment};
use crate::arch::without_trailing_ones;
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Refusal, Result};
use crate::common::ranges;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

/// Roughly how many weights are in each chunk when a whole tensor is read piece by piece.
const WEIGHTS_PER_CHUNK: usize = 1 << 18;

/// A named tensor whose rows can be read. A clone shares the bytes of the original.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub name: String,
    /// The dimensions in GGUF's order, which is the reverse of PyTorch's: `[columns, rows, experts]`.
    pub shape: Vec<usize>,
    /// The GGUF type that holds this tensor without loss, not counting any patches.
    pub ty: TensorType,
    /// The file that the tensor comes from, for messages.
    pub file: Arc<Path>,
    /// The index of the tensor's shard in a split GGUF, and otherwise 0.
    pub shard: usize,
    /// The stored rows, in segments that all have the same number of rows. A GGUF tensor has one segment. A
    /// checkpoint's may have one for each expert, or one for each head if the heads are reordered.
    pub(super) segments: Vec<Segment>,
    /// The head size, if the rows are permuted for RoPE. Within each head, rows `2i` and `2i + 1` of this tensor are
    /// then the stored rows `i` and `i + head_dim / 2`.
    pub(super) rope_permutation_head_dim: Option<usize>,
    /// The permutation of the columns, if there is one. A row is divided into as many equal groups as this has entries,
    /// and group `i` of this tensor is the stored group `column_group_order[i]`.
    pub(super) column_group_order: Option<Arc<[usize]>>,
    /// The changes that adapters make, in the order in which they are applied.
    pub patches: Vec<Arc<Patch>>,
}

impl Tensor {
    /// Wraps `bytes` that hold the rows one after another in the type `ty`.
    pub fn new(name: &str, shape: &[usize], ty: TensorType, bytes: Bytes, file: Arc<Path>) -> Self {
        let segment = Segment {
            bytes,
            encoding: Encoding::Plain(ty),
        };
        Self {
            name: name.into(),
            shape: shape.into(),
            ty,
            file,
            shard: 0,
            segments: vec![segment],
            rope_permutation_head_dim: None,
            column_group_order: None,
            patches: Vec::new(),
        }
    }

    /// Copies `values` into an F32 tensor in memory.
    pub fn from_values(name: &str, shape: &[usize], values: &[f32], file: Arc<Path>) -> Self {
        let bytes: Vec<u8> = bytemuck::cast_slice(values).to_vec();
        Self::new(name, shape, TensorType::F32, bytes.into(), file)
    }

    /// Returns the number of columns. A vector is a single row.
    pub fn row_len(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Returns the total number of rows. In a stack of experts, it counts the rows of all of them.
    pub fn row_count(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Returns the number of rows in one matrix. In a stack of experts, it counts the rows of one expert.
    pub fn matrix_rows(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }

    pub fn weight_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns the tensor's size in a GGUF file. For a type that ggmill does not know, that is the size it is stored
    /// in.
    pub fn byte_len(&self) -> u64 {
        if self.ty.is_known() {
            self.ty.bytes_for(self.weight_count()) as u64
        } else {
            self.segments[0].bytes.len() as u64
        }
    }

    /// Returns the shape without its trailing dimensions of size 1, but with at least one dimension.
    pub fn trimmed_shape(&self) -> Vec<usize> {
        match without_trailing_ones(&self.shape) {
            [] => vec![1],
            shape => shape.into(),
        }
    }

    /// Builds an error that names this tensor and its file.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.file, format!("tensor {}: {problem}", self.name))
    }

    /// Builds an error about this tensor that the user can override with the option that `message` names.
    pub fn refusal(&self, reason: Refusal, message: Diagnostic) -> Error {
        Error::refused(
            reason,
            &self.file,
            diagnostic![format!("tensor {}: ", self.name), message],
        )
    }

    /// Describes a flat index into the tensor for a message, as in "row 3, column 17".
    pub fn describe_position(&self, index: usize) -> String {
        format!("row {}, column {}", index / self.row_len(), index % self.row_len())
    }

    /// Fails unless ggmill can decode the tensor's type.
    pub fn check_readable(&self) -> Result<()> {
        if self.ty.is_readable() {
            Ok(())
        } else {
            Err(self.error(format!("ggmill cannot decode the type {}", self.ty)))
        }
    }

    /// Returns the bytes of the whole tensor without copying, if they are stored exactly as a GGUF file would hold
    /// them.
    pub fn as_stored(&self) -> Option<&Bytes> {
        match &self.segments[..] {
            [segment] if self.needs_no_conversion(segment) => Some(&segment.bytes),
            _ => None,
        }
    }

    /// Returns the bytes that a checkpoint's tensor has in its file, before it is joined to or stacked with any other.
    #[inline]
    pub(super) fn stored_bytes(&self) -> &Bytes {
        &self.segments[0].bytes
    }

    /// Whether the tensor comes from a quantized checkpoint.
    pub fn is_packed(&self) -> bool {
        self.segments.iter().all(|segment| segment.packed_matrix().is_some())
    }

    /// Names the type or the scheme to which the weights have been rounded, if rounding them again needs consent.
    pub fn quantized_as(&self) -> Option<String> {
        match self.segments[0].packed_matrix() {
            Some(matrix) => matrix.lossy_scheme().map(String::from),
            None if self.ty.is_quantized() => Some(self.ty.to_string()),
            None => None,
        }
    }

    /// Splits a checkpoint's NVFP4 tensor into the two that hold it exactly in GGUF: its blocks, and `NAME.scale`, which
    /// has a factor for each of its matrices. It returns `None` if there are no such two.
    pub fn split_global_scale(&self) -> Option<[Self; 2]> {
        if self.is_patched() || !self.keeps_blocks_whole(TensorType::NVFP4) {
            return None;
        }
        let mut blocks = Self {
            ty: TensorType::NVFP4,
            ..self.clone()
        };
        let mut scales = Vec::new();
        for segment in &mut blocks.segments {
            let Encoding::Packed { matrix, .. } = &mut segment.encoding else {
                return None;
            };
            let (unscaled, scale) = matrix.without_global_scale()?;
            *matrix = unscaled;
            scales.push(scale);
        }
        // A stack has one segment for each expert. The segments of any other tensor are parts of one matrix.
        scales.resize(self.row_count() / self.matrix_rows(), scales[0]);
        let name = format!("{}.scale", self.name.trim_end_matches(".weight"));
        let scales = Self::from_values(&name, &[scales.len()], &scales, self.file.clone());
        Some([blocks, scales])
    }

    /// Whether any permutation of the columns moves only whole blocks of the type `ty`.
    pub(super) fn keeps_blocks_whole(&self, ty: TensorType) -> bool {
        let group_count = self.column_group_order.as_ref().map_or(1, |order| order.len());
        ty.fits(self.row_len() / group_count)
    }

    /// Returns all values without copying, if they are stored as aligned F32 and need no conversion.
    pub fn as_floats(&self) -> Option<&[f32]> {
        if self.ty != TensorType::F32 {
            return None;
        }
        bytemuck::try_cast_slice(self.as_stored()?).ok()
    }

    /// Whether any adapter changes this tensor.
    pub fn is_patched(&self) -> bool {
        !self.patches.is_empty()
    }

    /// Returns the base model's tensor, without the changes of any adapter.
    pub fn unpatched(&self) -> Self {
        Self {
            patches: Vec::new(),
            ..self.clone()
        }
    }

    /// Returns some rows as a matrix of their own.
    pub fn submatrix(&self, rows: Range<usize>) -> Self {
        let shape = [self.row_len(), rows.len()];
        Self::new(&self.name, &shape, self.ty, self.encoded_rows(rows), self.file.clone())
    }

    /// Returns the transpose of a matrix, as an F32 copy in memory.
    pub fn transposed(&self) -> Self {
        let columns = self.row_len();
        let rows = self.row_count();
        let values = self.values(0..rows);
        self.release(0..rows);
        let transposed: Vec<f32> = (0..values.len())
            .map(|index| {
                let (column, row) = (index / rows, index % rows);
                values[row * columns + column]
            })
            .collect();
        Self::from_values(&self.name, &[rows, columns], &transposed, self.file.clone())
    }

    /// Whether the bytes of `segment` are already this tensor's rows in its GGUF type.
    fn needs_no_conversion(&self, segment: &Segment) -> bool {
        !self.is_patched()
            && self.rope_permutation_head_dim.is_none()
            && self.column_group_order.is_none()
            && matches!(segment.encoding, Encoding::Plain(ty) if ty == self.ty)
    }

    /// Finds where `rows` are stored. It yields, in order, each run of them that is consecutive in the file, with the
    /// number of rows in that run.
    fn stored_runs(&self, rows: Range<usize>) -> impl Iterator<Item = (Segment, usize)> {
        let segment_rows = self.row_count() / self.segments.len();
        let mut row = rows.start;
        std::iter::from_fn(move || {
            if row == rows.end {
                return None;
            }
            let (stored_row, run_len) = match self.rope_permutation_head_dim {
                Some(head_dim) => (row_before_rope_permutation(row, head_dim), 1),
                None => (row, (rows.end - row).min(segment_rows - row % segment_rows)),
            };
            row += run_len;
            let segment = &self.segments[stored_row / segment_rows];
            let first = stored_row % segment_rows;
            Some((segment.rows(first..first + run_len, self.row_len()), run_len))
        })
    }

    /// Decodes `rows` into `values`, which has the shape `rows.len() × row_len`, and applies any patches. The tensor's
    /// type must be readable.
    pub fn decode_rows(&self, rows: Range<usize>, values: &mut [f32]) {
        if self.ty.is_interleaved() {
            self.ty.plain().decode(&self.plain_rows(rows.clone()), values);
        } else {
            let mut unfilled = &mut *values;
            for (run, run_len) in self.stored_runs(rows.clone()) {
                let destination = unfilled
                    .split_off_mut(..run_len * self.row_len())
                    .expect("there is room for all rows");
                run.decode(destination);
            }
        }
        if let Some(order) = &self.column_group_order {
            permute_column_groups(values, self.row_len(), order);
        }
        for patch in &self.patches {
            patch.apply(rows.clone(), values);
        }
    }

    /// Decodes `rows` into a new vector, as [`Self::decode_rows`] does.
    pub fn values(&self, rows: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * self.row_len()];
        self.decode_rows(rows, &mut values);
        values
    }

    /// Returns the numbers of about `count` rows that are spread evenly over the tensor.
    pub(crate) fn spread_rows(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        // The step is made odd, so that it does not keep meeting the same place in each attention head.
        (0..self.row_count()).step_by((self.row_count() / count) | 1)
    }

    /// Decodes the whole tensor one chunk of rows at a time, in memory that does not grow with the tensor.
    pub fn value_chunks(&self) -> impl Iterator<Item = Vec<f32>> {
        self.row_chunks().map(|rows| {
            let values = self.values(rows.clone());
            self.release(rows);
            values
        })
    }

    /// Divides all rows into chunks of bounded size. Rows that a repacked type interleaves stay in the same chunk.
    pub fn row_chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let row_count = if self.row_len() == 0 { 0 } else { self.row_count() };
        let chunk_rows = WEIGHTS_PER_CHUNK / self.row_len().max(1) + 1;
        ranges::split_range(0..row_count, chunk_rows.next_multiple_of(self.ty.interleaved_rows()))
    }

    /// Returns `rows` as bytes of the tensor's own type, without copying if the file has them in that form. If the
    /// tensor is patched, the rows are encoded again, so its type must be writable.
    pub fn encoded_rows(&self, rows: Range<usize>) -> Bytes {
        if let Some((run, run_len)) = self.stored_runs(rows.clone()).next()
            && run_len == rows.len()
            && self.needs_no_conversion(&run)
        {
            return run.bytes;
        }
        if self.is_packed() && self.ty.is_quantized() && !self.is_patched() {
            let mut blocks = Vec::new();
            for (run, run_len) in self.stored_runs(rows.clone()) {
                run.append_blocks(run_len, &mut blocks);
            }
            if let Some(order) = &self.column_group_order {
                permute_column_groups(&mut blocks, self.ty.bytes_for(self.row_len()), order);
            }
            self.release(rows);
            return blocks.into();
        }
        let mut bytes = vec![0; self.ty.bytes_for(rows.len() * self.row_len())];
        // `None` means that there is no importance matrix.
        self.ty.encode(&self.values(rows.clone()), None, &mut bytes);
        self.release(rows);
        bytes.into()
    }

    /// Returns `rows` as [`Self::encoded_rows`] does, except that a repacked type, which interleaves groups of rows, is
    /// turned back into its plain type. Patches are not applied in that case.
    pub fn plain_rows(&self, rows: Range<usize>) -> Bytes {
        if !self.ty.is_interleaved() {
            return self.encoded_rows(rows);
        }
        let group_rows = self.ty.interleaved_rows();
        let row_bytes = self.ty.bytes_for(self.row_len());
        let whole_groups = round_outward(&rows, group_rows);
        let first = whole_groups.start;
        let interleaved = self.segments[0].rows(whole_groups, self.row_len()).bytes;
        let mut plain = vec![0; interleaved.len()];
        self.ty.layout().deinterleave(self.row_len(), &interleaved, &mut plain);
        Bytes::from(plain).slice((rows.start - first) * row_bytes..(rows.end - first) * row_bytes)
    }

    /// Drops the mapped pages that hold `rows`. They are paged in again if they are read.
    pub fn release(&self, rows: Range<usize>) {
        for patch in &self.patches {
            // All rows of a matrix read the same patch, so its pages are kept until the last row is released.
            if rows.contains(&(patch.rows.end - 1)) {
                patch.release();
            }
        }
        if let Some(head_dim) = self.rope_permutation_head_dim {
            let whole_heads = round_outward(&rows, head_dim);
            let row_count = whole_heads.len();
            self.segments[0].rows(whole_heads, self.row_len()).release(row_count);
        } else {
            for (run, run_len) in self.stored_runs(rows) {
                run.release(run_len);
            }
        }
    }
}

/// Maps a row of a Q or K matrix in GGUF to the checkpoint's row. RoPE rotates pairs of dimensions, which are adjacent
/// in GGUF and half a head apart in the checkpoint.
fn row_before_rope_permutation(row: usize, head_dim: usize) -> usize {
    let head_start = row / head_dim * head_dim;
    let pair = row % head_dim / 2;
    let half = row % 2;
    head_start + pair + half * (head_dim / 2)
}

/// Reorders equal groups of columns in each row of `values`, so that group `i` becomes what group `order[i]` was.
fn permute_column_groups<T: Copy>(values: &mut [T], row_len: usize, order: &[usize]) {
    let group_len = row_len / order.len();
    for row in values.chunks_exact_mut(row_len) {
        let stored = row.to_vec();
        for (group, stored_group) in row.chunks_exact_mut(group_len).zip(order) {
            group.copy_from_slice(&stored[stored_group * group_len..][..group_len]);
        }
    }
}

/// Widens `rows` until both of its ends are multiples of `multiple`.
fn round_outward(rows: &Range<usize>, multiple: usize) -> Range<usize> {
    rows.start / multiple * multiple..rows.end.next_multiple_of(multiple)
}
