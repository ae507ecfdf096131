//! Rounds rows into standard blocks, group by group, with each error made up for by the weights still to come.
//!
//! Each group is rounded on many grids. A few of the best ways to round the row so far are kept, since a group's luck
//! depends on what the groups before it left.

use super::grids;
use super::metric::Metric;
use crate::kernels::{Isa, Levels, Rounding, STRIP, TRIALS, Trials};
use crate::ops::Rows;
use crate::quant::TensorType;
use crate::quant::codes::{Codes, group_len};

/// How one group was rounded, on one path.
#[derive(Clone, Copy)]
struct Step<const N: usize> {
    /// Which path it continues.
    parent: usize,
    step: f32,
    origin: f32,
    levels: [i8; N],
}

/// `weights` as blocks of `ty`, which [`grids::levels`] knows. `paths` is how many ways are kept for each row.
pub(super) fn round(ty: TensorType, weights: &Rows, metric: &Metric, paths: usize) -> Vec<u8> {
    let levels = grids::levels(ty).expect("only calibrated types are rounded here");
    let mut bytes = vec![0; ty.bytes_for(weights.len())];
    let mut blocks = vec![Codes::new(ty); weights.len() / ty.block_len()];
    if ty.block_len() > 32 {
        // The groups of these blocks are rounded far apart in time, so their shared units are settled first.
        let importance = metric.costs_by_column();
        let largest = Isa::best().largest_magnitude(&importance);
        Isa::best().encode(
            ty,
            weights,
            Some(&Vec::from_iter(importance.iter().map(|cost| cost / largest))),
            &mut bytes,
        );
        for (codes, block) in blocks.iter_mut().zip(bytes.chunks_exact(ty.block_bytes())) {
            codes.unpack(block);
            // Room for groups that grow as they take up errors.
            codes.rescale(1.1);
        }
    }
    let search = Search { ty, levels, metric, paths };
    if group_len(ty) == 16 {
        search.run::<16>(weights, &mut blocks)
    } else {
        search.run::<32>(weights, &mut blocks)
    }
    blocks.iter().zip(bytes.chunks_exact_mut(ty.block_bytes())).for_each(|(codes, block)| codes.pack(block));
    bytes
}

struct Search<'a> {
    ty: TensorType,
    levels: Levels,
    metric: &'a Metric,
    paths: usize,
}

impl Search<'_> {
    fn run<const N: usize>(&self, weights: &Rows, blocks: &mut [Codes]) {
        let Self { ty, levels, metric, paths } = *self;
        let (rows, columns, padded) = (weights.count(), weights.width(), metric.feedback.width());
        // A row of each for every path of every row of weights.
        let (mut targets, mut next_targets) = (Rows::zeros(rows * paths, padded), Rows::zeros(rows * paths, padded));
        let mut errors = Rows::zeros(rows * paths, N);
        let mut losses =
            Vec::from_iter((0..rows * paths).map(|path| if path % paths == 0 { 0.0 } else { f32::INFINITY }));
        for (path, targets) in targets.rows_mut().enumerate() {
            targets
                .iter_mut()
                .zip(&metric.order)
                .for_each(|(target, &column)| *target = weights.row(path / paths)[column]);
        }
        let (mut history, mut trials) = (Vec::new(), Vec::from_iter((0..paths).map(|_| Trials::default())));

        for first in (0..columns).step_by(N) {
            let order = &metric.order[first..first + N];
            let feedback: [[f32; N]; N] =
                std::array::from_fn(|k| std::array::from_fn(|j| metric.feedback.row(first + j)[first + k]));
            let costs = &metric.costs[first..].as_chunks().0[0];
            let rest = (first + N) / STRIP * STRIP..padded;
            for row in 0..rows {
                let own: [f32; N] = std::array::from_fn(|k| weights.row(row)[order[k]]);
                let block = &blocks[(row * columns + order[0]) / ty.block_len()];
                for (path, trials) in trials.iter_mut().enumerate() {
                    let targets = &targets.row(row * paths + path)[first..].as_chunks().0[0];
                    grids::propose(ty, block, targets, trials);
                    Isa::best()
                        .try_grids(&Rounding { levels, weights: &own, targets, feedback: &feedback, costs }, trials);
                }
                for (path, (loss, parent, trial)) in
                    (row * paths..).zip(best_trials(&trials, &losses[row * paths..][..paths]))
                {
                    let from = &trials[parent];
                    let (step, origin, levels) =
                        (from.steps[trial], from.origins[trial], std::array::from_fn(|k| from.levels[k][trial] as i8));
                    history.push(Step::<N> { parent, step, origin, levels });
                    losses[path] = loss;
                    errors.row_mut(path).copy_from_slice(&std::array::from_fn::<_, N, _>(|k| {
                        own[k] - (step * f32::from(levels[k]) + origin)
                    }));
                    next_targets.row_mut(path)[rest.clone()]
                        .copy_from_slice(&targets.row(row * paths + parent)[rest.clone()]);
                }
            }
            std::mem::swap(&mut targets, &mut next_targets);
            let feedback = metric.feedback.view().part(first..first + N, rest.clone());
            Isa::best().multiply_add(errors.view(), feedback, targets.view_mut().part(0..rows * paths, rest));
        }

        // Each row's best path is its first. Follow it back.
        for row in 0..rows {
            let mut path = 0;
            for (order, steps) in metric.order.chunks_exact(N).zip(history.chunks_exact(rows * paths)).rev() {
                let (step, block) =
                    (steps[row * paths + path], &mut blocks[(row * columns + order[0]) / ty.block_len()]);
                grids::adopt(ty, block, order[0] % ty.block_len() / N, step.step, step.origin);
                order.iter().zip(step.levels).for_each(|(column, level)| block.level[column % ty.block_len()] = level);
                path = step.parent;
            }
        }
    }
}

/// As many continuations as there are paths, best first: each one's loss, path and trial.
fn best_trials(trials: &[Trials], losses: &[f32]) -> Vec<(f32, usize, usize)> {
    let mut best = vec![(f32::INFINITY, 0, 0); losses.len()];
    for (path, (trials, so_far)) in trials.iter().zip(losses).enumerate() {
        for trial in 0..TRIALS {
            // Neighbouring grids mostly give the same levels, so only a local best adds a path that is really new.
            let own = trials.losses[trial];
            if so_far + own < best[losses.len() - 1].0
                && (trial == 0 || own < trials.losses[trial - 1])
                && trials.losses.get(trial + 1).is_none_or(|&next| own <= next)
            {
                best.pop();
                best.insert(best.partition_point(|other| other.0 <= so_far + own), (so_far + own, path, trial));
            }
        }
    }
    best
}
