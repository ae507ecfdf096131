//! A matrix in about 12 bits, for products that are large and need not be exact.

use ggmill_kernels::{Isa, Panel, STRIP, View, ViewMut};

use crate::common::ranges;

/// Vectors of equal length, a strip of them in each panel.
#[derive(Default)]
pub(crate) struct Packed(pub Vec<Panel>);

impl Packed {
    pub fn of_rows(rows: View) -> Self {
        let strips = ranges::cut(0..rows.rows(), STRIP);
        Self(
            strips
                .map(|strip| Isa::best().pack_rows(rows.part(strip, 0..rows.columns())))
                .collect(),
        )
    }

    pub fn of_columns(columns: View) -> Self {
        let ones = vec![1.0; columns.rows()];
        let strips = ranges::cut(0..columns.columns(), STRIP);
        Self(
            strips
                .map(|strip| Isa::best().pack_columns(columns.part(0..columns.rows(), strip), &ones))
                .collect(),
        )
    }

    /// `sums[i][j] += rowᵢ·vectorⱼ`, on this thread.
    pub fn multiply_add(&self, rows: View, mut sums: ViewMut) {
        let left = Self::of_rows(rows);
        for (right, columns) in self.0.iter().zip(ranges::cut(0..sums.columns(), STRIP)) {
            for (left, rows) in left.0.iter().zip(ranges::cut(0..sums.rows(), STRIP)) {
                Isa::best().multiply_add_panels(left, right, sums.part(rows, columns.clone()));
            }
        }
    }
}
