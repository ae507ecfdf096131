//! The quantized product for many tokens, with SVE.

use super::activations::QuantizedGroup;
use super::quantized::{Products, for_each_block};
use crate::block::strip::{Group, Sink};
use crate::format::Format;
use crate::isa::sve::{Sve, Unpacked};
use crate::isa::{Pair, Simd};
use crate::view::ViewMut;

/// `s` has four lanes, and unpacks.
pub(super) fn multiply<F: Format>(
    s: impl Simd,
    sve: Sve,
    weights: &[u8],
    activations: &[QuantizedGroup],
    out: &mut ViewMut,
) {
    s.run(
        #[inline(always)]
        || {
            for_each_block::<F, _, false>(
                Pair(Pair(s)),
                weights,
                activations,
                out,
                #[inline(always)]
                |blocks, products| F::unpack_strip(blocks, &mut Passing { sve, products }),
            )
        },
    );
}

struct Passing<'a, 'b, F, S: Simd> {
    sve: Sve,
    products: &'b mut Products<'a, F, S>,
}

impl<F: Format, S: Simd> Sink<S> for Passing<'_, '_, F, S> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        self.products.prefetch();
        let unpacked = Unpacked {
            codes: bytemuck::cast(group.codes),
            scales: bytemuck::cast(group.scale),
            minimums: bytemuck::cast(group.minimum),
        };
        let tokens = self.products.next_groups(1);
        let sums = bytemuck::cast_slice_mut(self.products.sums);
        self.sve.add_products::<F>(&unpacked, tokens, sums);
    }
}
