//! The quantized product for formats whose groups share a unit: a block of 256 is summed in integers, and scaled once.
//!
//! Integer sums are exact, so a lone token, which takes each group as it is unpacked, gets the same result as one of many,
//! which pass over a whole unpacked block.

use std::marker::PhantomData;

use super::activations::QuantizedGroup;
use super::quantized::{Products, for_each_block};
use crate::block::strip::{Blocks, Group, Scaling, Sink};
use crate::format::Format;
use crate::isa::{Pair, PairSums, sums_in_16_bits};
use crate::view::ViewMut;

const GROUPS: usize = 8;

const fn has_multiples<F: Format>() -> bool {
    matches!(F::CODES.scaling, Scaling::ByMultiples)
}

pub(super) fn multiply<F: Format>(s: impl PairSums, weights: &[u8], activations: &[QuantizedGroup], out: &mut ViewMut) {
    if out.rows() == 1 {
        s.run(
            #[inline(always)]
            || {
                for_each_block::<F, _, true>(
                    s,
                    weights,
                    activations,
                    out,
                    #[inline(always)]
                    |blocks, products| add_for_one(blocks, products),
                )
            },
        );
    } else {
        s.run(
            #[inline(always)]
            || {
                let s = Pair(s);
                let mut panel = [Group::blank(s); GROUPS];
                for_each_block::<F, _, false>(
                    s,
                    weights,
                    activations,
                    out,
                    #[inline(always)]
                    |blocks, products| add_for_many(blocks, products, &mut panel),
                );
            },
        );
    }
}

/// The sums of one block, for `T` tokens.
struct Tally<F, S: PairSums, const T: usize> {
    s: S,
    format: PhantomData<F>,
    /// In 16 bits, not yet added to `totals`.
    pairs: [S::I; T],
    totals: [S::I; T],
    /// What the groups' minimums add.
    offsets: [S::F; T],
}

impl<F: Format, S: PairSums, const T: usize> Tally<F, S, T> {
    #[inline(always)]
    fn new(s: S) -> Self {
        Self {
            s,
            format: PhantomData,
            pairs: [s.splat_bits(0); T],
            totals: [s.splat_bits(0); T],
            offsets: [s.splat(0.0); T],
        }
    }

    /// `group` has its multiples in both halves of a lane.
    #[inline(always)]
    fn add_codes(&mut self, index: usize, group: &Group<S>, tokens: &[QuantizedGroup; T]) {
        self.add_half(0, group, tokens);
        self.add_half(1, group, tokens);
        // Only ternary formats have no multiples, and four groups of their sums fit.
        if !has_multiples::<F>() && index % 4 == 3 {
            self.widen(self.s.splat_bits(0x0001_0001));
        }
    }

    #[inline(always)]
    fn add_half(&mut self, half: usize, group: &Group<S>, tokens: &[QuantizedGroup; T]) {
        let s = self.s;
        // From here the sums may wrap on their way, but those of the signed levels fit.
        if const { has_multiples::<F>() && F::CODES.bias != 0 } {
            for (pairs, token) in self.pairs.iter_mut().zip(tokens) {
                *pairs = s.splat_bits(token.sums[half].to_bits());
            }
        }
        for word in 4 * half..4 * half + 4 {
            let codes = group.codes[word];
            for (pairs, token) in self.pairs.iter_mut().zip(tokens) {
                *pairs = s.add_pairs(*pairs, codes, token.codes[word]);
            }
        }
        let is_halved = const { F::LAYOUT.group_len == 16 || sums_in_16_bits(F::CODES.top) < 8 };
        if has_multiples::<F>() && (is_halved || half == 1) {
            self.widen(group.multiples[half]);
        }
    }

    #[inline(always)]
    fn widen(&mut self, multiples: S::I) {
        for (total, pairs) in self.totals.iter_mut().zip(&mut self.pairs) {
            *total = self.s.multiply_add_words(*pairs, multiples, *total);
            *pairs = self.s.splat_bits(0);
        }
    }

    #[inline(always)]
    fn add_minimums(&mut self, group: &Group<S>, tokens: &[QuantizedGroup; T]) {
        let s = self.s;
        for half in 0..if F::CODES.has_minimum {
            32 / F::LAYOUT.group_len
        } else {
            0
        } {
            for (offset, token) in self.offsets.iter_mut().zip(tokens) {
                *offset = s.mul_add(s.splat(token.sums[half]), group.minimum[half], *offset);
            }
        }
    }

