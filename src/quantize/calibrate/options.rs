//! What a caller chooses about calibration.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::Settings;
use crate::common::error::{Error, Result};
use crate::common::text;

/// How many tokens calibration uses, and how widely it searches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// A fraction of the time.
    Fast,
    /// Tokens in proportion to the model's width.
    #[default]
    Default,
    /// About three times as long.
    Best,
}

/// How to calibrate. It needs no text of yours.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Calibration {
    /// How many tokens to use, and how widely to search.
    pub effort: Effort,
    /// Calibrates on this text too, up to as many tokens again.
    pub text: Option<String>,
    /// A UTF-8 file with such a text, in place of `text`.
    pub text_file: Option<PathBuf>,
    /// The seed of the text that the model writes. The same seed gives the same file.
    pub seed: u64,
    /// Leaves each channel's scale as it is, so that LoRA adapters made for the original still work. This is the default.
    /// Without it, channels are rescaled: some models then come closer to the original, but no adapter fits the file.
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
    /// The numbers of tokens that can be asked for.
    pub const TOKENS: RangeInclusive<usize> = 128..=1 << 24;

    /// Reads the text, and turns the effort into numbers.
    pub(crate) fn settings(&self) -> Result<Settings> {
        if let Some(count) = self.tokens.filter(|count| !Self::TOKENS.contains(count)) {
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
        let (tokens, beams) = match self.effort {
            Effort::Fast => ([4096, 4096], 2),
            Effort::Default => ([9216, 16384], 8),
            Effort::Best => ([24576, 32768], 16),
        };
        Ok(Settings {
            tokens: self.tokens.map_or(tokens, |count| [count; 2]),
            beams,
            text,
            seed: self.seed,
            keep_channels: self.keep_channels,
        })
    }
}
