//! `ggmill imatrix` writes an importance matrix.

use std::path::PathBuf;

use ggmill::quantize::{ImatrixFormat, ImatrixOptions, imatrix};
use ggmill::text::printable;

use crate::Outcome;
use crate::failure::Result;
use crate::loading::Loading;
use crate::options::{Compute, Consent, DATA_FILE_HELP, Scoring};
use crate::terminal::{JsonFlag, TerminalProgress};

/// Write an importance matrix that llama-quantize and `ggmill quantize --imatrix` accept
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, the model writes the text itself: 32 chunks unless --chunks says otherwise.\n\n\
        Example:\n  ggmill imatrix -m smol-f16.gguf -o smol.imatrix.gguf",
    mut_arg("file", |arg| arg.help(DATA_FILE_HELP)),
    mut_arg("context", |arg| arg.help("Tokens in a chunk, and the most in a conversation [default: 512 for a chunk, and the model's context up to 8192 for a conversation]")),
    mut_arg("chunks", |arg| arg.help("Use at most this many chunks or conversations [default: all of a text, or 512 conversations]"))
)]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    model: PathBuf,
    /// The file to write
    #[arg(short, long, aliases = ["output-file", "outfile"], value_name = "FILE")]
    output: PathBuf,
    /// dat is llama.cpp's older form [default: dat if the name ends so, or else gguf]
    #[arg(long, value_name = "FORMAT", value_parser = ["gguf", "dat"])]
    output_format: Option<String>,
    #[command(flatten)]
    scoring: Scoring,
    /// The seed of the text that the model writes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Collect for output.weight too
    #[arg(long)]
    process_output: bool,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut scoring = self.scoring.options()?;
        let mut options = ImatrixOptions::default();
        options.text = scoring.text;
        options.file = scoring.files.pop();
        options.context = scoring.context;
        options.chunks = scoring.chunks;
        options.run_context = scoring.run_context;
        options.parse_special = scoring.parse_special;
        options.seed = self.seed;
        options.process_output = self.process_output;
        options.format = match self.output_format.as_deref() {
            Some("dat") => Some(ImatrixFormat::Dat),
            Some(_) => Some(ImatrixFormat::Gguf),
            None => None,
        };
        options.overwrite = self.consent.yes;

        let source = self.loading.open(&self.model)?;
        let report = nodes.install(|| imatrix(&source, &self.output, &options, &TerminalProgress::default()))?;
        let text = format!("Wrote {}: {} tensors", report.path.display(), report.tensors);
        self.json_flag.show(printable(&text), &report)?;
        Ok(Outcome::Done)
    }
}
