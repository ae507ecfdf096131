//! Sums of outer products over tokens, such as the Hessian of a matrix's error.

use crate::ops::{Pool, Rows};
use ggmill_kernels::{Isa, STRIP, View};

/// Tokens that go through a product together: their strip then fits the first-level cache.
const DEPTH: usize = 88;

/// `Σ leftᵀ·right` over tokens: a row for each column of the left, and a column for each of the right.
pub(super) struct OuterProducts {
    /// Padded to whole strips.
    sums: Rows,
    columns: usize,
    /// Left and right are the same, so only the lower triangle is summed.
    symmetric: bool,
}

impl OuterProducts {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self {
            sums: Rows::zeros(rows, columns.next_multiple_of(STRIP)),
            columns,
            symmetric: false,
        }
    }

    pub fn symmetric(size: usize) -> Self {
        Self {
            symmetric: true,
            ..Self::new(size, size)
        }
    }

    /// `left` is transposed: it has a column for each token.
    pub fn add(&mut self, pool: &Pool, left: &Rows, right: &Rows) {
        let symmetric = self.symmetric;
        let rows = self.sums.count();
        pool.for_each(self.sums.view_mut().tiles(rows, STRIP), |(_, column, mut sums)| {
            let first_row = if symmetric { column } else { 0 };
            let width = STRIP.min(right.width() - column);
            let mut strip = Rows::zeros(right.count(), STRIP);
            strip
                .rows_mut()
                .zip(right.rows())
                .for_each(|(to, from)| to[..width].copy_from_slice(&from[column..][..width]));
            let mut total = Rows::zeros(rows - first_row, STRIP);
            for (part, strip) in strip.chunks(DEPTH * STRIP).enumerate() {
                let left = left
                    .view()
                    .part(first_row..rows, part * DEPTH..part * DEPTH + strip.len() / STRIP);
                Isa::best().multiply_add(left, View::new(strip, STRIP), total.view_mut());
            }
            for (row, total) in total.rows().enumerate() {
                sums.row(first_row + row)
                    .iter_mut()
                    .zip(total)
                    .for_each(|(sum, x)| *sum += x);
            }
        });
    }

    fn get(&self, row: usize, column: usize) -> f32 {
        if self.symmetric && column > row {
            self.sums.row(column)[row]
        } else {
            self.sums.row(row)[column]
        }
    }

    pub fn to_rows(&self) -> Rows {
        let values = (0..self.sums.count()).flat_map(|row| (0..self.columns).map(move |column| self.get(row, column)));
        Rows::from_values(values.collect(), self.columns)
    }
}
