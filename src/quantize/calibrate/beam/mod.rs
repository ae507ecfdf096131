//! Rounds rows of weights into standard GGUF blocks with GPTQ's error feedback, and chooses each group's scale by a
//! beam search.
//!
//! A *group* is the 16 or 32 weights that share a scale and a minimum, and its *grid* is the set of values
//! `scale·level + minimum`. Groups are rounded one after another, in the order that `feedback.rs` gives. That file also
//! defines a weight's *position*, *target* and *cost*. The loss of a row is Σ cost·(target − rounded)², which is
//! proportional to Δ·H·Δᵀ for its errors Δ and the Hessian H.
//!
//! GPTQ (Frantar et al., arXiv 2210.17323) fixes a group's grid from its weights, and then rounds greedily. Here each
//! group is rounded on up to [`TRIALS`] grids, with feedback inside the group, and each of those *trials* has its own loss.
//! How well a group fits also depends on the errors that earlier groups passed to it, so the search keeps several
//! *beams*: the best ways to round the row so far. At the end of each span only the best beam is kept, so that the
//! targets beyond the span are updated only once.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use std::array::from_fn;

use ggmill_kernels::{Codes, Isa, Rounding, STRIP, TRIALS, Trials, View};

use super::feedback::{ErrorFeedback, SPAN_LEN, Span};
use super::grids::Grids;
use crate::ops::Rows;

/// The most weights in a group.
const MAX_GROUP_LEN: usize = 32;

/// The number of beams for rows of `columns` weights. Beams gain only from the errors that stay within a span, and the
/// longer a row is, the fewer do. So the width falls from `max_beams` in proportion to the number of spans.
pub(super) fn beam_width(columns: usize, max_beams: usize) -> usize {
    (max_beams * SPAN_LEN).div_ceil(columns).min(max_beams)
}

/// Quantizes rows of one matrix.
pub(super) struct BeamSearch<'a> {
    /// The grids of the type to write.
    pub grids: &'a Grids,
    pub feedback: &'a ErrorFeedback,
    /// The number of beams that are kept for each row.
    pub beams: usize,
}

/// What has been decided for one row.
pub(super) struct RoundedRow {
    /// The row's super-blocks, which hold `d` and `dmin`. It is empty for a type that has none.
    super_blocks: Vec<Codes>,
    /// The groups that have been rounded, in the order of rounding.
    groups: Vec<RoundedGroup>,
    /// The sum of the losses of those groups.
    pub loss: f32,
}

/// How one beam rounded one group.
#[derive(Clone, Copy)]
struct RoundedGroup {
    /// Which of the row's beams, as they were after the previous group, this one continues.
    parent: u32,
    scale: f32,
    minimum: f32,
    /// The level of each weight, in the order of rounding.
    levels: [i8; MAX_GROUP_LEN],
}

/// A candidate for the next set of beams: an existing beam, continued by one trial of the current group.
#[derive(Clone, Copy)]
struct Continuation {
    /// The loss of the span up to and including the current group.
    loss: f32,
    /// The index of the existing beam among those of its row.
    parent: usize,
    trial: usize,
}

/// The state of all beams of all rows while a span is searched. Beam b of row r has the index `r·beams + b`, and each
/// row's beams are sorted by their loss.
struct BeamStates {
    /// Each beam's targets for the span, [all beams, padded span length].
    targets: Rows,
    /// The buffer in which the next beams inherit their parents' targets. It is swapped with `targets` after each
    /// group.
    next_targets: Rows,
    /// Each beam's errors in the latest group, [all beams, group length].
    errors: Rows,
    /// Each beam's loss so far. It is infinite for a beam that is not in use.
    losses: Vec<f32>,
}

impl BeamStates {
    /// Starts each row with one beam in use, whose targets are its row of `row_targets`.
    fn new(row_targets: &Rows, beams: usize, group_len: usize) -> Self {
        let all_beams = row_targets.count() * beams;
        let mut states = Self {
            targets: Rows::zeros(all_beams, row_targets.width()),
            next_targets: Rows::zeros(all_beams, row_targets.width()),
            errors: Rows::zeros(all_beams, group_len),
            losses: vec![f32::INFINITY; all_beams],
        };
        for (row, targets) in row_targets.rows().enumerate() {
            let first_beam = row * beams;
            states.losses[first_beam] = 0.0;
            states.targets.row_mut(first_beam).copy_from_slice(targets);
        }
        states
    }
}

