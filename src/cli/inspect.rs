//! `ggmill inspect`

use std::path::PathBuf;

use indexmap::IndexMap;
use regex::Regex;

use super::Outcome;
use super::format::{describe, printable, quantity, row, shape, table, type_table};
use super::loading::Loading;
use super::terminal::{self, Bars};
use crate::arch::layer_of;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::gguf::{TensorInfo, Value};
use crate::inspect::{self, Contents, Statistics, Summary};
use crate::source::Needs;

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
    #[command(flatten)]
    loading: Loading,
}

fn summary_table(summary: &Summary) -> String {
    let active = summary.active_parameters.map_or(String::new(), |active| {
        format!(", of which {} are active for a token", quantity(active))
    });
    let layers = summary
        .layers
        .map_or(String::new(), |layers| format!(", {layers} layers"));
    let label = summary
        .file_type
        .as_ref()
        .map_or(String::new(), |label| format!(", labelled {label}"));
    let pre_tokenizer = summary
        .pre_tokenizer
        .as_ref()
        .map_or(String::new(), |pre| format!(" ({pre})"));
    let memory = summary.memory.as_ref().map(|memory| {
        let total = text::size(memory.total_bytes);
        let cache = text::size(memory.kv_cache_bytes);
        format!(
            "{total} at a context of {}, of which {cache} is the key-value cache",
            memory.context
        )
    });
    let lines = [
        ("Name", summary.name.clone()),
        (
            "Family",
            summary.architecture.as_ref().map(|family| format!("{family}{layers}")),
        ),
        ("Parameters", Some(format!("{}{active}", quantity(summary.parameters)))),
        (
            "Context",
            summary.context_length.map(|tokens| format!("{tokens} tokens")),
        ),
        (
            "Tokenizer",
            summary.tokenizer.as_ref().map(|model| {
                format!(
                    "{model}{pre_tokenizer}, {} tokens",
                    summary.vocabulary_size.unwrap_or(0)
                )
            }),
        ),
        (
            "Chat template",
            Some(if summary.has_chat_template { "yes" } else { "no" }.into()),
        ),
        ("Memory to run", memory),
        ("Repacked", summary.repacked.then(|| super::written::WHO_OPENS.into())),
        ("Shards", (summary.shards > 1).then(|| summary.shards.to_string())),
        (
            "Weights",
            Some(format!(
                "{} at {:.2} bits per weight{label}",
                text::size(summary.tensor_bytes),
                summary.bits_per_weight
            )),
        ),
    ];
    let facts = table(
        "ll",
        lines.into_iter().filter_map(|(label, fact)| Some(row![label, fact?])),
    );
    let gaps = summary
        .incomplete
        .iter()
        .map(|gap| format!("\nINCOMPLETE: {}", printable(gap)));
    format!("{facts}\n{}{}", type_table(&summary.types), String::from_iter(gaps))
}

fn statistics_table(statistics: &Statistics) -> String {
    let lines = [
        row!["Tensor", statistics.tensor],
        row!["Shape", shape(&statistics.shape)],
        row!["Type", statistics.type_name],
        row!["Weights", statistics.weights],
        row!["Least", statistics.min],
        row!["Greatest", statistics.max],
        row!["Mean", statistics.mean as f32],
        row!["Standard deviation", statistics.standard_deviation as f32],
        row!["Zeros", statistics.zeros],
        row!["NaN or infinite", statistics.non_finite],
    ];
    table("ll", lines)
}

/// Such as "0-3,5".
fn runs(layers: &[usize]) -> String {
    let run = |run: &[usize]| {
        if let [first, .., last] = run {
            format!("{first}-{last}")
        } else {
            run[0].to_string()
        }
    };
    Vec::from_iter(layers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(run)).join(",")
}

