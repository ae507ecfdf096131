//! Rounds a few rows of a tensor as calibration would, to learn how large its error is in each type.

use ggmill_kernels::Isa;

use super::super::beam::BeamSearch;
use super::super::block_rounder::round_block;
use super::super::feedback::ErrorFeedback;
use super::super::grids::Grids;
use super::super::rescale;
use super::super::row_feedback::RowFeedback;
use crate::gguf::TensorType;
use crate::ops::{Pool, Rows};
use crate::source::Tensor;

/// About this many weights of each tensor are rounded to each type, which gives the error to within about 2%.
const SAMPLED_WEIGHTS: usize = 1 << 15;
/// At least this many rows are rounded, however long they are.
const MIN_SAMPLED_ROWS: usize = 8;

/// Rows that are spread evenly over a tensor.
pub(super) struct RowSample<'a> {
    pub tensor: &'a Tensor,
    pub rows: Rows,
    /// The squared length of each row, as it was before any rescaling.
    energies: Vec<f32>,
}

impl<'a> RowSample<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        let wanted_rows = (SAMPLED_WEIGHTS / tensor.row_len()).max(MIN_SAMPLED_ROWS);
        let values = tensor
            .spread_rows(wanted_rows)
            .flat_map(|row| tensor.values(row..row + 1));
        let rows = Rows::from_values(values.collect(), tensor.row_len());
        Self {
            tensor,
            energies: rows.rows().map(|row| Isa::best().dot(row, row)).collect(),
            rows,
        }
    }

    pub fn scale_columns(&mut self, scales: &[f32]) {
        rescale::scale_columns(&mut self.rows, scales);
    }

    /// Returns, for each of `types`, the mean over the rows of the loss `Δ·H·Δᵀ` divided by the row's squared length, to
    /// which it is proportional.
    pub fn relative_losses(&self, pool: &Pool, types: &[TensorType], feedback: &ErrorFeedback) -> Vec<f64> {
        pool.map(types, |&ty| {
            if ty == self.tensor.ty && !self.tensor.is_patched() {
                return 0.0;
            }
            let mut total = 0.0;
            for (loss, energy) in self.losses(ty, feedback).into_iter().zip(&self.energies) {
                total += f64::from(loss / energy.max(f32::MIN_POSITIVE));
            }
            f64::from(feedback.cost_unit) * total / self.energies.len() as f64
        })
    }

    /// Rounds each row to `ty`, and returns its loss in the unit of the feedback's costs.
    fn losses(&self, ty: TensorType, feedback: &ErrorFeedback) -> Vec<f32> {
        let Some(grids) = Grids::of(ty) else {
            // A float type is only converted.
            let mut bytes = vec![0; ty.bytes_for(self.rows.len())];
            let mut squared_errors = self.rows.clone();
            ty.encode(&self.rows, None, &mut bytes);
            ty.decode(&bytes, &mut squared_errors);
            for (value, weight) in squared_errors.iter_mut().zip(self.rows.iter()) {
                *value = (*value - weight).powi(2);
            }
            let costs = feedback.costs_by_column();
            return squared_errors.rows().map(|row| Isa::best().dot(&costs, row)).collect();
        };
        let search = BeamSearch {
            grids: &grids,
            feedback,
            beams: 1,
        };
        let independent = RowFeedback::none(self.rows.count());
        let rows = round_block(&Pool::single_threaded(), &search, &independent, self.rows.clone());
        rows.iter().map(|row| row.loss).collect()
    }
}