impl BeamSearch<'_> {
    /// Starts the rounding of `weights`, which are [rows, columns], with the columns in their own order.
    pub fn begin(&self, weights: &Rows) -> Vec<RoundedRow> {
        let importance = self.feedback.costs_by_column();
        let layout = self.grids.codec.layout;
        let mut super_blocks = self.grids.choose_super_blocks(weights, &importance).into_iter();
        let mut rows = Vec::new();
        for _ in 0..weights.count() {
            rows.push(RoundedRow {
                super_blocks: super_blocks.by_ref().take(weights.width() / layout.block_len).collect(),
                groups: Vec::with_capacity(weights.width() / layout.group_len),
                loss: 0.0,
            });
        }
        rows
    }

    /// Rounds the next `span` of `rows`, and writes `weight − rounded value` to `errors`. `weights` and `errors` are
    /// [rows, span length], and `targets` are padded like the span's coefficients.
    pub fn round_span(&self, span: &Span, weights: View, targets: &Rows, rows: &mut [RoundedRow], errors: &mut [f32]) {
        let group_len = self.grids.codec.layout.group_len;
        let history = match group_len {
            16 => self.search_span::<16>(span, weights, targets, rows),
            _ => self.search_span::<32>(span, weights, targets, rows),
        };
        let all_beams = rows.len() * self.beams;
        for (index, (row, errors)) in rows
            .iter_mut()
            .zip(errors.chunks_exact_mut(weights.columns()))
            .enumerate()
        {
            // Beams are sorted by their loss, so after the last group the best one is the first. It is traced back.
            let first_group = row.groups.len();
            let mut beam = 0;
            for beams_of_group in history.chunks_exact(all_beams).rev() {
                let rounded = beams_of_group[index * self.beams + beam];
                row.groups.push(rounded);
                beam = rounded.parent as usize;
            }
            row.groups[first_group..].reverse();

            let groups = weights
                .row(index)
                .chunks_exact(group_len)
                .zip(errors.chunks_exact_mut(group_len));
            for (rounded, (weights, errors)) in row.groups[first_group..].iter().zip(groups) {
                rounded.write_errors(weights, errors);
            }
        }
    }

    /// Returns the encoded blocks of `rows`, all of whose spans have been rounded.
    pub fn pack(&self, rows: &[RoundedRow]) -> Vec<u8> {
        let layout = self.grids.codec.layout;
        let order = &self.feedback.order;
        let row_bytes = layout.bytes_for(order.len());
        let mut bytes = vec![0; rows.len() * row_bytes];
        let mut blocks = vec![Codes::default(); order.len() / layout.block_len];
        for (row, bytes) in rows.iter().zip(bytes.chunks_exact_mut(row_bytes)) {
            blocks[..row.super_blocks.len()].clone_from_slice(&row.super_blocks);
            for (rounded, columns) in row.groups.iter().zip(order.chunks_exact(layout.group_len)) {
                let block = &mut blocks[columns[0] / layout.block_len];
                let block_start = columns[0] / layout.block_len * layout.block_len;
                let group = (columns[0] - block_start) / layout.group_len;
                self.grids.adopt(block, group, rounded.scale, rounded.minimum);
                for (column, level) in columns.iter().zip(rounded.levels) {
                    block.levels[column - block_start] = level;
                }
            }
            for (codes, block) in blocks.iter().zip(bytes.chunks_exact_mut(layout.block_bytes)) {
                self.grids.pack(codes, block);
            }
        }
        bytes
    }

    /// Runs the beam search over one span, in groups of `N`, and adds the loss of each row's best beam to that row's.
    ///
    /// Returns the history of the search, [groups of the span, rows, beams]: how each beam rounded each group.
    fn search_span<const N: usize>(
        &self,
        span: &Span,
        weights: View,
        row_targets: &Rows,
        rows: &mut [RoundedRow],
    ) -> Vec<RoundedGroup> {
        let isa = Isa::best();
        let block_len = self.grids.codec.layout.block_len;
        let no_super_block = Codes::default();
        let beams = self.beams;
        let all_beams = rows.len() * beams;
        let mut states = BeamStates::new(row_targets, beams, N);
        let mut history = Vec::with_capacity(all_beams * span.positions.len() / N);
        // These two buffers are reused for every group of every row.
        let mut trials_by_beam: Vec<Trials> = (0..beams).map(|_| Trials::default()).collect();
        let mut best = vec![Continuation::UNUSED; beams];

        for offset in (0..span.positions.len()).step_by(N) {
            // `group` and `remaining` count from the span's start, and `position` from the row's.
            let group = offset..offset + N;
            // The GEMM needs whole strips, so this may start with positions that are already rounded.
            let remaining = group.end / STRIP * STRIP..span.within.width();
            let position = span.positions.start + offset;
            let costs = &self.feedback.costs[position..][..N];
            let first_column = self.feedback.order[position];
            // The kernel takes the group's own feedback coefficients as [to, from].
            let group_feedback: [[f32; N]; N] =
                from_fn(|to| from_fn(|from| span.within.row(offset + from)[offset + to]));

            for (row, decided) in rows.iter().enumerate() {
                let group_weights = &weights.row(row)[group.clone()];
                let block = decided
                    .super_blocks
                    .get(first_column / block_len)
                    .unwrap_or(&no_super_block);
                let first_beam = row * beams;

                // Round the group on every grid, for each beam that is in use. The first beam always counts as in use.
                let other_losses = &states.losses[first_beam + 1..first_beam + beams];
                let beams_in_use = 1 + other_losses.iter().take_while(|loss| loss.is_finite()).count();
                for (beam, trials) in (first_beam..).zip(&mut trials_by_beam[..beams_in_use]) {
                    let rounding = Rounding {
                        weights: group_weights,
                        targets: &states.targets.row(beam)[group.clone()],
                        feedback: group_feedback.as_flattened(),
                        costs,
                    };
                    self.grids
                        .try_all(block, first_column % block_len / N, &rounding, trials);
                }

                // The best continuations become the row's beams.
                select_continuations(&trials_by_beam[..beams_in_use], &states.losses[first_beam..], &mut best);
                for (beam, &Continuation { loss, parent, trial }) in (first_beam..).zip(&best) {
                    let rounded = RoundedGroup::from_trial::<N>(&trials_by_beam[parent], parent, trial);
                    rounded.write_errors(group_weights, states.errors.row_mut(beam));
                    history.push(rounded);
                    states.losses[beam] = loss;
                    let inherited = &states.targets.row(first_beam + parent)[remaining.clone()];
                    states.next_targets.row_mut(beam)[remaining.clone()].copy_from_slice(inherited);
                }
            }

            // One GEMM passes the group's errors on to the rest of the span, for all beams of all rows.
            std::mem::swap(&mut states.targets, &mut states.next_targets);
            let coefficients = span.within.view().part(group, remaining.clone());
            isa.multiply_add(
                states.errors.view(),
                coefficients,
                states.targets.view_mut().part(0..all_beams, remaining),
            );
        }
        for (row, losses) in rows.iter_mut().zip(states.losses.chunks_exact(beams)) {
            row.loss += losses[0];
        }
        history
    }
}

