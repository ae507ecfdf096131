//! Quantized weights times 8-bit activations, for one token or many.
//!
//! A group of weights is unpacked into registers, with a row in each lane, and stays there while every token passes by.
//! So no weight is copied, no sum crosses lanes, and a token's result does not depend on the batch that it is in.

use std::mem::MaybeUninit;

use super::activations::QuantizedGroup;
use super::pair::Pair;
use super::simd::{MAX_LANES, Simd};
use super::unpack::{Blocks, CodeRange, Group, Sink, code_range};
use super::{Isa, ViewMut};
use crate::quant::TensorType as T;
use crate::quant::codes::group_len;

impl Isa {
    /// The most tokens in one call of [`Isa::multiply_quantized`]. Their sums take at most half of the first-level cache,
    /// and unpacking is then a small share of the work.
    pub const TOKEN_TILE: usize = 128;

    /// `out[token][row] = weights[row] · activations[token]`. The activations have the format for `ty`.
    pub fn multiply_quantized(self, ty: T, weights: &[u8], activations: &[QuantizedGroup], mut out: ViewMut) {
        let out = &mut out;
        match self {
            Isa::Portable(s) => by_type::<_, false>(s, ty, weights, activations, out),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(s) => by_tokens(s, s, ty, weights, activations, out),
            #[cfg(target_arch = "aarch64")]
            Isa::Dotprod(_, s) => by_tokens(s, s, ty, weights, activations, out),
            // `smmla` needs two tokens.
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm(_, lone, many) => by_tokens(lone, many, ty, weights, activations, out),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(s) => by_tokens(s, s, ty, weights, activations, out),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(s) => by_tokens(s, s, ty, weights, activations, out),
            #[cfg(target_arch = "x86_64")]
            Isa::Vnni(_, s) => by_tokens(s, s, ty, weights, activations, out),
        }
    }
}

/// A lone token gets its own copy of the kernel, with no loop over tokens and its sum in a register.
fn by_tokens(lone: impl Simd, many: impl Simd, ty: T, weights: &[u8], groups: &[QuantizedGroup], out: &mut ViewMut) {
    if out.rows() == 1 {
        by_type::<_, true>(lone, ty, weights, groups, out)
    } else {
        by_type::<_, false>(many, ty, weights, groups, out)
    }
}

/// Whether a strip is two vectors of rows. They share the loads of activations, but need twice the registers.
const fn in_pairs<S: Simd>(ty: T, is_lone: bool) -> bool {
    // For a lone token, unpacking is inside the loop, and only the simplest kinds leave enough registers.
    let unpacks_simply = ty.block_len() == 32 && code_range(ty).top == 15;
    S::LANES < ty.interleaved_rows() || if is_lone { S::PAIRS_FOR_ONE && unpacks_simply } else { S::PAIRS_FOR_MANY }
}

fn by_type<S: Simd, const LONE: bool>(s: S, ty: T, weights: &[u8], activations: &[QuantizedGroup], out: &mut ViewMut) {
    macro_rules! for_types {
        ($($name:ident)*) => {
            match ty {
                $(T::$name => s.run(#[inline(always)] || {
                    if const { in_pairs::<S>(T::$name, LONE) } {
                        multiply::<_, LONE>(Pair(s), T::$name, weights, activations, out)
                    } else {
                        multiply::<_, LONE>(s, T::$name, weights, activations, out)
                    }
                }),)*
                other => unreachable!("{other} has no kernel"),
            }
        };
    }
    for_types!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8)
}

/// Adds each group's products to the tokens' sums.
struct Products<'a, S: Simd> {
    s: S,
    ty: T,
    sums: &'a mut [S::F],
    /// The activations of the groups still to come: one for each token, and for each call of `take` that will follow.
    activations: &'a [QuantizedGroup],
    /// The weights to fetch next, a group's worth at a time.
    ahead: *const u8,
}

