//! `ggmill bench`, with llama-bench's flags and output.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value as Json, json};

use super::Outcome;
use super::format::{markdown_text, printable, quantity};
use super::loading::Loading;
use super::options::{Cache, Numa};
use super::terminal;
use crate::common::error::Result;
use crate::common::setting::Setting;
use crate::common::text;
use crate::engine::BenchTest;
use crate::engine::{BATCH, Model};
use crate::evaluate::Estimate;
use crate::ops::Pool;

use crate::source::Source;
use crate::sys::cpu;
use ggmill_kernels::Isa;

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

fn mean_and_deviation(samples: &[f64]) -> (f64, f64) {
    let mean = Estimate::mean_of(samples.iter().copied());
    (mean.value, mean.standard_error * (samples.len() as f64).sqrt())
}

fn record(source: &Source, model: &Model, threads: usize, test: BenchTest, times: &[Duration]) -> Json {
    let nanoseconds = Vec::from_iter(times.iter().map(|time| time.as_nanos() as u64));
    let rates = Vec::from_iter(
        times
            .iter()
            .map(|time| (test.prompt + test.generated) as f64 / time.as_secs_f64()),
    );
    let (avg_ns, stddev_ns) = mean_and_deviation(&Vec::from_iter(nanoseconds.iter().map(|&time| time as f64)));
    let (avg_ts, stddev_ts) = mean_and_deviation(&rates);
    let label = source.file_type().unwrap_or_default();
    let [type_k, type_v] = model
        .hyperparameters
        .cache_types
        .map(|ty| format!("{ty:?}").to_lowercase());

    json!({
        "build_commit": concat!("ggmill ", env!("CARGO_PKG_VERSION")),
        "cpu_info": cpu::name(), "backends": "CPU", "kernels": Isa::best().name(),
        "model_filename": source.path.to_string_lossy(), "model_type": format!("{} {label}", model.hyperparameters.family.name).trim(),
        "model_size": source.tensor_bytes(), "model_n_params": source.weight_count(),
        "n_batch": BATCH, "n_ubatch": BATCH, "n_threads": threads, "type_k": type_k, "type_v": type_v,
        "n_prompt": test.prompt, "n_gen": test.generated, "n_depth": test.depth,
        "test_time": format!("{:.0}", jiff::Timestamp::now()),
        "avg_ns": avg_ns as u64, "stddev_ns": stddev_ns as u64, "avg_ts": avg_ts, "stddev_ts": stddev_ts,
        "samples_ns": nanoseconds, "samples_ts": rates,
    })
}

fn markdown_line([model, size, params, backend, threads, test, speed]: [&str; 7]) -> String {
    format!("| {model:20} | {size:>10} | {params:>8} | {backend:7} | {threads:>7} | {test:>14} | {speed:>16} |\n")
}

/// `name` is the member that tells the models apart.
fn markdown(record: &Json, name: &str, first: bool) -> String {
    let number = |name: &str| record[name].as_f64().unwrap_or(0.0);
    let test = if number("n_prompt") > 0.0 {
        format!("pp{}", record["n_prompt"])
    } else {
        format!("tg{}", record["n_gen"])
    };
    let depth = if number("n_depth") > 0.0 {
        format!(" @ d{}", record["n_depth"])
    } else {
        String::new()
    };
    let line = markdown_line([
        &markdown_text(record[name].as_str().unwrap_or_default()),
        &text::size(number("model_size") as u64),
        &quantity(number("model_n_params") as u64),
        "CPU",
        &record["n_threads"].to_string(),
        &(test + &depth),
        &format!("{:.2} ± {:.2}", number("avg_ts"), number("stddev_ts")),
    ]);
    let rule = markdown_line(["---", "--:", "--:", "---", "--:", "--:", "--:"]);
    if first {
        markdown_line(["model", "size", "params", "backend", "threads", "test", "t/s"]) + &rule + &line
    } else {
        line
    }
}

fn csv(record: &Json, first: bool) -> String {
    let fields = Vec::from_iter(
        record
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_array()),
    );
    // A spreadsheet would run a text that starts so.
    let values = fields.iter().map(|(_, value)| match value.as_str().map(printable) {
        Some(text) if text.starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        text => text.unwrap_or_else(|| value.to_string()),
    });
    let mut line = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::Always)
        .from_writer(Vec::new());
    line.write_record(values).expect("writing to memory cannot fail");
    // As in llama-bench, the names go without quotes.
    let header = first.then(|| Vec::from_iter(fields.iter().map(|(name, _)| name.as_str())).join(",") + "\n");
    header.unwrap_or_default() + &String::from_utf8_lossy(&line.into_inner().unwrap_or_default())
}

impl Args {
    fn tests(&self) -> impl Iterator<Item = (usize, BenchTest)> {
        let threads = if self.threads.is_empty() {
            vec![cpu::default_threads()]
        } else {
            self.threads.iter().map(|&count| count.into()).collect()
        };
        let sizes = self
            .n_prompt
            .iter()
            .map(|&prompt| (prompt, 0))
            .chain(self.n_gen.iter().map(|&generated| (0, generated)));
        let sizes = sizes.filter(|&sizes| sizes != (0, 0));
        let tests = self.n_depth.iter().flat_map(move |&depth| {
            sizes.clone().map(move |(prompt, generated)| BenchTest {
                prompt,
                generated,
                depth,
            })
        });
        threads
            .into_iter()
            .flat_map(move |threads| tests.clone().map(move |test| (threads, test)))
    }

    pub fn run(mut self) -> Result<Outcome> {
        if self.tests().next().is_none() {
            super::wrong_usage("bench", "-p and -n are both 0, which leaves nothing to measure");
        }
        if self.json {
            self.output = Format::Json;
        }
        Setting::spell_as(|setting| match setting {
            Setting::Context => "-p, -n or -d",
            other => super::spelling::flag(other),
        });
        self.numa
            .apply(self.tests().map(|(threads, _)| threads).max().unwrap_or(1))?;
        let name = if self.model.len() > 1 {
            "model_filename"
        } else {
            "model_type"
        };
        let mut records = Vec::new();
        for path in &self.model {
            let source = self.loading.open(path)?;
            let mut model = Model::load(&source)?;
            model.hyperparameters.cache_types = self.cache.types();
            for (threads, test) in self.tests() {
                let times = test.run(&model, &Pool::new(threads), self.repetitions.into())?;
                let record = record(&source, &model, threads, test, &times);
                let line = match self.output {
                    Format::Md => markdown(&record, name, records.is_empty()),
                    Format::Csv => csv(&record, records.is_empty()),
                    Format::Jsonl => format!("{record}\n"),
                    Format::Json => String::new(),
                };
                if !terminal::emit(line)? {
                    return Ok(Outcome::Done);
                }
                records.push(record);
            }
        }
        if self.output == Format::Json {
            terminal::show_json(&records)?;
        }
        Ok(Outcome::Done)
    }
}
