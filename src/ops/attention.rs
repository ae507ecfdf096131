//! Causal attention, tiled, with an online softmax. The query heads that share a key-value head go as one batch.

use std::ops::Range;

use super::{LayerCache, Pool, Rows};
use ggmill_kernels::{Isa, STRIP, View, ViewMut};

/// Query rows in a tile: its scores then about fill the first-level cache.
const TILE_ROWS: usize = 24;
/// Positions whose scores go through the softmax together.
const CHUNK: usize = 4 * STRIP;
/// A lone token has too few heads to keep all threads busy, so its past is cut into segments this long.
const SEGMENT: usize = 2 * CHUNK;

/// Consecutive tokens of one sequence, whose keys and values are already in the cache.
pub(crate) struct Queries<'a> {
    pub cache: &'a LayerCache,
    pub positions: Range<usize>,
}

/// How a layer weighs the positions.
#[derive(Clone, Copy)]
pub(crate) struct Scoring<'a> {
    pub scale: f32,
    pub window: Option<usize>,
    /// For each head, a score that joins the softmax but has no value.
    pub sinks: Option<&'a [f32]>,
}

/// Some tokens' view of one key-value head.
struct Tile<'a> {
    cache: &'a LayerCache,
    kv_head: usize,
    /// A row for each token, with the heads of the group side by side.
    queries: View<'a>,
    first_position: usize,
    /// Only these positions count.
    segment: Range<usize>,
    out: ViewMut<'a>,
}

