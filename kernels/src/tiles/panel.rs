//! Large matrix products at about 12 bits of precision, for calibration.
//!
//! x86-64 multiplies pairs of 16-bit integers at up to twice the rate of f32. So each operand is first packed into a
//! [`Panel`]: up to 64 of its rows or columns, quantized to i16 and stored in the order in which the GEMM reads them.
//! On other CPUs a panel holds floats.
//!
//! Here, a vector of a panel is one of those rows or columns, and the product of two panels is the dot product of every
//! vector of one with every vector of the other. A word is 32 bits: two consecutive numbers of a vector as i16, or one
//! as f32. A step of the GEMM multiplies one word of each vector, and a tile is the part of the result that stays in
//! registers.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use bytemuck::{Pod, Zeroable};

use super::STRIP;
use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::numbers::largest_magnitude_bits;
use crate::view::{View, ViewMut};

/// How many consecutive numbers of a vector share a scale.
const DEPTH: usize = 256;
/// The largest magnitude of a quantized number. The sum of [`DEPTH`] products of two such numbers just fits in an i32.
const MAX_LEVEL: f32 = 2896.0;
/// How many vectors of the left operand a tile covers.
const TILE_ROWS: usize = 4;

/// Sixteen words that are aligned to a cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u32; 16]);

/// Up to [`STRIP`] rows or columns of a matrix, packed for [`Isa::multiply_add_panels`]. Only the instruction set that
/// packed a panel can multiply it.
pub struct Panel {
    blocks: Vec<Block>,
    /// How many vectors the panel holds.
    count: usize,
    /// How many numbers each vector has.
    len: usize,
}

/// Up to [`DEPTH`] consecutive numbers of each vector of a panel.
struct Block {
    /// The quantized numbers, in the shape `[STRIP / tile_width][steps][tile_width]`. The first and the last index
    /// together select the vector.
    words: Vec<CacheLine>,
    /// The scale of each vector.
    scales: [f32; STRIP],
}

/// Returns how many numbers a word holds.
const fn numbers_per_word<S: Simd>() -> usize {
    if S::MULTIPLIES_I16_PAIRS { 2 } else { 1 }
}

/// Returns how many vectors of the right operand a tile covers.
const fn tile_width<S: Simd>() -> usize {
    S::TILE_VECTORS * S::LANES
}

impl Block {
    /// Allocates a block for `depth` numbers of each vector, all zero.
    #[inline(always)]
    fn zeros<S: Simd>(depth: usize) -> Self {
        Self {
            words: vec![CacheLine::zeroed(); depth.div_ceil(numbers_per_word::<S>()) * STRIP / 16],
            scales: [0.0; STRIP],
        }
    }

    /// Returns how many words each vector has in this block.
    fn steps(&self) -> usize {
        self.words.len() * 16 / STRIP
    }
}

/// Returns the scale for numbers whose largest magnitude is `largest`, and its inverse. A NaN stays NaN in the scale,
/// and so shows in the product.
#[inline(always)]
fn scale_and_inverse(largest: f32) -> (f32, f32) {
    (largest / MAX_LEVEL, MAX_LEVEL / largest.max(1e-30))
}

/// Rounds two scaled numbers to i16 and packs them into a word. Where a word is one f32, it holds only `first`.
#[inline(always)]
fn pack_word<S: Simd>(first: f32, second: f32) -> u32 {
    // Adding 1.5·2²³ to a float leaves its nearest integer in the low bits.
    const ROUNDING_MAGIC: f32 = 12_582_912.0;
    if S::MULTIPLIES_I16_PAIRS {
        (first + ROUNDING_MAGIC).to_bits() & 0xffff | (second + ROUNDING_MAGIC).to_bits() << 16
    } else {
        first.to_bits()
    }
}

/// Packs a block in which each row of `rows` is a vector. There are at most [`DEPTH`] columns.
#[inline(always)]
fn block_of_rows<S: Simd>(_: S, rows: View) -> Block {
    let width = tile_width::<S>();
    let mut block = Block::zeros::<S>(rows.columns());
    let steps = block.steps();
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut block.words);
    let mut values = [0.0; DEPTH];
    let mut packed = [0; DEPTH];
    for vector in 0..rows.rows() {
        values[..rows.columns()].copy_from_slice(rows.row(vector));
        let (scale, inv_scale) = scale_and_inverse(f32::from_bits(largest_magnitude_bits(&values)));
        block.scales[vector] = scale;
        for (packed, numbers) in packed.iter_mut().zip(values.chunks_exact(numbers_per_word::<S>())) {
            *packed = pack_word::<S>(numbers[0] * inv_scale, numbers[numbers_per_word::<S>() - 1] * inv_scale);
        }
        let tile = &mut words[vector / width * steps * width..][..steps * width];
        for (step, &packed) in tile.chunks_exact_mut(width).zip(&packed) {
            step[vector % width] = packed;
        }
    }
    block
}

/// Packs a block in which each column of `columns` is a vector, after multiplying each row by its entry of `weights`.
/// There are at most [`DEPTH`] rows.
#[inline(always)]
fn block_of_columns<S: Simd>(_: S, columns: View, weights: &[f32]) -> Block {
    let width = tile_width::<S>();
    let mut block = Block::zeros::<S>(columns.rows());
    let steps = block.steps();
    let mut values = [[0.0f32; STRIP]; DEPTH];
    let mut largest = [0u32; STRIP];
    for ((row, values), weight) in (0..columns.rows()).zip(&mut values).zip(weights) {
        for (value, x) in values.iter_mut().zip(columns.row(row)) {
            *value = x * weight;
        }
        for (largest, value) in largest.iter_mut().zip(values) {
            *largest = value.abs().to_bits().max(*largest);
        }
    }
    let mut inv_scales = [0.0; STRIP];
    for ((scale, inv_scale), largest) in block.scales.iter_mut().zip(&mut inv_scales).zip(largest) {
        (*scale, *inv_scale) = scale_and_inverse(f32::from_bits(largest));
    }
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut block.words);
    for (tile, words) in words.chunks_exact_mut(steps * width).enumerate() {
        for (words, rows) in words
            .chunks_exact_mut(width)
            .zip(values.chunks_exact(numbers_per_word::<S>()))
        {
            for (packed, at) in words.iter_mut().zip(tile * width..) {
                *packed = pack_word::<S>(
                    rows[0][at] * inv_scales[at],
                    rows[numbers_per_word::<S>() - 1][at] * inv_scales[at],
                );
            }
        }
    }
    block
}

