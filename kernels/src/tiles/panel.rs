//! Large products in about 12 bits, for calibration. x86-64 multiplies pairs of 16-bit integers at up to twice the rate
//! of floats. On other CPUs a panel holds floats.

use bytemuck::{Pod, Zeroable};

use super::STRIP;
use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::numbers::largest_bits;
use crate::view::{View, ViewMut};

/// Numbers of a vector that share a scale.
const DEPTH: usize = 256;
/// The sum of [`DEPTH`] products of these just fits an i32.
const TOP: f32 = 2896.0;
const TILE_ROWS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u32; 16]);

/// Up to [`STRIP`] vectors of equal length, laid out for the instruction set that packed them.
pub struct Panel {
    blocks: Vec<Block>,
    count: usize,
    len: usize,
}

/// Up to [`DEPTH`] numbers of each vector.
struct Block {
    /// A tile's width of vectors at a time; within that, step by step.
    words: Vec<Line>,
    scales: [f32; STRIP],
}

const fn per_word<S: Simd>() -> usize {
    if S::MULTIPLIES_HALVES { 2 } else { 1 }
}

const fn tile_width<S: Simd>() -> usize {
    S::TILE_VECTORS * S::LANES
}

impl Block {
    #[inline(always)]
    fn zeros<S: Simd>(depth: usize) -> Self {
        Self {
            words: vec![Line::zeroed(); depth.div_ceil(per_word::<S>()) * STRIP / 16],
            scales: [0.0; STRIP],
        }
    }

    fn steps(&self) -> usize {
        self.words.len() * 16 / STRIP
    }
}

/// NaN stays NaN in the scale, and so shows in the result.
#[inline(always)]
fn scale_and_gain(largest: f32) -> (f32, f32) {
    (largest / TOP, TOP / largest.max(1e-30))
}

/// `second` is left out where a word is one float.
#[inline(always)]
fn word<S: Simd>(first: f32, second: f32) -> u32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    if S::MULTIPLIES_HALVES {
        (first + ROUNDER).to_bits() & 0xffff | (second + ROUNDER).to_bits() << 16
    } else {
        first.to_bits()
    }
}

#[inline(always)]
fn block_of_rows<S: Simd>(_: S, rows: View) -> Block {
    let width = tile_width::<S>();
    let mut block = Block::zeros::<S>(rows.columns());
    let steps = block.steps();
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut block.words);
    let mut values = [0.0; DEPTH];
    let mut own = [0; DEPTH];
    for vector in 0..rows.rows() {
        values[..rows.columns()].copy_from_slice(rows.row(vector));
        let (scale, gain) = scale_and_gain(f32::from_bits(largest_bits(&values)));
        block.scales[vector] = scale;
        for (own, numbers) in own.iter_mut().zip(values.chunks_exact(per_word::<S>())) {
            *own = word::<S>(numbers[0] * gain, numbers[per_word::<S>() - 1] * gain);
        }
        let tile = &mut words[vector / width * steps * width..][..steps * width];
        for (step, &own) in tile.chunks_exact_mut(width).zip(&own) {
            step[vector % width] = own;
        }
    }
    block
}

#[inline(always)]
fn block_of_columns<S: Simd>(_: S, columns: View, weights: &[f32]) -> Block {
    let width = tile_width::<S>();
    let mut block = Block::zeros::<S>(columns.rows());
    let steps = block.steps();
    let mut values = [[0.0f32; STRIP]; DEPTH];
    let mut largest = [0u32; STRIP];
    for ((row, values), weight) in (0..columns.rows()).zip(&mut values).zip(weights) {
        values
            .iter_mut()
            .zip(columns.row(row))
            .for_each(|(to, x)| *to = x * weight);
        largest
            .iter_mut()
            .zip(values)
            .for_each(|(largest, x)| *largest = x.abs().to_bits().max(*largest));
    }
    let mut gains = [0.0; STRIP];
    for ((scale, gain), largest) in block.scales.iter_mut().zip(&mut gains).zip(largest) {
        (*scale, *gain) = scale_and_gain(f32::from_bits(largest));
    }
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut block.words);
    for (tile, words) in words.chunks_exact_mut(steps * width).enumerate() {
        for (words, rows) in words.chunks_exact_mut(width).zip(values.chunks_exact(per_word::<S>())) {
            for (own, at) in words.iter_mut().zip(tile * width..) {
                *own = word::<S>(rows[0][at] * gains[at], rows[per_word::<S>() - 1][at] * gains[at]);
            }
        }
    }
    block
}

impl Isa {
    /// Each row is a vector.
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

    /// Each column is a vector, after each row has been multiplied by its weight.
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

    /// `c[i][j] += aᵢ·bⱼ`, for panels that this instruction set packed.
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
            c.row(row).iter_mut().zip(sums).for_each(|(c, sum)| *c += sum);
        }
    }
}

#[inline(always)]
fn multiply_blocks<S: Simd>(s: S, a: &Block, b: &Block, sums: &mut [[f32; STRIP]]) {
    let width = tile_width::<S>();
    let tile_len = a.steps() * width;
    let [a_words, b_words]: [&[u32]; 2] = [bytemuck::cast_slice(&a.words), bytemuck::cast_slice(&b.words)];
    for (tile, right) in b_words.chunks_exact(tile_len).enumerate() {
        let right: &[S::I] = bytemuck::cast_slice(right);
        for (quad, sums) in sums.chunks_exact_mut(TILE_ROWS).enumerate() {
            let first = quad * TILE_ROWS;
            let left = &a_words[first / width * tile_len..][..tile_len];
            let mut dots = [[s.splat_bits(0); 4]; TILE_ROWS];
            // Two steps to a turn of the loop, since its own instructions compete with the multiplications.
            let mut lefts = left.chunks_exact(2 * width);
            let mut rights = right.chunks_exact(2 * S::TILE_VECTORS);
            for (left, right) in (&mut lefts).zip(&mut rights) {
                step(s, &left[first % width..], right, &mut dots);
                step(s, &left[width + first % width..], &right[S::TILE_VECTORS..], &mut dots);
            }
            if !lefts.remainder().is_empty() {
                step(s, &lefts.remainder()[first % width..], rights.remainder(), &mut dots);
            }
            for (row, (sums, dots)) in sums.iter_mut().zip(dots).enumerate() {
                for (vector, &dot) in dots[..S::TILE_VECTORS].iter().enumerate() {
                    let at = tile * width + vector * S::LANES;
                    let dot = if S::MULTIPLIES_HALVES {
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

#[inline(always)]
fn step<S: Simd>(s: S, left: &[u32], right: &[S::I], dots: &mut [[S::I; 4]; TILE_ROWS]) {
    for (dots, &word) in dots.iter_mut().zip(&left[..TILE_ROWS]) {
        for (dot, &right) in dots.iter_mut().zip(&right[..S::TILE_VECTORS]) {
            *dot = s.multiply_add_words(s.splat_bits(word), right, *dot);
        }
    }
}
