//! `ggmill imatrix`

use std::path::PathBuf;

use super::Outcome;
use super::format::printable;
use super::loading::Loading;
use super::options::{Compute, Named, Scoring};
use super::replacing::{self, Consent};
use super::terminal::{Bars, Form};
use crate::common::error::{InFile, Result};
use crate::quantize::importance;
use crate::sys::atomic::{self, PendingFile};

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
    form: Form,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    fn is_dat(&self) -> bool {
        let ending = self.output.extension().and_then(|ending| ending.to_str());
        self.output_format
            .as_deref()
            .or(ending)
            .is_some_and(|format| format.eq_ignore_ascii_case("dat"))
    }
    pub fn run(self) -> Result<Outcome> {
        self.compute.apply()?;
        let progress = Bars::default();
        let Named { name, options } = self.scoring.one_text()?;
        let text = &self.scoring.text;
        atomic::check_target(&self.output, &[])?;
        let source = self.loading.open(&self.model)?;
        atomic::check_target(
            &self.output,
            &Vec::from_iter(source.files.iter().chain(&text.file).cloned()),
        )?;
        let dataset = name.unwrap_or_else(|| format!("sampled from the model, seed {}", self.seed));
        let plan = importance::collect(&source, &options, self.seed, &dataset, self.process_output, &progress)?;
        if self.is_dat() {
            let replaced = self.consent.ask(&plan, &self.output)?;
            PendingFile::write_whole(&self.output, &importance::dat::encode(&plan).in_file(&self.output)?)?;
            replacing::report(replaced);
        } else {
            self.consent.write(&plan, &self.output, "Writing")?;
        }
        let (path, tensors) = (self.output.to_string_lossy(), plan.tensors.len() / 2);
        self.form.show(
            format_args!("Wrote {}: {tensors} tensors", printable(&path)),
            &serde_json::json!({"path": path, "tensors": tensors}),
        )?;
        Ok(Outcome::Done)
    }
}
