//! `ggmill bench` measures speed, with llama-bench's flags and output.

use std::ops::ControlFlow;
use std::path::PathBuf;

use ggmill::bench::{self, Options, Record};
use ggmill::text::{markdown_text, printable, size};
use serde_json::Value as Json;

use crate::failure::Result;
use crate::format::quantity;
use crate::loading::Loading;
use crate::options::{Cache, Numa};
use crate::terminal::{self, TerminalProgress};
use crate::{Outcome, wrong_usage};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Md,
    Json,
    Jsonl,
    Csv,
}

/// Measure prompt and generation speed, as llama-bench does
#[derive(clap::Args)]
#[command(
    after_help = "Each of -m, -p, -n, -d and -t takes a list with commas.\n\nExample:\n  ggmill bench -m smol.gguf -t 1,2"
)]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE", required = true, value_delimiter = ',')]
    model: Vec<PathBuf>,
    /// Tokens in the prompt test; 0 skips it
    #[arg(short = 'p', long, value_name = "N", default_value = "512", value_delimiter = ',')]
    n_prompt: Vec<usize>,
    /// Tokens in the generation test; 0 skips it
    #[arg(short, long, value_name = "N", default_value = "128", value_delimiter = ',')]
    n_gen: Vec<usize>,
    /// Tokens in the context before each test
    #[arg(short = 'd', long, value_name = "N", default_value = "0", value_delimiter = ',')]
    n_depth: Vec<usize>,
    /// Threads to use [default: one for each physical core]
    #[arg(short, long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    threads: Vec<u16>,
    /// Timed runs of each test
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: u16,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    /// The same as -o json
    #[arg(long, conflicts_with = "output")]
    json: bool,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    numa: Numa,
    #[command(flatten)]
    loading: Loading,
}

/// Formats seven cells as a line of llama-bench's Markdown table.
fn markdown_line([model, size, params, backend, threads, test, speed]: [&str; 7]) -> String {
    format!("| {model:20} | {size:>10} | {params:>8} | {backend:7} | {threads:>7} | {test:>14} | {speed:>16} |\n")
}

/// Formats a row of llama-bench's table, with `model` in its first column. The first row has the header above it.
fn format_markdown(record: &Record, model: &str, is_first: bool) -> String {
    let mut text = String::new();
    if is_first {
        text += &markdown_line(["model", "size", "params", "backend", "threads", "test", "t/s"]);
        text += &markdown_line(["---", "--:", "--:", "---", "--:", "--:", "--:"]);
    }
    let mut test = if record.n_prompt > 0 {
        format!("pp{}", record.n_prompt)
    } else {
        format!("tg{}", record.n_gen)
    };
    if record.n_depth > 0 {
        test += &format!(" @ d{}", record.n_depth);
    }
    text + &markdown_line([
        &markdown_text(model),
        &size(record.model_size),
        &quantity(record.model_n_params),
        record.backends,
        &record.n_threads.to_string(),
        &test,
        &format!("{:.2} ± {:.2}", record.avg_ts, record.stddev_ts),
    ])
}

/// Formats a line with every member of the record but its lists. The first line has the header above it.
fn format_csv(record: &Record, is_first: bool) -> String {
    let record = serde_json::json!(record);
    let mut names = Vec::new();
    let mut values = Vec::new();
    for (name, value) in record.as_object().into_iter().flatten() {
        values.push(match value {
            Json::Array(_) => continue,
            // A spreadsheet would run a text that starts like a formula.
            Json::String(text) if text.starts_with(['=', '+', '-', '@']) => format!("'{}", printable(text)),
            Json::String(text) => printable(text),
            number => number.to_string(),
        });
        names.push(name.as_str());
    }
    let mut text = Vec::new();
    if is_first {
        // As in llama-bench, the names go without quotes.
        text = (names.join(",") + "\n").into_bytes();
    }
    let mut writer = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::Always)
        .from_writer(text);
    writer.write_record(values).expect("writing to memory cannot fail");
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

impl Args {
    /// Returns the library's options for these flags.
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.prompt_tokens = self.n_prompt.clone();
        options.generated_tokens = self.n_gen.clone();
        options.depths = self.n_depth.clone();
        if !self.threads.is_empty() {
            options.threads = self.threads.iter().map(|&count| count.into()).collect();
        }
        options.repetitions = self.repetitions.into();
        options.cache_types = self.cache.types();
        options
    }

    /// Returns what is printed as soon as a test ends. JSON is one list, so it waits for the last test.
    fn line(&self, record: &Record, is_first: bool) -> String {
        match self.output {
            Format::Md if self.model.len() > 1 => {
                format_markdown(record, &record.model_filename.to_string_lossy(), is_first)
            }
            Format::Md => format_markdown(record, &record.model_type, is_first),
            Format::Csv => format_csv(record, is_first),
            Format::Jsonl => format!("{}\n", serde_json::json!(record)),
            Format::Json => String::new(),
        }
    }

    pub fn run(mut self) -> Result<Outcome> {
        if self.n_prompt.iter().chain(&self.n_gen).all(|&tokens| tokens == 0) {
            wrong_usage("bench", "-p and -n are both 0, which leaves nothing to measure");
        }
        if self.json {
            self.output = Format::Json;
        }
        let options = self.options();
        let nodes = self.numa.nodes(options.threads.iter().copied().max().unwrap_or(1))?;
        let mut records = Vec::new();
        let mut is_first = true;
        for path in &self.model {
            let source = self.loading.open(path)?;
            let mut is_read = Ok(true);
            let mut print = |record: &Record| {
                is_read = terminal::write_stdout(self.line(record, is_first));
                is_first = false;
                match is_read {
                    Ok(true) => ControlFlow::Continue(()),
                    _ => ControlFlow::Break(()),
                }
            };
            records
                .extend(nodes.install(|| bench::bench(&source, &options, &TerminalProgress::default(), &mut print))?);
            if !is_read? {
                return Ok(Outcome::Done);
            }
        }
        if self.output == Format::Json {
            terminal::show_json(&records)?;
        }
        Ok(Outcome::Done)
    }
}
