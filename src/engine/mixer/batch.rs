//! Which rows of a pass belong to which session.

use std::ops::Range;

use super::state::State;
use crate::arch::Rope;
use crate::ops::{Angles, Continuation};

/// One session's tokens in a pass.
pub(in crate::engine) struct Span<'a> {
    /// One for each layer.
    pub states: &'a mut [State],
    pub positions: Range<usize>,
    /// For how many of the last tokens a result is wanted.
    pub wanted: usize,
    pub rope_divisors: Option<&'a [f32]>,
}

/// Activations have a row for each token of each span, in order.
pub(in crate::engine) struct Batch<'a> {
    pub(super) spans: Vec<Span<'a>>,
    /// Layers that have the same RoPE share these.
    angles: Vec<Angles>,
}

impl<'a> Batch<'a> {
    pub fn new(spans: Vec<Span<'a>>) -> Self {
        Self {
            spans,
            angles: Vec::new(),
        }
    }

    pub(super) fn angles(&mut self, rope: Rope) -> &Angles {
        let known = self.angles.iter().position(|angles| angles.rope == rope);
        let index = known.unwrap_or_else(|| {
            let sequences = self
                .spans
                .iter()
                .map(|span| (span.positions.clone(), span.rope_divisors));
            self.angles.push(Angles::new(rope, &Vec::from_iter(sequences)));
            self.angles.len() - 1
        });
        &self.angles[index]
    }

    /// For a recurrent layer, the spans with the last inputs of their convolutions, and with their matrices.
    pub(super) fn continuations(&mut self, layer: usize) -> [Vec<Continuation<'_>>; 2] {
        let parts = self.spans.iter_mut().map(|span| {
            let State::Recurrent { memory, inputs_len } = &mut span.states[layer] else {
                unreachable!("a recurrent layer has a state of its kind")
            };
            // A session that starts again still holds its last text.
            if span.positions.start == 0 {
                memory.fill(0);
            }
            let (inputs, matrices) = bytemuck::cast_slice_mut(memory).split_at_mut(*inputs_len);
            let tokens = span.positions.len();
            let continuation = |memory| Continuation { tokens, memory };
            (continuation(inputs), continuation(matrices))
        });
        let (inputs, matrices) = parts.unzip();
        [inputs, matrices]
    }

    /// Drops the tokens that are not wanted, and returns the rows that the others had. `None` if all are wanted.
    pub fn keep_wanted(&mut self) -> Option<Vec<usize>> {
        if self.spans.iter().all(|span| span.wanted == span.positions.len()) {
            return None;
        }
        let mut kept = Vec::new();
        let mut end = 0;
        for span in &mut self.spans {
            end += span.positions.len();
            kept.extend(end - span.wanted..end);
            span.positions.start = span.positions.end - span.wanted;
        }
        self.angles.clear();
        Some(kept)
    }

    /// Those of the first `layers` layers, of each span.
    pub fn states(&mut self, layers: usize) -> impl Iterator<Item = &mut State> {
        self.spans.iter_mut().flat_map(move |span| &mut span.states[..layers])
    }

    pub fn release(&mut self, layer: usize) {
        self.spans.iter_mut().for_each(|span| span.states[layer] = State::None);
    }
}
