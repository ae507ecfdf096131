//! What a caller chooses about calibration.

use super::Settings;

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
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Calibration {
    /// See [`Effort`].
    pub effort: Effort,
    /// Calibrates on this too, up to as many tokens again.
    pub text: Option<String>,
    /// The same seed gives the same file.
    pub seed: u64,
    /// Rescales no channels, so that LoRA adapters made for the original still work.
    pub keep_channels: bool,
    /// Whatever the effort.
    pub(crate) tokens: Option<usize>,
}

impl Calibration {
    pub(crate) fn settings(&self) -> Settings {
        let (tokens, beams) = match self.effort {
            Effort::Fast => ([4096, 4096], 2),
            Effort::Default => ([9216, 16384], 8),
            Effort::Best => ([24576, 32768], 16),
        };
        Settings {
            tokens: self.tokens.map_or(tokens, |count| [count; 2]),
            beams,
            text: self.text.clone(),
            seed: self.seed,
            keep_channels: self.keep_channels,
        }
    }
}
