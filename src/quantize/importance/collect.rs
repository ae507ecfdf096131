//! Collects an importance matrix, by running the model over a text and summing the squared input activations of each
//! column of each weight matrix, as llama-imatrix does.
//!
//! The model is run one layer at a time, so memory use does not grow with its depth. The `imatrix` job calls
//! [`collect_as_gguf`], and the search for a target size calls [`collect_in_memory`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::entry::Entry;
use super::job::ImatrixOptions;
use super::{COUNTS_SUFFIX, Imatrix, SUMS_SUFFIX};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::setting::Setting;
use crate::dataset::{self, Encoder, Input, Limits};
use crate::engine::{Layer, Observer, Session, Site, StreamedModel};
use crate::gguf::{Metadata, Value, ValueType};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::source::{Source, Tensor};
use crate::sys::memory;
use crate::tokenizer::Token;
use crate::write::Plan;

/// About this many tokens go through the layers in one batch. This bounds the memory for a text of any length.
const BATCH_TOKENS: usize = 8192;
/// The number of chunks that the model generates if the user gives neither a text nor a number of chunks.
const DEFAULT_SAMPLED_CHUNKS: usize = 32;
/// The most tokens that the model is asked to generate. Even a small model would take days for this many.
const MAX_SAMPLED_TOKENS: usize = 1 << 24;

/// The running totals of one weight tensor. A dense tensor counts as one expert.
struct Accumulator {
    /// The sums of squared input activations, with the shape `[experts, columns]`.
    sums: Vec<f64>,
    /// The number of tokens that have reached each expert.
    token_counts: Vec<f32>,
}

/// The final totals of one weight tensor. They are those of its [`Accumulator`], with the sums rounded to F32.
struct TensorStatistics {
    name: String,
    sums: Vec<f32>,
    token_counts: Vec<f32>,
}

/// A hook in the forward pass that accumulates the squared input of every weight matrix.
struct ActivationCollector<'a> {
    source: &'a Source,
    /// The totals of each tensor that has been seen so far, by its name.
    accumulators: BTreeMap<String, Accumulator>,
}

impl Observer for ActivationCollector<'_> {
    fn observe(&mut self, site: &Site, input: &mut Rows) {
        for matrix in site.matrices {
            let tensor = self
                .source
                .tensor(&matrix.name)
                .expect("the matrix came from this source");
            // Q, K and V may be row ranges of one fused matrix, whose input must be counted only once.
            if !matrix.first_row.is_multiple_of(tensor.matrix_rows()) {
                continue;
            }
            let expert_count = tensor.row_count() / tensor.matrix_rows();
            let expert = matrix.first_row / tensor.matrix_rows();
            let accumulator = self
                .accumulators
                .entry(tensor.name.clone())
                .or_insert_with(|| Accumulator {
                    sums: vec![0.0; expert_count * input.width()],
                    token_counts: vec![0.0; expert_count],
                });
            for activations in input.rows() {
                let sums = &mut accumulator.sums[expert * activations.len()..];
                for (sum, x) in sums.iter_mut().zip(activations) {
                    *sum += f64::from(x * x);
                }
            }
            accumulator.token_counts[expert] += input.count() as f32;
        }
    }
}

/// Runs the model over `chunks`, and returns the totals of each weight tensor in the order of their names. The output
/// matrix is among them only if `include_output` is true. `load_layer` gives the layer of an index.
fn sum_squared_activations(
    pool: &Pool,
    model: &StreamedModel,
    load_layer: &dyn Fn(usize) -> Layer,
    chunks: &[Vec<Token>],
    include_output: bool,
    progress: &dyn Progress,
) -> Result<Vec<TensorStatistics>> {
    let mut collector = ActivationCollector {
        source: model.source,
        accumulators: BTreeMap::new(),
    };
    let layer_count = model.layer_count();
    let max_chunk_len = chunks.iter().map(Vec::len).fold(1, usize::max);
    let batches = chunks.chunks(BATCH_TOKENS.div_ceil(max_chunk_len));
    progress.begin("Collecting", (batches.len() * layer_count) as u64, Unit::Steps);
    for batch in batches {
        let mut sessions = model.sessions(batch)?;
        let mut pass = model.begin(pool, &mut sessions, batch);
        for layer in 0..layer_count {
            pass.layer(&load_layer(layer), &mut collector);
            model.release(&mut pass, layer);
            progress.step(1)?;
        }
        if include_output {
            pass.end(&mut collector);
        }
    }
    progress.end();

    let mut statistics = Vec::new();
    for (name, accumulator) in collector.accumulators {
        let sums: Vec<f32> = accumulator.sums.iter().map(|&sum| sum as f32).collect();
        if !sums.iter().all(|sum| sum.is_finite()) {
            return Err(Error::not_finite(&model.source.path));
        }
        statistics.push(TensorStatistics {
            name,
            sums,
            token_counts: accumulator.token_counts,
        });
    }
    Ok(statistics)
}

/// Collects an importance matrix on `chunks` for immediate use, without writing it. It covers the output matrix too.
pub(crate) fn collect_in_memory(
    pool: &Pool,
    model: &StreamedModel,
    chunks: &[Vec<Token>],
    progress: &dyn Progress,
) -> Result<Imatrix> {
    let model_path = &model.source.path;
    let mut entries = BTreeMap::new();
    // These sums need not be llama-imatrix's, so the layers take their faster form.
    for mut tensor in sum_squared_activations(pool, model, &|index| model.packed_layer(index), chunks, true, progress)?
    {
        // An embedding has sums only if it is tied to the output. They describe only its use as the output matrix,
        // while looking up a token needs every column to be accurate, so no column is allowed to fall below the median.
        if tensor.name == "token_embd.weight" {
            let median = median(&tensor.sums);
            for sum in &mut tensor.sums {
                *sum += median;
            }
        }
        let sum_bytes = bytemuck::cast_slice(&tensor.sums).to_vec();
        let entry = Entry::new(&tensor.name, sum_bytes.into(), tensor.token_counts.into()).in_file(model_path)?;
        entries.insert(tensor.name, entry);
    }
    Ok(Imatrix::from_entries(model_path, entries))
}

