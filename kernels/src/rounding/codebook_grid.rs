//! Rounds one sub-block (group) of IQ2 or IQ3 weights for calibration, with error feedback from each eight weights (an
//! octet) to the later ones. That is BlockLDLQ, from QuIP# (Tseng et al., arXiv 2402.04396).
//!
//! It does for the codebook types what [`Grid`](crate::Grid) does for the others: it tries several scales, and reports
//! the levels and the loss of each, so that calibration treats both kinds alike.
//!
//! An octet's weights are chosen together, so none of them can make up for another. The search therefore aims at the
//! values that would leave no loss at all, and counts a miss in weight j as `cⱼ + Σₖ cₖ·Fⱼₖ²`, where k runs over the
//! octet's later weights, c are the costs, and F is the feedback. The loss that is reported is exact.

use std::array::from_fn;

use super::codebook::{BlockChoice, CodebookSearch, INDEX_MASK};
use crate::block::Codes;
use crate::block::codebook::Codebook;
use crate::grid::{Rounding, Trials};
use crate::isa::{Isa, MAX_LANES, Simd, with_simd};

/// How many neighbouring scales are tried for a group.
const SCALES: usize = 8;
/// How many scales a group can have: the odd multiples of the super-scale, from 1 to 31.
const SUB_SCALE_COUNT: usize = 16;
/// The most entries that a codebook has.
const MAX_ENTRIES: usize = INDEX_MASK as usize + 1;

/// One number for each of the scales that are tried.
type PerScale = [f32; SCALES];

/// Describes a format that has a codebook.
#[derive(Clone, Copy)]
pub struct CodebookFormat {
    pub(crate) codebook: &'static Codebook,
    /// How many weights share a scale.
    pub(crate) group_len: usize,
    /// Whether all eight signs of an octet are stored. If not, it must have an even number of negative weights.
    pub(crate) has_all_signs: bool,
    /// The constant that a block's `d` is multiplied by to give its super-scale.
    pub(crate) d_factor: f32,
    /// Writes the bytes of one block.
    pub(crate) write_block: fn(&BlockChoice, &mut [u8]),
}

/// A format's codebook, prepared for calibration.
pub struct CodebookGrid {
    format: CodebookFormat,
    search: CodebookSearch,
    /// Each entry's [`magnitudes_key`] with its index, sorted.
    indices_by_key: Vec<(u64, u16)>,
}

/// Joins the magnitudes of an entry's levels into one number.
fn magnitudes_key(levels: impl Iterator<Item = i8>) -> u64 {
    levels.fold(0, |key, level| key << 8 | u64::from(level.unsigned_abs()))
}

impl CodebookGrid {
    /// Builds the tables for searching the format's codebook.
    pub fn new(format: CodebookFormat) -> Self {
        let codebook = format.codebook;
        let mut indices_by_key = Vec::new();
        for index in 0..codebook.entries.len() as u16 {
            let levels = (0..codebook.entry_len).map(|weight| codebook.level(index, weight, false));
            indices_by_key.push((magnitudes_key(levels), index));
        }
        indices_by_key.sort_unstable();
        Self {
            format,
            search: CodebookSearch::new(codebook, format.group_len, format.has_all_signs),
            indices_by_key,
        }
    }

    /// Rounds the group in `rounding`, whose weights must be in their own order, at several scales that the `d` of
    /// `block` allows. The trials that are not used get an infinite loss.
    ///
    /// `usual_scale` is the scale that suits the group's original weights. The trials lie around that, after allowing
    /// for how much larger or smaller the targets are.
    pub fn try_all(&self, isa: Isa, block: &Codes, usual_scale: f32, rounding: &Rounding, trials: &mut Trials) {
        let super_scale = block.d.to_f32() * self.format.d_factor;
        let growth = (isa.dot(rounding.targets, rounding.targets) / isa.dot(rounding.weights, rounding.weights)).sqrt();
        // Step n is the multiple 2n + 1. For a block of zeros the quotient is NaN, which the cast turns into step 0.
        let middle_step = (growth * usual_scale / super_scale - 1.0) / 2.0;
        let first_step = ((middle_step + 1.0 - SCALES as f32 / 2.0) as usize).min(SUB_SCALE_COUNT - SCALES);
        let scales: PerScale = from_fn(|trial| super_scale * (2 * (first_step + trial) + 1) as f32);

        trials.scales[..SCALES].copy_from_slice(&scales);
        trials.minimums.fill(0.0);
        trials.losses.fill(f32::INFINITY);
        match self.format.codebook.entry_len {
            4 => with_simd!(isa, |s| self.round_group::<_, 4>(s, &scales, rounding, trials)),
            _ => with_simd!(isa, |s| self.round_group::<_, 8>(s, &scales, rounding, trials)),
        }
    }

    /// Rounds the group at each of `scales`, octet by octet, for a codebook whose entries have `N` numbers.
    #[inline(always)]
    fn round_group<S: Simd, const N: usize>(&self, s: S, scales: &PerScale, rounding: &Rounding, trials: &mut Trials) {
        let len = rounding.weights.len();
        let feedback = |from: usize, to: usize| rounding.feedback[to * len + from];
        let mut targets: [PerScale; 32] = from_fn(|k| [if k < len { rounding.targets[k] } else { 0.0 }; SCALES]);
        let mut losses = [0.0; SCALES];
        for first in (0..len).step_by(8) {
            let mut aims: [PerScale; 8] = from_fn(|j| targets[first + j]);
            let mut importance: [f32; 8] = from_fn(|j| rounding.costs[first + j]);
            for j in 0..8 {
                let errors = aims[j].map(|aim| rounding.weights[first + j] - aim);
                for (k, aims) in aims.iter_mut().enumerate().skip(j + 1) {
                    let coefficient = feedback(first + j, first + k);
                    add_scaled(aims, coefficient, &errors);
                    importance[j] += rounding.costs[first + k] * coefficient * coefficient;
                }
            }

            let levels = self.nearest_levels::<S, N>(s, scales, &aims, &importance);
            for (position, levels) in (first..).zip(levels) {
                trials.levels[position][..SCALES].copy_from_slice(&levels);
                let values: PerScale = from_fn(|trial| scales[trial] * levels[trial]);
                let squared_misses = from_fn(|trial| (targets[position][trial] - values[trial]).powi(2));
                add_scaled(&mut losses, rounding.costs[position], &squared_misses);
                let errors = values.map(|value| rounding.weights[position] - value);
                for (later, targets) in targets[..len].iter_mut().enumerate().skip(position + 1) {
                    add_scaled(targets, feedback(position, later), &errors);
                }
            }
        }
        trials.losses[..SCALES].copy_from_slice(&losses);
    }

