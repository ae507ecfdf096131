//! The public options of calibration, and their translation into the [`Settings`] that the rest of the module reads.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::Settings;
use crate::common::error::{Error, Result};
use crate::dataset::{CalibrationText, Encoder, Input};
use crate::source::Source;

/// A conversation is cut to this many tokens. It has room for a list of tools before the replies, and yet leaves most of
/// the tokens to other conversations.
const MAX_RECORD_LEN: usize = 2048;

/// A preset that trades time for quality. It sets the number of calibration tokens, and the number of beams: the competing
/// ways to round a row of weights that the search keeps at each step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Uses from 2,048 to 8,192 tokens, one for every four columns of the widest matrix, and one beam.
    Fast,
    /// Uses from 16,384 to 24,576 tokens, three for each column of the widest matrix, and up to 8 beams.
    #[default]
    Default,
    /// Uses from 32,768 to 49,152 tokens and up to 16 beams, and takes about twice as long as the default.
    Best,
}

/// The options of calibration, which runs the model and rounds its weights so as to keep its outputs, as GPTQ does. No data
/// set is needed: the tokens come from a built-in corpus, and from text that is sampled from the model itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Calibration {
    /// How many tokens to use, and how widely to search.
    pub effort: Effort,
    /// Your own text, or JSON with conversations, to calibrate on as well. At most, it doubles the number of tokens.
    pub text: Option<String>,
    /// A UTF-8 file to read your own text from. It takes precedence over `text`.
    pub text_file: Option<PathBuf>,
    /// Whether your plain text means a control token where it spells one. By default it does not, and text that has the
    /// chat template's turn markers is refused as ambiguous.
    pub parse_special: Option<bool>,
    /// The seed for sampling text from the model. The same seed gives the same file.
    pub seed: u64,
    /// Leaves the scale of each input channel (each column of a matrix) as it is, so that LoRA adapters made for the original still work. This is the
    /// default. Without it, channels are rescaled: some models then come closer to the original, but no adapter fits
    /// the file.
    pub keep_channels: bool,
    /// How many tokens to calibrate on, whatever the effort. It must be within [`Calibration::TOKENS`].
    pub tokens: Option<usize>,
}

impl Default for Calibration {
    fn default() -> Self {
        Self {
            effort: Effort::Default,
            text: None,
            text_file: None,
            parse_special: None,
            seed: 0,
            keep_channels: true,
            tokens: None,
        }
    }
}

impl Calibration {
    /// The valid range of [`Calibration::tokens`].
    pub const TOKENS: RangeInclusive<usize> = 128..=1 << 24;

    /// Returns the user's own data, if there is any.
    pub(crate) fn input(&self) -> Option<Input<'_>> {
        Input::all(self.text.as_deref(), self.text_file.as_slice()).pop()
    }

    /// Checks the options, and turns the effort into numbers of tokens and beams. It reads `input`, which is
    /// [`Self::input`] or a portion of it, with the tokenizer and the chat template of `source`.
    pub(crate) fn settings(&self, source: &Source, input: Option<&Input>) -> Result<Settings> {
        if let Some(count) = self.tokens
            && !Self::TOKENS.contains(&count)
        {
            let (least, most) = Self::TOKENS.into_inner();
            return Err(Error::Request(format!(
                "calibration takes {least} to {most} tokens, not {count}"
            )));
        }
        let (token_range, tokens_per_column, beams, held_out_samples) = match self.effort {
            // With fewer tokens for each column, a matrix would get no error feedback.
            Effort::Fast => ([2048, 8192], 0.25, 1, 4),
            Effort::Default => ([16384, 24576], 3.0, 8, 8),
            Effort::Best => ([32768, 49152], 6.0, 16, 8),
        };
        let tokens = self.tokens.map_or(token_range, |count| [count, count]);
        let mut text = None;
        if let Some(input) = input {
            let record_len = MAX_RECORD_LEN.min(source.hyperparameters()?.context);
            let encoder = Encoder::new(source, self.parse_special)?;
            text = Some(CalibrationText::read(input, &encoder, tokens[1], record_len)?);
        }
        Ok(Settings {
            tokens,
            tokens_per_column,
            beams,
            held_out_samples,
            text,
            seed: self.seed,
            keep_channels: self.keep_channels,
        })
    }
}
