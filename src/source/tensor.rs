//! One tensor of a source. Its rows are converted only when they are read.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::part::{Encoding, Part};
use super::patch::Patch;
use crate::arch::without_trailing_ones;
use crate::common::diagnostic::{Diagnostic, diagnostic};
use crate::common::error::{Error, Refusal, Result};
use crate::common::ranges;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub name: String,
    /// Row length first.
    pub shape: Vec<usize>,
    /// The type that a GGUF file holds this tensor in with no loss, patches aside.
    pub ty: TensorType,
    pub file: Arc<Path>,
    /// Which shard of a split GGUF it is in.
    pub shard: usize,
    /// Of equal size. A checkpoint has a part for each expert, or for each head that moves.
    pub(super) parts: Vec<Part>,
    /// Within each head of this many rows, the two halves are to be interleaved.
    pub(super) reordered_head: Option<usize>,
    /// For each of as many equal runs of a row, which of the file's runs it is.
    pub(super) column_order: Option<Arc<[usize]>>,
    /// What adapters change, in order.
    pub patches: Vec<Arc<Patch>>,
}

impl Tensor {
    pub fn new(name: &str, shape: &[usize], ty: TensorType, bytes: Bytes, file: Arc<Path>) -> Self {
        let parts = vec![Part {
            bytes,
            encoding: Encoding::Plain(ty),
        }];
        Self {
            name: name.into(),
            shape: shape.into(),
            ty,
            file,
            shard: 0,
            parts,
            reordered_head: None,
            column_order: None,
            patches: Vec::new(),
        }
    }

    pub fn from_values(name: &str, shape: &[usize], values: &[f32], file: Arc<Path>) -> Self {
        Self::new(
            name,
            shape,
            TensorType::F32,
            bytemuck::cast_slice(values).to_vec().into(),
            file,
        )
    }

    pub fn row_len(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Of all matrices together.
    pub fn row_count(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Of one matrix: a tensor of experts has several.
    pub fn matrix_rows(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }

    pub fn weight_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn byte_len(&self) -> u64 {
        if self.ty.is_known() {
            self.ty.bytes_for(self.weight_count()) as u64
        } else {
            self.parts[0].bytes.len() as u64
        }
    }

    /// The shape without its trailing sizes of 1.
    pub fn trimmed_shape(&self) -> Vec<usize> {
        match without_trailing_ones(&self.shape) {
            [] => vec![1],
            shape => shape.into(),
        }
    }

    pub fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.file, format!("tensor {}: {problem}", self.name))
    }

    /// An error about this tensor that an option would get past.
    pub fn refusal(&self, reason: Refusal, message: Diagnostic) -> Error {
        Error::refused(
            reason,
            &self.file,
            diagnostic![format!("tensor {}: ", self.name), message],
        )
    }

    /// Where the weight with this index is, in words.
    pub fn position(&self, weight: usize) -> String {
        format!("row {}, column {}", weight / self.row_len(), weight % self.row_len())
    }

    pub fn check_readable(&self) -> Result<()> {
        if self.ty.is_readable() {
            Ok(())
        } else {
            Err(self.fault(format!("ggmill cannot decode the type {}", self.ty)))
        }
    }

    /// The whole tensor, if a file holds it exactly as a GGUF of its type would.
    pub fn as_stored(&self) -> Option<&Bytes> {
        match &self.parts[..] {
            [only] if self.needs_no_conversion(only) => Some(&only.bytes),
            _ => None,
        }
    }

    /// All values, if a file holds them as aligned F32.
    pub fn as_floats(&self) -> Option<&[f32]> {
        bytemuck::try_cast_slice(self.as_stored().filter(|_| self.ty == TensorType::F32)?).ok()
    }

    pub fn is_patched(&self) -> bool {
        !self.patches.is_empty()
    }

    /// The tensor as its file has it.
    pub fn unpatched(&self) -> Self {
        Self {
            patches: Vec::new(),
            ..self.clone()
        }
    }

    /// Some rows as a matrix of their own.
    pub fn part(&self, rows: Range<usize>) -> Self {
        Self::new(
            &self.name,
            &[self.row_len(), rows.len()],
            self.ty,
            self.encoded_rows(rows),
            self.file.clone(),
        )
    }

    /// A copy of a matrix in memory, with rows and columns exchanged.
    pub fn transposed(&self) -> Self {
        let [columns, rows] = [self.row_len(), self.row_count()];
        let values = self.values(0..rows);
        self.release(0..rows);
        let transposed = Vec::from_iter((0..values.len()).map(|at| values[at % rows * columns + at / rows]));
        Self::from_values(&self.name, &[rows, columns], &transposed, self.file.clone())
    }

