//! `ggmill imatrix`

use std::path::PathBuf;

use super::Outcome;
use super::format::printable;
use super::options::{Compute, Scoring};
use super::terminal::{self, Bars};
use crate::common::error::Result;
use crate::quantize::importance;
use crate::source::Source;
use crate::sys::atomic;

/// Write an importance matrix that llama-quantize and `ggmill quantize --imatrix` accept
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, the model writes the text itself: 32 chunks unless --chunks says otherwise.\n\n\
        Example:\n  ggmill imatrix -m smol-f16.gguf -o smol.imatrix.gguf",
    mut_arg("context", |arg| arg.help("Tokens in a chunk")),
    mut_arg("chunks", |arg| arg.help("Use at most this many chunks [default: all of a text]"))
)]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    model: PathBuf,
    /// The file to write
    #[arg(short, long, alias = "output-file", value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    /// The seed of the text that the model writes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Collect for output.weight too
    #[arg(long)]
    process_output: bool,
    #[command(flatten)]
    compute: Compute,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.compute.apply()?;
        let progress = Bars::default();
        let options = self.scoring.options()?;
        let text = &self.scoring.text;
        let source = Source::open(&self.model, &progress)?;
        atomic::check_target(
            &self.output,
            &Vec::from_iter(source.files.iter().chain(&text.file).cloned()),
        )?;
        let dataset = text
            .name()
            .unwrap_or_else(|| format!("sampled from the model, seed {}", self.seed));
        let plan = importance::collect(&source, &options, self.seed, &dataset, self.process_output, &progress)?;
        plan.write(&self.output, "Writing", &progress)?;
        terminal::show(format_args!(
            "Wrote {}: {} tensors",
            printable(&self.output.to_string_lossy()),
            plan.tensors.len() / 2
        ))?;
        Ok(Outcome::Done)
    }
}
