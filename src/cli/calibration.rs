//! The flags and the summary of `quantize --calibrate`.

use std::path::PathBuf;

use crate::common::error::{Error, Result};
use crate::common::text;
use crate::quantize::calibrate::{Finished, Search, Settings};
use crate::quantize::{self, Calibration};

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
    pub calibrate: bool,
    /// How many tokens to use, and how widely to search; fast takes a fraction of the time, and best about three times
    #[arg(long, value_name = "EFFORT", default_value = "default", requires = "calibrate")]
    calibration_effort: Effort,
    /// Calibrate on this text too, up to as many tokens again
    #[arg(long, value_name = "FILE", requires = "calibrate")]
    pub calibration_text: Option<PathBuf>,
    /// How many tokens to calibrate on [default: by the effort and the model's width]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(128..=1 << 24), requires = "calibrate")]
    calibration_tokens: Option<u32>,
    /// The seed of the text that the model writes; the same seed gives the same file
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
        let calibration = Calibration {
            effort: match self.calibration_effort {
                Effort::Fast => quantize::Effort::Fast,
                Effort::Default => quantize::Effort::Default,
                Effort::Best => quantize::Effort::Best,
            },
            text,
            seed: self.seed,
            keep_channels: self.keep_channels,
            tokens: self.calibration_tokens.map(|count| count as usize),
        };
        Ok(self.calibrate.then(|| calibration.settings()))
    }
}

fn search_lines(search: &Search) -> Vec<String> {
    let Search {
        tokens,
        counts,
        plain,
        calibrated,
        held_out_tokens,
    } = search;
    let mut lines = vec![format!("Calibrated {} matrices on {tokens} tokens", counts.matrices)];
    for (count, reason) in [
        (counts.few_tokens, "too few tokens reached them"),
        (counts.no_factor, "their statistics would not factor"),
    ] {
        lines.extend((count > 0).then(|| format!("{count} of them got only weighted rounding, because {reason}")));
    }
    lines.push(format!(
        "Mean KL divergence on {held_out_tokens} other sampled tokens: {:.5} calibrated, {:.5} with plain rounding",
        calibrated.value, plain.value
    ));
    if !search.helped() {
        lines.push("Calibration did not help, so the file has plain rounding; more --calibration-tokens may".into());
    }
    lines
}

pub(super) struct Summary {
    pub lines: Vec<String>,
    pub json: serde_json::Value,
}

impl Summary {
    pub fn of(finished: &Finished) -> Self {
        let search = finished.search.as_ref();
        let json = serde_json::json!({
            "kept_on_grid": finished.on_grid,
            "tokens": search.map(|search| search.tokens),
            "helped": search.map_or(finished.grid_was_hidden, Search::helped),
            "kld_plain": search.map(|search| search.plain.value),
            "kld_calibrated": search.map(|search| search.calibrated.value),
        });
        let lines = lines(finished);
        Self { lines, json }
    }
}

fn lines(finished: &Finished) -> Vec<String> {
    let mut lines = Vec::new();
    if finished.on_grid > 0 {
        lines.push(format!(
            "Kept {} exactly, on the grid that the weights already had",
            text::count(finished.on_grid, "tensor")
        ));
    }
    match &finished.search {
        Some(search) => lines.extend(search_lines(search)),
        None if finished.grid_was_hidden => {}
        None => lines.push("Calibration did not help, since plain rounding loses nothing that it could save".into()),
    }
    lines
}
