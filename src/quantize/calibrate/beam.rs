//! Rounds rows into standard blocks, group by group, with each error made up for by the weights still to come.
//!
//! Each group is rounded on many grids. A beam search keeps a few of the best ways to round the row so far, since a
//! group's luck depends on what the groups before it left. At the end of a span the best one is settled, so that the
//! columns beyond it are updated only once.

use std::array::from_fn;

use ggmill_kernels::{Codec, Codes, Grid, Isa, Rounding, STRIP, TRIALS, Trials};

use super::feedback::{ErrorFeedback, SPAN, Span};
use crate::ops::Rows;

/// How one group was rounded, in one beam.
#[derive(Clone, Copy)]
struct Choice<const N: usize> {
    /// The beam that it continues.
    parent: usize,
    scale: f32,
    minimum: f32,
    levels: [i8; N],
}

/// A beam, continued by one of its trials.
#[derive(Clone, Copy)]
struct Continuation {
    loss: f32,
    parent: usize,
    trial: usize,
}

/// Beams gain only from the errors that stay within a span, and the longer a row, the fewer do.
pub(super) fn beams_for(columns: usize, most: usize) -> usize {
    (most * SPAN).div_ceil(columns).min(most)
}

pub(super) struct BeamSearch<'a> {
    pub codec: &'static Codec,
    pub grid: Grid,
    pub feedback: &'a ErrorFeedback,
    /// How many ways are kept for each row.
    pub beams: usize,
}

impl BeamSearch<'_> {
    /// `weights` as blocks.
    pub fn round(&self, weights: &Rows) -> Vec<u8> {
        let layout = self.codec.layout;
        let mut bytes = vec![0; layout.bytes_for(weights.len())];
        let mut blocks = if layout.block_len > layout.group_len {
            self.settle_units(weights, &mut bytes)
        } else {
            vec![Codes::default(); weights.len() / layout.block_len]
        };
        match layout.group_len {
            16 => self.round_spans::<16>(weights, &mut blocks),
            _ => self.round_spans::<32>(weights, &mut blocks),
        }
        for (codes, block) in blocks.iter().zip(bytes.chunks_exact_mut(layout.block_bytes)) {
            self.codec.pack(codes, block);
        }
        bytes
    }

    /// The groups of a block are rounded far apart in time, so the units that they share are settled first.
    fn settle_units(&self, weights: &Rows, scratch: &mut [u8]) -> Vec<Codes> {
        let importance = self.feedback.costs_by_column();
        self.codec.encode(Isa::best(), weights, Some(&importance), scratch);
        // Groups grow as they take up errors.
        self.codec.layout.rescale(scratch, 1.1);
        scratch
            .chunks_exact(self.codec.layout.block_bytes)
            .map(|block| self.codec.unpack(block))
            .collect()
    }

    fn round_spans<const N: usize>(&self, weights: &Rows, blocks: &mut [Codes]) {
        let mut ordered = Rows::scratch(weights.count(), weights.width());
        for (ordered, row) in ordered.rows_mut().zip(weights.rows()) {
            ordered
                .iter_mut()
                .zip(&self.feedback.order)
                .for_each(|(to, &column)| *to = row[column]);
        }
        let mut targets = ordered.clone();
        for span in &self.feedback.spans {
            let history = self.search::<N>(span, &ordered, &targets, blocks);
            let errors = self.adopt_best(span, &history, &ordered, blocks);
            let later = span.columns.end..weights.width();
            span.far
                .multiply_add(errors.view(), targets.view_mut().part(0..weights.count(), later));
        }
    }

    /// For each of the span's groups, the choice of each beam of each row. Columns are in the order of rounding.
    fn search<const N: usize>(&self, span: &Span, weights: &Rows, aims: &Rows, blocks: &[Codes]) -> Vec<Choice<N>> {
        let Self {
            grid, feedback, beams, ..
        } = *self;
        let isa = Isa::best();
        let start = span.columns.start;
        let padded = span.near.width();

        // Each of these has an entry for every beam of every row. At first, only one beam of a row is alive.
        let all_beams = weights.count() * beams;
        let mut targets = Rows::zeros(all_beams, padded);
        let mut next_targets = Rows::zeros(all_beams, padded);
        let mut errors = Rows::zeros(all_beams, N);
        let mut losses = Vec::from_iter((0..all_beams).map(|beam| if beam % beams == 0 { 0.0 } else { f32::INFINITY }));
        for (targets, aims) in targets.rows_mut().step_by(beams).zip(aims.rows()) {
            targets[..span.columns.len()].copy_from_slice(&aims[span.columns.clone()]);
        }

        let mut history = Vec::with_capacity(all_beams * span.columns.len() / N);
        let mut trials = Vec::from_iter((0..beams).map(|_| Trials::default()));
        let mut best = vec![Continuation::DEAD; beams];
        for first in (0..span.columns.len()).step_by(N) {
            let group = first..first + N;
            let costs = &feedback.costs[start + first..][..N];
            let within: [[f32; N]; N] = from_fn(|k| from_fn(|j| span.near.row(first + j)[first + k]));
            let rest = group.end / STRIP * STRIP..padded;
            for (row, values) in weights.rows().enumerate() {
                let own = &values[start + first..][..N];
                let block = &blocks[(row * values.len() + feedback.order[start + first]) / self.codec.layout.block_len];
                let first_beam = row * beams;
                let alive = 1 + losses[first_beam + 1..first_beam + beams]
                    .iter()
                    .take_while(|loss| loss.is_finite())
                    .count();
                for (beam, trials) in (first_beam..).zip(&mut trials[..alive]) {
                    let targets = &targets.row(beam)[group.clone()];
                    let rounding = Rounding {
                        weights: own,
                        targets,
                        feedback: within.as_flattened(),
                        costs,
                    };
                    grid.try_all(isa, block, &rounding, trials);
                }
                find_best(&trials[..alive], &losses[first_beam..], &mut best);
                for (beam, &Continuation { loss, parent, trial }) in (first_beam..).zip(&best) {
                    let choice = Choice::of(&trials[parent], parent, trial);
                    choice.miss(own, errors.row_mut(beam));
                    history.push(choice);
                    losses[beam] = loss;
                    let inherited = &targets.row(first_beam + parent)[rest.clone()];
                    next_targets.row_mut(beam)[rest.clone()].copy_from_slice(inherited);
                }
            }
            std::mem::swap(&mut targets, &mut next_targets);
            let shares = span.near.view().part(group, rest.clone());
            isa.multiply_add(errors.view(), shares, targets.view_mut().part(0..all_beams, rest));
        }
        history
    }

    /// Each row's best beam is its first. This follows it back, and returns its errors.
    fn adopt_best<const N: usize>(
        &self,
        span: &Span,
        history: &[Choice<N>],
        weights: &Rows,
        blocks: &mut [Codes],
    ) -> Rows {
        let block_len = self.codec.layout.block_len;
        let mut errors = Rows::scratch(weights.count(), span.columns.len());
        let groups = span
            .columns
            .clone()
            .step_by(N)
            .zip(history.chunks_exact(weights.count() * self.beams));
        for (row, blocks) in blocks.chunks_exact_mut(weights.width() / block_len).enumerate() {
            let mut beam = 0;
            for (first, choices) in groups.clone().rev() {
                let choice = choices[row * self.beams + beam];
                let order = &self.feedback.order[first..first + N];
                let block = &mut blocks[order[0] / block_len];
                let block_start = order[0] / block_len * block_len;
                self.grid
                    .adopt(block, (order[0] - block_start) / N, choice.scale, choice.minimum);
                order
                    .iter()
                    .zip(choice.levels)
                    .for_each(|(column, level)| block.levels[column - block_start] = level);
                choice.miss(
                    &weights.row(row)[first..],
                    &mut errors.row_mut(row)[first - span.columns.start..],
                );
                beam = choice.parent;
            }
        }
        errors
    }
}