impl Isa {
    /// Packs up to [`STRIP`] rows into a panel, with each row as one vector.
    pub fn pack_rows(self, rows: View) -> Panel {
        let [count, len] = [rows.rows(), rows.columns()];
        assert!(count <= STRIP);
        let block = |first: usize| {
            with_simd!(self, |s| block_of_rows(
                s,
                rows.part(0..count, first..len.min(first + DEPTH))
            ))
        };
        Panel {
            blocks: (0..len).step_by(DEPTH).map(block).collect(),
            count,
            len,
        }
    }

    /// Packs up to [`STRIP`] columns into a panel, with each column as one vector. Each row is first multiplied by its
    /// entry of `weights`.
    pub fn pack_columns(self, columns: View, weights: &[f32]) -> Panel {
        let [count, len] = [columns.columns(), columns.rows()];
        assert!(count <= STRIP && weights.len() == len);
        let block = |first: usize| {
            with_simd!(self, |s| block_of_columns(
                s,
                columns.part(first..len.min(first + DEPTH), 0..count),
                &weights[first..]
            ))
        };
        Panel {
            blocks: (0..len).step_by(DEPTH).map(block).collect(),
            count,
            len,
        }
    }

    /// Computes `c[i][j] += aᵢ·bⱼ`, where aᵢ is vector i of `a` and bⱼ is vector j of `b`. This instruction set must
    /// have packed both panels.
    pub fn multiply_add_panels(self, a: &Panel, b: &Panel, mut c: ViewMut) {
        assert!(a.len == b.len && c.rows() == a.count && c.columns() == b.count);
        let mut sums = [[0.0; STRIP]; STRIP];
        let sums = &mut sums[..a.count.next_multiple_of(TILE_ROWS)];
        for (a, b) in a.blocks.iter().zip(&b.blocks) {
            match self {
                #[cfg(target_arch = "x86_64")]
                Isa::Vnni(_, s) | Isa::Bf16(_, s, _) => with_simd!(@run s, multiply_blocks(s, a, b, sums)),
                _ => with_simd!(self, |s| multiply_blocks(s, a, b, sums)),
            }
        }
        for (row, sums) in sums[..a.count].iter().enumerate() {
            for (c, sum) in c.row(row).iter_mut().zip(sums) {
                *c += sum;
            }
        }
    }
}

/// Adds the dot product of vector i of `a` with vector j of `b` to `sums[i][j]`, one tile at a time.
#[inline(always)]
fn multiply_blocks<S: Simd>(s: S, a: &Block, b: &Block, sums: &mut [[f32; STRIP]]) {
    let width = tile_width::<S>();
    let tile_len = a.steps() * width;
    let [a_words, b_words]: [&[u32]; 2] = [bytemuck::cast_slice(&a.words), bytemuck::cast_slice(&b.words)];
    for (tile, right) in b_words.chunks_exact(tile_len).enumerate() {
        let right: &[S::I] = bytemuck::cast_slice(right);
        for (row_tile, sums) in sums.chunks_exact_mut(TILE_ROWS).enumerate() {
            let first = row_tile * TILE_ROWS;
            let left = &a_words[first / width * tile_len..][..tile_len];
            let mut dots = [[s.splat_bits(0); 4]; TILE_ROWS];
            // The loop is unrolled twice, since its own instructions compete with the multiplications.
            let mut lefts = left.chunks_exact(2 * width);
            let mut rights = right.chunks_exact(2 * S::TILE_VECTORS);
            for (left, right) in (&mut lefts).zip(&mut rights) {
                multiply_step(s, &left[first % width..], right, &mut dots);
                multiply_step(s, &left[width + first % width..], &right[S::TILE_VECTORS..], &mut dots);
            }
            if !lefts.remainder().is_empty() {
                multiply_step(s, &lefts.remainder()[first % width..], rights.remainder(), &mut dots);
            }
            for (row, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
                for (vector, &dot) in dots[..S::TILE_VECTORS].iter().enumerate() {
                    let at = tile * width + vector * S::LANES;
                    let dot = if S::MULTIPLIES_I16_PAIRS {
                        s.to_float(dot)
                    } else {
                        s.as_float(dot)
                    };
                    let scale = s.mul(s.splat(a.scales[first + row]), s.load(&b.scales[at..]));
                    s.store(s.mul_add(dot, scale, s.load(&sums[at..])), &mut sums[at..]);
                }
            }
        }
    }
}

/// Adds the products of one word of each of [`TILE_ROWS`] left vectors with one word of each of the tile's right
/// vectors.
#[inline(always)]
fn multiply_step<S: Simd>(s: S, left: &[u32], right: &[S::I], dots: &mut [[S::I; 4]; TILE_ROWS]) {
    for (dots, &word) in dots.iter_mut().zip(&left[..TILE_ROWS]) {
        for (dot, &right) in dots.iter_mut().zip(&right[..S::TILE_VECTORS]) {
            *dot = s.multiply_add_words(s.splat_bits(word), right, *dot);
        }
    }
}
