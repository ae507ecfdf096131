//! Attention in which every token of a text sees the tokens on both sides of it, as in an encoder.
//!
//! A whole text goes through in one pass, so there is no KV cache, and a batch is mostly many short texts. In the shapes,
//! T is the number of tokens in the batch, H the number of query heads, G that of KV heads, and D the dimension of a head.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, ViewMut};

use super::{Pool, Rows};
use crate::common::ranges::split_range;

/// The most queries in a unit of work. Each unit lays out its own copy of the keys, so it should not be small.
const TILE_TOKENS: usize = 96;

/// The inputs and settings of one layer's attention.
pub(crate) struct BidirectionalAttention<'a> {
    /// `[T, H·D]`
    pub queries: &'a Rows,
    /// `[T, G·D]`
    pub keys: &'a Rows,
    /// `[T, G·D]`
    pub values: &'a Rows,
    pub head_dim: usize,
    /// The factor on each query-key dot product.
    pub scale: f32,
    /// How many tokens a token sees on each side of itself, or `None` for all.
    pub reach: Option<usize>,
}

impl BidirectionalAttention<'_> {
    /// Computes `softmax(scale · Q·Kᵀ) · V` within each text. The texts follow one another, and have `text_lens` tokens.
    /// Returns `[T, H·D]`.
    pub fn attend(&self, pool: &Pool, text_lens: &[usize]) -> Rows {
        let width = self.queries.width();
        let mut output = Rows::scratch(self.queries.count(), width);
        let mut unfilled: &mut [f32] = &mut output;
        let mut tiles = Vec::new();
        let mut start = 0;
        for len in text_lens {
            let text = start..start + len;
            for tokens in split_range(text.clone(), TILE_TOKENS) {
                let out = unfilled
                    .split_off_mut(..tokens.len() * width)
                    .expect("the texts have as many tokens as there are queries");
                tiles.push((tokens, text.clone(), out));
            }
            start = text.end;
        }
        pool.for_each(tiles, |(tokens, text, out)| {
            self.attend_tile(tokens, &text, ViewMut::new(out, width))
        });
        output
    }

    /// Returns the rows of `text` that any of `tokens` sees.
    fn visible(&self, tokens: &Range<usize>, text: &Range<usize>) -> Range<usize> {
        match self.reach {
            Some(reach) => tokens.start.saturating_sub(reach).max(text.start)..(tokens.end + reach).min(text.end),
            None => text.clone(),
        }
    }

    /// Fills `out` with all heads' outputs for the rows `tokens`, which lie within the rows `text`.
    fn attend_tile(&self, tokens: Range<usize>, text: &Range<usize>, mut out: ViewMut) {
        let isa = Isa::best();
        let head_dim = self.head_dim;
        let group_size = self.queries.width() / self.keys.width();
        let visible = self.visible(&tokens, text);
        // The GEMM kernel takes whole strips of columns, so these are padded with zeros.
        let mut transposed_keys = Rows::zeros(head_dim, visible.len().next_multiple_of(STRIP));
        let mut values = Rows::zeros(visible.len(), head_dim.next_multiple_of(STRIP));
        let mut scores = Rows::scratch(tokens.len(), transposed_keys.width());
        let mut sums = Rows::scratch(tokens.len(), values.width());
        let mut denominators = vec![0.0; tokens.len()];

        for head in 0..self.queries.width() / head_dim {
            if head.is_multiple_of(group_size) {
                self.lay_out(head / group_size, &visible, &mut transposed_keys, &mut values);
            }
            let columns = head * head_dim..(head + 1) * head_dim;
            scores.fill(0.0);
            let queries = self.queries.view().part(tokens.clone(), columns.clone());
            isa.multiply_add(queries, transposed_keys.view(), scores.view_mut());

            for ((token, row), denominator) in tokens.clone().zip(scores.rows_mut()).zip(&mut denominators) {
                let seen = self.visible(&(token..token + 1), text);
                row[..seen.start - visible.start].fill(f32::NEG_INFINITY);
                row[seen.end - visible.start..].fill(f32::NEG_INFINITY);
                let max = isa.max(row, f32::MIN);
                *denominator = isa.exponentiate(row, max);
            }

            sums.fill(0.0);
            let weights = scores.view().part(0..tokens.len(), 0..visible.len());
            isa.multiply_add(weights, values.view(), sums.view_mut());
            for (index, denominator) in denominators.iter().enumerate() {
                let reciprocal = 1.0 / denominator;
                for (output, sum) in out.row(index)[columns.clone()].iter_mut().zip(sums.row(index)) {
                    *output = sum * reciprocal;
                }
            }
        }
    }

    /// Copies the keys and the values of one KV head, in the rows `visible`. The keys are transposed, and take the scale.
    fn lay_out(&self, kv_head: usize, visible: &Range<usize>, transposed_keys: &mut Rows, values: &mut Rows) {
        let columns = kv_head * self.head_dim..(kv_head + 1) * self.head_dim;
        let stride = transposed_keys.width();
        for (index, token) in visible.clone().enumerate() {
            values.row_mut(index)[..self.head_dim].copy_from_slice(&self.values.row(token)[columns.clone()]);
            let slots = transposed_keys[index..].iter_mut().step_by(stride);
            for (slot, key) in slots.zip(&self.keys.row(token)[columns.clone()]) {
                *slot = key * self.scale;
            }
        }
    }
}
