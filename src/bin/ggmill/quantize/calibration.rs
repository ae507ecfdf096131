//! The flags of `quantize --calibrate`.

use std::path::PathBuf;

use ggmill::quantize::{self, Calibration};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Effort {
    Fast,
    Default,
    Best,
}

#[derive(clap::Args)]
#[group(id = "calibration")]
pub(super) struct Flags {
    /// Round so as to keep the model's outputs: slower, and much closer to the original. If it is stopped, the same
    /// command goes on from the last finished layer
    #[arg(long, conflicts_with_all = ["imatrix", "prune_layers"])]
    calibrate: bool,
    /// How many tokens to use, and how widely to search; fast takes a fraction of the time, and best about three times
    #[arg(long, value_name = "EFFORT", default_value = "default", requires = "calibrate")]
    calibration_effort: Effort,
    /// Calibrate on this text too, or on these conversations (.jsonl or .json), up to as many tokens again
    #[arg(long, value_name = "FILE", requires = "calibrate")]
    calibration_text: Option<PathBuf>,
    /// How many tokens to calibrate on [default: by the effort and the model's width]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(128..=1 << 24), requires = "calibrate")]
    calibration_tokens: Option<u32>,
    /// The seed of the text that the model writes; the same seed gives the same file
    #[arg(long, value_name = "N", default_value_t = 0, requires = "calibrate")]
    seed: u64,
    /// Leave each channel's scale as it is, so that LoRA adapters made for the original still work; this is the default
    #[arg(long, requires = "calibrate")]
    keep_channels: bool,
    /// Also rescale channels. Some models then come closer to the original, but adapters give wrong results with the file
    #[arg(long, requires = "calibrate", conflicts_with = "keep_channels")]
    rescale_channels: bool,
}

impl Flags {
    /// The library's options for these flags, or `None` without `--calibrate`.
    pub fn options(&self, parse_special: Option<bool>) -> Option<Calibration> {
        if !self.calibrate {
            return None;
        }
        let mut calibration = Calibration::default();
        calibration.effort = match self.calibration_effort {
            Effort::Fast => quantize::Effort::Fast,
            Effort::Default => quantize::Effort::Default,
            Effort::Best => quantize::Effort::Best,
        };
        calibration.text_file = self.calibration_text.clone();
        calibration.parse_special = parse_special;
        calibration.seed = self.seed;
        calibration.keep_channels = !self.rescale_channels;
        calibration.tokens = self.calibration_tokens.map(|count| count as usize);
        Some(calibration)
    }
}
