//! The flags and the summary of `quantize --calibrate`.

use std::path::PathBuf;

use crate::common::error::{Error, Result};
use crate::common::text;
use crate::quantize::calibrate::{Calibrated, Settings};

#[derive(clap::Args)]
#[group(id = "calibration")]
pub(super) struct Flags {
    /// Round so as to keep the model's outputs, on text that it writes itself: slower, and much closer to the original
    #[arg(long, conflicts_with_all = ["imatrix", "prune_layers"])]
    calibrate: bool,
    /// Calibrate on this text too, up to as many tokens again
    #[arg(long, value_name = "FILE", requires = "calibrate")]
    pub calibration_text: Option<PathBuf>,
    /// How many tokens the model writes; time grows in proportion, and quality slowly
    #[arg(long, value_name = "N", default_value_t = 16384, value_parser = clap::value_parser!(u32).range(128..=1 << 24), requires = "calibrate")]
    calibration_tokens: u32,
    /// The seed of those tokens; the same seed gives the same file
    #[arg(long, value_name = "N", default_value_t = 0, requires = "calibrate")]
    seed: u64,
    /// Do not rescale channels, so that LoRA adapters made for the original still work
    #[arg(long, requires = "calibrate")]
    keep_channels: bool,
}

impl Flags {
    /// `None` without `--calibrate`.
    pub fn settings(&self) -> Result<Option<Settings>> {
        let read = |path: &PathBuf| match text::read(path)? {
            text if text.trim().is_empty() => Err(Error::file(path, "it has no text")),
            text => Ok(text),
        };
        let text = self.calibration_text.as_ref().map(read).transpose()?;
        Ok(self.calibrate.then_some(Settings {
            tokens: self.calibration_tokens as usize,
            text,
            seed: self.seed,
            keep_channels: self.keep_channels,
        }))
    }
}

pub(super) fn summary(result: &Calibrated) -> String {
    let Calibrated {
        tokens,
        matrices,
        plain,
        calibrated,
        held_out_tokens,
        ..
    } = result;
    let mut lines = vec![format!("  Calibrated {matrices} matrices on {tokens} tokens")];
    for (count, reason) in [
        (result.few_tokens, "too few tokens reached them"),
        (result.no_factor, "their statistics would not factor"),
    ] {
        lines.extend((count > 0).then(|| format!("  {count} of them got only weighted rounding, because {reason}")));
    }
    lines.push(format!(
        "  Mean KL divergence on {held_out_tokens} other sampled tokens: {:.5} calibrated, {:.5} with plain rounding",
        calibrated.value, plain.value
    ));
    lines.extend(
        (!result.kept).then(|| {
            "  Calibration did not help, so the file has plain rounding; more --calibration-tokens may".into()
        }),
    );
    lines.join("\n")
}