    /// Returns, for each scale, the signed levels of the octet that is nearest to `aims`, given the `importance` of each
    /// weight's squared error.
    #[inline(always)]
    fn nearest_levels<S: Simd, const N: usize>(
        &self,
        s: S,
        scales: &PerScale,
        aims: &[PerScale; 8],
        importance: &[f32; 8],
    ) -> [PerScale; 8] {
        let codebook = self.format.codebook;
        let count = codebook.entries.len();
        let columns: [&[f32]; N] = from_fn(|i| &self.search.columns[i * count..][..count]);
        let mut magnitudes: [[f32; 8]; SCALES] = from_fn(|trial| from_fn(|j| aims[j][trial]));
        let signs: [u8; SCALES] = from_fn(|trial| self.search.take_signs(&mut magnitudes[trial], importance));

        let mut levels = [[0.0; SCALES]; 8];
        let mut energies = [0.0; MAX_ENTRIES];
        let energies = &mut energies[..count];
        for first in (0..8).step_by(N) {
            // An entry c has the error `scale²·Σ w·c² − 2·scale·Σ w·x·c`, plus a constant. All scales share the first sum.
            for at in (0..count).step_by(S::LANES) {
                let mut energy = s.splat(0.0);
                for (column, &importance) in columns.iter().zip(&importance[first..]) {
                    let number = s.load(&column[at..]);
                    energy = s.mul_add(s.mul(s.splat(importance), number), number, energy);
                }
                s.store(energy, &mut energies[at..]);
            }
            for trial in 0..SCALES {
                let factors: [f32; N] = from_fn(|i| -2.0 * importance[first + i] * magnitudes[trial][first + i]);
                let index = least_entry(s, &columns, energies, scales[trial], &factors);
                for i in 0..N {
                    let is_negative = signs[trial] >> (first + i) & 1 == 1;
                    levels[first + i][trial] = codebook.level(index, i, is_negative).into();
                }
            }
        }
        levels
    }

    /// Stores in `block`, for group number `group`, a scale that [`Self::try_all`] tried.
    pub fn adopt(&self, block: &mut Codes, group: usize, scale: f32) {
        // Where `d` is zero, the quotient is NaN, and `max` gives the least multiple instead.
        block.scales[group] = (scale / block.d.to_f32()).max(self.format.d_factor);
    }

    /// Packs `codes`, whose scales and levels must have come from [`Self::try_all`], into the bytes of one block.
    pub fn pack(&self, codes: &Codes, block: &mut [u8]) {
        let format = self.format;
        let mut choice = BlockChoice {
            super_scale: codes.d.to_f32() * format.d_factor,
            sub_scales: codes.scales.map(|scale| (scale / format.d_factor).round() as u8),
            indices: [0; 64],
            signs: from_fn(|octet| (0..8).map(|i| u8::from(codes.levels[8 * octet + i] < 0) << i).sum()),
        };
        for (index, levels) in choice
            .indices
            .iter_mut()
            .zip(codes.levels.chunks_exact(format.codebook.entry_len))
        {
            let key = magnitudes_key(levels.iter().copied());
            let found = self.indices_by_key.binary_search_by_key(&key, |&(key, _)| key);
            *index = self.indices_by_key[found.expect("the levels are an entry of the codebook")].1;
        }
        (format.write_block)(&choice, block);
    }
}

/// Computes `sums += factor·terms`.
#[inline(always)]
fn add_scaled(sums: &mut PerScale, factor: f32, terms: &PerScale) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

/// Returns the index e for which `scale·energies[e] + Σᵢ factors[i]·columns[i][e]` is least.
#[inline(always)]
fn least_entry<S: Simd, const N: usize>(
    s: S,
    columns: &[&[f32]; N],
    energies: &[f32],
    scale: f32,
    factors: &[f32; N],
) -> u16 {
    let mut indices = s.truncate(s.load(&from_fn::<_, MAX_LANES, _>(|lane| lane as f32)));
    let mut best = s.splat(f32::MAX);
    let energies: &[f32] = &energies[..columns[0].len()];
    for at in (0..energies.len()).step_by(S::LANES) {
        let mut error = s.mul(s.splat(scale), s.load(&energies[at..]));
        for i in 0..N {
            error = s.mul_add(s.splat(factors[i]), s.load(&columns[i][at..]), error);
        }
        let with_index = s.or(s.bit_field(s.to_bits(error), 0, !INDEX_MASK), indices);
        best = s.min(s.as_float(with_index), best);
        indices = s.add_ints(indices, s.splat_bits(S::LANES as u32));
    }
    let least = s.reduce(best, |a, b| if a < b { a } else { b });
    // If every error was NaN, the bits are those of the starting value, which the remainder makes a valid index.
    ((least.to_bits() & INDEX_MASK) as usize % energies.len()) as u16
}
