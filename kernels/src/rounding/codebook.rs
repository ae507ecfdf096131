//! Finds the entries, signs and scales of a block of IQ2 or IQ3, by trying every entry.
//!
//! With P = Σ w·x·c and Q = Σ w·c², an entry c at the scale s has the error s²·Q − 2·s·P, plus what is the same for all.
//! P and Q do not depend on the scale, so one pass over the codebook finds the best entry for each of several scales.
//! That gives each group a few candidates, whose error is then known at any scale, and the block's unit is chosen with
//! those. No step depends on the number of lanes, so all instruction sets give the same bytes.

use std::array::from_fn;

use super::numbers::{NEGLIGIBLE, largest_bits, nearest};
use crate::block::codebook::Codebook;
use crate::isa::{MAX_LANES, Simd};

/// The scales that a group tries put its largest weight at these multiples of the largest level.
const REACHES: [f32; 12] = [0.68, 0.73, 0.79, 0.85, 0.91, 0.98, 1.05, 1.13, 1.22, 1.31, 1.41, 1.52];
/// The units that a block tries make its largest scale these multiples.
const TOP_MULTIPLES: [f32; 9] = [31.0, 28.0, 29.0, 29.7, 30.4, 31.6, 32.3, 33.0, 34.0];
/// An entry's index takes the place of these bits of its error, so that one minimum finds both.
const INDEX_MASK: u32 = 1023;

pub(crate) struct Search {
    codebook: &'static Codebook,
    group_len: usize,
    has_all_signs: bool,
    /// The first number of each entry, then the second of each, and so on.
    columns: Vec<f32>,
}

pub(crate) struct Found {
    pub unit: f32,
    /// For each group: odd, and at most 31.
    pub multiples: [u8; 16],
    pub indices: [u16; 64],
    /// For each octet, a bit for each negative weight.
    pub signs: [u8; 32],
}

/// Entries for all of a group, with their sums.
#[derive(Clone, Copy, Default)]
struct Candidate {
    p: f32,
    q: f32,
    indices: [u16; 8],
}

type Candidates = [Candidate; REACHES.len()];

/// A candidate at a multiple of the unit.
#[derive(Clone, Copy)]
struct Pick<'a> {
    error: f32,
    multiple: f32,
    candidate: &'a Candidate,
}

#[inline(always)]
fn pick(candidates: &Candidates, unit: f32) -> Pick<'_> {
    let at_unit = |candidate| {
        let &Candidate { p, q, .. } = candidate;
        let multiple = 2.0 * nearest((p / (q * unit)).min(31.0) / 2.0 - 0.5).max(0) as f32 + 1.0;
        let scale = multiple * unit;
        Pick {
            error: scale * (scale * q - 2.0 * p),
            multiple,
            candidate,
        }
    };
    let mut best = at_unit(&candidates[0]);
    for other in candidates[1..].iter().map(at_unit) {
        if other.error < best.error {
            best = other;
        }
    }
    best
}

/// The scale of the candidate that is best when scales are free.
fn free_scale(candidates: &Candidates) -> f32 {
    let merit = |candidate: &Candidate| candidate.p.max(0.0).powi(2) / candidate.q;
    let best = candidates.iter().max_by(|a, b| merit(a).total_cmp(&merit(b)));
    best.map_or(0.0, |best| best.p / best.q)
}

impl Search {
    /// Without `has_all_signs`, each octet must have an even number of negative weights.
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

    /// Moves an octet's signs out of `x`. A weight that must take the wrong one is left negative.
    fn take_signs(&self, x: &mut [f32; 8], w: &[f32; 8]) -> u8 {
        let signs: u8 = (0..8).map(|i| u8::from(x[i] < 0.0) << i).sum();
        *x = x.map(f32::abs);
        if self.has_all_signs || signs.count_ones().is_multiple_of(2) {
            return signs;
        }
        let cheapest = (1..8).fold(0, |best, i| if w[i] * x[i] < w[best] * x[best] { i } else { best });
        x[cheapest] = -x[cheapest];
        signs ^ 1 << cheapest
    }

