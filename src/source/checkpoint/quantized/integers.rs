//! Decodes matrices of integer codes with a scale and a zero point for each group of inputs, and finds the GGUF type
//! that holds them exactly.
//!
//! GPTQ, AWQ and compressed-tensors all compute `weight = scale · (code − zero)`. They differ only in where those three
//! numbers are stored, which each says through [`Storage`].

use std::ops::Range;
use std::sync::Arc;

use ggmill_kernels::Codes;
use half::{bf16, f16};

use super::{PackedMatrix, packed_tensor};
use crate::common::error::Result;
use crate::common::ranges::split_range;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// The number of weights in a block of each of [`EXACT_TYPES`].
const BLOCK_LEN: usize = 32;
/// The types whose weights are an F16 scale times an integer, each with the range of its integers, smallest first.
const EXACT_TYPES: [(TensorType, Range<i32>); 3] = [
    (TensorType::Q4_0, -8..8),
    (TensorType::Q5_0, -16..16),
    (TensorType::Q8_0, -128..128),
];

/// Where a scheme keeps the numbers of one matrix. A row is an output, and a column is an input.
pub(super) trait Storage: Send + Sync + 'static {
    /// The scheme's name, for messages.
    const NAME: &'static str;

    fn code(&self, row: usize, column: usize) -> u8;

    fn zero(&self, row: usize, group: usize) -> i32;

    fn scale(&self, row: usize, group: usize) -> f32;

    /// Drops the mapped pages of `rows`, in a matrix of `row_count` rows.
    fn release(&self, rows: Range<usize>, row_count: usize);
}

/// The dimensions of a matrix, and what its config says of it.
pub(super) struct Shape {
    pub rows: usize,
    pub bits: usize,
    /// The group of each column.
    pub groups: Vec<u32>,
    pub group_count: usize,
    /// Whether the config says that every zero point is in the middle of the codes' range.
    pub is_symmetric: bool,
    /// Whether the config says that the columns of a group are scattered over the row, as with GPTQ's `desc_act`.
    pub has_scattered_groups: bool,
}

/// Returns the group of each of the `columns` of `codes`, from the tensor `list` if the layer has one.
pub(super) fn column_groups(
    codes: &Tensor,
    list: Option<&Tensor>,
    columns: usize,
    group_count: usize,
    group_sizes: &[i64],
) -> Result<Vec<u32>> {
    let groups = match list {
        Some(list) => listed_groups(list, columns, group_count),
        None => consecutive_groups(columns, group_count, group_sizes),
    };
    groups.ok_or_else(|| codes.error(format!("its {columns} inputs do not fit its {group_count} groups")))
}

/// Assigns consecutive `columns` to `group_count` groups. The last group may be short, so its size is taken from the
/// config's `group_sizes` and not from the counts. It returns `None` if none of those gives that many groups.
fn consecutive_groups(columns: usize, group_count: usize, group_sizes: &[i64]) -> Option<Vec<u32>> {
    let sizes = group_sizes.iter().filter_map(|&size| usize::try_from(size).ok());
    let mut fitting = sizes
        .chain([columns])
        .filter(|&size| size > 0 && columns.div_ceil(size) == group_count);
    let size = fitting.next()?;
    Some((0..columns).map(|column| (column / size) as u32).collect())
}

/// Reads the group of each column from a tensor such as GPTQ's `g_idx`. It returns `None` if that does not name one of
/// `group_count` groups for each of `columns`.
fn listed_groups(list: &Tensor, columns: usize, group_count: usize) -> Option<Vec<u32>> {
    let (words, _) = list.stored_bytes().as_chunks();
    let groups: Vec<u32> = words.iter().map(|&word| u32::from_le_bytes(word)).collect();
    list.stored_bytes().release();
    let is_valid = list.ty == TensorType::I32 && groups.iter().all(|&group| (group as usize) < group_count);
    (is_valid && groups.len() == columns).then_some(groups)
}

/// Reads number `index` of a sequence of `bits`-bit numbers. They are packed into 32-bit words from the lowest bit up,
/// and may straddle two. `word` returns the sequence's words by their index.
#[inline]
pub(super) fn packed_number(word: impl Fn(usize) -> u32, index: usize, bits: usize) -> u8 {
    let (first_word, shift) = (index * bits / 32, index * bits % 32);
    let mut number = word(first_word) >> shift;
    if shift + bits > 32 {
        number |= word(first_word + 1) << (32 - shift);
    }
    (number & ((1 << bits) - 1)) as u8
}

/// Reads the element at `row` and `column` of a stored matrix of 32-bit integers.
#[inline]
pub(super) fn word_at(matrix: &Tensor, row: usize, column: usize) -> u32 {
    u32::from_le_bytes(matrix.stored_bytes().as_chunks().0[row * matrix.row_len() + column])
}

/// Reads element number `index` of a stored tensor of floats.
#[inline]
pub(super) fn float_at(tensor: &Tensor, index: usize) -> f32 {
    let bytes = tensor.stored_bytes();
    match tensor.ty {
        TensorType::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        TensorType::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        _ => f32::from_le_bytes(bytes.as_chunks().0[index]),
    }
}