    /// `firsts` are the tokens' first groups in the block.
    #[inline(always)]
    fn finish(self, unit: S::F, firsts: &[QuantizedGroup; T], sums: &mut [S::F; T]) {
        let s = self.s;
        for (token, (sum, first)) in sums.iter_mut().zip(firsts).enumerate() {
            let bias = if has_multiples::<F>() { 0.0 } else { first.sums[0] };
            let product = s.mul_add(s.to_float(self.totals[token]), s.splat(first.scale), s.splat(bias));
            *sum = s.mul_add(product, unit, *sum);
            if F::CODES.has_minimum {
                *sum = s.add(*sum, self.offsets[token]);
            }
        }
    }
}

#[inline(always)]
fn with_paired_multiples<S: PairSums>(s: S, group: Group<S>) -> Group<S> {
    Group {
        multiples: [
            s.twice_low_half(group.multiples[0]),
            s.twice_low_half(group.multiples[1]),
        ],
        ..group
    }
}

struct Lone<'a, 'b, F, S: PairSums> {
    products: &'b mut Products<'a, F, S>,
    tally: Tally<F, S, 1>,
    tokens: &'a [QuantizedGroup; GROUPS],
    index: usize,
    unit: S::F,
}

impl<F: Format, S: PairSums> Sink<S> for Lone<'_, '_, F, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        self.products.prefetch();
        let token = std::array::from_ref(&self.tokens[self.index % GROUPS]);
        let group = with_paired_multiples(self.tally.s, group);
        self.tally.add_codes(self.index, &group, token);
        self.tally.add_minimums(&group, token);
        self.unit = group.unit;
        self.index += 1;
    }
}

#[inline(always)]
fn add_for_one<F: Format, S: PairSums>(blocks: Blocks<S>, products: &mut Products<F, S>) {
    let tokens = products.next_groups(GROUPS).try_into().expect("there is one token");
    let mut lone = Lone {
        products,
        tally: Tally::new(blocks.s),
        tokens,
        index: 0,
        unit: blocks.s.splat(0.0),
    };
    F::unpack_strip(blocks, &mut lone);
    let sum = std::array::from_mut(&mut lone.products.sums[0]);
    lone.tally.finish(lone.unit, std::array::from_ref(&tokens[0]), sum);
}

/// Takes a block's groups, to be kept.
struct Panel<'a, 'b, F, S: PairSums> {
    s: S,
    products: &'b mut Products<'a, F, S>,
    groups: &'b mut [Group<S>; GROUPS],
    index: usize,
}

impl<F: Format, S: PairSums> Sink<S> for Panel<'_, '_, F, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        self.products.prefetch();
        let kept = &mut self.groups[self.index % GROUPS];
        *kept = Group {
            // These are never read, so no work is spent on them.
            scale: kept.scale,
            ..with_paired_multiples(self.s, group)
        };
        self.index += 1;
    }
}

#[inline(always)]
fn add_for_many<F: Format, S: PairSums>(
    blocks: Blocks<S>,
    products: &mut Products<F, S>,
    groups: &mut [Group<S>; GROUPS],
) {
    let s = blocks.s;
    let index = 0;
    F::unpack_strip(
        blocks,
        &mut Panel {
            s,
            products,
            groups,
            index,
        },
    );
    let activations = products.next_groups(GROUPS);
    // Without multiples, the totals can wait in memory, which leaves registers for more tokens.
    let done = match has_multiples::<F>() {
        true => add_tokens::<F, S, 2>(s, groups, activations, products.sums, 0),
        false => add_tokens::<F, S, 4>(s, groups, activations, products.sums, 0),
    };
    add_tokens::<F, S, 1>(s, groups, activations, products.sums, done);
}

/// Takes the tokens from `first` on, `T` at a time. Returns the first that is left.
#[inline(always)]
fn add_tokens<F: Format, S: PairSums, const T: usize>(
    s: S,
    groups: &[Group<S>; GROUPS],
    activations: &[QuantizedGroup],
    sums: &mut [S::F],
    mut first: usize,
) -> usize {
    let tokens = sums.len();
    assert!(activations.len() == GROUPS * tokens);
    for sums in sums[first..].as_chunks_mut::<T>().0 {
        // SAFETY: each group has an activation for each sum, as asserted, and these `T` sums start at `first`.
        let of_group = |index: usize| unsafe { &*activations.as_ptr().add(index * tokens + first).cast() };
        let mut tally = Tally::<F, S, T>::new(s);
        for (index, group) in groups.iter().enumerate() {
            tally.add_codes(index, group, of_group(index));
        }
        for (index, group) in groups.iter().enumerate() {
            tally.add_minimums(group, of_group(index));
        }
        tally.finish(groups[0].unit, of_group(0), sums);
        first += T;
    }
    first
}
