//! Rounds rows of weights into standard GGUF blocks with GPTQ's error feedback, and chooses each group's scale by a
//! beam search.
//!
//! A *group* is the 16 or 32 weights that share a scale and a minimum, and its *grid* is the set of values
//! `scale·level + minimum`. Groups are rounded one after another, in the order that `feedback.rs` gives. That file also
//! defines a weight's *position*, *target* and *cost*. The loss of a row is Σ cost·(target − rounded)², which is
//! proportional to Δ·H·Δᵀ for its errors Δ and the Hessian H.
//!
//! GPTQ (Frantar et al., arXiv 2210.17323) fixes a group's grid from its weights, and then rounds greedily. Here each
//! group is rounded on [`TRIALS`] grids, with feedback inside the group, and each of those *trials* has its own loss.
//! How well a group fits also depends on the errors that earlier groups passed to it, so the search keeps several
//! *beams*: the best ways to round the row so far. At the end of each span only the best beam is kept, so that the
//! targets beyond the span are updated only once.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use std::array::from_fn;

use ggmill_kernels::{Codec, Codes, Grid, Isa, Rounding, STRIP, TRIALS, Trials};

use super::feedback::{ErrorFeedback, SPAN_LEN, Span};
use crate::ops::Rows;

/// The factor by which a super-block's `d` and `dmin` are enlarged, because its groups grow as they absorb errors.
const SUPER_BLOCK_HEADROOM: f32 = 1.1;

/// The number of beams for rows of `columns` weights. Beams gain only from the errors that stay within a span, and the
/// longer a row is, the fewer do. So the width falls from `max_beams` in proportion to the number of spans.
pub(super) fn beam_width(columns: usize, max_beams: usize) -> usize {
    (max_beams * SPAN_LEN).div_ceil(columns).min(max_beams)
}

/// Quantizes rows of one matrix to a type that has grids.
pub(super) struct BeamSearch<'a> {
    /// The block format to write.
    pub codec: &'static Codec,
    /// The grids that this format can store.
    pub grid: Grid,
    pub feedback: &'a ErrorFeedback,
    /// The number of beams that are kept for each row.
    pub beams: usize,
}

/// How one beam rounded one group of `N` weights.
#[derive(Clone, Copy)]
struct RoundedGroup<const N: usize> {
    /// Which of the row's beams, as they were after the previous group, this one continues.
    parent: usize,
    scale: f32,
    minimum: f32,
    /// The level of each weight, in the order of rounding.
    levels: [i8; N],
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
    /// Starts each row with one beam in use, whose targets are the span's part of `row_targets`, [rows, positions].
    fn new(span: &Span, row_targets: &Rows, beams: usize, group_len: usize) -> Self {
        let all_beams = row_targets.count() * beams;
        let mut states = Self {
            targets: Rows::zeros(all_beams, span.within.width()),
            next_targets: Rows::zeros(all_beams, span.within.width()),
            errors: Rows::zeros(all_beams, group_len),
            losses: vec![f32::INFINITY; all_beams],
        };
        for (row, targets) in row_targets.rows().enumerate() {
            let first_beam = row * beams;
            states.losses[first_beam] = 0.0;
            states.targets.row_mut(first_beam)[..span.positions.len()]
                .copy_from_slice(&targets[span.positions.clone()]);
        }
        states
    }
}

