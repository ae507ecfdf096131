//! `ggmill inspect` shows a model's summary, keys and tensors.

use std::io::IsTerminal;
use std::path::PathBuf;

use ggmill::embed::Pooling;
use ggmill::gguf::Value;
use ggmill::inspect::{self, InspectOptions, InspectReport, ProjectorSummary, Statistics, Summary, TensorEntry};
use ggmill::layer_of;
use ggmill::text::{printable, size};
use indexmap::IndexMap;
use regex::Regex;

use crate::Outcome;
use crate::failure::Result;
use crate::format::{describe, quantity, row, shape, table, type_table};
use crate::loading::Loading;
use crate::terminal::{self, TerminalProgress};
use crate::written::REPACKED_NOTICE;

/// Show what a model holds: summary, metadata and tensors
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ggmill inspect smol.gguf -c 4096\n  ggmill inspect smol.gguf --key tokenizer.chat_template > template.jinja"
)]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    source: PathBuf,
    /// Print JSON, with the members of `gguf-dump --json` and a summary
    #[arg(long)]
    json: bool,
    /// Print JSON, with the values of arrays
    #[arg(long)]
    json_array: bool,
    /// Leave out the tensors
    #[arg(long)]
    no_tensors: bool,
    /// Give the memory needed for this context; 0 is the model's own [default: that, up to 8192]
    #[arg(short, long = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// Shorten nothing, and list each layer's tensors
    #[arg(short, long)]
    all: bool,
    /// Show only the keys and tensors whose names match this regular expression
    #[arg(long, value_name = "PATTERN")]
    filter: Option<Regex>,
    /// Print only this key's value, raw; an array as JSON
    #[arg(long, conflicts_with_all = ["stats", "filter"])]
    key: Option<String>,
    /// Read this tensor, and print statistics of its values
    #[arg(long, value_name = "TENSOR", conflicts_with = "filter")]
    stats: Option<String>,
    /// Also say whether this projector fits the model
    #[arg(long, value_name = "FILE", conflicts_with_all = ["stats", "key"])]
    mmproj: Option<PathBuf>,
    #[command(flatten)]
    loading: Loading,
}

fn describe_projector(projector: &ProjectorSummary) -> String {
    let inputs = match (projector.has_vision, projector.has_audio) {
        (true, true) => "pictures and sound",
        (false, true) => "sound",
        _ => "pictures",
    };
    let kind = projector.projector_type.as_deref().unwrap_or("unnamed");
    let mut text = format!("{kind:.40}, for {inputs}");
    if let Some(width) = projector.model_width {
        text += &format!("; the text model must be {width} wide");
    }
    text
}

/// Formats the model's summary, followed by the table of its tensor types.
fn summary_table(summary: &Summary) -> String {
    let mut rows = Vec::new();
    if let Some(name) = &summary.name {
        rows.push(row!["Name", name]);
    }
    match (&summary.architecture, summary.layers) {
        (Some(family), Some(layers)) => rows.push(row!["Family", format!("{family}, {layers} layers")]),
        (Some(family), None) => rows.push(row!["Family", family]),
        (None, _) => {}
    }
    if let Some(layers @ 1..) = summary.mtp_layers {
        rows.push(row![
            "Drafts",
            format!("{layers} of the layers, for multi-token prediction")
        ]);
    }
    match summary.pooling {
        Some(Pooling::Rank) => rows.push(row!["Use", "reranking"]),
        Some(Pooling::Cls) => rows.push(row!["Use", "embedding, by the first token"]),
        Some(Pooling::Last) => rows.push(row!["Use", "embedding, by the last token"]),
        Some(_) => rows.push(row!["Use", "embedding, by the mean of all tokens"]),
        None => {}
    }
    if let Some(projector) = &summary.projector {
        rows.push(row!["Projector", describe_projector(projector)]);
    }
    let mut parameters = quantity(summary.parameters);
    if let Some(active) = summary.active_parameters {
        parameters += &format!(", of which {} are active for a token", quantity(active));
    }
    rows.push(row!["Parameters", parameters]);
    if let Some(tokens) = summary.context_length {
        rows.push(row!["Context", format!("{tokens} tokens")]);
    }
    if let Some(mut tokenizer) = summary.tokenizer.clone() {
        if let Some(pre_tokenizer) = &summary.pre_tokenizer {
            tokenizer += &format!(" ({pre_tokenizer})");
        }
        let tokens = summary.vocabulary_size.unwrap_or(0);
        rows.push(row!["Tokenizer", format!("{tokenizer}, {tokens} tokens")]);
    }
    if summary.projector.is_none() {
        rows.push(row![
            "Chat template",
            if summary.has_chat_template { "yes" } else { "no" }
        ]);
    }
    if let Some(memory) = &summary.memory {
        let (total, cache) = (size(memory.total_bytes), size(memory.kv_cache_bytes));
        let context = memory.context;
        let memory = format!("{total} at a context of {context}, of which {cache} is the key-value cache");
        rows.push(row!["Memory to run", memory]);
    }
    if summary.repacked {
        rows.push(row!["Repacked", REPACKED_NOTICE]);
    }
    if summary.shards > 1 {
        rows.push(row!["Shards", summary.shards]);
    }
    let (bytes, bits) = (size(summary.tensor_bytes), summary.bits_per_weight);
    let mut weights = format!("{bytes} at {bits:.2} bits per weight");
    if let Some(label) = &summary.file_type {
        weights += &format!(", labelled {label}");
    }
    rows.push(row!["Weights", weights]);

    let alignment = "ll";
    let mut text = format!("{}\n{}", table(alignment, rows), type_table(&summary.types));
    for gap in &summary.incomplete {
        text += &format!("\nINCOMPLETE: {}", printable(gap));
    }
    text
}

