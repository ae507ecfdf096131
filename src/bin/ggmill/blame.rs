//! `ggmill blame` says which tensors and keys hurt a model, and prints the commands that put them right.

use std::path::PathBuf;

use ggmill::blame::{self, BlamedKey, Report, Sum};
use ggmill::gguf::Value;
use ggmill::text::{count, printable, size};

use crate::Outcome;
use crate::failure::Result;
use crate::format::{command, describe, row, table};
use crate::loading::Loading;
use crate::options::{Compute, Consent, DATA_FILE_HELP, Scoring, svg_path};
use crate::terminal::{JsonFlag, TerminalProgress};

/// The number of tensors in the table, and the number of layers and of kinds whose sums are shown.
const SHOWN_TENSORS: usize = 12;
const SHOWN_SUMS: usize = 5;

/// Say which tensors hurt a model, and name any mistake in them
#[derive(clap::Args)]
#[command(
    after_help = "Without -f or -p, a built-in text is used. --json lists every tensor.\n\n\
    Example:\n  ggmill blame smol.gguf --base HuggingFaceTB/SmolLM2-135M-Instruct --plot blame.svg",
    mut_arg("file", |arg| arg.action(clap::ArgAction::Append).help(DATA_FILE_HELP)),
    mut_arg("chunks", |arg| arg.help("Score at most this many chunks or conversations, or -1 for all [default: 16]"))
)]
pub(super) struct Args {
    /// The quantized model
    model: PathBuf,
    /// The original: a GGUF file, a checkpoint folder or a Hub name. Adapters apply to it alone
    #[arg(long, value_name = "SOURCE")]
    base: PathBuf,
    #[command(flatten)]
    scoring: Scoring,
    /// Also draw the layers against the kinds of tensor, as a heat map, into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,
}

fn divergence(kld: Option<f64>) -> String {
    kld.map_or("unknown".into(), |kld| format!("{kld:.4}"))
}

/// Formats the table of the worst tensors.
fn tensor_table(report: &Report) -> String {
    let mut rows = vec![row!["Tensor", "Type", "KLD removed", "", "Bytes to restore"]];
    for tensor in report.tensors.iter().take(SHOWN_TENSORS) {
        let how = match (tensor.measured, tensor.kld_removed) {
            (true, _) => "measured",
            (false, Some(_)) => "estimated",
            (false, None) => "",
        };
        rows.push(row![
            tensor.name,
            tensor.tensor_type,
            divergence(tensor.kld_removed),
            how,
            size(tensor.bytes_to_restore)
        ]);
    }
    table("llrlr", rows)
}

/// Formats the first few of `sums` on one line.
fn worst(title: &str, sums: &[Sum]) -> String {
    let shown = sums
        .iter()
        .take(SHOWN_SUMS)
        .map(|sum| format!("{} {:.4}", sum.name, sum.kld_removed));
    printable(&format!("{title}: {}", shown.collect::<Vec<_>>().join(", ")))
}

/// Returns a sentence for each mistake.
fn mistakes(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for tensor in &report.tensors {
        if let Some(detail) = &tensor.fault_detail {
            lines.push(format!("MISTAKE: {} {detail}.", tensor.name));
        }
    }
    if lines.len() > SHOWN_TENSORS {
        let others = lines.split_off(SHOWN_TENSORS);
        lines.push(format!("There are mistakes in {} more.", count(others.len(), "tensor")));
    }
    for BlamedKey {
        key,
        value,
        base_value,
        kld_removed,
        ..
    } in &report.keys
    {
        let shown = |value: &Option<Value>| value.as_ref().map_or("not set".into(), |value| describe(value, false));
        lines.push(format!(
            "MISTAKE: the key {key} is {}, but in the base it is {}. The KLD that restoring it removes is {}.",
            shown(value),
            shown(base_value),
            divergence(*kld_removed)
        ));
    }
    for difference in &report.differences {
        lines.push(format!(
            "It has another {} than the base: {}.",
            difference.part, difference.detail
        ));
    }
    lines.iter().map(|line| printable(line)).collect()
}