impl<S: Simd> Sink<S> for Products<'_, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        let (s, range) = (self.s, code_range(self.ty));
        let words = if group_len(self.ty) == 16 { 4 } else { 8 };
        let group_bytes = S::LANES * self.ty.block_bytes() * 32 / self.ty.block_len();
        for line in 0..group_bytes.div_ceil(64) {
            s.prefetch(self.ahead.wrapping_add(64 * line));
        }
        self.ahead = self.ahead.wrapping_add(group_bytes);

        let tokens;
        // SAFETY: `multiply` unpacks only as many blocks as it has activations for.
        (tokens, self.activations) = unsafe { self.activations.split_at_unchecked(self.sums.len()) };
        let in_twos = if S::TOKENS_IN_TWOS { tokens.len() / 2 * 2 } else { 0 };
        let (paired, single) = self.sums.split_at_mut(in_twos);
        for (sums, [first, second]) in paired.as_chunks_mut::<2>().0.iter_mut().zip(tokens.as_chunks().0) {
            for half in 0..8 / words {
                let at = half * words..(half + 1) * words;
                let dots =
                    s.dot_two(range.top, &group.codes[at.clone()], [&first.codes[at.clone()], &second.codes[at]]);
                *sums = [
                    add_dot(s, &range, &group, half, first, dots[0], sums[0]),
                    add_dot(s, &range, &group, half, second, dots[1], sums[1]),
                ];
            }
        }
        for (sum, token) in single.iter_mut().zip(&tokens[in_twos..]) {
            let mut total = *sum;
            for half in 0..8 / words {
                let at = half * words..(half + 1) * words;
                total = add_dot(
                    s,
                    &range,
                    &group,
                    half,
                    token,
                    s.dot(range.top, &group.codes[at.clone()], &token.codes[at]),
                    total,
                );
            }
            *sum = s.settled(total);
        }
    }
}

/// `sum` plus what the `dot` of codes stands for.
#[inline(always)]
fn add_dot<S: Simd>(
    s: S,
    range: &CodeRange,
    group: &Group<S>,
    half: usize,
    token: &QuantizedGroup,
    dot: S::I,
    sum: S::F,
) -> S::F {
    let (dot, scale, token_sum) = (s.to_float(dot), s.splat(token.scale), s.splat(token.sums[half]));
    let product = if range.bias == 0 { s.mul(dot, scale) } else { s.mul_add(dot, scale, token_sum) };
    let sum = s.mul_add(product, group.step[half], sum);
    if range.has_origin { s.mul_add(token_sum, group.origin[half], sum) } else { sum }
}

#[inline(always)]
fn multiply<S: Simd, const LONE: bool>(s: S, ty: T, weights: &[u8], activations: &[QuantizedGroup], out: &mut ViewMut) {
    let tokens = if LONE { 1 } else { out.rows() };
    let blocks = activations.len() / tokens * 32 / ty.block_len();
    let row_bytes = blocks * ty.block_bytes();
    assert!(tokens <= Isa::TOKEN_TILE && weights.len() == out.columns() * row_bytes);
    assert!([S::LANES, out.columns()].iter().all(|rows| rows.is_multiple_of(ty.interleaved_rows())));

    let mut storage = [MaybeUninit::uninit(); Isa::TOKEN_TILE];
    let mut padded;
    for (index, mut strip) in weights.chunks(S::LANES * row_bytes).enumerate() {
        let rows = strip.len() / row_bytes;
        // The rows of a strip are read side by side, which the CPU cannot foresee. Fetch the next strip in file order.
        let ahead = strip.as_ptr().wrapping_add(strip.len().max(4096));
        if rows < S::LANES {
            padded = strip.to_vec();
            padded.resize(S::LANES * row_bytes, 0);
            strip = &padded;
        }

        storage[..tokens].fill(MaybeUninit::new(s.splat(0.0)));
        // SAFETY: these were filled just now.
        let sums = unsafe { storage[..tokens].assume_init_mut() };
        let mut products = Products { s, ty, sums, activations, ahead };
        for block in 0..blocks {
            // SAFETY: `strip` has `LANES` rows of `blocks` blocks each, in whole records if they are interleaved.
            unsafe {
                Blocks::new(s, ty, strip.as_ptr().add(block * ty.block_bytes() * ty.interleaved_rows()), row_bytes)
            }
            .unpack(&mut products);
        }

        for (token, &sum) in products.sums.iter().enumerate() {
            let out = &mut out.row(token)[index * S::LANES..];
            if rows == S::LANES {
                s.store(sum, out);
            } else {
                let lanes: [f32; MAX_LANES] = s.lanes(sum);
                out.copy_from_slice(&lanes[..rows]);
            }
        }
    }
}
