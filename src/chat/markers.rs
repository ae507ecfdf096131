//! The marker strings with which models delimit reasoning and tool calls in their output, such as `<think>`.
//!
//! The parsers in `thought` and `calls` work on text, so detokenization must keep these markers even where it drops
//! other control tokens. The decoder and the grammar matcher both detokenize with [`piece_of_reply`] for that reason.

use crate::tokenizer::{Token, Tokenizer};

/// The two markers that enclose one part of a reply.
#[derive(Clone, Copy)]
pub(super) struct Delimiters {
    pub opening: &'static str,
    pub closing: &'static str,
}

/// Qwen and many other families enclose their reasoning in these tags.
pub(super) const THINK: Delimiters = Delimiters {
    opening: "<think>",
    closing: "</think>",
};
/// Qwen, Granite and SmolLM3 enclose each tool call in these tags.
pub(super) const TOOL_CALL: Delimiters = Delimiters {
    opening: "<tool_call>",
    closing: "</tool_call>",
};
/// Gemma 4 encloses a named channel in these markers. Its reasoning is the channel `thought`.
pub(super) const GEMMA_CHANNEL: Delimiters = Delimiters {
    opening: "<|channel>",
    closing: "<channel|>",
};
/// Gemma 4 encloses each tool call in these markers.
pub(super) const GEMMA_TOOL_CALL: Delimiters = Delimiters {
    opening: "<|tool_call>",
    closing: "<tool_call|>",
};
/// Gemma 4 writes this marker on both sides of a string in the arguments of a tool call.
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";

fn is_marker(text: &str) -> bool {
    let pairs = [THINK, TOOL_CALL, GEMMA_CHANNEL, GEMMA_TOOL_CALL];
    text == GEMMA_QUOTE || pairs.iter().any(|pair| text == pair.opening || text == pair.closing)
}

/// Returns the bytes that `token` adds to the text of a reply. Control tokens normally add none, but the markers in
/// this file are kept even if the vocabulary classes them as control tokens.
pub(crate) fn piece_of_reply(tokenizer: &Tokenizer, token: Token) -> Vec<u8> {
    let text = tokenizer.vocabulary.text(token);
    if is_marker(text) {
        text.into()
    } else {
        tokenizer.piece(token)
    }
}
