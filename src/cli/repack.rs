//! `ggmill repack`

use std::path::PathBuf;

use super::options::Threads;
use super::terminal::{self, Bars};
use super::{Outcome, written};
use crate::error::Result;
use crate::repack::{self, LAYOUTS};
use crate::source::Source;

/// Interleave a model's Q4_0 matrices for ARM, or make them plain again
#[derive(clap::Args)]
#[command(
    after_help = "Today's llama.cpp and ArcLight do not open a repacked file; --layout plain undoes it exactly.\n\n\
    Example:\n  ggmill repack smol.gguf smol-4x4.gguf --layout 4x4"
)]
pub(super) struct Args {
    /// A GGUF file with Q4_0 tensors, in any layout
    input: PathBuf,
    /// The file to write
    output: PathBuf,
    /// Rows × bytes that are interleaved; auto picks for this CPU
    #[arg(long, default_value = "auto", value_parser = ["auto", "4x4", "4x8", "8x8", "plain"])]
    layout: String,
    #[command(flatten)]
    threads: Threads,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let progress = Bars::default();
        let layout = LAYOUTS
            .iter()
            .find(|(name, ..)| *name == self.layout)
            .map_or_else(repack::layout_for_this_cpu, |&(_, ty, _)| ty);
        let (plan, tally) = repack::plan(&Source::open(&self.input, &progress)?, layout)?;
        plan.write(&self.output, "Repacking", &progress)?;
        terminal::show(written::files("Wrote", &plan, &self.output)?)?;
        written::show_layout(layout, &tally)?;
        Ok(Outcome::Done)
    }
}
