//! BF16 weights times many tokens, two columns to a step. The tokens are rounded to BF16 first, as in llama.cpp.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use super::float::{PANEL_DEPTH, STRIP, TILE_ROWS, tiles};
use crate::floats::Float;
use crate::isa::Isa;
use crate::view::{View, ViewMut};

impl Isa {
    pub(crate) fn multiplies_pairs(self, ty: Float, columns: usize) -> bool {
        self.name() == "bf16" && ty == Float::BF16 && columns.is_multiple_of(32)
    }

    /// `sums += x·panel`, where each of the panel's words is two BF16.
    pub(super) fn multiply_add_pairs(self, x: View, panel: View, mut sums: ViewMut) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Bf16(s, _, bf16) => bf16.run(
                #[inline(always)]
                || {
                    let mut pairs = [[0.0; PANEL_DEPTH]; TILE_ROWS];
                    for first in (0..x.rows()).step_by(TILE_ROWS) {
                        let tokens = first..x.rows().min(first + TILE_ROWS);
                        for (pairs, token) in pairs.iter_mut().zip(tokens.clone()) {
                            for (pairs, &values) in pairs.as_chunks_mut().0.iter_mut().zip(x.row(token).as_chunks().0) {
                                *pairs = bf16.pairs(values);
                            }
                        }
                        tiles(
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
