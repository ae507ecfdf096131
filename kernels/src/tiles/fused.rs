//! The quantized product of many tokens with AVX-VNNI.
//!
//! Each of its steps waits for the last, so eight sums must be under way at once: two vectors of rows, for four tokens.
//! The codes then wait in the cache, and not in registers. The results are those of the plain product.

use super::activations::QuantizedGroup;
use super::quantized::{Products, add_dot, for_each_block};
use crate::block::strip::{Group, Sink};
use crate::format::Format;
use crate::isa::{Pair, QuadSums};
use crate::view::ViewMut;

const TOKENS: usize = 4;

pub(super) fn multiply<F: Format>(s: impl QuadSums, weights: &[u8], activations: &[QuantizedGroup], out: &mut ViewMut) {
    s.run(
        #[inline(always)]
        || {
            for_each_block::<F, _, false>(
                Pair(s),
                weights,
                activations,
                out,
                #[inline(always)]
                |blocks, products| F::unpack_strip(blocks, &mut Fused(products)),
            )
        },
    );
}

struct Fused<'a, 'b, F, S: QuadSums>(&'b mut Products<'a, F, S>);

impl<F: Format, S: QuadSums> Sink<S> for Fused<'_, '_, F, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        let s = self.0.s;
        self.0.prefetch();
        let (tokens, last_tokens) = self.0.next_groups(1).as_chunks::<TOKENS>();
        let (sums, last_sums) = self.0.sums.as_chunks_mut();
        for (sums, tokens) in sums.iter_mut().zip(tokens) {
            add_tokens::<F, S, TOKENS>(s, &group, tokens, sums);
        }
        for (sum, token) in last_sums.iter_mut().zip(last_tokens) {
            add_tokens::<F, S, 1>(s, &group, std::array::from_ref(token), std::array::from_mut(sum));
        }
    }
}

#[inline(always)]
fn add_tokens<F: Format, S: QuadSums, const T: usize>(
    s: S,
    group: &Group<S>,
    tokens: &[QuantizedGroup; T],
    sums: &mut [S::F; T],
) {
    let words = const { if F::LAYOUT.group_len == 16 { 4 } else { 8 } };
    for half in 0..8 / words {
        let at = half * words..(half + 1) * words;
        let activations = tokens.each_ref().map(|token| &token.codes[at.clone()]);
        let dots = s.dots(F::CODES.top, &group.codes[at], activations);
        for ((sum, token), dot) in sums.iter_mut().zip(tokens).zip(dots) {
            *sum = add_dot(s, &F::CODES, group, half, token, dot, *sum);
        }
    }
}