/// Drops the mapped pages of `tensors`, which have a column for each of the `row_count` rows of a matrix. Reading any
/// rows touches all those pages, so only `rows` near the end drop them.
pub(super) fn release_transposed(tensors: [&Tensor; 3], rows: Range<usize>, row_count: usize) {
    if rows.end >= row_count - row_count / 8 {
        for tensor in tensors {
            tensor.stored_bytes().release();
        }
    }
}

/// Builds the tensor that reads `storage`, whose largest stored tensor is `codes`.
pub(super) fn tensor<S: Storage>(codes: &Tensor, storage: S, shape: Shape) -> Tensor {
    let dimensions = vec![shape.groups.len(), shape.rows];
    let exact_type = find_exact_type(&storage, &shape).unwrap_or(TensorType::F32);
    storage.release(0..shape.rows, shape.rows);
    let matrix = IntegerMatrix {
        storage,
        shape,
        exact_type,
    };
    packed_tensor(codes, dimensions, Arc::new(matrix))
}

/// Returns the smallest of [`EXACT_TYPES`] that holds the matrix, if any does.
///
/// The answer starts from what the config says, and the stored numbers can only make it larger. So a model of which only
/// the headers have been fetched, and whose numbers read as zeros, usually gets the same answer.
fn find_exact_type(storage: &impl Storage, shape: &Shape) -> Option<TensorType> {
    let (blocks, rest) = shape.groups.as_chunks::<BLOCK_LEN>();
    let has_one_group_per_block = blocks.iter().all(|block| block.iter().all(|&group| group == block[0]));
    if shape.has_scattered_groups || !rest.is_empty() || !has_one_group_per_block {
        return None;
    }
    let max_code = (1 << shape.bits) - 1;
    let middle = 1 << (shape.bits - 1);
    let (mut min_zero, mut max_zero) = if shape.is_symmetric {
        (middle, middle)
    } else {
        (0, max_code)
    };
    for group in 0..shape.group_count {
        for row in 0..shape.rows {
            let scale = storage.scale(row, group);
            if !scale.is_finite() || f16::from_f32(scale).to_f32() != scale {
                return None;
            }
            if scale != 0.0 {
                let zero = storage.zero(row, group);
                min_zero = min_zero.min(zero);
                max_zero = max_zero.max(zero);
            }
        }
    }
    let (ty, _) = EXACT_TYPES
        .into_iter()
        .find(|(_, levels)| levels.contains(&-max_zero) && levels.contains(&(max_code - min_zero)))?;
    Some(ty)
}

struct IntegerMatrix<S> {
    storage: S,
    shape: Shape,
    exact_type: TensorType,
}

impl<S: Storage> IntegerMatrix<S> {
    /// Unpacks the codes of `rows`, one row after another.
    fn codes(&self, rows: Range<usize>) -> Vec<u8> {
        let row_len = self.shape.groups.len();
        let mut codes = vec![0; rows.len() * row_len];
        // GPTQ and AWQ store the transpose, so all rows take a few columns at a time, while those are in the CPU's cache.
        for columns in split_range(0..row_len, BLOCK_LEN) {
            for (row, row_codes) in rows.clone().zip(codes.chunks_exact_mut(row_len)) {
                for column in columns.clone() {
                    row_codes[column] = self.storage.code(row, column);
                }
            }
        }
        codes
    }

    /// Returns the scale and the zero point of each group in `row`.
    fn groups_of(&self, row: usize) -> Vec<(f32, i32)> {
        (0..self.shape.group_count)
            .map(|group| (self.storage.scale(row, group), self.storage.zero(row, group)))
            .collect()
    }
}

impl<S: Storage> PackedMatrix for IntegerMatrix<S> {
    fn lossy_scheme(&self) -> Option<&'static str> {
        Some(S::NAME)
    }

    fn exact_type(&self) -> TensorType {
        self.exact_type
    }

    fn decode(&self, rows: Range<usize>, values: &mut [f32]) {
        let row_len = self.shape.groups.len();
        let codes = self.codes(rows.clone());
        for (row, (row_codes, row_values)) in rows.zip(codes.chunks(row_len).zip(values.chunks_mut(row_len))) {
            let groups = self.groups_of(row);
            for ((value, &code), &group) in row_values.iter_mut().zip(row_codes).zip(&self.shape.groups) {
                let (scale, zero) = groups[group as usize];
                *value = scale * (i32::from(code) - zero) as f32;
            }
        }
    }

    fn append_blocks(&self, rows: Range<usize>, blocks: &mut Vec<u8>) {
        let codes = self.codes(rows.clone());
        let mut block = Codes::default();
        let mut bytes = vec![0; self.exact_type.block_bytes()];
        for (row, row_codes) in rows.zip(codes.chunks(self.shape.groups.len())) {
            let groups = self.groups_of(row);
            for (block_codes, columns) in row_codes.chunks(BLOCK_LEN).zip(self.shape.groups.chunks(BLOCK_LEN)) {
                let (scale, zero) = groups[columns[0] as usize];
                block.d = f16::from_f32(scale);
                for (level, &code) in block.levels.iter_mut().zip(block_codes) {
                    // The zero point of a group with no scale may lie outside the type's range.
                    *level = if scale == 0.0 {
                        0
                    } else {
                        (i32::from(code) - zero) as i8
                    };
                }
                self.exact_type.codec().pack(&block, &mut bytes);
                blocks.extend_from_slice(&bytes);
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.storage.release(rows, self.shape.rows);
    }
}
