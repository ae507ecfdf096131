//! The data that validation uses if the caller gives none. A language model wrote all of it for ggmill, and calibration
//! never sees any of it.

use crate::common::error::Result;
use crate::dataset::{Dataset, Encoder, Input, Limits};

/// A few thousand tokens of prose, dialogue, code and several languages.
pub(crate) const TEXT: &str = include_str!("built_in.txt");
/// A dozen short conversations, one on each line.
const CONVERSATIONS: &str = include_str!("built_in_chats.jsonl");
/// Prompts that have short answers. Some ask for JSON, and some offer a tool.
const PROMPTS: &str = include_str!("built_in_prompts.jsonl");

/// Returns the built-in text.
pub(super) fn text() -> Input<'static> {
    Input::in_memory("ggmill's built-in text", TEXT)
}

/// Returns the built-in conversations, or `None` for a model that has no chat template or whose template fails on them.
pub(super) fn conversations(encoder: &Encoder, limits: Limits) -> Option<Dataset> {
    let dataset = Dataset::read(&Input::in_memory("chats", CONVERSATIONS), encoder, limits).ok()?;
    if dataset.examples.iter().all(|example| example.scored_len() == 0) {
        return None;
    }
    Some(dataset)
}

/// Returns the built-in prompts, followed by the built-in conversations, whose first turns are prompts too.
pub(super) fn prompts(encoder: &Encoder, limits: Limits) -> Result<Dataset> {
    let records = [PROMPTS, CONVERSATIONS].concat();
    let limits = Limits {
        max_examples: Some(1),
        prompts: usize::MAX,
        ..limits
    };
    Dataset::read(&Input::in_memory("the built-in prompts", &records), encoder, limits)
}
