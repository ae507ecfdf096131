//! The encoder's search for IQ2 and IQ3, which finds the codebook entries, signs and scales of a super-block by trying
//! every entry. It is ggmill's own method, so its bytes differ from llama-quantize's.
//!
//! In these formats, four or eight consecutive weights are `±scale·entry`, with a sign for each weight. A group of 16
//! or 32 weights shares the scale, which is the block's super-scale times an odd sub-scale from 1 to 31. An octet is
//! eight consecutive weights, whose signs are stored together.
//!
//! For weights x with error weights w, and an entry c, let `P = Σ w·x·c` and `Q = Σ w·c²`. At the scale s, the entry's
//! error is `s²·Q − 2·s·P`, plus a term that is the same for all entries. P and Q do not depend on the scale, so one
//! pass over the codebook finds the best entry for each of several scales. That gives each group a few candidates,
//! whose error is then known at any scale, and the super-scale is chosen with those.
//!
//! No step depends on the number of SIMD lanes, so all instruction sets give the same bytes.

use std::array::from_fn;

use super::numbers::{NEGLIGIBLE, largest_magnitude_bits, nearest};
use crate::block::codebook::Codebook;
use crate::isa::{MAX_LANES, Simd};

/// Each trial scale of a group puts its largest weight at one of these multiples of the codebook's largest level.
const PEAK_RATIOS: [f32; 12] = [0.68, 0.73, 0.79, 0.85, 0.91, 0.98, 1.05, 1.13, 1.22, 1.31, 1.41, 1.52];
/// Each trial super-scale is the block's largest scale divided by one of these.
const LARGEST_SUB_SCALES: [f32; 9] = [31.0, 28.0, 29.0, 29.7, 30.4, 31.6, 32.3, 33.0, 34.0];
/// An entry's index replaces these low bits of its error, so that one minimum finds both the error and the index.
pub(super) const INDEX_MASK: u32 = 1023;

/// A format's codebook, prepared for searching.
pub(crate) struct CodebookSearch {
    codebook: &'static Codebook,
    /// How many weights share a scale.
    group_len: usize,
    /// Whether all eight signs of an octet are stored. If not, each octet must have an even number of negative weights.
    has_all_signs: bool,
    /// The codebook as floats, transposed to `[entry_len][entries]`, so that each SIMD lane can try another entry.
    pub(super) columns: Vec<f32>,
}

/// What the search chose for one super-block, for the format to pack.
pub(crate) struct BlockChoice {
    /// The factor that all groups' scales share.
    pub super_scale: f32,
    /// Each group's scale as a multiple of `super_scale`. It is odd, and at most 31.
    pub sub_scales: [u8; 16],
    /// The index of the codebook entry for each four or eight weights.
    pub indices: [u16; 64],
    /// One byte for each octet, with a bit set for each negative weight.
    pub signs: [u8; 32],
}

/// One choice of entries for a whole group.
#[derive(Clone, Copy, Default)]
struct Candidate {
    /// The sum `P = Σ w·x·c` over the group.
    p: f32,
    /// The sum `Q = Σ w·c²` over the group.
    q: f32,
    indices: [u16; 8],
}

/// A group's candidate for each trial scale.
type Candidates = [Candidate; PEAK_RATIOS.len()];

/// A candidate with its best sub-scale for some super-scale, and the error that it then has.
#[derive(Clone, Copy)]
struct ScaledCandidate<'a> {
    error: f32,
    sub_scale: f32,
    candidate: &'a Candidate,
}

/// Returns the candidate that has the least error when its scale must be an odd multiple of `super_scale`.
#[inline(always)]
fn best_candidate(candidates: &Candidates, super_scale: f32) -> ScaledCandidate<'_> {
    let scaled = |candidate| {
        let &Candidate { p, q, .. } = candidate;
        // The ideal scale is P / Q. Round it to the nearest odd multiple from 1 to 31.
        let sub_scale = 2.0 * nearest((p / (q * super_scale)).min(31.0) / 2.0 - 0.5).max(0) as f32 + 1.0;
        let scale = sub_scale * super_scale;
        ScaledCandidate {
            error: scale * (scale * q - 2.0 * p),
            sub_scale,
            candidate,
        }
    };
    let mut best = scaled(&candidates[0]);
    for other in candidates[1..].iter().map(scaled) {
        if other.error < best.error {
            best = other;
        }
    }
    best
}

