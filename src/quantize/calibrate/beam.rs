//! Rounds rows into standard blocks, group by group, with each error made up for by the weights still to come.
//!
//! Each group is rounded on many grids. A beam search keeps a few of the best ways to round the row so far, since a
//! group's luck depends on what the groups before it left.

use std::array::from_fn;

use ggmill_kernels::{Codec, Codes, Grid, Isa, Rounding, STRIP, TRIALS, Trials};

use super::feedback::ErrorFeedback;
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
            16 => self.adopt_best(&self.search::<16>(weights, &blocks), weights, &mut blocks),
            _ => self.adopt_best(&self.search::<32>(weights, &blocks), weights, &mut blocks),
        }
        for (codes, block) in blocks.iter().zip(bytes.chunks_exact_mut(layout.block_bytes)) {
            self.codec.pack(codes, block);
        }
        bytes
    }

    /// The groups of a block are rounded far apart in time, so the units that they share are settled first.
    fn settle_units(&self, weights: &Rows, scratch: &mut [u8]) -> Vec<Codes> {
        let mut importance = self.feedback.costs_by_column();
        let largest = Isa::best().largest_magnitude(&importance);
        importance.iter_mut().for_each(|cost| *cost /= largest);
        self.codec.encode(Isa::best(), weights, Some(&importance), scratch);
        let with_room = |block| {
            let mut codes = self.codec.unpack(block);
            // Groups grow as they take up errors.
            codes.rescale(1.1);
            codes
        };
        scratch
            .chunks_exact(self.codec.layout.block_bytes)
            .map(with_room)
            .collect()
    }

    /// For each group in the order of rounding, the choice of each beam of each row.
    fn search<const N: usize>(&self, weights: &Rows, blocks: &[Codes]) -> Vec<Choice<N>> {
        let Self {
            grid, feedback, beams, ..
        } = *self;
        let isa = Isa::best();
        let columns = weights.width();
        let padded = feedback.shares.width();

        // Each of these has an entry for every beam of every row.
        let all_beams = weights.count() * beams;
        let mut targets = Rows::zeros(all_beams, padded);
        let mut next_targets = Rows::zeros(all_beams, padded);
        let mut errors = Rows::zeros(all_beams, N);
        let mut losses = Vec::from_iter((0..all_beams).map(|beam| if beam % beams == 0 { 0.0 } else { f32::INFINITY }));
        for (beam, targets) in targets.rows_mut().enumerate() {
            let row = weights.row(beam / beams);
            targets
                .iter_mut()
                .zip(&feedback.order)
                .for_each(|(target, &column)| *target = row[column]);
        }

        let mut history = Vec::new();
        let mut trials = Vec::from_iter((0..beams).map(|_| Trials::default()));
        for first in (0..columns).step_by(N) {
            let group = first..first + N;
            let order = &feedback.order[group.clone()];
            let costs = &feedback.costs[group.clone()];
            let within: [[f32; N]; N] = from_fn(|k| from_fn(|j| feedback.shares.row(first + j)[first + k]));
            let rest = group.end / STRIP * STRIP..padded;
            for (row, values) in weights.rows().enumerate() {
                let own: [f32; N] = from_fn(|k| values[order[k]]);
                let block = &blocks[(row * columns + order[0]) / self.codec.layout.block_len];
                let first_beam = row * beams;
                for (beam, trials) in (first_beam..).zip(&mut trials) {
                    let targets = &targets.row(beam)[group.clone()];
                    let rounding = Rounding {
                        weights: &own,
                        targets,
                        feedback: within.as_flattened(),
                        costs,
                    };
                    grid.try_all(isa, block, &rounding, trials);
                }
                let best = best_continuations(&trials, &losses[first_beam..][..beams]);
                for (beam, Continuation { loss, parent, trial }) in (first_beam..).zip(best) {
                    let scale = trials[parent].scales[trial];
                    let minimum = trials[parent].minimums[trial];
                    let levels = from_fn(|k| trials[parent].levels[k][trial] as i8);
                    history.push(Choice {
                        parent,
                        scale,
                        minimum,
                        levels,
                    });
                    losses[beam] = loss;
                    let misses: [f32; N] = from_fn(|k| own[k] - (scale * f32::from(levels[k]) + minimum));
                    errors.row_mut(beam).copy_from_slice(&misses);
                    let inherited = &targets.row(first_beam + parent)[rest.clone()];
                    next_targets.row_mut(beam)[rest.clone()].copy_from_slice(inherited);
                }
            }
            std::mem::swap(&mut targets, &mut next_targets);
            let shares = feedback.shares.view().part(group, rest.clone());
            isa.multiply_add(errors.view(), shares, targets.view_mut().part(0..all_beams, rest));
        }
        history
    }

    /// Each row's best beam is its first. This follows it back.
    fn adopt_best<const N: usize>(&self, history: &[Choice<N>], weights: &Rows, blocks: &mut [Codes]) {
        let block_len = self.codec.layout.block_len;
        let groups = self
            .feedback
            .order
            .chunks_exact(N)
            .zip(history.chunks_exact(weights.count() * self.beams));
        for (row, blocks) in blocks.chunks_exact_mut(weights.width() / block_len).enumerate() {
            let mut beam = 0;
            for (order, choices) in groups.clone().rev() {
                let choice = choices[row * self.beams + beam];
                let block = &mut blocks[order[0] / block_len];
                self.grid
                    .adopt(block, order[0] % block_len / N, choice.scale, choice.minimum);
                order
                    .iter()
                    .zip(choice.levels)
                    .for_each(|(column, level)| block.levels[column % block_len] = level);
                beam = choice.parent;
            }
        }
    }
}

/// As many continuations as there are beams, best first.
fn best_continuations(trials: &[Trials], losses: &[f32]) -> Vec<Continuation> {
    let mut best = vec![
        Continuation {
            loss: f32::INFINITY,
            parent: 0,
            trial: 0
        };
        losses.len()
    ];
    for (parent, (trials, so_far)) in trials.iter().zip(losses).enumerate() {
        for trial in 0..TRIALS {
            let own = trials.losses[trial];
            let loss = so_far + own;
            // Neighbouring grids mostly give the same levels, so only a local best adds a beam that is really new.
            let is_local_best = || {
                (trial == 0 || own < trials.losses[trial - 1])
                    && trials.losses.get(trial + 1).is_none_or(|&next| own <= next)
            };
            if loss < best[losses.len() - 1].loss && is_local_best() {
                best.pop();
                best.insert(
                    best.partition_point(|other| other.loss <= loss),
                    Continuation { loss, parent, trial },
                );
            }
        }
    }
    best
}
