//! Causal attention, tiled, with an online softmax. The query heads that share a key-value head go as one batch.
//!
//! Sums are cut at fixed positions, so a token's result does not depend on the other tokens in its pass.

use std::ops::Range;

use super::{LayerCache, Pool, Rows};
use crate::common::ranges;
use ggmill_kernels::{Isa, STRIP, View, ViewMut};

/// Query rows in a tile: its scores then about fill the first-level cache.
const TILE_ROWS: usize = 24;
/// Positions whose scores go through the softmax together.
const CHUNK: usize = 4 * STRIP;
/// Positions that are summed apart. A lone token has too few heads to keep all threads busy, so they share out these too.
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
    scoring: Scoring<'a>,
}

/// The softmax over some positions, not yet divided by its mass. It has a row for each token and head of a tile.
struct Partial {
    /// The greatest score, which the others are counted from.
    tops: Vec<f32>,
    masses: Vec<f32>,
    sums: Rows,
}

/// `queries` has the sequences' tokens one after another. So has the result.
pub(crate) fn attend(pool: &Pool, queries: &Rows, sequences: &[Queries], scoring: Scoring) -> Rows {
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
        let first_tile = tiles.len();
        for (token, column, out) in ViewMut::new(out, queries.width()).tiles(tokens, group_width) {
            let rows = first_row + token..first_row + token + out.rows();
            let tile = Tile {
                cache,
                kv_head: column / group_width,
                queries: queries.view().part(rows, column..column + group_width),
                first_position: positions.start + token,
                scoring,
            };
            tiles.push((tile, out));
        }
        // A thread then stays with one head's keys and values, which its cache keeps.
        tiles[first_tile..].sort_by_key(|(tile, _)| tile.kv_head);
        first_row += positions.len();
    }

    let are_lone = queries.count() == sequences.len();
    if are_lone && tiles.iter().any(|(tile, _)| tile.segments().len() > 1) {
        let pieces = tiles
            .iter()
            .flat_map(|(tile, _)| tile.segments().map(move |segment| (tile, segment)));
        let mut partials = pool.map(pieces, |(tile, segment)| tile.partial(segment)).into_iter();
        for (tile, out) in tiles {
            tile.finish(partials.by_ref().take(tile.segments().len()), out);
        }
    } else {
        pool.for_each(tiles, |(tile, out)| {
            tile.finish(tile.segments().map(|segment| tile.partial(segment)), out)
        });
    }
    result
}

impl Partial {
    /// Makes `row` count from `top`, which is no less than its own.
    fn raise(&mut self, row: usize, top: f32) {
        if top > self.tops[row] && self.masses[row] > 0.0 {
            let shrink = (self.tops[row] - top).exp();
            self.masses[row] *= shrink;
            self.sums.row_mut(row).iter_mut().for_each(|sum| *sum *= shrink);
        }
        self.tops[row] = top;
    }

    fn joined(mut self, mut other: Self) -> Self {
        for row in 0..self.tops.len() {
            let top = self.tops[row].max(other.tops[row]);
            self.raise(row, top);
            other.raise(row, top);
            self.masses[row] += other.masses[row];
        }
        self.sums.iter_mut().zip(&*other.sums).for_each(|(sum, x)| *sum += x);
        self
    }
}

impl Tile<'_> {
    /// Query heads for each token.
    fn group(&self) -> usize {
        self.queries.columns() / self.cache.shape.head_dim
    }

    fn seen_by(&self, token: usize) -> Range<usize> {
        let end = self.first_position + token + 1;
        self.scoring.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// They cover what any of its tokens sees, from the start of a strip.
    fn segments(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let seen = self.seen_by(0).start / STRIP * STRIP..self.seen_by(self.queries.rows() - 1).end;
        ranges::cut_at_multiples(seen, SEGMENT)
    }

    fn partial(&self, segment: Range<usize>) -> Partial {
        let isa = Isa::best();
        let shape = self.cache.shape;
        let group = self.group();
        let rows = self.queries.rows() * group;
        let mut queries = Rows::scratch(rows, shape.head_dim);
        for (token, scaled) in queries.chunks_exact_mut(self.queries.columns()).enumerate() {
            scaled
                .iter_mut()
                .zip(self.queries.row(token))
                .for_each(|(scaled, q)| *scaled = q * self.scoring.scale);
        }

        let mut scores = Rows::scratch(rows, CHUNK);
        let mut partial = Partial {
            tops: vec![f32::MIN; rows],
            masses: vec![0.0; rows],
            sums: Rows::zeros(rows, shape.value_width()),
        };
        for chunk in ranges::cut_at_multiples(segment, CHUNK) {
            let (start, len) = (chunk.start, chunk.len());
            scores.fill(0.0);
            for at in (0..len).step_by(STRIP) {
                let scores = &mut scores.view_mut();
                self.cache.add_scores(
                    self.kv_head,
                    start + at,
                    queries.view(),
                    scores.part(0..rows, at..at + STRIP),
                );
            }
            for (row, scores) in scores.rows_mut().enumerate() {
                let seen = self.seen_by(row / group);
                let scores = &mut scores[..len.next_multiple_of(16)];
                scores[..seen.start.saturating_sub(start).min(len)].fill(f32::NEG_INFINITY);
                scores[seen.end.saturating_sub(start).min(len)..].fill(f32::NEG_INFINITY);
                let top = isa.max(scores, partial.tops[row]);
                partial.raise(row, top);
                partial.masses[row] += isa.exponentiate(scores, top);
            }
            for at in (0..len).step_by(STRIP) {
                let weights = scores.view().part(0..rows, at..len.min(at + STRIP));
                self.cache
                    .add_values(self.kv_head, start + at, weights, partial.sums.view_mut());
            }
        }
        partial
    }

    /// Fills `out` from the partials of all its segments, in order.
    fn finish(&self, partials: impl Iterator<Item = Partial>, mut out: ViewMut) {
        let head_dim = self.cache.shape.head_dim;
        let group = self.group();
        let mut whole = partials.reduce(Partial::joined).expect("a token sees itself");
        for row in 0..whole.tops.len() {
            if let Some(sinks) = self.scoring.sinks {
                let sink = sinks[self.kv_head * group + row % group];
                whole.raise(row, whole.tops[row].max(sink));
                whole.masses[row] += (sink - whole.tops[row]).exp();
            }
            let gain = 1.0 / whole.masses[row];
            let out = &mut out.row(row / group)[row % group * head_dim..][..head_dim];
            out.iter_mut()
                .zip(whole.sums.row(row))
                .for_each(|(out, sum)| *out = sum * gain);
        }
    }
}
