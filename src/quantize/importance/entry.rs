//! Holds the part of an importance matrix that belongs to one weight tensor.
//!
//! With many experts an entry is large, so its sums stay in the mapped file. They are turned into means only when the
//! writer asks for the column weights of one matrix.

use std::ops::Range;
use std::sync::Arc;

use crate::common::ranges::split_range;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;
use crate::write::Importance;

/// The size of one stored sum.
const SUM_BYTES: usize = size_of::<f32>();
/// A mean square of at most this counts as zero.
const NEGLIGIBLE_IMPORTANCE: f32 = 1e-30;
/// An entry is validated this many values at a time, which bounds the memory that it takes.
const VALIDATION_CHUNK_LEN: usize = 1 << 16;

/// The sums of the squared input activations of one weight tensor, with the counts that turn them into means.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// The sums as F32, with the shape `[experts, columns]`. A dense tensor counts as one expert.
    sums: Bytes,
    /// The divisors of the sums, each of which covers an equal share of them. The GGUF format has the number of tokens
    /// of each expert, and the `.dat` format has a single divisor for the whole tensor.
    counts: Arc<[f32]>,
}

impl Importance for Entry {
    fn of_matrix(&self, index: usize, columns: usize) -> Option<Vec<f32>> {
        let means = self.read_means(index * columns..(index + 1) * columns);
        // If no column had any weight, the best scale would be zero, and that would erase the matrix.
        if means.iter().any(|&mean| mean > NEGLIGIBLE_IMPORTANCE) {
            Some(means)
        } else {
            None
        }
    }
}

impl Entry {
    /// Creates the entry of the tensor `name`. Fails if the lengths do not match, or if a count or a mean is negative,
    /// infinite or NaN.
    pub fn new(name: &str, sums: Bytes, counts: Arc<[f32]>) -> Result<Self, String> {
        let entry = Self { sums, counts };
        if entry.counts.is_empty() || !entry.len().is_multiple_of(entry.counts.len()) {
            return Err(format!("the sums and counts of {name} do not match"));
        }
        for &count in entry.counts.iter() {
            if !is_finite_and_not_negative(count) {
                return Err(format!("a count of {name} is {count}"));
            }
        }
        for columns in split_range(0..entry.len(), VALIDATION_CHUNK_LEN) {
            for (column, mean) in columns.clone().zip(entry.read_means(columns)) {
                if !is_finite_and_not_negative(mean) {
                    return Err(format!("the importance of column {column} of {name} is {mean}"));
                }
            }
        }
        Ok(entry)
    }

    /// Returns the number of sums, which is the number of columns times the number of experts.
    pub fn len(&self) -> usize {
        self.sums.len() / SUM_BYTES
    }

    /// Reads the sums with the given indices, and divides each by its count. A count of zero gives a mean of zero.
    fn read_means(&self, indices: Range<usize>) -> Vec<f32> {
        let bytes = self.sums.slice(SUM_BYTES * indices.start..SUM_BYTES * indices.end);
        let mut values = vec![0.0; indices.len()];
        TensorType::F32.decode(&bytes, &mut values);
        bytes.release();
        let sums_per_count = self.len() / self.counts.len();
        for (value, index) in values.iter_mut().zip(indices) {
            let count = self.counts[index / sums_per_count];
            *value = if count > 0.0 { *value / count } else { 0.0 };
        }
        values
    }
}

fn is_finite_and_not_negative(value: f32) -> bool {
    value.is_finite() && value >= 0.0
}
