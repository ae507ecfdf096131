//! Causal grouped-query attention over a KV cache: `softmax(scale · Q·Kᵀ) · V`, with an optional sliding window.
//!
//! The engine's attention layer calls [`attend`] once it has stored the batch's keys and values. As in FlashAttention
//! (Dao et al., arXiv 2205.14135), the work is tiled and the softmax is computed online, so the whole matrix of scores
//! never exists. The query heads that share a KV head are multiplied together, as the rows of one matrix.
//!
//! Sums over positions are split at fixed positions, so a token's result does not depend on the rest of its batch.
//!
//! In the shapes, T is the number of tokens, H the number of query heads, and D the dimension of a head. A strip is
//! the [`STRIP`] columns that the GEMM kernel takes at a time. The cache is stored in strips of that many positions.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View, ViewMut};

use super::{KvCache, Pool, Rows, add_assign, scale};
use crate::common::ranges;

/// The number of query rows (tokens × heads) in a tile. A chunk of their scores then about fills the L1 cache.
const TILE_ROWS: usize = 24;
/// The number of cached positions whose scores go through one step of the online softmax.
const CHUNK: usize = 4 * STRIP;
/// The number of cached positions in a segment. Each segment has a softmax of its own, and these are merged at the end.
/// In decode, a token has too few heads to keep all threads busy, so the threads divide the segments too.
const SEGMENT: usize = 2 * CHUNK;
/// Rows of scores are padded with −∞ to a multiple of this length, which is a whole number of SIMD vectors.
const SCORE_PADDING: usize = 16;

/// One sequence's queries in a batch. The keys and values of these tokens must already be in the cache.
pub(crate) struct AttentionSequence<'a> {
    pub cache: &'a KvCache,
    /// The positions of the query tokens in their sequence.
    pub positions: Range<usize>,
}

/// The settings of an attention layer that decide its scores.
#[derive(Clone, Copy)]
pub(crate) struct AttentionOptions<'a> {
    /// The factor on each query-key dot product, usually 1/√D.
    pub scale: f32,
    /// The size of the sliding window, which includes the token's own position. `None` means full attention.
    pub window: Option<usize>,
    /// The attention sinks: for each query head, a score that joins the softmax's denominator but has no value. `[H]`
    pub sinks: Option<&'a [f32]>,
}

/// A unit of work: a few consecutive tokens of one sequence, with the query heads that share one KV head.
struct Tile<'a> {
    cache: &'a KvCache,
    kv_head: usize,
    /// The queries, with a row for each token and the heads side by side. `[tokens, group size · D]`
    queries: View<'a>,
    /// The position of the tile's first token in its sequence.
    first_position: usize,
    options: AttentionOptions<'a>,
}

/// The running state of the online softmax over some of the positions. It has a row for each token and head of a tile.
struct OnlineSoftmax {
    /// The greatest score so far, for each row.
    max_scores: Vec<f32>,
    /// `Σ exp(score − max score)`, for each row.
    denominators: Vec<f32>,
    /// `Σ exp(score − max score) · value`, for each row. `[rows, D padded to whole strips]`
    numerators: Rows,
}

/// Computes attention for a batch. `queries` and the result are both `[T, H·D]`, with the tokens of `sequences` one
/// sequence after another.
pub(crate) fn attend(pool: &Pool, queries: &Rows, sequences: &[AttentionSequence], options: AttentionOptions) -> Rows {
    let mut output = Rows::scratch(queries.count(), queries.width());
    let tiles = cut_into_tiles(queries, sequences, options, &mut output);

    let is_decode = queries.count() == sequences.len();
    if is_decode && tiles.iter().any(|(tile, _)| tile.segments().len() > 1) {
        // There are few tiles and many positions, so each segment of each tile is a task of its own.
        let tasks = tiles
            .iter()
            .flat_map(|(tile, _)| tile.segments().map(move |segment| (tile, segment)));
        let mut partials = pool.map(tasks, |(tile, segment)| tile.attend_to(segment)).into_iter();
        for (tile, out) in tiles {
            tile.write_output(partials.by_ref().take(tile.segments().len()), out);
        }
    } else {
        pool.for_each(tiles, |(tile, out)| {
            let partials = tile.segments().map(|segment| tile.attend_to(segment));
            tile.write_output(partials, out);
        });
    }
    output
}

/// Cuts a batch into tiles, and pairs each tile with the part of `output` that it must fill.
fn cut_into_tiles<'a>(
    queries: &'a Rows,
    sequences: &[AttentionSequence<'a>],
    options: AttentionOptions<'a>,
    mut output: &'a mut [f32],
) -> Vec<(Tile<'a>, ViewMut<'a>)> {
    let width = queries.width();
    let mut tiles = Vec::new();
    let mut first_row = 0;
    for AttentionSequence { cache, positions } in sequences {
        let sequence_output = output
            .split_off_mut(..positions.len() * width)
            .expect("the sequences have as many tokens as there are queries");
        let group_width = width / cache.shape.kv_heads;
        let tokens_per_tile = (TILE_ROWS * cache.shape.head_dim / group_width).max(1);
        let first_tile = tiles.len();
        for (token, column, out) in ViewMut::new(sequence_output, width).tiles(tokens_per_tile, group_width) {
            let rows = first_row + token..first_row + token + out.rows();
            let tile = Tile {
                cache,
                kv_head: column / group_width,
                queries: queries.view().part(rows, column..column + group_width),
                first_position: positions.start + token,
                options,
            };
            tiles.push((tile, out));
        }
        // A thread takes consecutive tiles, so this order keeps one head's keys and values in its CPU cache.
        tiles[first_tile..].sort_by_key(|(tile, _)| tile.kv_head);
        first_row += positions.len();
    }
    tiles
}

