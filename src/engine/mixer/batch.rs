//! Which rows of a pass belong to which session.

use std::ops::Range;

use super::state::State;
use crate::arch::Rope;
use crate::ops::Angles;

/// One session's tokens in a pass.
pub(in crate::engine) struct Span<'a> {
    /// One for each layer.
    pub states: &'a mut [State],
    pub positions: Range<usize>,
    /// For how many of the last tokens a result is wanted.
    pub wanted: usize,
}

/// Activations have a row for each token of each span, in order.
pub(in crate::engine) struct Batch<'a> {
    pub(super) spans: Vec<Span<'a>>,
    rope_divisors: Option<&'a [f32]>,
    /// Layers that have the same RoPE share these.
    angles: Vec<Angles>,
}

impl<'a> Batch<'a> {
    pub fn new(spans: Vec<Span<'a>>, rope_divisors: Option<&'a [f32]>) -> Self {
        Self {
            spans,
            rope_divisors,
            angles: Vec::new(),
        }
    }

    pub(super) fn angles(&mut self, rope: Rope) -> &Angles {
        let known = self.angles.iter().position(|angles| angles.rope == rope);
        let index = known.unwrap_or_else(|| {
            let positions = Vec::from_iter(self.spans.iter().flat_map(|span| span.positions.clone()));
            self.angles.push(Angles::new(rope, self.rope_divisors, &positions));
            self.angles.len() - 1
        });
        &self.angles[index]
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
