//! Quantized weights times 8-bit activations, for one token or many.
//!
//! A group of weights is unpacked into registers, with a row in each lane, and stays there while every token passes by.
//! So no weight is copied, no sum crosses lanes, and a token's result does not depend on the batch that it is in.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::activations::QuantizedGroup;
use crate::block::strip::{Blocks, CodeRange, Group, Sink};
use crate::block::{Codes, Layout};
use crate::format::Format;
use crate::isa::{Isa, MAX_LANES, Pair, Simd};
use crate::view::ViewMut;

/// The most tokens in one quantized product. Their sums take at most half of the first-level cache, and unpacking is
/// then a small share of the work.
pub const TOKEN_TILE: usize = 128;

/// `out[token][row] = weights[row] · activations[token]`. The activations have the format for `F`.
pub(crate) fn multiply_quantized<F: Format>(
    isa: Isa,
    weights: &[u8],
    activations: &[QuantizedGroup],
    out: &mut ViewMut,
) {
    match isa {
        Isa::Portable(_) => scalar(&F::LAYOUT, F::unpack, weights, activations, out),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon(s) => by_tokens::<F>(s, s, weights, activations, out),
        #[cfg(target_arch = "aarch64")]
        Isa::Dotprod(_, s) => by_tokens::<F>(s, s, weights, activations, out),
        // `smmla` needs two tokens.
        #[cfg(target_arch = "aarch64")]
        Isa::I8mm(_, lone, many) => by_tokens::<F>(lone, many, weights, activations, out),
        #[cfg(target_arch = "aarch64")]
        Isa::Sve(_, lone, _) if out.rows() == 1 => kernel::<F, _, true>(lone, weights, activations, out),
        #[cfg(target_arch = "aarch64")]
        Isa::Sve(plain, _, sve) => super::sve::multiply::<F>(plain, sve, weights, activations, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(s) | Isa::AvxVnni(s, _) => {
            if const { !matches!(F::CODES.scaling, crate::block::strip::Scaling::Apart) } {
                super::blockwise::multiply::<F>(s, weights, activations, out)
            } else if let (Isa::AvxVnni(_, s), 2..) = (isa, out.rows()) {
                super::fused::multiply::<F>(s, weights, activations, out)
            } else {
                by_tokens::<F>(s, s, weights, activations, out)
            }
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(s) => by_tokens::<F>(s, s, weights, activations, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Vnni(_, s) | Isa::Bf16(_, s, _) => by_tokens::<F>(s, s, weights, activations, out),
    }
}

/// One copy serves all formats, on CPUs that have none of the instruction sets.
#[inline(never)]
fn scalar(
    layout: &Layout,
    unpack: fn(&[u8], &mut Codes),
    weights: &[u8],
    activations: &[QuantizedGroup],
    out: &mut ViewMut,
) {
    let tokens = out.rows();
    let columns = activations.len() / tokens * 32;
    let mut plain = vec![0; weights.len()];
    layout.deinterleave(columns, weights, &mut plain);
    // A group of 16 has a sum of its own. Longer ones have one for each 32 activations.
    let run = layout.group_len.min(32);
    let mut codes = Codes::default();
    let mut sums = vec![0.0; tokens];
    for (row, blocks) in plain.chunks_exact(layout.bytes_for(columns)).enumerate() {
        sums.fill(0.0);
        for (index, block) in blocks.chunks_exact(layout.block_bytes).enumerate() {
            unpack(block, &mut codes);
            for at in (0..layout.block_len).step_by(run) {
                let (scale, minimum) = codes.scale_and_minimum(at / layout.group_len);
                let group = (index * layout.block_len + at) / 32;
                for (sum, token) in sums.iter_mut().zip(&activations[group * tokens..]) {
                    let bytes: &[i8] = bytemuck::cast_slice(&token.codes);
                    let pairs = codes.levels[at..at + run]
                        .as_chunks()
                        .0
                        .iter()
                        .zip(bytes[at % 32..].as_chunks().0);
                    let dot: i32 = pairs.map(|(levels, bytes)| dot_16(levels, bytes)).sum();
                    *sum += scale * (dot as f32 * token.scale) + minimum * token.sums[at % 32 / 16];
                }
            }
        }
        for (token, &sum) in sums.iter().enumerate() {
            out.row(token)[row] = sum;
        }
    }
}

#[inline(always)]
fn dot_16(a: &[i8; 16], b: &[i8; 16]) -> i32 {
    a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum()
}

/// A lone token gets its own copy of the kernel, with no loop over tokens and its sum in a register.
fn by_tokens<F: Format>(
    lone: impl Simd,
    many: impl Simd,
    weights: &[u8],
    groups: &[QuantizedGroup],
    out: &mut ViewMut,
) {
    if out.rows() == 1 {
        kernel::<F, _, true>(lone, weights, groups, out);
    } else {
        kernel::<F, _, false>(many, weights, groups, out);
    }
}

/// Whether a strip is two vectors of rows. They share the loads of activations, but need twice the registers.
const fn in_pairs<F: Format, S: Simd>(is_lone: bool) -> bool {
    // For a lone token, unpacking is inside the loop, and only the simplest kinds leave enough registers.
    let unpacks_simply = F::LAYOUT.block_len == 32 && F::CODES.top == 15;
    let has_registers = if is_lone {
        S::PAIRS_FOR_ONE && unpacks_simply
    } else {
        S::PAIRS_FOR_MANY
    };
    has_registers || S::LANES < F::LAYOUT.interleaved_rows()
}

fn kernel<F: Format, S: Simd, const LONE: bool>(
    s: S,
    weights: &[u8],
    activations: &[QuantizedGroup],
    out: &mut ViewMut,
) {
    s.run(
        #[inline(always)]
        || {
            if const { in_pairs::<F, S>(LONE) } {
                for_each_block::<F, _, LONE>(
                    Pair(s),
                    weights,
                    activations,
                    out,
                    #[inline(always)]
                    |blocks, products| F::unpack_strip(blocks, products),
                );
            } else {
                for_each_block::<F, _, LONE>(
                    s,
                    weights,
                    activations,
                    out,
                    #[inline(always)]
                    |blocks, products| F::unpack_strip(blocks, products),
                );
            }
        },
    );
}

/// Adds each group's products to the tokens' sums.
pub(super) struct Products<'a, F, S: Simd> {
    pub s: S,
    format: PhantomData<F>,
    pub sums: &'a mut [S::F],
    /// The activations of the groups still to come: one for each token, and for each call of `take` that will follow.
    activations: &'a [QuantizedGroup],
    /// The weights to fetch next, a group's worth at a time.
    ahead: *const u8,
}

impl<'a, F: Format, S: Simd> Products<'a, F, S> {
    /// Called once for each group.
    #[inline(always)]
    pub fn prefetch(&mut self) {
        let group_bytes = const { S::LANES * F::LAYOUT.block_bytes * 32 / F::LAYOUT.block_len };
        for line in 0..group_bytes.div_ceil(64) {
            self.s.prefetch(self.ahead.wrapping_add(64 * line));
        }
        self.ahead = self.ahead.wrapping_add(group_bytes);
    }

    /// The activations of the next `count` groups, which are within the block that is being unpacked.
    #[inline(always)]
    pub fn next_groups(&mut self, count: usize) -> &'a [QuantizedGroup] {
        let groups;
        // SAFETY: `for_each_block` unpacks only as many blocks as it has activations for.
        (groups, self.activations) = unsafe { self.activations.split_at_unchecked(count * self.sums.len()) };
        groups
    }
}

impl<F: Format, S: Simd> Sink<S> for Products<'_, F, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        let s = self.s;
        let range = F::CODES;
        let words = const { if F::LAYOUT.group_len == 16 { 4 } else { 8 } };
        self.prefetch();
        let tokens = self.next_groups(1);
        let in_twos = if S::TOKENS_IN_TWOS { tokens.len() / 2 * 2 } else { 0 };
        let (paired, single) = self.sums.split_at_mut(in_twos);
        // As a constant, this keeps the loop from being compiled at all for most instruction sets.
        if S::TOKENS_IN_TWOS {
            for (sums, [first, second]) in paired.as_chunks_mut::<2>().0.iter_mut().zip(tokens.as_chunks().0) {
                for half in 0..8 / words {
                    let at = half * words..(half + 1) * words;
                    let dots = s.dot_two(
                        range.top,
                        &group.codes[at.clone()],
                        [&first.codes[at.clone()], &second.codes[at]],
                    );
                    *sums = [
                        add_dot(s, &range, &group, half, first, dots[0], sums[0]),
                        add_dot(s, &range, &group, half, second, dots[1], sums[1]),
                    ];
                }
            }
        }
        for (sum, token) in single.iter_mut().zip(&tokens[in_twos..]) {
            let mut total = *sum;
            for half in 0..8 / words {
                let at = half * words..(half + 1) * words;
                let dot = s.dot(range.top, &group.codes[at.clone()], &token.codes[at]);
                total = add_dot(s, &range, &group, half, token, dot, total);
            }
            *sum = s.settled(total);
        }
    }
}