/// Formats the statistics of one tensor.
fn statistics_table(statistics: &Statistics) -> String {
    let lines = [
        row!["Tensor", statistics.tensor],
        row!["Shape", shape(&statistics.shape)],
        row!["Type", statistics.type_name],
        row!["Weights", statistics.weights],
        row!["Least", statistics.min as f32],
        row!["Greatest", statistics.max as f32],
        row!["Mean", statistics.mean as f32],
        row!["Standard deviation", statistics.standard_deviation as f32],
        row!["Zeros", statistics.zeros],
        row!["NaN or infinite", statistics.non_finite],
    ];
    let alignment = "ll";
    table(alignment, lines)
}

/// Formats sorted layer numbers as ranges, such as "0-3,5".
fn layer_ranges(layers: &[usize]) -> String {
    let mut ranges = Vec::new();
    for run in layers.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
        ranges.push(match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    }
    ranges.join(",")
}

/// Holds the tensors that share a line of the table.
struct TensorGroup<'a> {
    first_name: &'a str,
    first: &'a TensorEntry,
    layers: Vec<usize>,
}

/// Formats the table of tensors. With `fold`, the tensors that differ only in their layer share a line.
fn tensor_table(report: &InspectReport, fold: bool) -> String {
    let mut groups = IndexMap::new();
    for (name, tensor) in &report.tensors {
        let (layer, stem) = match layer_of(name) {
            Some((layer, stem)) if fold => (Some(layer), stem),
            _ => (None, name.as_str()),
        };
        let key = (stem, layer.is_some(), &tensor.shape, tensor.tensor_type);
        let group = groups.entry(key).or_insert(TensorGroup {
            first_name: name,
            first: tensor,
            layers: Vec::new(),
        });
        group.layers.extend(layer);
    }
    let mut rows = vec![row!["Tensor", "Shape", "Type", "Size", ""]];
    for ((stem, ..), mut group) in groups {
        let tensor = group.first;
        let mut row = row![
            group.first_name,
            shape(&tensor.shape),
            tensor.tensor_type,
            size(tensor.bytes)
        ];
        if group.layers.len() > 1 {
            group.layers.sort_unstable();
            row[0] = format!("blk.*.{stem}");
            row.push(format!("layers {}", layer_ranges(&group.layers)));
        }
        rows.push(row);
    }
    let alignment = "lrlrl";
    table(alignment, rows)
}

/// Formats each key with its type and value. A value is cut short unless it is to be `whole`.
fn key_table(report: &InspectReport, whole: bool) -> String {
    // Values can be megabytes long, so they stay out of the table, which would pad every line to match. A bar holds
    // their place in it.
    let mut labels = vec![row!["Key", "Type", "|"]];
    let mut values = vec![String::from("Value")];
    for (key, value) in report.keys() {
        let kind = match value {
            Value::Array(_) => value.to_string(),
            _ => value.type_name().into(),
        };
        labels.push(row![format!("{key:.200}"), kind, "|"]);
        let mut shown = describe(value, whole);
        if let Some(token) = report.summary.special_tokens.get(key) {
            shown += &format!("  {token:.200}");
        }
        values.push(printable(&shown));
    }
    let mut lines = Vec::new();
    let alignment = "ll";
    for (label, value) in table(alignment, labels).lines().zip(values) {
        lines.push(format!("{}{value}", label.strip_suffix('|').unwrap_or(label)));
    }
    lines.join("\n")
}

impl Args {
    /// Formats the sections of the report that the flags ask for.
    fn format_report(&self, report: &InspectReport) -> String {
        let mut sections = Vec::new();
        if self.filter.is_none() {
            sections.push(summary_table(&report.summary));
        }
        if let Some(fit) = &report.mmproj {
            sections.push(printable(&format!("Fit: {}", fit.sentence())));
        }
        if report.keys().next().is_some() {
            sections.push(key_table(report, self.all));
        }
        if !report.tensors.is_empty() {
            sections.push(tensor_table(report, !self.all && self.filter.is_none()));
        }
        sections.join("\n\n")
    }

    /// Prints the value of one metadata key.
    fn show_value(&self, value: &Value) -> Result<()> {
        match value {
            _ if self.json || matches!(value, Value::Array(_)) => terminal::show_json_line(value),
            Value::String(bytes) if !std::io::stdout().is_terminal() => terminal::write_stdout(bytes).map(drop),
            _ => {
                let lines: Vec<String> = value.to_string().lines().map(printable).collect();
                terminal::show(lines.join("\n"))
            }
        }
    }

    /// Prints the statistics of the tensor `name`.
    fn show_statistics(&self, name: &str) -> Result<()> {
        let statistics = inspect::statistics(&self.loading.open(&self.source)?, name, &TerminalProgress::default())?;
        if self.json {
            terminal::show_json(&statistics)
        } else {
            terminal::show(statistics_table(&statistics))
        }
    }

    pub fn run(self) -> Result<Outcome> {
        if let Some(name) = &self.stats {
            self.show_statistics(name)?;
            return Ok(Outcome::Done);
        }
        let mut options = InspectOptions::default();
        options.source = self.loading.options();
        options.context = self.context;
        options.filter = self.filter.as_ref().map(Regex::to_string);
        options.mmproj = self.mmproj.clone();
        options.no_tensors = self.no_tensors;
        options.array_values = self.json_array;
        let report = inspect::inspect(&self.source, &options, &TerminalProgress::default())?;
        if let Some(key) = &self.key {
            self.show_value(report.value(key)?)?;
        } else if self.json || self.json_array {
            terminal::show_json(&report)?;
        } else {
            terminal::show(self.format_report(&report))?;
        }
        Ok(Outcome::Done)
    }
}