impl BeamSearch<'_> {
    /// Returns the encoded blocks for `weights`, which are [rows, columns].
    pub fn quantize(&self, weights: &Rows) -> Vec<u8> {
        let layout = self.codec.layout;
        let mut bytes = vec![0; layout.bytes_for(weights.len())];
        let has_super_blocks = layout.block_len > layout.group_len;
        let mut blocks = if has_super_blocks {
            self.choose_super_block_scales(weights, &mut bytes)
        } else {
            vec![Codes::default(); weights.len() / layout.block_len]
        };
        match layout.group_len {
            16 => self.round_all_spans::<16>(weights, &mut blocks),
            _ => self.round_all_spans::<32>(weights, &mut blocks),
        }
        for (codes, block) in blocks.iter().zip(bytes.chunks_exact_mut(layout.block_bytes)) {
            self.codec.pack(codes, block);
        }
        bytes
    }

    /// Returns unpacked super-blocks whose `d` and `dmin` are final, and whose other contents the search will replace.
    ///
    /// In a K-quant or IQ4_XS, each group's scale and minimum are small multiples of `d` and `dmin`. The groups of a
    /// super-block are rounded far apart in time, so those two are fixed first, by the type's usual encoder.
    fn choose_super_block_scales(&self, weights: &Rows, scratch: &mut [u8]) -> Vec<Codes> {
        let importance = self.feedback.costs_by_column();
        self.codec.encode(Isa::best(), weights, Some(&importance), scratch);
        self.codec.layout.rescale(scratch, SUPER_BLOCK_HEADROOM);
        scratch
            .chunks_exact(self.codec.layout.block_bytes)
            .map(|block| self.codec.unpack(block))
            .collect()
    }

    /// Rounds `weights` span by span, in groups of `N`, and stores the scales and levels in `blocks`.
    fn round_all_spans<const N: usize>(&self, weights: &Rows, blocks: &mut [Codes]) {
        let (rows, columns) = (weights.count(), weights.width());
        let mut ordered_weights = Rows::scratch(rows, columns);
        for (ordered_row, row) in ordered_weights.rows_mut().zip(weights.rows()) {
            for (ordered, &column) in ordered_row.iter_mut().zip(&self.feedback.order) {
                *ordered = row[column];
            }
        }
        let mut targets = ordered_weights.clone();
        for span in &self.feedback.spans {
            let history = self.search_span::<N>(span, &ordered_weights, &targets, blocks);
            let errors = self.commit_best_beams(span, &history, &ordered_weights, blocks);
            let later_positions = span.positions.end..columns;
            span.beyond
                .multiply_add(errors.view(), targets.view_mut().part(0..rows, later_positions));
        }
    }

    /// Runs the beam search over one span. `weights` and `row_targets` are [rows, positions].
    ///
    /// Returns the history of the search, [groups of the span, rows, beams]: how each beam rounded each group.
    fn search_span<const N: usize>(
        &self,
        span: &Span,
        weights: &Rows,
        row_targets: &Rows,
        blocks: &[Codes],
    ) -> Vec<RoundedGroup<N>> {
        let isa = Isa::best();
        let beams = self.beams;
        let all_beams = weights.count() * beams;
        let mut states = BeamStates::new(span, row_targets, beams, N);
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

            for (row, row_weights) in weights.rows().enumerate() {
                let group_weights = &row_weights[position..][..N];
                let block = &blocks[(row * row_weights.len() + first_column) / self.codec.layout.block_len];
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
                    self.grid.try_all(isa, block, &rounding, trials);
                }

                // The best continuations become the row's beams.
                select_continuations(&trials_by_beam[..beams_in_use], &states.losses[first_beam..], &mut best);
                for (beam, &Continuation { loss, parent, trial }) in (first_beam..).zip(&best) {
                    let rounded = RoundedGroup::from_trial(&trials_by_beam[parent], parent, trial);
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
        history
    }

    /// Traces each row's best beam back through `history`, and stores its scales and levels in `blocks`. Returns its
    /// errors, [rows, span length]. `weights` are [rows, positions].
    fn commit_best_beams<const N: usize>(
        &self,
        span: &Span,
        history: &[RoundedGroup<N>],
        weights: &Rows,
        blocks: &mut [Codes],
    ) -> Rows {
        let block_len = self.codec.layout.block_len;
        let mut errors = Rows::scratch(weights.count(), span.positions.len());
        let group_starts = span.positions.clone().step_by(N);
        let groups = group_starts.zip(history.chunks_exact(weights.count() * self.beams));
        for (row, row_blocks) in blocks.chunks_exact_mut(weights.width() / block_len).enumerate() {
            // Beams are sorted by their loss, so after the last group the best one is the first.
            let mut beam = 0;
            for (position, all_beams) in groups.clone().rev() {
                let rounded = all_beams[row * self.beams + beam];
                let columns = &self.feedback.order[position..position + N];
                let block = &mut row_blocks[columns[0] / block_len];
                let block_start = columns[0] / block_len * block_len;
                let group_in_block = (columns[0] - block_start) / N;
                self.grid.adopt(block, group_in_block, rounded.scale, rounded.minimum);
                for (column, level) in columns.iter().zip(rounded.levels) {
                    block.levels[column - block_start] = level;
                }
                rounded.write_errors(
                    &weights.row(row)[position..],
                    &mut errors.row_mut(row)[position - span.positions.start..],
                );
                beam = rounded.parent;
            }
        }
        errors
    }
}

impl<const N: usize> RoundedGroup<N> {
    /// Copies trial number `trial` out of the `trials` of beam `parent`.
    fn from_trial(trials: &Trials, parent: usize, trial: usize) -> Self {
        // Adding 1.5·2²³ to a small whole number leaves that number in the low bits of the float.
        const TO_INTEGER: f32 = 12_582_912.0;
        let levels = from_fn(|k| (trials.levels[k][trial] + TO_INTEGER).to_bits() as i8);
        Self {
            parent,
            scale: trials.scales[trial],
            minimum: trials.minimums[trial],
            levels,
        }
    }

    /// Writes `weight − rounded value` for the first `N` of `weights` to the first `N` of `errors`.
    fn write_errors(&self, weights: &[f32], errors: &mut [f32]) {
        for ((error, weight), level) in errors[..N].iter_mut().zip(&weights[..N]).zip(self.levels) {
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
