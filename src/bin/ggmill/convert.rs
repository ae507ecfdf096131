//! `ggmill convert` writes a checkpoint or an adapter as a GGUF file.

use std::path::PathBuf;

use ggmill::quantize::{ConvertOptions, convert_with};
use ggmill::{Needs, Source};

use crate::Outcome;
use crate::failure::Result;
use crate::loading::{Loading, Parts};
use crate::options::{Consent, Threads};
use crate::terminal::{JsonFlag, TerminalProgress};
use crate::written::Summary;

/// Convert a Hugging Face checkpoint to GGUF
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ggmill convert HuggingFaceTB/SmolLM2-135M-Instruct --outtype f16 --outfile smol-f16.gguf"
)]
pub(super) struct Args {
    /// The folder or Hub name of a checkpoint or a PEFT adapter; or a GGUF file that is not quantized
    source: PathBuf,
    /// The file to write [default: NAME-TYPE.gguf in the current folder]
    #[arg(short, long, alias = "output", value_name = "FILE")]
    outfile: Option<PathBuf>,
    /// The type of the matrices; auto keeps the checkpoint's own 16-bit or quantized type. For others, use `ggmill quantize`
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = ["auto", "f32", "f16", "bf16", "q8_0", "tq2_0"])]
    outtype: String,
    /// Write the adapter alone, as llama.cpp's GGUF adapter; auto is then F32
    #[arg(long, conflicts_with_all = ["mmproj", "mtp"])]
    adapter_only: bool,
    /// Write TQ2_0 even from weights that are not ternary
    #[arg(long)]
    force: bool,
    /// Show each tensor's type and the exact size, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    parts: Parts,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let mut options = ConvertOptions::default();
        if !self.outtype.eq_ignore_ascii_case("auto") {
            options.file_type = Some(self.outtype.parse()?);
        }
        options.adapter_only = self.adapter_only;
        options.force = self.force;
        options.dry_run = self.dry_run;
        options.overwrite = self.consent.yes;

        let mut opening = self.parts.applied_to(self.loading.options());
        if self.adapter_only {
            opening.needs = Needs::Adapter;
        }
        let source = Source::open_with(&self.source, &opening, &TerminalProgress::default())?;
        let output = self.outfile.unwrap_or_else(|| options.default_output(&source));
        let report = convert_with(&source, &output, &options, &TerminalProgress::default())?;
        let mut summary = Summary::of_output(&report, self.dry_run);
        summary.add_projector(&report, self.dry_run);
        self.json_flag.show(summary, &report)?;
        Ok(Outcome::Done)
    }
}