impl OnlineSoftmax {
    /// Makes `new_max`, which is no less than the row's maximum so far, the maximum of `row`, and rescales its sums.
    fn raise_max(&mut self, row: usize, new_max: f32) {
        if new_max > self.max_scores[row] && self.denominators[row] > 0.0 {
            let correction = (self.max_scores[row] - new_max).exp();
            self.denominators[row] *= correction;
            scale(self.numerators.row_mut(row), correction);
        }
        self.max_scores[row] = new_max;
    }

    /// Combines the states for two disjoint sets of positions into the state for their union.
    fn merge(mut self, mut other: Self) -> Self {
        for row in 0..self.max_scores.len() {
            let max = self.max_scores[row].max(other.max_scores[row]);
            self.raise_max(row, max);
            other.raise_max(row, max);
            self.denominators[row] += other.denominators[row];
        }
        add_assign(&mut self.numerators, &other.numerators);
        self
    }
}

impl Tile<'_> {
    /// Returns the number of query heads that share the tile's KV head.
    fn group_size(&self) -> usize {
        self.queries.columns() / self.cache.shape.head_dim
    }

    /// Returns the positions that the causal mask and the sliding window let the tile's `token` attend to.
    fn visible_positions(&self, token: usize) -> Range<usize> {
        let end = self.first_position + token + 1;
        match self.options.window {
            Some(window) => end.saturating_sub(window)..end,
            None => 0..end,
        }
    }

    /// Returns the segments that cover every position that any of the tile's tokens attends to. The first one is
    /// extended back to the start of a strip, since the cache is read in strips.
    fn segments(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let start = self.visible_positions(0).start / STRIP * STRIP;
        let end = self.visible_positions(self.queries.rows() - 1).end;
        ranges::aligned_chunks(start..end, SEGMENT)
    }

    /// Returns the queries times the score scale, with a row for each token and head. `[tokens · group size, D]`
    fn scaled_queries(&self) -> Rows {
        let mut scaled = Rows::scratch(self.queries.rows() * self.group_size(), self.cache.shape.head_dim);
        for (token, heads) in scaled.chunks_exact_mut(self.queries.columns()).enumerate() {
            for (scaled, query) in heads.iter_mut().zip(self.queries.row(token)) {
                *scaled = query * self.options.scale;
            }
        }
        scaled
    }

    /// Runs the online softmax over the positions of one segment, a chunk at a time.
    fn attend_to(&self, segment: Range<usize>) -> OnlineSoftmax {
        let isa = Isa::best();
        let group_size = self.group_size();
        let rows = self.queries.rows() * group_size;
        let queries = self.scaled_queries();
        let mut scores = Rows::scratch(rows, CHUNK);
        let mut softmax = OnlineSoftmax {
            max_scores: vec![f32::MIN; rows],
            denominators: vec![0.0; rows],
            numerators: Rows::zeros(rows, self.cache.shape.padded_value_dim()),
        };
        for chunk in ranges::aligned_chunks(segment, CHUNK) {
            let (start, len) = (chunk.start, chunk.len());

            // scores = Q·Kᵀ
            scores.fill(0.0);
            for offset in (0..len).step_by(STRIP) {
                let mut all_scores = scores.view_mut();
                let strip_scores = all_scores.part(0..rows, offset..offset + STRIP);
                self.cache
                    .add_scores(self.kv_head, start + offset, queries.view(), strip_scores);
            }

            // scores = exp(mask(scores) − max)
            for (row, scores) in scores.rows_mut().enumerate() {
                let visible = self.visible_positions(row / group_size);
                let scores = &mut scores[..len.next_multiple_of(SCORE_PADDING)];
                scores[..visible.start.saturating_sub(start).min(len)].fill(f32::NEG_INFINITY);
                scores[visible.end.saturating_sub(start).min(len)..].fill(f32::NEG_INFINITY);
                let max = isa.max(scores, softmax.max_scores[row]);
                softmax.raise_max(row, max);
                softmax.denominators[row] += isa.exponentiate(scores, max);
            }

            // numerators += scores·V
            for offset in (0..len).step_by(STRIP) {
                let weights = scores.view().part(0..rows, offset..len.min(offset + STRIP));
                self.cache
                    .add_weighted_values(self.kv_head, start + offset, weights, softmax.numerators.view_mut());
            }
        }
        softmax
    }

    /// Merges the results of all the tile's segments, which must come in order, and writes the normalized sums to
    /// `out`.
    fn write_output(&self, partials: impl Iterator<Item = OnlineSoftmax>, mut out: ViewMut) {
        let head_dim = self.cache.shape.head_dim;
        let group_size = self.group_size();
        let mut softmax = partials.reduce(OnlineSoftmax::merge).expect("a token sees itself");
        for row in 0..softmax.max_scores.len() {
            let (token, head_in_group) = (row / group_size, row % group_size);
            if let Some(sinks) = self.options.sinks {
                let sink = sinks[self.kv_head * group_size + head_in_group];
                softmax.raise_max(row, softmax.max_scores[row].max(sink));
                softmax.denominators[row] += (sink - softmax.max_scores[row]).exp();
            }
            let reciprocal = 1.0 / softmax.denominators[row];
            let head_output = &mut out.row(token)[head_in_group * head_dim..][..head_dim];
            for (output, numerator) in head_output.iter_mut().zip(softmax.numerators.row(row)) {
                *output = numerator * reciprocal;
            }
        }
    }
}
