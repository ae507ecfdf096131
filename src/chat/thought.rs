//! A streaming parser that separates a model's reasoning (its "thought", as in `<think>...</think>`) from its answer.
//!
//! Detokenized text goes in piece by piece, and comes out as reasoning and answer. The server uses this to fill
//! `reasoning_content`, and the decoder to enforce a reasoning budget.

use super::markers::{GEMMA_CHANNEL, THINK};
use crate::common::text;
use crate::tokenizer::{Token, Tokenizer};

/// The markers with which one family of models delimits its reasoning.
pub(crate) struct ReasoningFormat {
    pub opening: &'static str,
    pub closing: &'static str,
    /// The closing marker with the white space that the model itself writes around it. The decoder forces this text
    /// when it has to end the reasoning early.
    pub full_closing: &'static str,
    /// The marker that begins an answer with no reasoning before it, if the format has one.
    pub direct_answer_opening: Option<&'static str>,
}

/// In gpt-oss's Harmony format, reasoning ends by closing the `analysis` message and opening the `final` one.
const HARMONY_CLOSING: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";

/// The formats that are recognized: that of Qwen and many others, that of Gemma 4, and that of gpt-oss.
pub(super) static REASONING_FORMATS: [ReasoningFormat; 3] = [
    ReasoningFormat {
        opening: THINK.opening,
        closing: THINK.closing,
        full_closing: "\n</think>\n\n",
        direct_answer_opening: None,
    },
    ReasoningFormat {
        opening: "<|channel>thought",
        closing: GEMMA_CHANNEL.closing,
        full_closing: "\n<channel|>",
        direct_answer_opening: None,
    },
    ReasoningFormat {
        opening: "<|channel|>analysis<|message|>",
        closing: HARMONY_CLOSING,
        full_closing: HARMONY_CLOSING,
        direct_answer_opening: Some("<|channel|>final<|message|>"),
    },
];

/// The part of the reply that the parser is in. A reply passes through these in order, and may skip the first two.
#[derive(Clone, Copy)]
enum Phase {
    /// Too little text has arrived to know whether the reply starts with reasoning. It cannot start anywhere else.
    Undecided,
    Reasoning(&'static ReasoningFormat),
    Answering,
}

/// A stretch of a reply, separated into reasoning and answer, without the markers. Either may be empty.
#[derive(Default, Debug, PartialEq)]
pub(crate) struct ReplyParts {
    pub thought: String,
    pub answer: String,
}

/// The parser's state for one reply. Its output does not depend on how the reply is cut into pieces.
#[derive(Clone)]
pub(crate) struct ReasoningParser {
    phase: Phase,
    /// Text that is held back because it may turn out to be the start of a marker.
    pending: String,
    /// Whether only newlines have followed the last marker. They count as part of the marker, and are dropped.
    is_after_marker: bool,
}

/// Detokenizes the end of `prompt`, without trailing white space, so that it can be tested for a marker.
pub(super) fn prompt_tail(tokenizer: &Tokenizer, prompt: &[Token]) -> String {
    /// This many tokens hold an opening marker even if it is tokenized byte by byte.
    const TAIL_TOKENS: usize = 40;
    let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
    tokenizer.decode(tail).trim_end().into()
}

impl ReasoningParser {
    /// Creates a parser for the reply to `prompt`. Some templates end the prompt with the opening marker, and then the
    /// reply starts inside the reasoning.
    pub fn after(tokenizer: &Tokenizer, prompt: &[Token]) -> Self {
        Self::after_text(&prompt_tail(tokenizer, prompt))
    }

    /// Creates a parser as [`Self::after`] does, from the text of the prompt instead of its tokens.
    pub fn after_text(prompt: &str) -> Self {
        let opened_by_prompt = REASONING_FORMATS
            .iter()
            .find(|format| prompt.trim_end().ends_with(format.opening));
        Self {
            phase: opened_by_prompt.map_or(Phase::Undecided, Phase::Reasoning),
            pending: String::new(),
            is_after_marker: opened_by_prompt.is_some(),
        }
    }

    /// Returns the format of the reasoning block that the reply is inside, or `None` if it is not inside one.
    pub fn open_reasoning(&self) -> Option<&'static ReasoningFormat> {
        match self.phase {
            Phase::Reasoning(format) => Some(format),
            _ => None,
        }
    }

