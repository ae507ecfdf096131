//! Sums of outer products, and Cholesky factors.

use faer::linalg::solvers::{Llt, Solve};
use faer::{Mat, MatMut, Side};

use crate::kernels::{Isa, STRIP, View};
use crate::ops::{Pool, Rows};

/// Tokens that go through a product together: their strip then fits the first-level cache.
const DEPTH: usize = 88;

/// `Σ leftᵀ·right` over tokens: a row for each column of the left, and a column for each of the right.
pub(super) struct Moments {
    /// Padded to whole strips.
    sums: Rows,
    columns: usize,
    /// Left and right are the same, so only the lower triangle is summed.
    symmetric: bool,
}

impl Moments {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { sums: Rows::zeros(rows, columns.next_multiple_of(STRIP)), columns, symmetric: false }
    }

    pub fn symmetric(size: usize) -> Self {
        Self { symmetric: true, ..Self::new(size, size) }
    }

    /// `left` is transposed: it has a column for each token.
    pub fn add(&mut self, pool: &Pool, left: &Rows, right: &Rows) {
        let (symmetric, rows) = (self.symmetric, self.sums.count());
        pool.for_each(self.sums.view_mut().tiles(rows, STRIP), |(_, column, mut sums)| {
            let (first_row, width) = (if symmetric { column } else { 0 }, STRIP.min(right.width() - column));
            let mut strip = Rows::zeros(right.count(), STRIP);
            strip
                .rows_mut()
                .zip(right.rows())
                .for_each(|(to, from)| to[..width].copy_from_slice(&from[column..][..width]));
            let mut total = Rows::zeros(rows - first_row, STRIP);
            for (part, strip) in strip.chunks(DEPTH * STRIP).enumerate() {
                let left = left.view().part(first_row..rows, part * DEPTH..part * DEPTH + strip.len() / STRIP);
                Isa::best().multiply_add(left, View::new(strip, STRIP), total.view_mut());
            }
            for (row, total) in total.rows().enumerate() {
                sums.row(first_row + row).iter_mut().zip(total).for_each(|(sum, x)| *sum += x);
            }
        });
    }

    pub fn get(&self, row: usize, column: usize) -> f32 {
        if self.symmetric && column > row { self.sums.row(column)[row] } else { self.sums.row(row)[column] }
    }

    pub fn to_rows(&self) -> Rows {
        let values = (0..self.sums.count()).flat_map(|row| (0..self.columns).map(move |column| self.get(row, column)));
        Rows::from_values(values.collect(), self.columns)
    }
}

/// `a·bᵀ`, on this thread.
pub(super) fn times_transposed(a: &Rows, b: &Rows) -> Rows {
    let mut product = Rows::scratch(a.count(), b.count());
    Isa::best().multiply_floats(crate::quant::TensorType::F32, bytemuck::cast_slice(b), a.view(), product.view_mut());
    product
}

/// The Cholesky factor L of a matrix `L·Lᵀ`.
pub(super) struct Factor(Llt<f32>);

impl Factor {
    /// Of the symmetric matrix with these entries. `None` if it is not positive definite.
    pub fn new(size: usize, entry: impl Fn(usize, usize) -> f32) -> Option<Self> {
        let matrix = Mat::from_fn(size, size, |row, column| if row >= column { entry(column, row) } else { 0.0 });
        matrix
            .llt(Side::Lower)
            .ok()
            .map(Self)
            .filter(|factor| (0..size).all(|index| factor.get(index, index).is_normal()))
    }

    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.0.L()[(row, column)]
    }

    /// Multiplies each row by the inverse of the matrix.
    pub fn divide(&self, pool: &Pool, rows: &mut Rows) {
        let size = rows.width();
        pool.for_each(rows.chunks_mut(144 * size), |rows| {
            let count = rows.len() / size;
            self.0.solve_in_place(MatMut::from_column_major_slice_mut(rows, size, count));
        });
    }
}
