//! One tensor's entry of an importance matrix. It stays in its file, since with many experts it is large.

use std::ops::Range;
use std::sync::Arc;

use crate::common::ranges::cut;
use crate::gguf::TensorType;
use crate::sys::bytes::Bytes;
use crate::write::Importance;

/// The mean square of each column's input, for one matrix of the tensor after another.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// In F32.
    sums: Bytes,
    /// How many inputs went into each equal part of the sums.
    counts: Arc<[f32]>,
}

impl Importance for Entry {
    fn of_matrix(&self, index: usize, columns: usize) -> Option<Vec<f32>> {
        let values = self.read(index * columns..(index + 1) * columns);
        // With no column that matters, the best scale is zero, and that would erase the matrix.
        values.iter().any(|&value| value > 1e-30).then_some(values)
    }
}

impl Entry {
    /// Refuses values that no mean of squares can have. `name` is the tensor's.
    pub fn new(name: &str, sums: Bytes, counts: Arc<[f32]>) -> Result<Self, String> {
        let importance = Self { sums, counts };
        if importance.counts.is_empty() || !importance.len().is_multiple_of(importance.counts.len()) {
            return Err(format!("the sums and counts of {name} do not match"));
        }
        if let Some(count) = importance
            .counts
            .iter()
            .find(|count| !(0.0..f32::INFINITY).contains(count))
        {
            return Err(format!("a count of {name} is {count}"));
        }
        for columns in cut(0..importance.len(), 1 << 16) {
            let mut values = importance.read(columns.clone()).into_iter().zip(columns);
            if let Some((value, column)) = values.find(|(value, _)| !(0.0..f32::INFINITY).contains(value)) {
                return Err(format!("the importance of column {column} of {name} is {value}"));
            }
        }
        Ok(importance)
    }

    pub fn len(&self) -> usize {
        self.sums.len() / 4
    }

    fn read(&self, columns: Range<usize>) -> Vec<f32> {
        let bytes = self.sums.slice(4 * columns.start..4 * columns.end);
        let mut values = vec![0.0; columns.len()];
        TensorType::F32.decode(&bytes, &mut values);
        bytes.release();
        let part_len = self.len() / self.counts.len();
        for (value, column) in values.iter_mut().zip(columns) {
            let count = self.counts[column / part_len];
            *value = if count > 0.0 { *value / count } else { 0.0 };
        }
        values
    }
}