    /// Adds the next piece of the reply, and returns all text that is now known to be reasoning or answer.
    pub fn push(&mut self, piece: &str) -> ReplyParts {
        self.pending.push_str(piece);
        let mut parts = ReplyParts::default();
        if let Phase::Undecided = self.phase {
            self.detect_first_phase();
        }
        if let Phase::Reasoning(format) = self.phase {
            if let Some(closing_start) = self.pending.find(format.closing) {
                parts.thought = self.take_pending(closing_start);
                self.consume_marker(format.closing.len(), Phase::Answering);
            } else {
                parts.thought = self.take_pending(text::partial_match_start(&self.pending, format.closing));
            }
        }
        if let Phase::Answering = self.phase {
            parts.answer = self.take_pending(self.pending.len());
        }
        parts
    }

    /// Adds the last piece of the reply, and returns all remaining text. If the reasoning was never closed, all of it
    /// counts as reasoning and there is no answer.
    pub fn finish(&mut self, piece: &str) -> ReplyParts {
        let mut parts = self.push(piece);
        let rest = self.take_pending(self.pending.len());
        match self.phase {
            Phase::Reasoning(_) => parts.thought += &rest,
            _ => parts.answer += &rest,
        }
        parts
    }

    /// Leaves [`Phase::Undecided`] once the reply either starts with a known marker or can no longer do so.
    fn detect_first_phase(&mut self) {
        let start = self.pending.trim_start();
        let leading_space = self.pending.len() - start.len();
        let mut may_become_marker = false;
        for format in &REASONING_FORMATS {
            if start.starts_with(format.opening) {
                self.consume_marker(leading_space + format.opening.len(), Phase::Reasoning(format));
                return;
            }
            may_become_marker |= format.opening.starts_with(start);
            if let Some(marker) = format.direct_answer_opening {
                if start.starts_with(marker) {
                    self.consume_marker(leading_space + marker.len(), Phase::Answering);
                    return;
                }
                may_become_marker |= marker.starts_with(start);
            }
        }
        if !may_become_marker {
            self.phase = Phase::Answering;
        }
    }

    /// Discards the pending text up to byte `marker_end`, and enters the phase that the marker begins.
    fn consume_marker(&mut self, marker_end: usize, next_phase: Phase) {
        self.pending.drain(..marker_end);
        self.phase = next_phase;
        self.is_after_marker = true;
    }

    /// Removes the first `len` bytes of the pending text, and returns them without any newlines that follow a marker.
    fn take_pending(&mut self, len: usize) -> String {
        let mut taken = text::take_start(&mut self.pending, len);
        if self.is_after_marker {
            taken = taken.trim_start_matches('\n').into();
            self.is_after_marker = taken.is_empty();
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasoning_is_found_only_at_the_start_of_a_reply_for_any_piece_size() {
        let harmony = format!("<|channel|>analysis<|message|>why{HARMONY_CLOSING}so");
        for (prompt, reply, thought, answer) in [
            ("assistant", "<think>\nwhé\n</think>\n\nsö", "whé\n", "sö"),
            ("assistant\n<think>", "a <b</think>so", "a <b", "so"),
            ("model", "<|channel>thought\nwhy<channel|>so", "why", "so"),
            ("assistant", "<|channel|>final<|message|>so", "", "so"),
            ("assistant", &harmony, "why", "so"),
            ("assistant", "<think>cut sh</th", "cut sh</th", ""),
            ("assistant", " <thi", "", " <thi"),
            ("<think>\n\n</think>", "so", "", "so"),
            (
                "assistant",
                "write <think> and </think>",
                "",
                "write <think> and </think>",
            ),
        ] {
            let characters: Vec<char> = reply.chars().collect();
            for piece_len in 1..=characters.len() {
                let mut splitter = ReasoningParser::after_text(prompt);
                let mut parts = Vec::new();
                for piece in characters.chunks(piece_len) {
                    parts.push(splitter.push(&piece.iter().collect::<String>()));
                }
                parts.push(splitter.finish(""));
                assert_eq!(parts.iter().map(|part| &*part.thought).collect::<String>(), thought);
                assert_eq!(parts.iter().map(|part| &*part.answer).collect::<String>(), answer);
            }
        }
    }
}
