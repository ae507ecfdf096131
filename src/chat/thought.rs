//! Tells a reasoning model's thought from its answer, as the reply arrives.

use super::markers::{GEMMA_CHANNEL, THOUGHT};
use crate::common::text;
use crate::tokenizer::{Token, Tokenizer};

/// How a family marks a thought.
pub(crate) struct Markers {
    pub opening: &'static str,
    pub closing: &'static str,
    /// The closing as the model itself writes it, with the white space around it.
    pub full_closing: &'static str,
    /// What begins an answer that has no thought before it.
    pub bare_answer: Option<&'static str>,
}

const HARMONY_CLOSING: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";

/// Those of Qwen and many others, of Gemma 4, and of gpt-oss.
pub(super) static MARKERS: [Markers; 3] = [
    Markers {
        opening: THOUGHT[0],
        closing: THOUGHT[1],
        full_closing: "\n</think>\n\n",
        bare_answer: None,
    },
    Markers {
        opening: "<|channel>thought",
        closing: GEMMA_CHANNEL[1],
        full_closing: "\n<channel|>",
        bare_answer: None,
    },
    Markers {
        opening: "<|channel|>analysis<|message|>",
        closing: HARMONY_CLOSING,
        full_closing: HARMONY_CLOSING,
        bare_answer: Some("<|channel|>final<|message|>"),
    },
];

#[derive(Clone, Copy)]
enum Phase {
    /// Only the start of a reply can open a thought.
    Undecided,
    Thinking(&'static Markers),
    Answering,
}

#[derive(Default, Debug, PartialEq)]
pub(crate) struct Parts {
    pub thought: String,
    pub answer: String,
}

#[derive(Clone)]
pub(crate) struct Splitter {
    phase: Phase,
    /// What may turn out to be a marker.
    held: String,
    /// The line ends right after a marker belong to it.
    is_after_marker: bool,
}

/// Enough of the end of `prompt` for a marker that is spelt out byte by byte, without white space after it.
pub(super) fn end_of(tokenizer: &Tokenizer, prompt: &[Token]) -> String {
    const LAST_TOKENS: usize = 40;
    let last = &prompt[prompt.len().saturating_sub(LAST_TOKENS)..];
    tokenizer.spell(last).trim_end().into()
}

impl Splitter {
    /// For the reply to `prompt`, at whose end some templates open the thought themselves.
    pub fn after(tokenizer: &Tokenizer, prompt: &[Token]) -> Self {
        Self::after_text(&end_of(tokenizer, prompt))
    }

    pub fn after_text(prompt: &str) -> Self {
        let opened = MARKERS
            .iter()
            .find(|markers| prompt.trim_end().ends_with(markers.opening));
        Self {
            phase: opened.map_or(Phase::Undecided, Phase::Thinking),
            held: String::new(),
            is_after_marker: opened.is_some(),
        }
    }

    /// The markers of the thought that is under way.
    pub fn open_thought(&self) -> Option<&'static Markers> {
        match self.phase {
            Phase::Thinking(markers) => Some(markers),
            _ => None,
        }
    }

    /// Returns what has become certain.
    pub fn push(&mut self, piece: &str) -> Parts {
        self.held.push_str(piece);
        let mut parts = Parts::default();
        if let Phase::Undecided = self.phase {
            self.decide();
        }
        if let Phase::Thinking(markers) = self.phase {
            let found = self.held.find(markers.closing);
            parts.thought = self.release(found.unwrap_or_else(|| text::possible_start(&self.held, markers.closing)));
            if found.is_some() {
                self.enter(Phase::Answering, markers.closing.len());
            }
        }
        if let Phase::Answering = self.phase {
            parts.answer = self.release(self.held.len());
        }
        parts
    }

    /// The same for the last piece. A thought that was cut short has no answer.
    pub fn finish(&mut self, piece: &str) -> Parts {
        let mut parts = self.push(piece);
        match self.phase {
            Phase::Thinking(_) => parts.thought += &self.release(self.held.len()),
            _ => parts.answer += &self.release(self.held.len()),
        }
        parts
    }

    fn decide(&mut self) {
        let start = self.held.trim_start();
        let mut beginnings = MARKERS.iter().flat_map(|markers| {
            let bare = markers.bare_answer.map(|marker| (marker, Phase::Answering));
            [(markers.opening, Phase::Thinking(markers))].into_iter().chain(bare)
        });
        if let Some((marker, phase)) = beginnings.clone().find(|(marker, _)| start.starts_with(marker)) {
            self.enter(phase, self.held.len() - start.len() + marker.len());
        } else if !beginnings.any(|(marker, _)| marker.starts_with(start)) {
            self.phase = Phase::Answering;
        }
    }

    fn enter(&mut self, phase: Phase, marker_end: usize) {
        self.held.drain(..marker_end);
        self.phase = phase;
        self.is_after_marker = true;
    }

    fn release(&mut self, len: usize) -> String {
        let mut released = text::take_start(&mut self.held, len);
        if self.is_after_marker {
            released = released.trim_start_matches('\n').into();
            self.is_after_marker = released.is_empty();
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reply_that_begins_with_a_thought_has_one_however_it_is_cut() {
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
            let characters = Vec::from_iter(reply.chars());
            for len in 1..=characters.len() {
                let mut splitter = Splitter::after_text(prompt);
                let mut parts =
                    Vec::from_iter(characters.chunks(len).map(|run| splitter.push(&String::from_iter(run))));
                parts.push(splitter.finish(""));
                assert_eq!(String::from_iter(parts.iter().map(|part| &*part.thought)), thought);
                assert_eq!(String::from_iter(parts.iter().map(|part| &*part.answer)), answer);
            }
        }
    }
}
