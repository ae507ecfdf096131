//! The Cholesky factorisation, in blocks that the float tile multiplies, on all threads.

use ggmill_kernels::{Float, Isa, STRIP, View, ViewMut};

use crate::common::ranges;
use crate::ops::{Pool, Rows};

/// Rows of a strip that go through a product together: they then fit the first-level cache.
const DEPTH: usize = 96;
/// Rows that one thread divides at a time: enough to share the reading of the factor.
const DIVIDED_ROWS: usize = 144;
const BLOCK: usize = STRIP * STRIP;

/// The upper triangular U of a matrix `Uᵀ·U`, padded with the identity to whole strips.
pub(super) struct Factor {
    /// Each strip of columns, down to the foot of its block on the diagonal.
    strips: Vec<Rows>,
    /// The inverse of each block on the diagonal.
    inverses: Vec<Rows>,
}

/// `sums += a·b`, where `b` is one strip wide.
fn add_product(a: View, b: &[f32], sums: &mut [f32]) {
    for depth in ranges::cut(0..a.columns(), DEPTH) {
        let b = View::new(&b[depth.start * STRIP..depth.end * STRIP], STRIP);
        Isa::best().multiply_add(a.part(0..a.rows(), depth), b, ViewMut::new(sums, STRIP));
    }
}

fn product(a: View, b: &[f32]) -> Rows {
    let mut product = Rows::zeros(a.rows(), STRIP);
    add_product(a, b, &mut product);
    product
}

/// `a·bᵀ`, on this thread. `b` has rows as long as those of `a`.
pub(super) fn times_transposed(a: View, b: &[f32]) -> Rows {
    let mut product = Rows::scratch(a.rows(), b.len() / a.columns());
    Isa::best().multiply_floats(Float::F32, bytemuck::cast_slice(b), a, product.view_mut());
    product
}

/// Replaces the upper triangle of one block by its factor, and returns the factor's inverse. Every later block is
/// multiplied by that, so it is worked out in f64.
fn factor_block(block: &mut [f32]) -> Option<Rows> {
    let mut upper = [[0.0f64; STRIP]; STRIP];
    for row in 0..STRIP {
        let (above, rest) = upper.split_at_mut(row);
        let own = &mut rest[0][row..];
        own.iter_mut()
            .zip(&block[row * STRIP + row..])
            .for_each(|(x, &entry)| *x = entry.into());
        for earlier in above {
            own.iter_mut()
                .zip(&earlier[row..])
                .for_each(|(x, other)| *x -= earlier[row] * other);
        }
        let pivot = Some(own[0].sqrt()).filter(|&pivot| (pivot as f32).is_normal())?;
        own.iter_mut().for_each(|x| *x /= pivot);
    }
    let mut inverse = [[0.0f64; STRIP]; STRIP];
    for row in (0..STRIP).rev() {
        let (rest, below) = inverse.split_at_mut(row + 1);
        let own = &mut rest[row];
        own[row] = 1.0;
        for (later, share) in below.iter().zip(&upper[row][row + 1..]) {
            own.iter_mut().zip(later).for_each(|(x, other)| *x -= share * other);
        }
        own.iter_mut().for_each(|x| *x /= upper[row][row]);
    }
    block
        .iter_mut()
        .zip(upper.as_flattened())
        .for_each(|(to, &x)| *to = x as f32);
    Some(Rows::from_values(
        inverse.as_flattened().iter().map(|&x| x as f32).collect(),
        STRIP,
    ))
}

impl Factor {
    /// Of the symmetric matrix with these entries. `None` if it is not positive definite.
    pub fn new(pool: &Pool, size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Option<Self> {
        let padded = |row: usize, column: usize| {
            if row.max(column) < size {
                entry(row, column)
            } else {
                f32::from(row == column)
            }
        };
        let mut strips = pool.map((0..size).step_by(STRIP), |first| {
            let entries = (0..(first + STRIP) * STRIP).map(|at| padded(at / STRIP, first + at % STRIP));
            Rows::from_values(entries.collect(), STRIP)
        });
        let mut inverses = Vec::new();
        // One row of blocks after another: take off what the rows above account for, and divide by the diagonal block.
        for index in 0..strips.len() {
            let (strip, later) = strips[index..].split_first_mut()?;
            let mut above = strip.select(0..index * STRIP).transposed();
            above.scale(-1.0);
            let reduce = |strip: &mut Rows| {
                let (done, block) = strip.split_at_mut(index * BLOCK);
                if index > 0 {
                    add_product(above.view(), done, &mut block[..BLOCK]);
                }
            };
            reduce(strip);
            let inverse = factor_block(&mut strip[index * BLOCK..])?;
            let transposed = inverse.transposed();
            pool.for_each(later, |strip| {
                reduce(strip);
                let block = &mut strip[index * BLOCK..][..BLOCK];
                let divided = product(transposed.view(), block);
                block.copy_from_slice(&divided);
            });
            inverses.push(inverse);
        }
        Some(Self { strips, inverses })
    }

    /// `row` is at most `column`.
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.strips[column / STRIP][row * STRIP + column % STRIP]
    }