impl<const N: usize> Choice<N> {
    fn of(trials: &Trials, parent: usize, trial: usize) -> Self {
        // Adding this leaves a small integer in the low bits.
        const TO_INTEGER: f32 = 12_582_912.0;
        let levels = from_fn(|k| (trials.levels[k][trial] + TO_INTEGER).to_bits() as i8);
        Self {
            parent,
            scale: trials.scales[trial],
            minimum: trials.minimums[trial],
            levels,
        }
    }

    /// By how much it falls short of each of `weights`.
    fn miss(&self, weights: &[f32], errors: &mut [f32]) {
        for ((error, weight), level) in errors[..N].iter_mut().zip(&weights[..N]).zip(self.levels) {
            *error = weight - (self.scale * f32::from(level) + self.minimum);
        }
    }
}

impl Continuation {
    const DEAD: Self = Self {
        loss: f32::INFINITY,
        parent: 0,
        trial: 0,
    };
}

/// As many continuations as there are beams, best first.
fn find_best(trials: &[Trials], losses: &[f32], best: &mut [Continuation]) {
    best.fill(Continuation::DEAD);
    let last = best.len() - 1;
    for (parent, (trials, so_far)) in trials.iter().zip(losses).enumerate() {
        // Neighbouring grids mostly give the same levels, so only a local best adds a beam that is really new.
        let mut padded = [f32::INFINITY; TRIALS + 2];
        padded[1..=TRIALS].copy_from_slice(&trials.losses);
        let limit = best[last].loss - so_far;
        let is_worthy = |[before, own, after]: &[f32; 3]| (own < before) & (own <= after) & (*own < limit);
        let mut worthy = padded
            .array_windows()
            .enumerate()
            .fold(0u32, |bits, (trial, three)| bits | u32::from(is_worthy(three)) << trial);
        while worthy != 0 {
            let trial = worthy.trailing_zeros() as usize;
            worthy &= worthy - 1;
            let loss = so_far + trials.losses[trial];
            let place = best.iter().filter(|other| other.loss <= loss).count();
            if place <= last {
                best.copy_within(place..last, place + 1);
                best[place] = Continuation { loss, parent, trial };
            }
        }
    }
}
