//! A blocked, multithreaded Cholesky factorisation `A = Uᵀ·U`, and the triangular solves that go with it.
//!
//! Error feedback (`feedback.rs`) reads the factor of a damped Hessian, and drift correction (`drift.rs`) solves with
//! one. The matrix is cut into square blocks of [`STRIP`] rows, so that nearly all the work is f32 GEMM. Only the
//! blocks on the diagonal are factored by scalar code, in f64.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use ggmill_kernels::{Float, Isa, STRIP, View, ViewMut};

use crate::common::ranges;
use crate::ops::{Pool, Rows};

/// The number of a strip's rows that go through one GEMM call. That many fit in the L1 cache.
const GEMM_DEPTH: usize = 96;
/// The number of right-hand sides that one thread solves at a time, which is enough to amortise reading the factor.
const SOLVED_ROWS_PER_TASK: usize = 144;
/// The number of entries in a square block.
const BLOCK_LEN: usize = STRIP * STRIP;

/// A square block in f64.
type Block = [[f64; STRIP]; STRIP];

/// The upper triangular factor U of a symmetric matrix `A = Uᵀ·U`. It is padded with the identity to whole blocks.
pub(super) struct CholeskyFactor {
    /// U, cut into vertical strips of [`STRIP`] columns. Each strip runs from row 0 to the end of its block on the
    /// diagonal.
    strips: Vec<Rows>,
    /// The inverse of each block on U's diagonal, with which a triangular solve becomes a GEMM.
    diagonal_inverses: Vec<Rows>,
}

/// Computes `sums += a·b`. Both `b` and `sums` are [`STRIP`] wide, and rows of `b` beyond the width of `a` are ignored.
fn add_product(a: View, b: &[f32], sums: &mut [f32]) {
    for depth in ranges::split_range(0..a.columns(), GEMM_DEPTH) {
        let b = View::new(&b[depth.start * STRIP..depth.end * STRIP], STRIP);
        Isa::best().multiply_add(a.part(0..a.rows(), depth), b, ViewMut::new(sums, STRIP));
    }
}

/// Returns `a·b`, where `b` is as for [`add_product`].
fn product(a: View, b: &[f32]) -> Rows {
    let mut product = Rows::zeros(a.rows(), STRIP);
    add_product(a, b, &mut product);
    product
}

/// Returns `a·bᵀ`, computed on this thread. The rows of `b` are as long as those of `a`.
pub(super) fn times_transposed(a: View, b: &[f32]) -> Rows {
    let mut product = Rows::scratch(a.rows(), b.len() / a.columns());
    Isa::best().multiply_floats(Float::F32, bytemuck::cast_slice(b), a, product.view_mut());
    product
}

/// Replaces a block on the diagonal by its Cholesky factor, and returns the factor's inverse, or `None` if the block is
/// not positive definite. Every later block of the row is multiplied by that inverse, so both are computed in f64.
fn factor_diagonal_block(block: &mut [f32]) -> Option<Rows> {
    let mut upper: Block = [[0.0; STRIP]; STRIP];
    for row in 0..STRIP {
        let (rows_above, rest) = upper.split_at_mut(row);
        // Only the part of the row from the diagonal on is computed.
        let current = &mut rest[0][row..];
        for (x, &entry) in current.iter_mut().zip(&block[row * STRIP + row..]) {
            *x = entry.into();
        }
        for above in rows_above {
            for (x, entry) in current.iter_mut().zip(&above[row..]) {
                *x -= above[row] * entry;
            }
        }
        let pivot = current[0].sqrt();
        if !(pivot as f32).is_normal() {
            return None;
        }
        for x in current {
            *x /= pivot;
        }
    }
    for (entry, &x) in block.iter_mut().zip(upper.as_flattened()) {
        *entry = x as f32;
    }
    Some(invert_upper_triangular(&upper))
}

/// Inverts `upper` by back substitution, and rounds the result to f32.
fn invert_upper_triangular(upper: &Block) -> Rows {
    let mut inverse: Block = [[0.0; STRIP]; STRIP];
    for row in (0..STRIP).rev() {
        let (rest, rows_below) = inverse.split_at_mut(row + 1);
        let current = &mut rest[row];
        current[row] = 1.0;
        for (below, coefficient) in rows_below.iter().zip(&upper[row][row + 1..]) {
            for (x, entry) in current.iter_mut().zip(below) {
                *x -= coefficient * entry;
            }
        }
        for x in current {
            *x /= upper[row][row];
        }
    }
    Rows::from_values(inverse.as_flattened().iter().map(|&x| x as f32).collect(), STRIP)
}