/// Returns the scale of the candidate that would be best if scales were not quantized.
fn unquantized_scale(candidates: &Candidates) -> f32 {
    let error_reduction = |candidate: &Candidate| candidate.p.max(0.0).powi(2) / candidate.q;
    let best = candidates
        .iter()
        .max_by(|a, b| error_reduction(a).total_cmp(&error_reduction(b)));
    best.map_or(0.0, |best| best.p / best.q)
}

impl CodebookSearch {
    /// Prepares the search for a format. The arguments are described at the fields of [`CodebookSearch`].
    pub fn new(codebook: &'static Codebook, group_len: usize, has_all_signs: bool) -> Self {
        let count = codebook.entries.len();
        assert!(count <= INDEX_MASK as usize + 1);
        let number = |at: usize| f32::from(codebook.level((at % count) as u16, at / count, false));
        Self {
            codebook,
            group_len,
            has_all_signs,
            columns: (0..codebook.entry_len * count).map(number).collect(),
        }
    }

    /// Replaces the octet `x` by its magnitudes, and returns its signs as bits.
    ///
    /// If the format needs an even number of negative weights and there is an odd number, the weight for which it costs
    /// least gets the wrong sign. That weight is left negative in `x`, so that the search sees its true error.
    #[inline]
    pub(super) fn take_signs(&self, x: &mut [f32; 8], w: &[f32; 8]) -> u8 {
        let signs: u8 = (0..8).map(|i| u8::from(x[i] < 0.0) << i).sum();
        *x = x.map(f32::abs);
        if self.has_all_signs || signs.count_ones().is_multiple_of(2) {
            return signs;
        }
        let mut cheapest = 0;
        for i in 1..8 {
            if w[i] * x[i] < w[cheapest] * x[cheapest] {
                cheapest = i;
            }
        }
        x[cheapest] = -x[cheapest];
        signs ^ 1 << cheapest
    }

    /// Returns, for each of `scales`, the index of the entry that is nearest to the four or eight weights `x`.
    #[inline(always)]
    fn nearest_entries<S: Simd>(
        &self,
        s: S,
        x: &[f32],
        w: &[f32],
        scales: &[f32; PEAK_RATIOS.len()],
    ) -> [u16; PEAK_RATIOS.len()] {
        let count = self.codebook.entries.len();
        let mut indices = s.truncate(s.load(&from_fn::<_, MAX_LANES, _>(|lane| lane as f32)));
        let mut best = [s.splat(f32::MAX); PEAK_RATIOS.len()];
        let twice_wx: [f32; 8] = from_fn(|i| x.get(i).map_or(0.0, |x| 2.0 * w[i] * x));
        for first in (0..count).step_by(S::LANES) {
            let mut twice_p = s.splat(0.0);
            let mut q = s.splat(0.0);
            for (i, (&w, &twice_wx)) in w.iter().zip(&twice_wx).enumerate() {
                let number = s.load(&self.columns[i * count + first..]);
                twice_p = s.add(twice_p, s.mul(s.splat(twice_wx), number));
                q = s.add(q, s.mul(s.mul(s.splat(w), number), number));
            }
            for (best, &scale) in best.iter_mut().zip(scales) {
                // This is the error divided by the scale, which ranks the entries in the same order.
                let error = s.to_bits(s.sub(s.mul(s.splat(scale), q), twice_p));
                *best = s.min(s.as_float(s.or(s.bit_field(error, 0, !INDEX_MASK), indices)), *best);
            }
            indices = s.add_ints(indices, s.splat_bits(S::LANES as u32));
        }
        let mut nearest = [0; PEAK_RATIOS.len()];
        for (index, best) in nearest.iter_mut().zip(best) {
            let least = s.reduce(best, |a, b| if a < b { a } else { b });
            *index = (least.to_bits() & INDEX_MASK) as u16;
        }
        nearest
    }

