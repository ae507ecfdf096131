//! Rounds activations to 8 bits, as llama.cpp does before it multiplies them with quantized weights.

use bytemuck::{Pod, Zeroable};

use crate::block::Layout;
use crate::block::strip::{CodeRange, Scaling};
use crate::isa::{Isa, Simd, with_simd};
use crate::rounding::numbers::largest_bits;
use crate::view::View;

/// 32 activations of one token. A matrix of them is stored by group, and within a group by token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedGroup {
    /// Signed bytes, four to a word.
    pub(super) codes: [u32; 8],
    pub(super) scale: f32,
    /// What a weight group's minimum or bias multiplies: the sum of all 32 values, or of each 16. Where whole blocks
    /// are summed, a bias has [`BiasSums`] instead.
    pub(super) sums: [f32; 2],
}

/// How activations are prepared for one type of weights. Types with equal formats can share them.
#[derive(Clone, Copy, PartialEq)]
pub struct ActivationFormat {
    /// How many share a scale: 32 as in Q8_0, or 256 as in Q8_K.
    block_len: usize,
    sums_of_16: bool,
    sum_factor: f32,
    bias_sums: Option<BiasSums>,
}

#[derive(Clone, Copy, PartialEq)]
enum BiasSums {
    /// The first sum of a block's first group is that of the whole block.
    OfBlock,
    /// Each half has the bits of two i16, not yet scaled: from the first two bytes of its words, and from the last two.
    InPairs,
}

impl ActivationFormat {
    pub(crate) const fn for_weights(layout: &Layout, codes: CodeRange) -> Self {
        let sum_factor = if codes.bias == 0 { 1.0 } else { -(codes.bias as f32) };
        Self {
            block_len: if layout.block_len == 256 { 256 } else { 32 },
            sums_of_16: layout.group_len == 16,
            sum_factor,
            bias_sums: match codes.scaling {
                Scaling::ByBlock if codes.bias != 0 => Some(BiasSums::OfBlock),
                Scaling::ByMultiples if codes.bias != 0 => Some(BiasSums::InPairs),
                _ => None,
            },
        }
    }
}

impl Isa {
    /// Quantizes `x` (tokens × columns, in whole blocks) into `groups` (groups × tokens).
    pub fn quantize_activations(self, format: ActivationFormat, x: View, groups: &mut [QuantizedGroup]) {
        assert_eq!(groups.len() * 32, x.rows() * x.columns());
        let bias_sums = format.bias_sums.filter(|_| self.sums_blocks());
        with_simd!(self, |s| {
            for token in 0..x.rows() {
                for (block, values) in x.row(token).chunks_exact(format.block_len).enumerate() {
                    let largest = largest_magnitude(values);
                    // Anything smaller is as good as zero, and would make the gain overflow.
                    let gain = 127.0 / largest.max(1e-30);
                    let first = block * (format.block_len / 32) * x.rows() + token;
                    let mut total = 0.0;
                    for (group, values) in values.as_chunks().0.iter().enumerate() {
                        let group = &mut groups[first + group * x.rows()];
                        group.scale = largest * (1.0 / 127.0);
                        fill_group(s, format, values, gain, group);
                        total += group.sums[0];
                        if bias_sums == Some(BiasSums::InPairs) {
                            group.sum_in_pairs(format.sum_factor as i16);
                        }
                    }
                    if bias_sums == Some(BiasSums::OfBlock) {
                        groups[first].sums[0] = total;
                    }
                }
            }
        })
    }
}

impl QuantizedGroup {
    #[inline(always)]
    fn sum_in_pairs(&mut self, factor: i16) {
        let halves: [[[i8; 4]; 4]; 2] = bytemuck::cast(self.codes);
        for (sums, words) in self.sums.iter_mut().zip(halves) {
            let mut pairs = [0i16; 2];
            for [a, b, c, d] in words {
                pairs[0] += i16::from(a) + i16::from(b);
                pairs[1] += i16::from(c) + i16::from(d);
            }
            *sums = bytemuck::cast([pairs[0] * factor, pairs[1] * factor]);
        }
    }
}

/// NaN if a value is, so that it reaches the scale and shows in the result.
#[inline(always)]
fn largest_magnitude(block: &[f32]) -> f32 {
    let mut largest = 0;
    // A group at a time, since a known length compiles to whole vectors and nothing else.
    for group in block.as_chunks::<32>().0 {
        largest = largest.max(largest_bits(group));
    }
    f32::from_bits(largest)
}

/// Sets the codes and sums of a group that has its scale.
#[inline(always)]
fn fill_group<S: Simd>(s: S, format: ActivationFormat, values: &[f32; 32], gain: f32, group: &mut QuantizedGroup) {
    let mut halves = [s.splat(0.0); 2];
    for at in (0..32).step_by(S::LANES) {
        let codes = s.round(s.mul(s.load(&values[at..]), s.splat(gain)));
        s.store_bytes(s.truncate(codes), &mut bytemuck::cast_slice_mut(&mut group.codes)[at..]);
        halves[at / 16] = s.add(halves[at / 16], codes);
    }
    let factor = group.scale * format.sum_factor;
    group.sums = match format.sums_of_16 {
        true => [s.sum(halves[0]) * factor, s.sum(halves[1]) * factor],
        false => [s.sum(s.add(halves[0], halves[1])) * factor, 0.0],
    };
}
