//! The markers that give a reply its structure.

use crate::tokenizer::{Token, Tokenizer};

/// Each pair opens and closes something.
pub(super) const THOUGHT: [&str; 2] = ["<think>", "</think>"];
pub(super) const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];
pub(super) const GEMMA_CHANNEL: [&str; 2] = ["<|channel>", "<channel|>"];
pub(super) const GEMMA_CALL: [&str; 2] = ["<|tool_call>", "<tool_call|>"];
pub(super) const GEMMA_STRING: [&str; 2] = ["<|\"|>"; 2];

const ALL: [[&str; 2]; 5] = [THOUGHT, CALL, GEMMA_CHANNEL, GEMMA_CALL, GEMMA_STRING];

/// The bytes that `token` adds to a reply. A marker is text even where the vocabulary calls it a control token.
pub(crate) fn piece_of_reply(tokenizer: &Tokenizer, token: Token) -> Vec<u8> {
    match tokenizer.vocabulary.text(token) {
        marker if ALL.as_flattened().contains(&marker) => marker.into(),
        _ => tokenizer.piece(token),
    }
}