fn visible(position: usize, window: Option<usize>) -> Range<usize> {
    window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

/// `queries` has the sequences' tokens one after another. So has the result.
pub(crate) fn attend(pool: &Pool, queries: &Rows, sequences: &[Queries], scoring: Scoring) -> Rows {
    if let [only] = sequences
        && only.positions.len() == 1
    {
        return attend_in_segments(pool, queries, only, scoring);
    }
    let mut result = Rows::scratch(queries.count(), queries.width());
    let mut tiles = Vec::new();
    let mut first_row = 0;
    let mut rest = &mut result[..];
    for Queries { cache, positions } in sequences {
        let group_width = queries.width() / cache.shape.heads;
        let out = rest
            .split_off_mut(..positions.len() * queries.width())
            .expect("the sequences have as many tokens as there are queries");
        let tokens = (TILE_ROWS * cache.shape.head_dim / group_width).max(1);
        for (token, column, out) in ViewMut::new(out, queries.width()).tiles(tokens, group_width) {
            let queries = queries.view().part(
                first_row + token..first_row + token + out.rows(),
                column..column + group_width,
            );
            let kv_head = column / group_width;
            let first_position = positions.start + token;
            tiles.push((
                first_row,
                Tile {
                    cache,
                    kv_head,
                    queries,
                    first_position,
                    segment: 0..usize::MAX,
                    out,
                },
            ));
        }
        first_row += positions.len();
    }
    // A thread then stays with one head's keys and values, which its cache keeps.
    tiles.sort_by_key(|(sequence, tile)| (*sequence, tile.kv_head));
    pool.for_each(tiles, |(_, tile)| drop(tile.compute(scoring)));
    result
}

fn attend_in_segments(pool: &Pool, queries: &Rows, sequence: &Queries, scoring: Scoring) -> Rows {
    let cache = sequence.cache;
    let first_position = sequence.positions.start;
    let group_width = queries.width() / cache.shape.heads;
    let head_dim = cache.shape.head_dim;
    let first_segment = visible(first_position, scoring.window).start / SEGMENT;
    let mut parts = Rows::scratch(first_position / SEGMENT + 1 - first_segment, queries.width());
    let tiles = parts.view_mut().tiles(1, group_width).map(|(segment, column, out)| {
        let queries = queries.view().part(0..1, column..column + group_width);
        let start = (first_segment + segment) * SEGMENT;
        Tile {
            cache,
            kv_head: column / group_width,
            queries,
            first_position,
            segment: start..start + SEGMENT,
            out,
        }
    });
    let log_masses = pool.map(tiles, |tile| tile.compute(scoring)).concat();
    if parts.count() == 1 {
        return parts;
    }

    // Each segment counts by its share of the softmax's denominator.
    let heads = queries.width() / head_dim;
    let mut result = Rows::zeros(1, queries.width());
    for (head, out) in result.chunks_exact_mut(head_dim).enumerate() {
        let mut masses: Vec<f32> = log_masses.iter().skip(head).step_by(heads).copied().collect();
        let top = Isa::best().max(&masses, f32::MIN);
        let total = Isa::best().exponentiate(&mut masses, top);
        for (part, mass) in parts.rows().zip(masses) {
            out.iter_mut()
                .zip(&part[head * head_dim..])
                .for_each(|(sum, x)| *sum += x * (mass / total));
        }
    }
    result
}

impl Tile<'_> {
    /// Fills `out`. Returns, for each token and head, the logarithm of the softmax's denominator.
    fn compute(mut self, Scoring { scale, window, sinks }: Scoring) -> Vec<f32> {
        let isa = Isa::best();
        let shape = self.cache.shape;
        let tokens = self.queries.rows();
        let group = self.queries.columns() / shape.head_dim;
        let rows = tokens * group;
        let mut queries = Rows::scratch(rows, shape.head_dim);
        for (token, scaled) in queries.chunks_exact_mut(self.queries.columns()).enumerate() {
            scaled
                .iter_mut()
                .zip(self.queries.row(token))
                .for_each(|(scaled, q)| *scaled = q * scale);
        }
        let seen_by = |token: usize| {
            let visible = visible(self.first_position + token, window);
            visible.start.max(self.segment.start)..visible.end.min(self.segment.end)
        };
        let first = seen_by(0).start / STRIP * STRIP;
        let end = seen_by(tokens - 1).end;

        let mut sums = Rows::zeros(rows, shape.value_width());
        let mut scores = Rows::scratch(rows, CHUNK);
        let mut tops = vec![f32::MIN; rows];
        let mut masses = vec![0.0f32; rows];
        // A sink counts once: in the segment that has the token itself.
        if let Some(sinks) = sinks.filter(|_| self.segment.contains(&self.first_position)) {
            let of_group = sinks[self.kv_head * group..][..group].iter().cycle();
            tops.iter_mut().zip(of_group).for_each(|(top, sink)| *top = *sink);
            masses.fill(1.0);
        }
        for start in (first..end).step_by(CHUNK) {
            let len = CHUNK.min(end - start);
            scores.fill(0.0);
            for at in (0..len).step_by(STRIP) {
                isa.multiply_add_f16(
                    queries.view(),
                    self.cache.strip(self.kv_head, start + at).0,
                    scores.view_mut().part(0..rows, at..at + STRIP),
                );
            }
            for (row, scores) in scores.rows_mut().enumerate() {
                let seen = seen_by(row / group);
                let scores = &mut scores[..len.next_multiple_of(16)];
                scores[..seen.start.saturating_sub(start).min(len)].fill(f32::NEG_INFINITY);
                scores[seen.end.saturating_sub(start).min(len)..].fill(f32::NEG_INFINITY);
                let top = isa.max(scores, tops[row]);
                if top > tops[row] && masses[row] > 0.0 {
                    let shrink = (tops[row] - top).exp();
                    masses[row] *= shrink;
                    sums.row_mut(row).iter_mut().for_each(|sum| *sum *= shrink);
                }
                tops[row] = top;
                masses[row] += isa.exponentiate(scores, top);
            }
            for at in (0..len).step_by(STRIP) {
                let depth = STRIP.min(len - at);
                let values = self.cache.strip(self.kv_head, start + at).1;
                isa.multiply_add_f16(
                    scores.view().part(0..rows, at..at + depth),
                    values.part(0..depth, 0..values.columns()),
                    sums.view_mut(),
                );
            }
        }

        for (row, (sums, mass)) in sums.rows().zip(&masses).enumerate() {
            let out = &mut self.out.row(row / group)[row % group * shape.head_dim..][..shape.head_dim];
            let gain = 1.0 / mass;
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * gain);
        }
        tops.iter().zip(masses).map(|(top, mass)| top + mass.ln()).collect()
    }
}
