//! The public options of calibration, and their translation into the [`Settings`] that the rest of the module reads.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::Settings;
use crate::common::error::{Error, Result};
use crate::common::text;

/// A preset for the number of calibration tokens and the width of the beam search, which trades time for quality.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Uses 4,096 tokens and up to 2 beams, and takes a fraction of the default's time.
    Fast,
    /// Uses from 9,216 to 16,384 tokens, in proportion to the model's width, and up to 8 beams.
    #[default]
    Default,
    /// Uses from 24,576 to 32,768 tokens and up to 16 beams, and takes about three times as long as the default.
    Best,
}

/// The options of calibration. No data set is needed: the tokens come from a built-in corpus, and from text that is
/// sampled from the model itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Calibration {
    /// How many tokens to use, and how widely to search.
    pub effort: Effort,
    /// Your own text, to calibrate on as well. At most, it doubles the number of tokens.
    pub text: Option<String>,
    /// A UTF-8 file to read your own text from. It takes precedence over `text`.
    pub text_file: Option<PathBuf>,
    /// The seed for sampling text from the model. The same seed gives the same file.
    pub seed: u64,
    /// Leaves each channel's scale as it is, so that LoRA adapters made for the original still work. This is the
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
            seed: 0,
            keep_channels: true,
            tokens: None,
        }
    }
}

impl Calibration {
    /// The valid range of [`Calibration::tokens`].
    pub const TOKENS: RangeInclusive<usize> = 128..=1 << 24;

    /// Checks the options, reads any text file, and turns the effort into numbers of tokens and beams.
    pub(crate) fn settings(&self) -> Result<Settings> {
        if let Some(count) = self.tokens
            && !Self::TOKENS.contains(&count)
        {
            let (least, most) = Self::TOKENS.into_inner();
            return Err(Error::Request(format!(
                "calibration takes {least} to {most} tokens, not {count}"
            )));
        }
        let mut text = self.text.clone();
        if let Some(path) = &self.text_file {
            let contents = text::read(path)?;
            if contents.trim().is_empty() {
                return Err(Error::file(path, "it has no text"));
            }
            text = Some(contents);
        }
        let (token_range, beams) = match self.effort {
            Effort::Fast => ([4096, 4096], 2),
            Effort::Default => ([9216, 16384], 8),
            Effort::Best => ([24576, 32768], 16),
        };
        Ok(Settings {
            tokens: self.tokens.map_or(token_range, |count| [count, count]),
            beams,
            text,
            seed: self.seed,
            keep_channels: self.keep_channels,
        })
    }
}
