//! `ggmill convert`

use std::path::PathBuf;

use super::options::Threads;
use super::terminal::Bars;
use super::{Outcome, written};
use crate::common::error::Result;
use crate::quantize::{conversion, natural_type};
use crate::source::Source;
use crate::tokenizer::pre_tokenizer::Rule;

/// Convert a Hugging Face checkpoint to GGUF
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ggmill convert HuggingFaceTB/SmolLM2-135M-Instruct --outtype f16 --outfile smol-f16.gguf"
)]
pub(super) struct Args {
    /// A checkpoint folder or a Hub name; or a GGUF file that is not quantized
    source: PathBuf,
    /// The file to write [default: NAME-TYPE.gguf in the current folder]
    #[arg(short, long, value_name = "FILE")]
    outfile: Option<PathBuf>,
    /// The type of the matrices; auto keeps the checkpoint's own 16-bit type. For others, use `ggmill quantize`
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = ["auto", "f32", "f16", "bf16", "q8_0", "tq2_0"])]
    outtype: String,
    /// Use this splitting rule, for a tokenizer whose own is not recognised
    #[arg(long, value_name = "NAME", value_parser = |name: &str| Rule::named(name).map(|rule| rule.names[0]))]
    pre_tokenizer: Option<&'static str>,
    /// Write TQ2_0 even from weights that are not ternary
    #[arg(long)]
    force: bool,
    /// Show each tensor's type and the exact size, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    threads: Threads,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let progress = Bars::default();
        let source = Source::open_with(&self.source, self.pre_tokenizer, &progress)?;
        let file_type = if self.outtype.eq_ignore_ascii_case("auto") {
            natural_type(&source)
        } else {
            self.outtype.parse()?
        };
        let output = self
            .outfile
            .unwrap_or_else(|| written::default_name(&source, file_type));
        let recipe = conversion(&source, file_type, self.force)?;
        if self.dry_run {
            written::show_plan(&recipe)?;
        } else {
            recipe.plan.write(&output, "Converting", &progress)?;
        }
        written::show_summary(
            if self.dry_run { "Would write" } else { "Wrote" },
            &source,
            &recipe,
            &output,
        )?;
        Ok(Outcome::Done)
    }
}
