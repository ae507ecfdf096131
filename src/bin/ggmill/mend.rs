//! `ggmill mend` copies a GGUF file with some tensors made again from the original.

use std::path::PathBuf;

use ggmill::blame::{self, MendOptions, MendOutcome, MendReport};
use ggmill::quantize::TypeRule;
use ggmill::text::{count, printable, size};

use crate::failure::Result;
use crate::format::{row, table};
use crate::loading::Loading;
use crate::options::{Compute, Consent, Scoring, Validating, decimal_size, several_files};
use crate::terminal::{JsonFlag, TerminalProgress};
use crate::written::Summary;
use crate::{Outcome, validate};

/// The most tensors that the summary lists.
const SHOWN_TENSORS: usize = 12;

/// Copy a GGUF, and make only some tensors again from the original
#[derive(clap::Args)]
#[command(
    after_help = "With --add-size, and in a calibrated file, the result is measured on the text. If it is worse, nothing is \
    written, and the status is 3.\n\n\
    Examples:\n  ggmill mend smol.gguf mended.gguf --base smol-f16.gguf --add-size 2M --validate\n  \
    ggmill mend smol.gguf mended.gguf --base smol-f16.gguf --tensor-type blk.11.ffn_down=Q8_0",
    mut_arg("file", several_files),
    group(clap::ArgGroup::new("what").args(["tensor_type", "add_size"]).required(true)),
    group(clap::ArgGroup::new("judging").args(["max_kld", "max_ppl_ratio", "min_cosine", "min_agreement", "replies", "speed", "markdown_file", "plot"]).multiple(true).requires("validate"))
)]
pub(super) struct Args {
    /// The GGUF file to mend, or the first shard of one
    model: PathBuf,
    /// The file to write
    output: PathBuf,
    /// The original: a GGUF file, a checkpoint folder or a Hub name. Adapters apply to it alone
    #[arg(long, value_name = "SOURCE")]
    base: PathBuf,
    /// Make the tensors whose names match a regular expression again, in this type; the first rule that matches wins
    #[arg(long, value_name = "PATTERN=TYPE")]
    tensor_type: Vec<TypeRule>,
    /// Choose the tensors and types that make the best use of this many more bytes, such as 20M, and correct any tensor that holds a mistake
    #[arg(long, value_name = "SIZE", value_parser = decimal_size)]
    add_size: Option<u64>,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,

    /// Then compare the result with the base, as `ggmill validate` does
    #[arg(long, help_heading = "Validation")]
    validate: bool,
    #[command(flatten, next_help_heading = "Validation")]
    scoring: Scoring,
    #[command(flatten)]
    validating: Validating,
}

/// Formats the report for a terminal.
fn text(report: &MendReport) -> String {
    let mut summary = Summary::of_files(&report.written, report.outcome != MendOutcome::Written);
    let verb = if report.added_bytes < 0 { "saves" } else { "adds" };
    let change = size(report.added_bytes.unsigned_abs());
    summary.add(format!(
        "Making {} again {verb} {change}:",
        count(report.tensors.len(), "tensor")
    ));
    let shown = report.tensors.iter().take(SHOWN_TENSORS);
    let rows = shown.map(|tensor| row!["", "", tensor.name, tensor.from, "to", tensor.to]);
    let mut lines = vec![summary.to_string(), table("llllll", rows)];
    if report.tensors.len() > SHOWN_TENSORS {
        lines.push(format!(
            "      and {} more, which --json lists",
            report.tensors.len() - SHOWN_TENSORS
        ));
    }
    match (report.kld_before, report.kld_after) {
        (Some(before), Some(after)) => lines.push(format!("  The mean KLD goes from {before:.4} to {after:.4}")),
        (None, Some(after)) => lines.push(format!(
            "  The model could not run, and now has a mean KLD of {after:.4}"
        )),
        (_, None) => {}
    }
    if let Some(validation) = &report.validation {
        lines.extend([String::new(), validate::text(validation)]);
    }
    let output = printable(&report.written.files[0].path.to_string_lossy());
    match report.outcome {
        MendOutcome::Worse if report.kld_after.is_none() => {
            lines.push("FAILED: the model would not run, so nothing was written.".into())
        }
        MendOutcome::Worse => lines.push("FAILED: the file would get worse, so nothing was written.".into()),
        MendOutcome::KeptOlder => lines.push(format!("Nothing was written, and {output} stays as it was.")),
        _ => {}
    }
    lines.join("\n")
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut options = MendOptions::default();
        options.tensor_types = self.tensor_type;
        options.add_size = self.add_size;
        options.scoring = self.scoring.limited_options()?;
        options.scoring.allow_tokenizer_mismatch = self.loading.allow_tokenizer_mismatch;
        self.validating.apply_to(&mut options.scoring);
        options.validate = self.validate;
        options.overwrite = self.consent.yes;

        let model = self.loading.open_without_adapters(&self.model)?;
        let base = self.loading.open(&self.base)?;
        let report =
            nodes.install(|| blame::mend(&model, &base, &self.output, &options, &TerminalProgress::default()))?;
        self.json_flag.show(text(&report), &report)?;
        Ok(Outcome::passed_if(report.passed()))
    }
}
