//! One conversation or text: its tokens, and what each layer remembers of them.

use std::ops::Range;

use super::BATCH;
use super::mixer::{Capacity, State};
use crate::arch::Hyperparameters;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::setting::Setting;
use crate::sys::memory;
use crate::tokenizer::Token;

/// A template may write the opening of the last turn otherwise once it is past, as when it drops a thought. So recurrent
/// states are bookmarked this many tokens before the end of a prompt.
pub(super) const UNSETTLED_TOKENS: usize = 16;

pub(crate) struct Session {
    /// One for each layer.
    pub(super) states: Vec<State>,
    tokens: Vec<Token>,
    /// The most positions that were filled since the session was last empty.
    reached: usize,
    capacity: Capacity,
    bookmark: Bookmark,
}

/// The recurrent states as they were after `len` tokens.
#[derive(Default)]
struct Bookmark {
    len: usize,
    states: Vec<Vec<u8>>,
}

fn recurrent(states: &mut [State]) -> impl Iterator<Item = &mut [u8]> {
    states
        .iter_mut()
        .filter(|state| state.is_recurrent())
        .map(State::bytes_mut)
}

impl Session {
    /// The memory that a full session takes.
    pub fn bytes(hyperparameters: &Hyperparameters, context: usize) -> u64 {
        let capacity = Capacity { context, pass: BATCH };
        let layers = 0..hyperparameters.layers.len();
        layers
            .map(|index| State::bytes(hyperparameters, index, capacity))
            .fold(0, u64::saturating_add)
    }

    /// The same for one that holds a conversation.
    pub(super) fn bytes_with_bookmark(hyperparameters: &Hyperparameters, context: usize) -> u64 {
        let bookmark = (0..hyperparameters.layers.len()).map(|index| State::recurrent_bytes(hyperparameters, index));
        bookmark.fold(Self::bytes(hyperparameters, context), u64::saturating_add)
    }

    /// The buffers of a pass over that many tokens.
    pub fn bytes_of_pass(hyperparameters: &Hyperparameters, tokens: usize) -> u64 {
        let width = hyperparameters.width;
        let inner_width = |layer: &crate::arch::Layer| {
            let in_experts = layer
                .experts
                .map_or(0, |experts| experts.used * (experts.width + width));
            (layer.dense_width + in_experts).max(layer.mixer_widths(width)[0])
        };
        let widest = hyperparameters.layers.iter().map(inner_width).max().unwrap_or(0);
        let for_layers = 2 * hyperparameters.layer_input_width * hyperparameters.layers.len();
        (tokens as u64).saturating_mul((size_of::<f32>() * (6 * width + 2 * widest + for_layers)) as u64)
    }

    /// Refuses a context that would not fit in memory.
    pub fn new(hyperparameters: &Hyperparameters, context: usize) -> Result<Self> {
        Self::sized_by(Setting::Context, hyperparameters, context)
    }

    /// The same as [`Self::new`], where `setting` is the option that the refusal names.
    pub fn sized_by(setting: Setting, hyperparameters: &Hyperparameters, context: usize) -> Result<Self> {
        let what = diagnostic![
            format!("a context of {context} tokens (set a smaller one with "),
            setting,
            ")"
        ];
        memory::check_free(what, Self::bytes(hyperparameters, context))?;
        Self::with_capacity(hyperparameters, Capacity { context, pass: BATCH })
    }

    /// For a short text that may go through in one pass. The caller sees to it that there is memory.
    pub fn for_text(hyperparameters: &Hyperparameters, len: usize) -> Result<Self> {
        Self::with_capacity(
            hyperparameters,
            Capacity {
                context: len,
                pass: len,
            },
        )
    }

    fn with_capacity(hyperparameters: &Hyperparameters, capacity: Capacity) -> Result<Self> {
        let states = (0..hyperparameters.layers.len()).map(|index| State::new(hyperparameters, index, capacity));
        let states = states.collect::<Result<_, _>>().map_err(|error| {
            Error::Request(format!(
                "cannot allocate a context of {} tokens: {error}",
                capacity.context
            ))
        })?;
        Ok(Self {
            states,
            tokens: Vec::new(),
            reached: 0,
            bookmark: Bookmark::default(),
            capacity,
        })
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn context(&self) -> usize {
        self.capacity.context
    }

    /// Takes the tokens of a pass, and returns their positions.
    pub(super) fn extend(&mut self, tokens: &[Token]) -> Range<usize> {
        let positions = self.len()..self.len() + tokens.len();
        assert!(tokens.len() <= self.capacity.pass && positions.end <= self.context());
        self.tokens.extend(tokens);
        self.reached = self.reached.max(positions.end);
        positions
    }

    pub fn is_recurrent(&self) -> bool {
        self.states.iter().any(State::is_recurrent)
    }

    /// Copies the recurrent states, so that [`Self::truncate`] can come back to here.
    pub fn set_bookmark(&mut self) {
        self.bookmark = Bookmark::default(); // Two at once would take twice the memory.
        self.bookmark = Bookmark {
            len: self.len(),
            states: recurrent(&mut self.states).map(|state| state.to_vec()).collect(),
        };
    }

    /// How many tokens it has of the start of `prompt`. The last one never counts, since its logits are needed.
    pub fn shared_with(&self, prompt: &[Token]) -> usize {
        let pairs = self.tokens.iter().zip(&prompt[..prompt.len().saturating_sub(1)]);
        pairs.take_while(|(held, new)| held == new).count()
    }

    /// Forgets the positions from `len` on. If a layer cannot go back to there, it forgets all from the bookmark on, or
    /// else all.
    pub fn truncate(&mut self, mut len: usize) {
        if len < self.len() && self.is_recurrent() {
            len = if self.bookmark.len <= len { self.bookmark.len } else { 0 };
            if len > 0 {
                recurrent(&mut self.states)
                    .zip(&self.bookmark.states)
                    .for_each(|(state, copy)| state.copy_from_slice(copy));
            }
        }
        let forgotten = self.reached.saturating_sub(len);
        let can_go_back = self.states.iter().all(|state| state.can_forget(forgotten));
        self.tokens.truncate(if can_go_back { len } else { 0 });
        if self.tokens.is_empty() {
            self.reached = 0;
            self.bookmark = Bookmark::default();
        }
    }
}
