//! What a matrix's rounding errors cost, given how its inputs vary together, in the form that rounding uses.
//!
//! With H the Hessian, errors Δ in a row cost Δ·H·Δᵀ. Factoring H = R·Rᵀ, with R upper triangular, turns that into one
//! square for each column, which depends only on the errors of the columns before it. So columns are rounded in order,
//! each aiming to cancel what the earlier ones have left.

use std::ops::Range;

use ggmill_kernels::STRIP;

use super::cholesky::Factor;
use super::statistics::Hessian;
use crate::common::ranges::cut;
use crate::ops::{Packed, Pool, Rows};

/// Columns whose errors reach the later ones together, in one product.
pub(super) const SPAN: usize = 512;

/// The order of rounding, and what each column's error costs then.
pub(super) struct Sequence {
    /// A group's columns stay together, so that its grid can be chosen when its turn comes, for the values that it has
    /// then.
    order: Vec<usize>,
    /// R is the Cholesky factor of the columns in reverse. Without it, no error is passed on.
    factor: Option<Factor>,
    /// By column.
    pub costs: Vec<f32>,
}

pub(super) struct ErrorFeedback {
    pub order: Vec<usize>,
    /// In that order: what missing each target costs, at most 1.
    pub costs: Vec<f32>,
    pub spans: Vec<Span>,
}

/// A share is how far an error in one column moves the target of a later one.
pub(super) struct Span {
    /// In the order of rounding.
    pub columns: Range<usize>,
    /// A row of shares for each of them, to the others. Padded to whole strips.
    pub near: Rows,
    /// A vector of their shares for each later column. Empty if no error is passed on.
    pub far: Packed,
}

/// The costliest go first, while there are still many columns to make up for them.
fn rounding_order(diagonal: &[f32], group_len: usize) -> Vec<usize> {
    let mut groups = Vec::from_iter(cut(0..diagonal.len(), group_len).map(Vec::from_iter));
    groups
        .iter_mut()
        .for_each(|group| group.sort_by(|&a, &b| diagonal[b].total_cmp(&diagonal[a])));
    let total = |group: &[usize]| group.iter().map(|&column| diagonal[column]).sum::<f32>();
    groups.sort_by(|a, b| total(b).total_cmp(&total(a)));
    groups.concat()
}

impl Sequence {
    /// `diagonal` replaces that of `hessian`. `None` if the result does not factor.
    pub fn new(pool: &Pool, hessian: &Hessian, diagonal: &[f32], group_len: usize) -> Option<Self> {
        let order = rounding_order(diagonal, group_len);
        let reversed = Vec::from_iter(order.iter().rev().copied());
        let entry = |a: usize, b: usize| {
            if a == b {
                diagonal[reversed[a]]
            } else {
                hessian.get(reversed[a], reversed[b])
            }
        };
        let factor = Factor::new(pool, order.len(), entry)?;
        let mut costs = vec![0.0; order.len()];
        reversed
            .iter()
            .enumerate()
            .for_each(|(at, &column)| costs[column] = factor.get(at, at).powi(2));
        Some(Self {
            order,
            factor: Some(factor),
            costs,
        })
    }

    /// Weighted rounding, with no error passed on.
    pub fn independent(costs: Vec<f32>) -> Self {
        Self {
            order: (0..costs.len()).collect(),
            factor: None,
            costs,
        }
    }

    /// For weights whose columns are multiplied by `scales`, while their inputs are divided by them.
    pub fn into_feedback(self, pool: &Pool, scales: Option<&[f32]>) -> ErrorFeedback {
        let Self { order, factor, costs } = self;
        let size = order.len();
        let scales = Vec::from_iter(order.iter().map(|&column| scales.map_or(1.0, |scales| scales[column])));
        let mut costs = Vec::from_iter(
            order
                .iter()
                .zip(&scales)
                .map(|(&column, scale)| costs[column] / (scale * scale)),
        );
        let largest = costs.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        costs.iter_mut().for_each(|cost| *cost /= largest);

        // The shares that column `to` takes from the columns `from`.
        let fill = |factor: &Factor, to: usize, from: Range<usize>, shares: &mut [f32]| {
            let row = size - 1 - to;
            let gain = scales[to] / factor.get(row, row);
            shares
                .iter_mut()
                .zip(from)
                .for_each(|(share, from)| *share = factor.get(row, size - 1 - from) * gain / scales[from]);
        };
        let span = |columns: Range<usize>| {
            let mut near = Rows::zeros(columns.len().next_multiple_of(STRIP), columns.len());
            let mut far = Packed::default();
            if let Some(factor) = &factor {
                near.rows_mut()
                    .zip(columns.clone())
                    .for_each(|(shares, to)| fill(factor, to, columns.start..to, shares));
                for later in cut(columns.end..size, STRIP) {
                    let mut strip = Rows::scratch(later.len(), columns.len());
                    strip
                        .rows_mut()
                        .zip(later)
                        .for_each(|(shares, to)| fill(factor, to, columns.clone(), shares));
                    far.0.extend(Packed::of_rows(strip.view()).0);
                }
            }
            Span {
                columns,
                near: near.transposed(),
                far,
            }
        };
        let spans = pool.map(cut(0..size, SPAN), span);
        ErrorFeedback { order, costs, spans }
    }
}

impl ErrorFeedback {
    /// The costs in the columns' own order.
    pub fn costs_by_column(&self) -> Vec<f32> {
        let mut costs = vec![0.0; self.costs.len()];
        self.order
            .iter()
            .zip(&self.costs)
            .for_each(|(&column, &cost)| costs[column] = cost);
        costs
    }
}