impl Args {
    /// Returns the `edit` command that gives the model the base's `keys`.
    fn edit_command(&self, keys: &[BlamedKey]) -> String {
        let mut words = row!["edit", self.model.display()];
        for BlamedKey { key, base_value, .. } in keys {
            words.extend(match base_value {
                Some(value) => row!["--set", format!("{key}={}", describe(value, true))],
                None => row!["--remove", key],
            });
        }
        command(&words)
    }

    /// Returns the `mend` command that follows `advice`, if that calls for one.
    fn mend_command(&self, advice: &blame::Advice) -> Option<String> {
        // A Hub name is no place to write to, so the output then goes into the current folder.
        let name = self.model.file_name()?.to_string_lossy().replace(':', "-");
        let stem = name.strip_suffix(".gguf").unwrap_or(&name);
        let name = format!(
            "{}-mended.gguf",
            stem.rsplit_once("-00001-of-").map_or(stem, |(prefix, _)| prefix)
        );
        let output = if self.model.exists() {
            self.model.with_file_name(name)
        } else {
            name.into()
        };
        let mut words = row![
            "mend",
            self.model.display(),
            output.display(),
            "--base",
            self.base.display()
        ];
        words.extend(self.loading.words());
        for rule in &advice.tensor_types {
            words.extend(row!["--tensor-type", rule]);
        }
        match advice.add_size {
            Some(bytes @ 1_000_000..) => words.extend(row!["--add-size", format!("{}M", bytes as f64 / 1e6)]),
            Some(bytes) => words.extend(row!["--add-size", format!("{}K", bytes / 1000)]),
            None if advice.tensor_types.is_empty() => return None,
            None => {}
        }
        if advice.add_size.is_some() {
            words.extend(self.scoring.words());
        }
        Some(command(&words))
    }

    /// Formats the report for a terminal. It ends with the commands to run.
    fn text(&self, report: &Report) -> String {
        let path = printable(&report.path.to_string_lossy());
        let mut lines = vec![match report.kld_mean {
            Some(kld) => format!(
                "{path} has a mean KLD of {kld:.4}, on {}.",
                count(report.tokens, "token")
            ),
            None => format!("{path} cannot run as it is, so the figures are for a copy without its mistakes."),
        }];
        if !report.tensors.is_empty() {
            lines.extend([String::new(), tensor_table(report), String::new()]);
            lines.push("Each figure is for making that tensor alone again from the base, in Q8_0.".into());
            if report.calibrated {
                lines.push(
                    "The file is calibrated, so later layers make up for earlier errors, and estimates are too high."
                        .into(),
                );
            }
            lines.extend([
                worst("Worst layers", &report.layers),
                worst("Worst kinds", &report.kinds),
            ]);
        }
        lines.push(String::new());
        lines.extend(mistakes(report));
        if let Some(kld) = report.kld_without_faults {
            lines.push(format!("Without the mistakes, the mean KLD is {kld:.4}."));
        }
        lines.push(report.advice.text.clone());
        if !report.keys.is_empty() {
            lines.push(format!("  {}", self.edit_command(&report.keys)));
        }
        lines.extend(self.mend_command(&report.advice).map(|command| format!("  {command}")));
        lines.join("\n")
    }

    pub fn run(self) -> Result<Outcome> {
        let nodes = self.compute.apply()?;
        let mut options = blame::Options::default();
        options.scoring = self.scoring.limited_options()?;
        options.plot = self.plot.clone();
        options.overwrite = self.consent.yes;

        let model = self.loading.open_without_adapters(&self.model)?;
        let base = self.loading.open(&self.base)?;
        let report = nodes.install(|| blame::blame(&model, &base, &options, &TerminalProgress::default()))?;
        self.json_flag.show(self.text(&report), &report)?;
        Ok(Outcome::Done)
    }
}
