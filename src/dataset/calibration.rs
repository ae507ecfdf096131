//! Reads the user's own data for calibration, which needs some thousands of tokens from all over a file of any size.

use std::io::BufRead;

use super::input::Format;
use super::sample::EvenSample;
use super::{Encoder, Input, Portion};
use crate::common::error::Result;
use crate::tokenizer::Token;

/// A plain text is sampled in blocks of this many bytes, each of which fills several calibration sequences.
const BLOCK_BYTES: usize = 16 << 10;
/// A plain text of up to this many blocks is read whole.
const MIN_BLOCKS: usize = 256;
/// Few texts have more bytes than this for each token.
const BYTES_PER_TOKEN: usize = 8;
/// Few records have fewer tokens than this.
const TOKENS_PER_RECORD: usize = 16;

/// The user's calibration data, as tokens.
#[derive(Debug)]
pub(crate) enum CalibrationText {
    /// A plain text, or an even sample of it, which may be cut into sequences anywhere.
    Continuous(Vec<Token>),
    /// Sequences that each begin at the start of a record. They are in random order, so the first few are a fair sample.
    Records(Vec<Vec<Token>>),
}

impl CalibrationText {
    /// Reads enough of `input` for `max_tokens`. A record is cut to `record_len` tokens.
    pub fn read(input: &Input, encoder: &Encoder, max_tokens: usize, record_len: usize) -> Result<Self> {
        match input.open()? {
            (Format::Text, mut reader) => {
                let text = sample_text(input, &mut reader, max_tokens)?;
                if text.trim().is_empty() {
                    return Err(input.error("it has no text"));
                }
                let controls = encoder.controls_for(input, None, &text)?;
                Ok(Self::Continuous(encoder.tokenizer.encode(&text, controls)))
            }
            (Format::Records, mut reader) => {
                let (mut records, _) = input.sample_records(&mut reader, max_tokens.div_ceil(TOKENS_PER_RECORD))?;
                fastrand::Rng::with_seed(0).shuffle(&mut records);
                let mut sequences = Vec::new();
                let mut token_count = 0;
                for record in &records {
                    if token_count >= max_tokens {
                        break;
                    }
                    for sequence in encoder.example(input, record, record_len)?.sequences {
                        token_count += sequence.tokens.len();
                        sequences.push(sequence.tokens);
                    }
                }
                if sequences.is_empty() {
                    return Err(input.error("it has no text"));
                }
                Ok(Self::Records(sequences))
            }
        }
    }
}

/// Returns the part of a plain text that calibration may use, or blocks from all over it if it is long.
fn sample_text(input: &Input, reader: &mut dyn BufRead, max_tokens: usize) -> Result<String> {
    if input.portion == Portion::ForCalibration {
        let mut to_skip = input.held_back_bytes();
        while to_skip > 0 {
            let len = to_skip.min(BLOCK_BYTES);
            input.read_block(reader, len)?;
            to_skip -= len;
        }
    }
    let mut blocks = EvenSample::new((max_tokens * BYTES_PER_TOKEN / BLOCK_BYTES).max(MIN_BLOCKS));
    loop {
        let block = input.read_block(reader, BLOCK_BYTES)?;
        if block.is_empty() {
            return Ok(blocks.finish().0.concat());
        }
        blocks.offer(block, BLOCK_BYTES);
    }
}
