//! Reads the data that a model is scored or calibrated on, and turns it into sequences of tokens.
//!
//! An [`Input`] is either plain text, or JSON records as trainers keep them: conversations and `text` records. Validation,
//! perplexity and the importance matrix read it as a [`Dataset`], and calibration as a [`CalibrationText`]. A file of
//! records is read as a stream and sampled evenly, so it may be of any size.

mod calibration;
mod encoder;
mod input;
mod json_stream;
mod record;
mod reply;
mod sample;

use std::io::BufRead;
use std::ops::Range;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::setting::Setting;
use crate::common::text;
use crate::tokenizer::Token;
pub(crate) use calibration::CalibrationText;
pub(crate) use encoder::Encoder;
use input::Format;
pub(crate) use input::{Input, Portion};
pub(crate) use record::Conversation;
use record::Record;

/// The fewest tokens in a chunk. In a shorter chunk, the second half could have no token to score.
const MIN_CHUNK_LEN: usize = 4;
/// The most records that are taken from a file, unless the caller asks for another number.
const DEFAULT_MAX_RECORDS: usize = 512;

/// Tokens that a model reads from an empty KV cache.
#[derive(Debug, PartialEq)]
pub(crate) struct Sequence {
    pub tokens: Vec<Token>,
    /// The positions of the tokens whose prediction is scored, in order. None starts at 0, since nothing predicts that.
    pub scored: Vec<Range<usize>>,
}

/// One chunk of a text, or one record. Error bars take these to be independent of each other.
///
/// A record is one sequence as a rule. A conversation has several if its template rewrites earlier turns, as by dropping
/// their thoughts, since each reply must be scored after the prompt that it would really get.
#[derive(Default)]
pub(crate) struct Example {
    pub sequences: Vec<Sequence>,
    /// Whether a part of it is missing, because it is longer than the context.
    pub is_cut: bool,
    /// Whether a reply has a thought that the chat template leaves out, so that only its answer is scored.
    pub lacks_thought: bool,
    /// Whether a reply has a tool call that the chat template leaves out. Such a reply is not scored.
    pub lacks_call: bool,
}

impl Example {
    /// Returns the number of its tokens that are scored.
    pub fn scored_len(&self) -> usize {
        let ranges = self.sequences.iter().flat_map(|sequence| &sequence.scored);
        ranges.map(Range::len).sum()
    }
}

/// How much of an input is read, and into how long sequences.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The number of tokens in each chunk of a plain text.
    pub chunk_len: usize,
    /// The most tokens of a record. Any more are cut off.
    pub record_len: usize,
    /// The most chunks or records. The default is all chunks, or [`DEFAULT_MAX_RECORDS`] records.
    pub max_examples: Option<usize>,
    /// The number of conversations to keep for their prompts, even if `max_examples` is lower.
    pub prompts: usize,
}

/// An input, read and tokenized.
pub(crate) struct Dataset {
    /// The name that reports give it.
    pub name: String,
    pub examples: Vec<Example>,
    /// The number of records that the examples were sampled from, or `None` for a plain text.
    pub total_records: Option<usize>,
    /// The length of a chunk, or the most tokens of a record.
    pub context: usize,
    /// The text behind the examples without any template, on which another tokenizer can be tried.
    pub plain_text: String,
    /// The conversations that were sampled.
    pub conversations: Vec<Conversation>,
}

impl Dataset {
    /// Reads `input`, and tokenizes as much of it as `limits` allow.
    pub fn read(input: &Input, encoder: &Encoder, limits: Limits) -> Result<Self> {
        if limits.chunk_len < MIN_CHUNK_LEN || limits.max_examples == Some(0) {
            let problem = format!("there must be at least one chunk, of at least {MIN_CHUNK_LEN} tokens");
            return Err(Error::Request(problem));
        }
        match input.open()? {
            (Format::Text, mut reader) => Self::from_text(input, &mut reader, encoder, limits),
            (Format::Records, mut reader) => Self::from_records(input, &mut reader, encoder, limits),
        }
    }

    /// Cuts a text into chunks as llama-perplexity does: the text must fill at least two, BOS replaces the first token of
    /// each if the model uses one, and only the second half of each is scored, so that every scored token has context.
    fn from_text(input: &Input, reader: &mut dyn BufRead, encoder: &Encoder, limits: Limits) -> Result<Self> {
        let tokenizer = &encoder.tokenizer;
        let chunk_len = limits.chunk_len;
        let max_chunks = limits.max_examples.unwrap_or(usize::MAX);
        // This reads one chunk more than is needed, since the tokens near the cut may differ from those of the whole text.
        let tokens_needed = max_chunks.max(2).saturating_add(1).saturating_mul(chunk_len);
        let bytes_needed = tokens_needed.saturating_mul(tokenizer.vocabulary.longest().max(2));
        let text = input.read_start(reader, bytes_needed)?;
        let tokens = tokenizer.encode_with_bos(&text, encoder.controls_for(input, None, &text)?);
        if tokens.len() / 2 < chunk_len {
            let subject = match input.portion {
                Portion::HeldBack => "the part of the text that is held back from calibration",
                _ => "the text",
            };
            let problem = format!(
                "{subject} has {}, but a context of {chunk_len} needs at least {}; give a longer text, or a smaller \
                 context with ",
                text::count(tokens.len(), "token"),
                chunk_len.saturating_mul(2)
            );
            return Err(input.refused(Refusal::TextTooShort, diagnostic![problem, Setting::Context]));
        }
        let mut examples = Vec::new();
        for chunk in tokens.chunks_exact(chunk_len).take(max_chunks) {
            let mut tokens = chunk.to_vec();
            if let Some(bos) = tokenizer.bos_to_add() {
                tokens[0] = bos;
            }
            let second_half = chunk_len / 2 + 1..chunk_len;
            let scored = vec![second_half];
            examples.push(Example {
                sequences: vec![Sequence { tokens, scored }],
                ..Example::default()
            });
        }
        Ok(Self {
            name: input.name.clone(),
            examples,
            total_records: None,
            context: chunk_len,
            plain_text: text,
            conversations: Vec::new(),
        })
    }

    /// Samples records evenly, and makes an example of each.
    fn from_records(input: &Input, reader: &mut dyn BufRead, encoder: &Encoder, limits: Limits) -> Result<Self> {
        let max_examples = limits.max_examples.unwrap_or(DEFAULT_MAX_RECORDS);
        let (records, total_records) = input.sample_records(reader, max_examples.max(limits.prompts))?;
        let mut examples = Vec::new();
        let mut plain_text = String::new();
        for record in sample::evenly(records.iter().collect(), max_examples) {
            examples.push(encoder.example(input, record, limits.record_len)?);
            record.append_text_to(&mut plain_text);
        }
        let mut conversations = Vec::new();
        for record in records {
            if let Record::Conversation(conversation) = record {
                conversations.push(conversation);
            }
        }
        Ok(Self {
            name: input.name.clone(),
            examples,
            total_records: Some(total_records),
            context: limits.record_len,
            plain_text,
            conversations,
        })
    }

    /// Returns the sequences of all examples, in order.
    pub fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.examples.iter().flat_map(|example| &example.sequences)
    }

    /// Returns the number of records that were longer than the context.
    pub fn cut_count(&self) -> usize {
        self.examples.iter().filter(|example| example.is_cut).count()
    }

    /// Returns at most `count` conversations, spread evenly over the input.
    pub fn some_conversations(&self, count: usize) -> Vec<&Conversation> {
        sample::evenly(self.conversations.iter().collect(), count)
    }
}
