//! The product of BF16 weights with many tokens (prefill), using the AVX-512 BF16 dot product.
//!
//! That instruction multiplies a pair of BF16 numbers in each 32-bit lane, so one step of the GEMM covers two columns.
//! The activations are rounded to BF16 first, as in llama.cpp. `float.rs` packs the weights, treating each pair as one
//! f32, and calls this file in place of its f32 GEMM.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::float::{PANEL_DEPTH, STRIP, TILE_ROWS, gemm};
use crate::floats::Float;
use crate::isa::Isa;
use crate::view::{View, ViewMut};

impl Isa {
    /// Tells whether weights of type `ty`, in rows of `columns`, are multiplied by [`Isa::multiply_add_pairs`].
    pub(crate) fn multiplies_pairs(self, ty: Float, columns: usize) -> bool {
        self.name() == "bf16" && ty == Float::BF16 && columns.is_multiple_of(32)
    }

    /// Computes `sums += x·panel`.
    ///
    /// `x` has the shape `[tokens][2k]` and `sums` the shape `[tokens][STRIP]`. `panel` holds the transposed weights in
    /// the shape `[k][STRIP]`, and each of its elements has the bits of two BF16.
    pub(super) fn multiply_add_pairs(self, x: View, panel: View, mut sums: ViewMut) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(s, _, bf16) => bf16.run(
                #[inline(always)]
                || {
                    // This holds the activations of one GEMM tile's tokens, rounded to pairs of BF16.
                    let mut pairs = [[0.0; PANEL_DEPTH]; TILE_ROWS];
                    for first in (0..x.rows()).step_by(TILE_ROWS) {
                        let tokens = first..x.rows().min(first + TILE_ROWS);
                        for (pairs, token) in pairs.iter_mut().zip(tokens.clone()) {
                            for (pairs, &values) in pairs.as_chunks_mut().0.iter_mut().zip(x.row(token).as_chunks().0) {
                                *pairs = bf16.round_to_pairs(values);
                            }
                        }
                        gemm(
                            s,
                            #[inline(always)]
                            |a, b, sum| bf16.multiply_add_pairs(a, b, sum),
                            View::new(pairs.as_flattened(), PANEL_DEPTH).part(0..tokens.len(), 0..panel.rows()),
                            panel,
                            &mut sums.part(tokens, 0..STRIP),
                        );
                    }
                },
            ),
            _ => unreachable!("no other instruction set multiplies pairs"),
        }
    }
}