    /// Multiplies each row by the inverse of the matrix.
    pub fn divide(&self, pool: &Pool, rows: &mut Rows) {
        let size = rows.width();
        pool.for_each(rows.chunks_mut(DIVIDED_ROWS * size), |rows| {
            let mut padded = Rows::zeros(rows.len() / size, self.strips.len() * STRIP);
            padded
                .rows_mut()
                .zip(rows.chunks_exact(size))
                .for_each(|(to, from)| to[..size].copy_from_slice(from));
            self.divide_by_upper(&mut padded);
            self.divide_by_lower(&mut padded);
            rows.chunks_exact_mut(size)
                .zip(padded.rows())
                .for_each(|(to, from)| to.copy_from_slice(&from[..size]));
        });
    }

    fn divide_by_upper(&self, x: &mut Rows) {
        for (index, (strip, inverse)) in self.strips.iter().zip(&self.inverses).enumerate() {
            let first = index * STRIP;
            let mut remainder = product(x.view().part(0..x.count(), 0..first), strip);
            for (remainder, row) in remainder.rows_mut().zip(x.rows()) {
                remainder
                    .iter_mut()
                    .zip(&row[first..])
                    .for_each(|(known, whole)| *known = whole - *known);
            }
            set_strip(x, first, &product(remainder.view(), inverse));
        }
    }

    fn divide_by_lower(&self, x: &mut Rows) {
        for (index, (strip, inverse)) in self.strips.iter().zip(&self.inverses).enumerate().rev() {
            let first = index * STRIP;
            let solved = times_transposed(x.view().part(0..x.count(), first..first + STRIP), inverse);
            set_strip(x, first, &solved);
            if index > 0 {
                let known = times_transposed(solved.view(), &strip[..index * BLOCK]);
                for (row, known) in x.rows_mut().zip(known.rows()) {
                    row.iter_mut().zip(known).for_each(|(x, known)| *x -= known);
                }
            }
        }
    }
}

fn set_strip(rows: &mut Rows, first_column: usize, strip: &Rows) {
    rows.rows_mut()
        .zip(strip.rows())
        .for_each(|(row, part)| row[first_column..][..STRIP].copy_from_slice(part));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(random: &mut fastrand::Rng, count: usize, width: usize) -> Rows {
        Rows::from_values((0..count * width).map(|_| random.f32() - 0.5).collect(), width)
    }

    #[test]
    fn the_factor_multiplies_back_to_the_matrix_and_division_undoes_multiplication() {
        let pool = Pool::new(2);
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, 32, 64, 96, 288] {
            let samples = noise(&mut random, size, 2 * size + 8);
            let matrix = times_transposed(samples.view(), &samples);
            let factor = Factor::new(&pool, size, |row, column| matrix.row(row)[column]).unwrap();
            for (a, b) in (0..size).flat_map(|a| (a..size).map(move |b| (a, b))) {
                let product: f32 = (0..=a).map(|k| factor.get(k, a) * factor.get(k, b)).sum();
                assert!((product - matrix.row(a)[b]).abs() < 1e-3, "{size}: {a}, {b}");
            }
            let expected = noise(&mut random, 150, size);
            let mut found = times_transposed(expected.view(), &matrix);
            factor.divide(&pool, &mut found);
            assert!(
                found
                    .iter()
                    .zip(expected.iter())
                    .all(|(found, expected)| (found - expected).abs() < 1e-3),
                "{size}"
            );
        }
    }

    #[test]
    fn a_matrix_that_is_not_positive_definite_has_no_factor() {
        for last in [0.0, -1.0, f32::NAN, f32::INFINITY] {
            let entry = |row, column| {
                if (row, column) == (69, 69) {
                    last
                } else {
                    f32::from(row == column)
                }
            };
            assert!(Factor::new(&Pool::new(1), 70, entry).is_none(), "{last}");
        }
    }
}