    /// Returns the best entries for the group `x` at each trial scale.
    #[inline(always)]
    fn candidates<S: Simd>(&self, s: S, x: &[f32], w: &[f32]) -> Candidates {
        let Codebook { entries, entry_len, .. } = *self.codebook;
        // The block's largest magnitude is 1, and no group's scale can be much less than 1/31 of the largest scale.
        let peak = f32::from_bits(largest_magnitude_bits(x)).max(1.0 / 32.0);
        let scales = PEAK_RATIOS.map(|ratio| peak / (ratio * f32::from(self.codebook.largest_level())));
        let mut candidates = [Candidate::default(); PEAK_RATIOS.len()];
        for (entry, (x, w)) in x.chunks_exact(entry_len).zip(w.chunks_exact(entry_len)).enumerate() {
            for (candidate, index) in candidates.iter_mut().zip(self.nearest_entries(s, x, w, &scales)) {
                candidate.indices[entry] = index;
                for (i, (x, w)) in x.iter().zip(w).enumerate() {
                    let number = self.columns[i * entries.len() + usize::from(index)];
                    candidate.p += w * x * number;
                    candidate.q += w * number * number;
                }
            }
        }
        candidates
    }

    /// Searches one super-block `x`. `w` has the weight of each value's squared error.
    #[inline(always)]
    pub(super) fn block<S: Simd>(&self, s: S, x: &[f32; 256], w: &[f32; 256]) -> BlockChoice {
        let mut found = BlockChoice {
            super_scale: 0.0,
            sub_scales: [1; 16],
            indices: [0; 64],
            signs: [0; 32],
        };
        let peak = f32::from_bits(largest_magnitude_bits(x));
        if peak < NEGLIGIBLE {
            return found;
        }
        // The values and the error weights are both normalized to a maximum of 1, so that no sum overflows or vanishes.
        // The error weights get a floor, so that every value counts.
        let mut x = x.map(|x| x / peak);
        let largest_w = f32::from_bits(largest_magnitude_bits(w));
        let w = w.map(|w| (w / largest_w).max(1e-7));
        let octets = x.as_chunks_mut().0.iter_mut().zip(w.as_chunks().0);
        for (signs, (x, w)) in found.signs.iter_mut().zip(octets) {
            *signs = self.take_signs(x, w);
        }
        let mut groups = Vec::with_capacity(16);
        for (x, w) in x.chunks_exact(self.group_len).zip(w.chunks_exact(self.group_len)) {
            groups.push(self.candidates(s, x, w));
        }
        found.super_scale = peak * self.choose_scales(&groups, &mut found);
        found
    }

    /// Chooses the super-scale, and writes each group's entries and sub-scale into `found`. It returns the super-scale,
    /// refitted by least squares to those choices.
    #[inline(never)]
    fn choose_scales(&self, groups: &[Candidates], found: &mut BlockChoice) -> f32 {
        let largest = groups.iter().map(unquantized_scale).fold(NEGLIGIBLE, f32::max);
        let error = |super_scale: f32| {
            groups
                .iter()
                .map(|group| best_candidate(group, super_scale).error)
                .sum::<f32>()
        };
        let super_scales = LARGEST_SUB_SCALES.map(|divisor| largest / divisor);
        let errors = super_scales.map(error);
        let mut best = 0;
        for trial in 1..errors.len() {
            if errors[trial] < errors[best] {
                best = trial;
            }
        }
        let super_scale = super_scales[best];

        let entries = self.group_len / self.codebook.entry_len;
        let mut p = 0.0;
        let mut q = 0.0;
        for (index, group) in groups.iter().enumerate() {
            let ScaledCandidate {
                sub_scale, candidate, ..
            } = best_candidate(group, super_scale);
            found.sub_scales[index] = sub_scale as u8;
            found.indices[index * entries..][..entries].copy_from_slice(&candidate.indices[..entries]);
            p += sub_scale * candidate.p;
            q += sub_scale * sub_scale * candidate.q;
        }
        p / q
    }
}