/// `sum` plus what the `dot` of codes stands for.
#[inline(always)]
pub(super) fn add_dot<S: Simd>(
    s: S,
    range: &CodeRange,
    group: &Group<S>,
    half: usize,
    token: &QuantizedGroup,
    dot: S::I,
    sum: S::F,
) -> S::F {
    let dot = s.to_float(dot);
    let scale = s.splat(token.scale);
    let token_sum = s.splat(token.sums[half]);
    let product = if range.bias == 0 {
        s.mul(dot, scale)
    } else {
        s.mul_add(dot, scale, token_sum)
    };
    let sum = s.mul_add(product, group.scale[half], sum);
    if range.has_minimum {
        s.mul_add(token_sum, group.minimum[half], sum)
    } else {
        sum
    }
}

/// Goes through the weights, a strip of rows at a time. `add` takes a block of each row into the sums.
#[inline(always)]
pub(super) fn for_each_block<F: Format, S: Simd, const LONE: bool>(
    s: S,
    weights: &[u8],
    activations: &[QuantizedGroup],
    out: &mut ViewMut,
    mut add: impl FnMut(Blocks<S>, &mut Products<F, S>),
) {
    let layout = const { &F::LAYOUT };
    let tokens = if LONE { 1 } else { out.rows() };
    let blocks = activations.len() / tokens * 32 / layout.block_len;
    let row_bytes = blocks * layout.block_bytes;
    let record_rows = const { F::LAYOUT.interleaved_rows() };
    assert!(tokens <= TOKEN_TILE && weights.len() == out.columns() * row_bytes);
    assert!(S::LANES.is_multiple_of(record_rows) && out.columns().is_multiple_of(record_rows));
    let mut storage = [MaybeUninit::uninit(); TOKEN_TILE];
    let mut padded;
    for (index, mut strip) in weights.chunks(S::LANES * row_bytes).enumerate() {
        let rows = strip.len() / row_bytes;
        // The rows of a strip are read side by side, which the CPU cannot foresee. Fetch the next strip in file order,
        // and a page further, or its last row would come just as it is needed.
        let ahead = strip.as_ptr().wrapping_add(strip.len() + 4096);
        if rows < S::LANES {
            padded = strip.to_vec();
            padded.resize(S::LANES * row_bytes, 0);
            strip = &padded;
        }

        storage[..tokens].fill(MaybeUninit::new(s.splat(0.0)));
        // SAFETY: these were filled just now.
        let sums = unsafe { storage[..tokens].assume_init_mut() };
        let mut products = Products {
            s,
            format: PhantomData::<F>,
            sums,
            activations,
            ahead,
        };
        for block in 0..blocks {
            // SAFETY: `strip` has `LANES` rows of `blocks` blocks each, in whole records if they are interleaved.
            let blocks = unsafe {
                Blocks::new(
                    s,
                    layout,
                    strip.as_ptr().add(block * layout.block_bytes * record_rows),
                    row_bytes,
                )
            };
            add(blocks, &mut products);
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