impl CholeskyFactor {
    /// Factors the symmetric [size, size] matrix A whose entries are `entry(row, column)`. Returns `None` if it is not
    /// positive definite.
    pub fn new(pool: &Pool, size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Option<Self> {
        let padded_entry = |row: usize, column: usize| {
            if row.max(column) < size {
                entry(row, column)
            } else {
                f32::from(row == column)
            }
        };
        // The strips start as A, and are turned into U in place.
        let mut strips = pool.map((0..size).step_by(STRIP), |first_column| {
            let len = (first_column + STRIP) * STRIP;
            let entries = (0..len).map(|index| padded_entry(index / STRIP, first_column + index % STRIP));
            Rows::from_values(entries.collect(), STRIP)
        });

        // Each turn finishes one row i of blocks. With Sᵢⱼ = Aᵢⱼ − Σ_{k<i} Uₖᵢᵀ·Uₖⱼ, the block Uᵢᵢ is the factor of
        // Sᵢᵢ, and each block Uᵢⱼ to its right is Uᵢᵢ⁻ᵀ·Sᵢⱼ.
        let mut diagonal_inverses = Vec::new();
        for i in 0..strips.len() {
            let (diagonal_strip, later_strips) = strips[i..].split_first_mut()?;
            // This is −Uₖᵢᵀ for all k < i, side by side.
            let mut negated_above = diagonal_strip.select(0..i * STRIP).transposed();
            negated_above.scale(-1.0);
            let subtract_rows_above = |strip: &mut Rows| {
                let (finished, rest) = strip.split_at_mut(i * BLOCK_LEN);
                if i > 0 {
                    add_product(negated_above.view(), finished, &mut rest[..BLOCK_LEN]);
                }
            };

            subtract_rows_above(diagonal_strip);
            let inverse = factor_diagonal_block(&mut diagonal_strip[i * BLOCK_LEN..])?;
            let inverse_transposed = inverse.transposed();
            pool.for_each(later_strips, |strip| {
                subtract_rows_above(strip);
                let block = &mut strip[i * BLOCK_LEN..][..BLOCK_LEN];
                let solved = product(inverse_transposed.view(), block);
                block.copy_from_slice(&solved);
            });
            diagonal_inverses.push(inverse);
        }
        Some(Self {
            strips,
            diagonal_inverses,
        })
    }

    /// An entry of U. `row` must be at most `column`.
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.strips[column / STRIP][row * STRIP + column % STRIP]
    }

    /// Replaces each row b of `rows` by the solution x of `x·A = b`, which is `b·U⁻¹·U⁻ᵀ`.
    pub fn solve_rows(&self, pool: &Pool, rows: &mut Rows) {
        let size = rows.width();
        pool.for_each(rows.chunks_mut(SOLVED_ROWS_PER_TASK * size), |chunk| {
            let mut padded = Rows::zeros(chunk.len() / size, self.strips.len() * STRIP);
            for (padded_row, row) in padded.rows_mut().zip(chunk.chunks_exact(size)) {
                padded_row[..size].copy_from_slice(row);
            }
            self.substitute_forwards(&mut padded);
            self.substitute_backwards(&mut padded);
            for (row, padded_row) in chunk.chunks_exact_mut(size).zip(padded.rows()) {
                row.copy_from_slice(&padded_row[..size]);
            }
        });
    }

    /// Replaces `x` by `x·U⁻¹`, one strip of columns at a time, from the first to the last.
    fn substitute_forwards(&self, x: &mut Rows) {
        for (index, (strip, inverse)) in self.strips.iter().zip(&self.diagonal_inverses).enumerate() {
            let first_column = index * STRIP;
            // This starts as what the solved columns contribute to the strip, and becomes what is left without that.
            let mut remainder = product(x.view().part(0..x.count(), 0..first_column), strip);
            for (remainder_row, row) in remainder.rows_mut().zip(x.rows()) {
                for (entry, right_side) in remainder_row.iter_mut().zip(&row[first_column..]) {
                    *entry = right_side - *entry;
                }
            }
            set_strip(x, first_column, &product(remainder.view(), inverse));
        }
    }

    /// Replaces `x` by `x·U⁻ᵀ`, one strip of columns at a time, from the last to the first.
    fn substitute_backwards(&self, x: &mut Rows) {
        for (index, (strip, inverse)) in self.strips.iter().zip(&self.diagonal_inverses).enumerate().rev() {
            let columns = index * STRIP..(index + 1) * STRIP;
            let solved = times_transposed(x.view().part(0..x.count(), columns.clone()), inverse);
            set_strip(x, columns.start, &solved);
            if index > 0 {
                // Subtract what the solved strip contributes to all the columns before it.
                let contributions = times_transposed(solved.view(), &strip[..index * BLOCK_LEN]);
                for (row, contribution_row) in x.rows_mut().zip(contributions.rows()) {
                    for (entry, contribution) in row.iter_mut().zip(contribution_row) {
                        *entry -= contribution;
                    }
                }
            }
        }
    }
}

/// Copies `strip` into the [`STRIP`] columns of `rows` that start at `first_column`.
fn set_strip(rows: &mut Rows, first_column: usize, strip: &Rows) {
    for (row, strip_row) in rows.rows_mut().zip(strip.rows()) {
        row[first_column..][..STRIP].copy_from_slice(strip_row);
    }
}

#[cfg(test)]
mod tests {
    use super::super::reference::noise;
    use super::*;

    #[test]
    fn the_factor_multiplies_back_to_the_matrix_and_solving_undoes_multiplication() {
        let pool = Pool::new(2);
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, 32, 64, 96, 288] {
            let samples = noise(&mut random, size, 2 * size + 8);
            let matrix = times_transposed(samples.view(), &samples);
            let factor = CholeskyFactor::new(&pool, size, |row, column| matrix.row(row)[column]).unwrap();
            for a in 0..size {
                for b in a..size {
                    let product: f32 = (0..=a).map(|k| factor.get(k, a) * factor.get(k, b)).sum();
                    assert!((product - matrix.row(a)[b]).abs() < 1e-3, "{size}: {a}, {b}");
                }
            }

            let expected = noise(&mut random, 150, size);
            let mut found = times_transposed(expected.view(), &matrix);
            factor.solve_rows(&pool, &mut found);
            for (found, expected) in found.iter().zip(expected.iter()) {
                assert!((found - expected).abs() < 1e-3, "{size}");
            }
        }
    }

    #[test]
    fn a_matrix_that_is_not_positive_definite_has_no_factor() {
        for last_entry in [0.0, -1.0, f32::NAN, f32::INFINITY] {
            // This is the identity, apart from its last entry, which is in the second block.
            let entry = |row, column| {
                if (row, column) == (69, 69) {
                    last_entry
                } else {
                    f32::from(row == column)
                }
            };
            assert!(CholeskyFactor::new(&Pool::new(1), 70, entry).is_none(), "{last_entry}");
        }
    }
}