    fn needs_no_conversion(&self, part: &Part) -> bool {
        !self.is_patched()
            && self.reordered_head.is_none()
            && self.column_order.is_none()
            && matches!(part.encoding, Encoding::Plain(ty) if ty == self.ty)
    }

    /// `rows` as runs that lie together in a file.
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (Part, usize)> {
        let part_rows = self.row_count() / self.parts.len();
        let mut next = rows.start;
        std::iter::from_fn(move || {
            if next == rows.end {
                return None;
            }
            let (start, len) = match self.reordered_head {
                Some(head) => (next / head * head + next % head / 2 + next % 2 * (head / 2), 1),
                None => (next, (rows.end - next).min(part_rows - next % part_rows)),
            };
            next += len;
            Some((
                self.parts[start / part_rows].rows(start % part_rows..start % part_rows + len, self.row_len()),
                len,
            ))
        })
    }

    /// The tensor's type must be readable.
    pub fn decode_rows(&self, rows: Range<usize>, values: &mut [f32]) {
        if self.ty.is_interleaved() {
            self.ty.plain().decode(&self.plain_rows(rows.clone()), values);
        } else {
            let mut rest = &mut *values;
            for (run, len) in self.runs(rows.clone()) {
                run.decode(
                    rest.split_off_mut(..len * self.row_len())
                        .expect("there is room for all rows"),
                );
            }
        }
        if let Some(order) = &self.column_order {
            let run = self.row_len() / order.len();
            for row in values.chunks_exact_mut(self.row_len()) {
                let stored = row.to_vec();
                let runs = row.chunks_exact_mut(run).zip(order.iter());
                runs.for_each(|(to, from)| to.copy_from_slice(&stored[from * run..][..run]));
            }
        }
        self.patches.iter().for_each(|patch| patch.apply(rows.clone(), values));
    }

    pub fn values(&self, rows: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * self.row_len()];
        self.decode_rows(rows, &mut values);
        values
    }

    /// All values, a few rows at a time, in memory that does not grow with the tensor.
    pub fn runs_of_values(&self) -> impl Iterator<Item = Vec<f32>> {
        self.runs_of_rows().map(|rows| {
            let values = self.values(rows.clone());
            self.release(rows);
            values
        })
    }

    /// All rows, in runs of bounded size that split no interleaved record.
    pub fn runs_of_rows(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = if self.row_len() == 0 { 0 } else { self.row_count() };
        ranges::cut(
            0..rows,
            ((1 << 18) / self.row_len().max(1) + 1).next_multiple_of(self.ty.interleaved_rows()),
        )
    }

    /// `rows` in the tensor's own type, with no copy where the file allows. If it is patched, that type must be writable.
    pub fn encoded_rows(&self, rows: Range<usize>) -> Bytes {
        let only_run = self.runs(rows.clone()).next().filter(|(_, len)| *len == rows.len());
        let rearranged = match only_run {
            Some((run, _)) if self.needs_no_conversion(&run) => return run.bytes,
            Some((run, _)) if !self.is_patched() => run.rearranged(),
            _ => None,
        };
        let bytes = rearranged.unwrap_or_else(|| {
            let mut bytes = vec![0; self.ty.bytes_for(rows.len() * self.row_len())];
            self.ty.encode(&self.values(rows.clone()), None, &mut bytes);
            bytes
        });
        self.release(rows);
        bytes.into()
    }

    /// `rows` in the plain form of the tensor's type, which if it is interleaved come without patches.
    pub fn plain_rows(&self, rows: Range<usize>) -> Bytes {
        if !self.ty.is_interleaved() {
            return self.encoded_rows(rows);
        }
        let together = self.ty.interleaved_rows();
        let row_bytes = self.ty.bytes_for(self.row_len());
        let first = rows.start / together * together;
        let records = self.parts[0]
            .rows(first..rows.end.next_multiple_of(together), self.row_len())
            .bytes;
        let mut plain = vec![0; records.len()];
        self.ty.layout().deinterleave(self.row_len(), &records, &mut plain);
        Bytes::from(plain).slice((rows.start - first) * row_bytes..(rows.end - first) * row_bytes)
    }

    /// Lets the memory behind `rows` go.
    pub fn release(&self, rows: Range<usize>) {
        // All rows of a matrix read the same patch, so it stays until the last of them.
        self.patches
            .iter()
            .filter(|patch| rows.contains(&(patch.rows.end - 1)))
            .for_each(|patch| patch.release());
        match self.reordered_head {
            Some(head) => self.parts[0]
                .rows(
                    rows.start / head * head..rows.end.next_multiple_of(head),
                    self.row_len(),
                )
                .bytes
                .release(),
            None => self.runs(rows).for_each(|(run, len)| run.release(len)),
        }
    }
}