    /// For each of `scales`, the index of the entry that is nearest to `x`.
    #[inline(always)]
    fn nearest_entries<S: Simd>(
        &self,
        s: S,
        x: &[f32],
        w: &[f32],
        scales: &[f32; REACHES.len()],
    ) -> [u16; REACHES.len()] {
        let count = self.codebook.entries.len();
        let mut indices = s.truncate(s.load(&from_fn::<_, MAX_LANES, _>(|lane| lane as f32)));
        let mut best = [s.splat(f32::MAX); REACHES.len()];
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
                let error = s.to_bits(s.sub(s.mul(s.splat(scale), q), twice_p));
                *best = s.min(s.as_float(s.or(s.field(error, 0, !INDEX_MASK), indices)), *best);
            }
            indices = s.add_ints(indices, s.splat_bits(S::LANES as u32));
        }
        let mut nearest = [0; REACHES.len()];
        for (index, best) in nearest.iter_mut().zip(best) {
            let least = s.reduce(best, |a, b| if a < b { a } else { b });
            *index = (least.to_bits() & INDEX_MASK) as u16;
        }
        nearest
    }

    #[inline(always)]
    fn candidates<S: Simd>(&self, s: S, x: &[f32], w: &[f32]) -> Candidates {
        let Codebook { entries, entry_len, .. } = *self.codebook;
        // No scale can be much smaller than the block's largest, whose peak is 1.
        let peak = f32::from_bits(largest_bits(x)).max(1.0 / 32.0);
        let scales = REACHES.map(|reach| peak / (reach * f32::from(self.codebook.largest_level())));
        let mut candidates = [Candidate::default(); REACHES.len()];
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

    /// Squared errors count `w` times.
    #[inline(always)]
    pub(super) fn block<S: Simd>(&self, s: S, x: &[f32; 256], w: &[f32; 256]) -> Found {
        let mut found = Found {
            unit: 0.0,
            multiples: [1; 16],
            indices: [0; 64],
            signs: [0; 32],
        };
        let peak = f32::from_bits(largest_bits(x));
        if peak < NEGLIGIBLE {
            return found;
        }
        // Both are brought near 1, so that no sum overflows or vanishes; and no weight counts for nothing.
        let mut x = x.map(|x| x / peak);
        let heaviest = f32::from_bits(largest_bits(w));
        let w = w.map(|w| (w / heaviest).max(1e-7));
        let octets = x.as_chunks_mut().0.iter_mut().zip(w.as_chunks().0);
        for (signs, (x, w)) in found.signs.iter_mut().zip(octets) {
            *signs = self.take_signs(x, w);
        }
        let mut groups = Vec::with_capacity(16);
        for (x, w) in x.chunks_exact(self.group_len).zip(w.chunks_exact(self.group_len)) {
            groups.push(self.candidates(s, x, w));
        }
        found.unit = peak * self.settle(&groups, &mut found);
        found
    }

    /// Gives each group its entries and its multiple. Returns the unit.
    #[inline(never)]
    fn settle(&self, groups: &[Candidates], found: &mut Found) -> f32 {
        let largest = groups.iter().map(free_scale).fold(NEGLIGIBLE, f32::max);
        let error = |unit: f32| groups.iter().map(|group| pick(group, unit).error).sum::<f32>();
        let trials = TOP_MULTIPLES.map(|top| (error(largest / top), largest / top));
        let (_, unit) = trials
            .iter()
            .fold(trials[0], |best, &trial| if trial.0 < best.0 { trial } else { best });

        let entries = self.group_len / self.codebook.entry_len;
        let mut p = 0.0;
        let mut q = 0.0;
        for (index, group) in groups.iter().enumerate() {
            let Pick {
                multiple, candidate, ..
            } = pick(group, unit);
            found.multiples[index] = multiple as u8;
            found.indices[index * entries..][..entries].copy_from_slice(&candidate.indices[..entries]);
            p += multiple * candidate.p;
            q += multiple * multiple * candidate.q;
        }
        p / q
    }
}