impl RoundedGroup {
    /// Copies trial number `trial` out of the `trials` of beam `parent`, for a group of `N` weights.
    fn from_trial<const N: usize>(trials: &Trials, parent: usize, trial: usize) -> Self {
        // Adding 1.5·2²³ to a small whole number leaves that number in the low bits of the float.
        const TO_INTEGER: f32 = 12_582_912.0;
        let mut levels = [0; MAX_GROUP_LEN];
        for (level, by_trial) in levels[..N].iter_mut().zip(&trials.levels) {
            *level = (by_trial[trial] + TO_INTEGER).to_bits() as i8;
        }
        Self {
            parent: parent as u32,
            scale: trials.scales[trial],
            minimum: trials.minimums[trial],
            levels,
        }
    }

    /// Writes `weight − rounded value` for each of the group's `weights` to `errors`.
    #[inline]
    fn write_errors(&self, weights: &[f32], errors: &mut [f32]) {
        for ((error, weight), level) in errors.iter_mut().zip(weights).zip(self.levels) {
            *error = weight - (self.scale * f32::from(level) + self.minimum);
        }
    }
}

impl Continuation {
    /// The placeholder for a beam that no candidate has filled.
    const UNUSED: Self = Self {
        loss: f32::INFINITY,
        parent: 0,
        trial: 0,
    };
}

/// Fills `best` with the continuations that have the least loss, in ascending order. `trials_by_beam` has the trials of
/// each beam that is in use, and `losses` starts with those beams' losses before the group.
fn select_continuations(trials_by_beam: &[Trials], losses: &[f32], best: &mut [Continuation]) {
    best.fill(Continuation::UNUSED);
    let last = best.len() - 1;
    for (parent, (trials, loss_so_far)) in trials_by_beam.iter().zip(losses).enumerate() {
        let mut candidates = local_minima_below(&trials.losses, best[last].loss - loss_so_far);
        while candidates != 0 {
            // Take the lowest set bit, and insert its trial into the sorted list.
            let trial = candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            let loss = loss_so_far + trials.losses[trial];
            let rank = best.iter().filter(|other| other.loss <= loss).count();
            if rank <= last {
                best.copy_within(rank..last, rank + 1);
                best[rank] = Continuation { loss, parent, trial };
            }
        }
    }
}

/// Returns a mask with a bit for each trial whose loss is below `limit`, and is a local minimum among its neighbours.
/// Neighbouring grids mostly give the same levels, so only a local minimum adds a beam that is really new.
#[inline]
fn local_minima_below(losses: &[f32; TRIALS], limit: f32) -> u32 {
    let mut padded = [f32::INFINITY; TRIALS + 2];
    padded[1..=TRIALS].copy_from_slice(losses);
    let mut mask = 0;
    for (trial, &[before, loss, after]) in padded.array_windows().enumerate() {
        // `&` does not short-circuit, so this loop has no branches.
        let is_candidate = (loss < before) & (loss <= after) & (loss < limit);
        mask |= u32::from(is_candidate) << trial;
    }
    mask
}

#[cfg(test)]
mod tests;
