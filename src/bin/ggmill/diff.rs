//! `ggmill diff` shows the keys and tensors in which two models differ.

use std::path::PathBuf;

use ggmill::gguf::Value;
use ggmill::inspect::{self, DiffReport, TensorForm};
use ggmill::text::count;

use crate::Outcome;
use crate::failure::Result;
use crate::format::{describe, row, shape, table};
use crate::loading::Loading;
use crate::options::Threads;
use crate::terminal::{JsonFlag, TerminalProgress};

/// Show how two models differ: their keys, and each tensor's type and error
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill diff smol-f16.gguf smol.gguf")]
pub(super) struct Args {
    /// The model that errors are measured against. Adapters apply to it alone
    a: PathBuf,
    /// The other model
    b: PathBuf,
    #[command(flatten)]
    json_flag: JsonFlag,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    loading: Loading,
}

/// Formats a key's type and value in one model, or "(absent)".
fn value_cell(value: &Option<Value>) -> String {
    match value {
        Some(value) => format!("{} {}", value.type_name(), describe(value, /* whole */ false)),
        None => "(absent)".into(),
    }
}

/// Formats a tensor's type and shape in one model, or "(absent)".
fn tensor_cell(tensor: &Option<TensorForm>) -> String {
    match tensor {
        Some(tensor) => format!("{} {}", tensor.tensor_type, shape(&tensor.shape)),
        None => "(absent)".into(),
    }
}

/// Formats the keys and the tensors that differ.
fn format_report(report: &DiffReport) -> String {
    let mut sections = Vec::new();
    if !report.metadata.is_empty() {
        let mut rows = vec![row!["Key", "A", "B"]];
        for (key, sides) in &report.metadata {
            rows.push(row![format!("{key:.200}"), value_cell(&sides.a), value_cell(&sides.b)]);
        }
        let alignment = "lll";
        sections.push(table(alignment, rows));
    }
    if !report.tensors.is_empty() {
        let mut rows = vec![row!["Tensor", "A", "B", "RMS error", "Relative", "Largest"]];
        for (name, sides) in &report.tensors {
            let mut row = row![name, tensor_cell(&sides.a), tensor_cell(&sides.b)];
            if let Some(error) = sides.error {
                row.push(format!("{:.3e}", error.rms));
                row.push(format!("{:.3}%", 100.0 * error.relative));
                row.push(format!("{:.3e}", error.max));
            }
            rows.push(row);
        }
        let alignment = "lllrrr";
        sections.push(table(alignment, rows));
    }
    sections.push(format!(
        "{} and {} differ; {} {} the same",
        count(report.metadata.len(), "key"),
        count(report.tensors.len(), "tensor"),
        count(report.equal_tensors, "tensor"),
        if report.equal_tensors == 1 { "is" } else { "are" }
    ));
    sections.join("\n\n")
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let a = self.loading.open(&self.a)?;
        let b = self.loading.open_without_adapters(&self.b)?;
        let report = inspect::diff(&a, &b, &TerminalProgress::default())?;
        self.json_flag.show(format_report(&report), &report)?;
        Ok(Outcome::Done)
    }
}