/// With `fold`, the tensors that differ only in their layer share a line.
fn tensor_table<'a>(tensors: impl Iterator<Item = &'a TensorInfo>, fold: bool) -> String {
    let mut lines = IndexMap::<_, (&TensorInfo, Vec<usize>)>::new();
    for tensor in tensors {
        let (layer, name) = layer_of(&tensor.name)
            .filter(|_| fold)
            .map_or((None, &*tensor.name), |(layer, rest)| (Some(layer), rest));
        lines
            .entry((layer.is_some(), name, &tensor.shape, tensor.ty))
            .or_insert((tensor, Vec::new()))
            .1
            .extend(layer);
    }
    let lines = lines.into_iter().map(|((_, name, ..), (first, mut layers))| {
        layers.sort_unstable();
        let shape = shape(&first.shape);
        let size = text::size(first.byte_len);
        match layers.len() {
            0 | 1 => row![first.name, shape, first.ty, size],
            _ => row![
                format!("blk.*.{name}"),
                shape,
                first.ty,
                size,
                format!("layers {}", runs(&layers))
            ],
        }
    });
    table(
        "lrlrl",
        [row!["Tensor", "Shape", "Type", "Size", ""]].into_iter().chain(lines),
    )
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.is_match(name))
    }

    fn text(&self, contents: &Contents, summary: &Summary) -> String {
        let keys = Vec::from_iter(contents.first().metadata.iter().filter(|(key, _)| self.wants(key)));
        let kind = |value: &Value| {
            if matches!(value, Value::Array(_)) {
                value.to_string()
            } else {
                value.value_type().name().into()
            }
        };
        // Values can be megabytes long, so they stay out of the table, which would pad every line to match.
        let labels = table(
            "ll",
            [row!["Key", "Type", "|"]].into_iter().chain(
                keys.iter()
                    .map(|(key, value)| row![format!("{key:.200}"), kind(value), "|"]),
            ),
        );
        let values = ["Value".into()].into_iter().chain(keys.iter().map(|(key, value)| {
            let token = summary.special_tokens.get(*key).map(|text| format!("  {text:.200}"));
            printable(&(describe(value, self.all) + &token.unwrap_or_default()))
        }));
        let metadata = labels
            .lines()
            .zip(values)
            .map(|(label, value)| format!("{}{value}", label.strip_suffix('|').unwrap_or(label)));

        let tensors = contents
            .tensors()
            .filter(|tensor| !self.no_tensors && self.wants(&tensor.name));
        let sections = [
            self.filter.is_none().then(|| summary_table(summary)),
            (!keys.is_empty()).then(|| Vec::from_iter(metadata).join("\n")),
            tensors
                .clone()
                .next()
                .map(|_| tensor_table(tensors, !self.all && self.filter.is_none())),
        ];
        Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
    }

    fn show_key(&self, contents: &Contents, key: &str) -> Result<()> {
        use std::io::IsTerminal;
        match contents
            .first()
            .metadata
            .get(key)
            .ok_or_else(|| Error::file(&self.source, format!("it has no key {key}")))?
        {
            value if self.json || matches!(value, Value::Array(_)) => terminal::show_json_line(value),
            Value::String(bytes) if !std::io::stdout().is_terminal() => terminal::emit(bytes).map(drop),
            value => terminal::show(Vec::from_iter(value.to_string().lines().map(printable)).join("\n")),
        }
    }

    fn show_statistics(&self, name: &str) -> Result<()> {
        let source = self.loading.open(&self.source)?;
        let tensor = source
            .tensor(name)
            .ok_or_else(|| Error::file(&self.source, format!("it has no tensor {name}")))?;
        let statistics = Statistics::of(tensor)?;
        if self.json {
            terminal::show_json(&serde_json::json!(statistics))
        } else {
            terminal::show(statistics_table(&statistics))
        }
    }

    pub fn run(self) -> Result<Outcome> {
        if let Some(name) = &self.stats {
            return self.show_statistics(name).map(|()| Outcome::Done);
        }
        let contents = Contents::open(&self.source, &self.loading.options(Needs::Headers), &Bars::default())?;
        let summary = Summary::new(&contents, self.context);
        match &self.key {
            Some(key) => self.show_key(&contents, key),
            None if self.json || self.json_array => terminal::show_json(&inspect::to_json(
                &contents,
                &summary,
                self.json_array,
                !self.no_tensors,
                |name| self.wants(name),
            )),
            None => terminal::show(self.text(&contents, &summary)),
        }?;
        Ok(Outcome::Done)
    }
}
