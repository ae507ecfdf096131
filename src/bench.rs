//! Measures the speed of prefill and decode as llama-bench does: on random tokens, with no sampling.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::arch::CacheType;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::json;
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::engine::{BATCH, Model, SpeedTest};
use crate::evaluate::Estimate;
use crate::ops::Pool;
use crate::source::Source;
use crate::sys::cpu;

/// The options of [`bench()`]. Each size is tested at each depth, with each number of threads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The lengths of the prompts to test; 0 is skipped. By default, 512.
    pub prompt_tokens: Vec<usize>,
    /// The numbers of tokens to generate; 0 is skipped. By default, 128.
    pub generated_tokens: Vec<usize>,
    /// The numbers of tokens that are in the context before a test. By default, 0.
    pub depths: Vec<usize>,
    /// The numbers of threads. By default, one thread for each physical core.
    pub threads: Vec<usize>,
    /// How often each test is timed, after one run to warm up. By default, 5.
    pub repetitions: usize,
    /// How the cache holds keys, and how it holds values.
    pub cache_types: [CacheType; 2],
}

impl Default for Options {
    fn default() -> Self {
        Self {
            prompt_tokens: vec![512],
            generated_tokens: vec![128],
            depths: vec![0],
            threads: vec![cpu::default_threads()],
            repetitions: 5,
            cache_types: Default::default(),
        }
    }
}

/// The result of one test, with the members of `llama-bench -o json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Record {
    /// `ggmill` and its version.
    pub build_commit: &'static str,
    /// The CPU's name, or nothing where the system does not give it.
    pub cpu_info: String,
    /// Always `CPU`.
    pub backends: &'static str,
    /// The instruction set that was used.
    pub kernels: &'static str,
    /// The model, as it was named.
    #[serde(serialize_with = "json::path")]
    pub model_filename: PathBuf,
    /// Its architecture and file type, such as `llama Q4_0`.
    pub model_type: String,
    /// The bytes of its tensors.
    pub model_size: u64,
    /// The number of its weights.
    pub model_n_params: u64,
    /// The most tokens in one forward pass.
    pub n_batch: usize,
    /// The same as `n_batch`.
    pub n_ubatch: usize,
    /// The threads that were asked for.
    pub n_threads: usize,
    /// The type of the cached keys.
    pub type_k: String,
    /// The type of the cached values.
    pub type_v: String,
    /// The tokens of the prompt, or 0 in a test of generation.
    pub n_prompt: usize,
    /// The tokens that were generated, or 0 in a test of a prompt.
    pub n_gen: usize,
    /// The tokens that were in the context before.
    pub n_depth: usize,
    /// When the test ended, in RFC 3339's form.
    pub test_time: String,
    /// The mean of `samples_ns`.
    pub avg_ns: u64,
    /// The standard deviation of `samples_ns`.
    pub stddev_ns: u64,
    /// The mean of `samples_ts`.
    pub avg_ts: f64,
    /// The standard deviation of `samples_ts`.
    pub stddev_ts: f64,
    /// The nanoseconds that each repetition took.
    pub samples_ns: Vec<u64>,
    /// The tokens per second of each repetition.
    pub samples_ts: Vec<f64>,
}

/// One row of the results: what is timed, and on how many threads.
#[derive(Clone, Copy)]
struct Test {
    threads: usize,
    work: SpeedTest,
}

impl Options {
    /// The tests, in llama-bench's order.
    fn tests(&self) -> Vec<Test> {
        let mut sizes: Vec<(usize, usize)> = self.prompt_tokens.iter().map(|&prompt| (prompt, 0)).collect();
        sizes.extend(self.generated_tokens.iter().map(|&generated| (0, generated)));
        sizes.retain(|&size| size != (0, 0));
        let mut tests = Vec::new();
        for &threads in &self.threads {
            for &depth in &self.depths {
                for &(prompt, generated) in &sizes {
                    let work = SpeedTest {
                        prompt,
                        generated,
                        depth,
                    };
                    tests.push(Test { threads, work });
                }
            }
        }
        tests
    }
}

impl Test {
    fn record(self, source: &Source, model: &Model, times: &[Duration]) -> Record {
        let tokens = (self.work.prompt + self.work.generated) as f64;
        let samples_ns: Vec<u64> = times.iter().map(|time| time.as_nanos() as u64).collect();
        let samples_ts: Vec<f64> = times.iter().map(|time| tokens / time.as_secs_f64()).collect();
        let nanoseconds = Estimate::mean_of(samples_ns.iter().map(|&time| time as f64));
        let rate = Estimate::mean_of(samples_ts.iter().copied());
        let error_to_deviation = (times.len() as f64).sqrt();
        let hyperparameters = &model.hyperparameters;
        let [type_k, type_v] = hyperparameters.cache_types.map(|ty| format!("{ty:?}").to_lowercase());
        let file_type = source.file_type().unwrap_or_default();
        Record {
            build_commit: concat!("ggmill ", env!("CARGO_PKG_VERSION")),
            cpu_info: cpu::name(),
            backends: "CPU",
            kernels: crate::cpu::instruction_set(),
            model_filename: source.path.clone(),
            model_type: format!("{} {file_type}", hyperparameters.family.name).trim().into(),
            model_size: source.tensor_bytes(),
            model_n_params: source.weight_count(),
            n_batch: BATCH,
            n_ubatch: BATCH,
            n_threads: self.threads,
            type_k,
            type_v,
            n_prompt: self.work.prompt,
            n_gen: self.work.generated,
            n_depth: self.work.depth,
            test_time: format!("{:.0}", jiff::Timestamp::now()),
            avg_ns: nanoseconds.value as u64,
            stddev_ns: (nanoseconds.standard_error * error_to_deviation) as u64,
            avg_ts: rate.value,
            stddev_ts: rate.standard_error * error_to_deviation,
            samples_ns,
            samples_ts,
        }
    }
}

/// Runs each test on `source`. `on_record` gets each result as it comes, and can skip the tests that are left.
pub fn bench(
    source: &Source,
    options: &Options,
    progress: &dyn Progress,
    on_record: &mut dyn FnMut(&Record) -> ControlFlow<()>,
) -> Result<Vec<Record>> {
    let tests = options.tests();
    if tests.is_empty() || options.repetitions == 0 {
        let message = diagnostic!["there is nothing to measure; see ", Setting::BenchTokens];
        return Err(Error::invalid_options(message));
    }
    let source = source.with_weights(progress)?;
    let mut model = Model::load(&source)?;
    model.hyperparameters.cache_types = options.cache_types;
    let mut records = Vec::new();
    for test in tests {
        if progress.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let pool = Pool::new(test.threads);
        let times = test
            .work
            .time(&model, &pool, options.repetitions, Setting::BenchTokens)?;
        let record = test.record(&source, &model, &times);
        let flow = on_record(&record);
        records.push(record);
        if flow.is_break() {
            break;
        }
    }
    Ok(records)
}