/// Returns the median of `values`. Of an even number of values, it is the upper of the two in the middle.
fn median(values: &[f32]) -> f32 {
    let mut reordered = values.to_vec();
    let (_, median, _) = reordered.select_nth_unstable_by(values.len() / 2, f32::total_cmp);
    *median
}

/// The text that an importance matrix is collected on.
pub(super) enum Dataset {
    /// The user's text, which has been tokenized and cut into chunks. A conversation is a chunk of its own.
    Text { name: String, chunks: Vec<Vec<Token>> },
    /// Text that the model has yet to generate, in samples of [`SAMPLE_LEN`] tokens.
    Sampled { sample_count: usize },
}

impl Dataset {
    /// Tokenizes the user's `input`, or, if there is none, works out how much text to generate. It runs every check that
    /// does not need the weights, so that it can be called before they are downloaded.
    pub fn new(source: &Source, input: Option<Input>, options: &ImatrixOptions) -> Result<Self> {
        let hyperparameters = source.hyperparameters()?;
        // All tokens of a chunk go through a layer in one pass, so the buffers for that must fit in memory.
        let check_memory = |chunk_len: usize| {
            let purpose = format!("a chunk of {chunk_len} tokens (set a smaller one with ");
            let pass_bytes = Session::bytes_of_pass(&hyperparameters, chunk_len);
            memory::check_free(diagnostic![purpose, Setting::Context, ")"], pass_bytes)
        };
        check_memory(options.context)?;

        if let Some(input) = input {
            let limits = Limits {
                chunk_len: options.context,
                record_len: hyperparameters.context_for(options.run_context),
                max_examples: options.chunks,
                prompts: 0,
            };
            let data = dataset::Dataset::read(&input, &Encoder::new(source, options.parse_special)?, limits)?;
            let chunks: Vec<Vec<Token>> = data.sequences().map(|sequence| sequence.tokens.clone()).collect();
            check_memory(
                chunks
                    .iter()
                    .map(Vec::len)
                    .max()
                    .ok_or_else(|| input.error("it has no text"))?,
            )?;
            return Ok(Self::Text {
                name: data.name,
                chunks,
            });
        }
        let chunk_count = options.chunks.unwrap_or(DEFAULT_SAMPLED_CHUNKS);
        let sample_count = chunk_count.saturating_mul(options.context.div_ceil(SAMPLE_LEN));
        if !(1..=MAX_SAMPLED_TOKENS / SAMPLE_LEN).contains(&sample_count) {
            let problem = format!(
                "with no text, the model writes from 1 to {MAX_SAMPLED_TOKENS} tokens, and {chunk_count} chunks of {} are \
                 beyond that; ask for fewer with ",
                options.context
            );
            return Err(Error::invalid_options(diagnostic![problem, Setting::Chunks]));
        }
        Ok(Self::Sampled { sample_count })
    }
}

/// Collects an importance matrix on `dataset`, and returns the plan for writing it in llama-imatrix's GGUF format.
pub(super) fn collect_as_gguf(
    source: &Source,
    dataset: Dataset,
    options: &ImatrixOptions,
    progress: &dyn Progress,
) -> Result<Plan> {
    let pool = Pool::like_rayon();
    let streamed = StreamedModel::new(source)?;
    // As in llama-imatrix, an embedding gets no entry, even if it is also the output matrix.
    let include_output = options.process_output && !streamed.model.is_tied();
    let (dataset_name, chunks) = match dataset {
        Dataset::Text { name, chunks } => (name, chunks),
        Dataset::Sampled { sample_count } => {
            let seed = options.seed;
            let resident_bytes = samples::RESIDENT_BYTES / 2;
            let samples = samples::generate(&pool, &streamed, sample_count, seed, resident_bytes, progress)?;
            let name = format!("sampled from the model, seed {seed}");
            (name, samples::join(&samples, options.context))
        }
    };

    let mut metadata = Metadata::default();
    metadata.set("general.type", "imatrix");
    metadata.set(
        "imatrix.datasets",
        Value::array(ValueType::String, [dataset_name.as_str()]),
    );
    metadata.set("imatrix.chunk_count", chunks.len() as u32);
    metadata.set(
        "imatrix.chunk_size",
        chunks.iter().map(Vec::len).fold(0, usize::max) as u32,
    );

    let file = Arc::<Path>::from(&*source.path);
    let mut tensors = Vec::new();
    let load_layer = |index| streamed.layer(index);
    for weight in sum_squared_activations(&pool, &streamed, &load_layer, &chunks, include_output, progress)? {
        let expert_count = weight.token_counts.len();
        let columns = weight.sums.len() / expert_count;
        tensors.push(Tensor::from_values(
            &format!("{}{SUMS_SUFFIX}", weight.name),
            &[columns, expert_count],
            &weight.sums,
            file.clone(),
        ));
        tensors.push(Tensor::from_values(
            &format!("{}{COUNTS_SUFFIX}", weight.name),
            &[1, expert_count],
            &weight.token_counts,
            file.clone(),
        ));
    }
    let imatrix = Source::new(&source.path, metadata, tensors, source.files.clone())?;
    Ok(Plan::copy_of(&imatrix))
}
