//! Moves weights so that they undo some of the error that the matrices before them have made.

use super::cholesky::Factor;
use super::fit::Matrix;
use super::statistics::{Gap, Hessian};
use crate::ops::{Packed, Pool, Rows};
use ggmill_kernels::Isa;

/// Drift is estimated from the same few tokens as everything else, and a full correction would fit their noise.
const DAMPING: f32 = 1.25;
const OUTPUT_SHARE: f32 = 0.8;

/// How far the model has come from the original at this point.
#[derive(Clone, Copy)]
pub(super) enum Drift<'a> {
    /// From these matrices' inputs to the original's.
    Inputs(Gap<'a>),
    /// From the residual to what the original's is after the one matrix here has added to it.
    Residual(Gap<'a>),
}

/// What is added to the original weights.
pub(super) enum Correction {
    /// Their products with these vectors.
    Mixing(Packed),
    /// This.
    Direct(Rows),
}

impl<'a> Drift<'a> {
    pub fn gap(self) -> Gap<'a> {
        match self {
            Self::Inputs(gap) | Self::Residual(gap) => gap,
        }
    }

    /// A share of the ridge regression that would best undo it. `None` if that has no finite solution.
    pub fn correction(self, pool: &Pool, hessian: &Hessian, mut cross: Rows, first: &Matrix) -> Option<Correction> {
        let damping = hessian.damping(DAMPING);
        let factor = Factor::new(pool, hessian.size, |a, b| {
            hessian.get(a, b) + if a == b { damping[a] } else { 0.0 }
        })?;
        let with_weights = |rows: &mut Rows, combine: &(dyn Fn(f32, f32, f32) -> f32 + Sync)| {
            rows.update(pool, |index, row| {
                let weights = first.original(first.rows.start + index..first.rows.start + index + 1);
                row.iter_mut()
                    .zip(weights.iter())
                    .zip(&damping)
                    .for_each(|((x, &w), &d)| *x = combine(*x, w, d));
            })
        };
        match self {
            Self::Inputs(_) => factor.divide(pool, &mut cross),
            // With C the cross products and D the damping, (C − W·H)/(H + D) = (C + W·D)/(H + D) − W.
            Self::Residual(_) => {
                with_weights(&mut cross, &|cross, weight, damping| cross + weight * damping);
                factor.divide(pool, &mut cross);

                with_weights(&mut cross, &|best, weight, _| OUTPUT_SHARE * (best - weight));
            }
        }
        Isa::best().largest_magnitude(&cross).is_finite().then(|| match self {
            Self::Inputs(_) => Correction::Mixing(Packed::of_columns(cross.view())),
            Self::Residual(_) => Correction::Direct(cross),
        })
    }
}

impl Correction {
    /// `weights` are the matrix's rows from `first_row` on.
    pub fn apply(&self, first_row: usize, weights: &mut Rows) {
        match self {
            Self::Mixing(mixing) => mixing.multiply_add(weights.clone().view(), weights.view_mut()),
            Self::Direct(all) => weights
                .iter_mut()
                .zip(&all[first_row * all.width()..])
                .for_each(|(w, change)| *w += change),
        }
    }
}
