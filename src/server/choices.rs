//! Accumulates the output of a request's jobs, between the scheduler's events and the JSON of the response.
//!
//! As in OpenAI's API, a choice is one generated sequence, and a request has `n` of them for each prompt. In a chat,
//! each choice's text is split into reasoning, content and tool calls as it arrives.

use std::sync::Arc;

use super::api_error::ApiError;
use super::formats::{OutputFormat, StreamEnd, Usage};
use super::lazy_json::LazyJson;
use crate::chat::calls::{Call, CallParser};
use crate::chat::thought::{ReasoningParser, ReplyParts};
use crate::engine::Logprobs;
use crate::engine::scheduler::{Event, Summary};
use crate::tokenizer::Token;

/// The output of a choice that has not been sent to the client yet. Without streaming, that is all of its output.
#[derive(Default)]
pub(super) struct Delta {
    /// The text of the model's reasoning, such as what it writes between `<think>` and `</think>`.
    pub reasoning: String,
    /// The text that is neither reasoning nor a tool call.
    pub content: String,
    pub tool_calls: Vec<Call>,
    /// The generated tokens, without those of the prompt.
    pub tokens: Vec<Token>,
    /// The logprobs of each token, if they were asked for. Those of an echoed prompt come first.
    pub logprobs: Vec<Logprobs>,
}

/// The state of one generated sequence.
#[derive(Default)]
pub(super) struct Choice {
    /// The position of this choice in the response.
    pub index: usize,
    pub prompt: Arc<[Token]>,
    /// This separates the reasoning from the answer. Without it, any reasoning stays in the content.
    pub reasoning_splitter: Option<ReasoningParser>,
    /// This extracts tool calls from the answer. Without it, they stay in the content.
    pub call_parser: Option<CallParser>,
    pub delta: Delta,
    /// Whether any chunk of this choice has been streamed.
    pub has_sent_chunk: bool,
    /// How many tool calls have been sent, which is also the `index` of the next one.
    pub tool_calls_sent: usize,
    /// The number of characters in the tokens whose logprobs have been sent, which is the next `text_offset`.
    pub text_offset: usize,
    /// The job's finish reason, token counts and timings. It is `None` until the job has ended.
    pub summary: Option<Summary>,
}

impl Choice {
    /// Makes a choice with no output yet, whose text is all taken as content.
    pub fn new(prompt: &Arc<[Token]>) -> Self {
        Self {
            prompt: Arc::clone(prompt),
            ..Self::default()
        }
    }

    /// Adds a piece of text to the delta. The parsers hold back what may be the start of a marker or of a tool call,
    /// until more text settles that or `is_last` flushes them.
    pub fn push_text(&mut self, piece: &str, is_last: bool) {
        let ReplyParts { thought, answer } = match &mut self.reasoning_splitter {
            Some(splitter) if is_last => splitter.finish(piece),
            Some(splitter) => splitter.push(piece),
            None => ReplyParts {
                answer: piece.into(),
                ..ReplyParts::default()
            },
        };
        self.delta.reasoning += &thought;
        let (content, tool_calls) = match &mut self.call_parser {
            Some(parser) => parser.push(&answer, is_last),
            None => (answer, Vec::new()),
        };
        self.delta.content += &content;
        self.delta.tool_calls.extend(tool_calls);
    }
}

/// All the choices of one request, with the format in which its route reports them.
pub(super) struct Choices {
    choices: Vec<Choice>,
    /// The request's `n`. This many consecutive choices have the same prompt.
    choices_per_prompt: usize,
    format: Box<dyn OutputFormat>,
}

impl Choices {
    /// Takes over `choices`, and numbers them in order.
    pub fn new(mut choices: Vec<Choice>, choices_per_prompt: usize, format: Box<dyn OutputFormat>) -> Self {
        for (index, choice) in choices.iter_mut().enumerate() {
            choice.index = index;
        }
        Self {
            choices,
            choices_per_prompt,
            format,
        }
    }

    /// Adds an event from the scheduler to the choice at `index`. A job that has failed fails the whole request.
    pub fn apply_event(&mut self, index: usize, event: Event) -> Result<(), ApiError> {
        let choice = &mut self.choices[index];
        match event {
            Event::Started => {}
            Event::PromptLogprobs(prompt_logprobs) => choice.delta.logprobs.extend(prompt_logprobs),
            Event::Decoded(decoded) => {
                choice.push_text(&decoded.text, /* is_last */ false);
                choice.delta.tokens.push(decoded.token);
                if let Some(logprobs) = decoded.logprobs {
                    choice.delta.logprobs.push(logprobs);
                }
            }
            Event::Ended(summary) => {
                choice.push_text("", /* is_last */ true);
                choice.summary = Some(summary);
            }
            Event::Failed(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Returns the token counts and timings of the whole request, or `None` if any choice has not ended yet.
    fn total_usage(&self) -> Option<Usage> {
        let mut usage = Usage::default();
        for choice in &self.choices {
            let summary = choice.summary.as_ref()?;
            // A prompt counts once, however many choices share it.
            if choice.index.is_multiple_of(self.choices_per_prompt) {
                usage.add_prompt(&choice.prompt, summary);
            }
            usage.add_completion(summary);
        }
        Some(usage)
    }

    /// Turns the delta of the choice at `index` into chunks to stream. There are none if it has nothing to send yet.
    pub fn take_chunks(&mut self, index: usize) -> Vec<LazyJson> {
        let has_ended = self.choices[index].summary.is_some();
        let usage = if has_ended { self.total_usage() } else { None };
        let choice = &mut self.choices[index];
        let chunks = self.format.take_chunks(choice, usage.as_ref());
        if !chunks.is_empty() {
            choice.has_sent_chunk = true;
        }
        chunks
    }

    /// Returns what ends the stream. All the choices must have ended.
    pub fn stream_end(&self) -> Result<StreamEnd, ApiError> {
        let usage = self.total_usage().ok_or_else(ApiError::internal)?;
        Ok(self.format.stream_end(&usage))
    }

    /// Returns the JSON of a response that is not streamed. All the choices must have ended.
    pub fn into_full_response(self) -> Result<LazyJson, ApiError> {
        let usage = self.total_usage().ok_or_else(ApiError::internal)?;
        Ok(self.format.full_response(self.choices, &usage))
    }
}
