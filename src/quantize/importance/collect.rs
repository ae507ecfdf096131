//! Makes an importance matrix, by watching the model read a text.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::entry::Entry;
use super::file::{COUNTS_SUFFIX, Imatrix, SUMS_SUFFIX};
use super::job::ImatrixOptions;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::setting::Setting;
use crate::engine::{Observer, Session, Site, StreamedModel};
use crate::evaluate::texts::Text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::{self, SAMPLE_LEN};
use crate::source::{Source, Tensor};
use crate::sys::memory;
use crate::tokenizer::{Token, Tokenizer};
use crate::write::Plan;

/// Tokens that go through the layers together. This bounds the memory for a text of any length.
const ROUND_TOKENS: usize = 8192;
/// Without a text or a number of chunks, the model writes this many.
const SAMPLED_CHUNKS: usize = 32;
/// The most tokens that the model is asked to write. Even a small model would take days for this many.
const MAX_SAMPLED_TOKENS: usize = 1 << 24;

/// For each tensor: a row of sums for each of its matrices, and each one's count of tokens.
struct Sums<'a> {
    source: &'a Source,
    tensors: BTreeMap<String, (Vec<f64>, Vec<f32>)>,
}

impl Observer for Sums<'_> {
    fn see(&mut self, site: &Site, input: &mut Rows) {
        for matrix in site.matrices {
            let tensor = self
                .source
                .tensor(&matrix.name)
                .expect("the matrix came from this source");
            // Q, K and V may be parts of one matrix, which counts once.
            if !matrix.first_row.is_multiple_of(tensor.matrix_rows()) {
                continue;
            }
            let matrices = tensor.row_count() / tensor.matrix_rows();
            let empty = || (vec![0.0; matrices * input.width()], vec![0.0; matrices]);
            let (sums, counts) = self.tensors.entry(tensor.name.clone()).or_insert_with(empty);
            let index = matrix.first_row / tensor.matrix_rows();
            for row in input.rows() {
                sums[index * row.len()..]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, x)| *sum += f64::from(x * x));
            }
            counts[index] += input.count() as f32;
        }
    }
}

/// A tensor's name, its sums and its counts.
type Totals = (String, Vec<f32>, Vec<f32>);

fn sum_squares(
    pool: &Pool,
    paged: &StreamedModel,
    chunks: &[Vec<Token>],
    with_output: bool,
    progress: &dyn Progress,
) -> Result<Vec<Totals>> {
    let mut sums = Sums {
        source: paged.source,
        tensors: BTreeMap::new(),
    };
    let layers = paged.layer_count();
    let longest = chunks.iter().map(Vec::len).fold(1, usize::max);
    let rounds = chunks.chunks(ROUND_TOKENS.div_ceil(longest));
    progress.begin("Collecting", (rounds.len() * layers) as u64, Unit::Steps);
    for round in rounds {
        let mut sessions = paged.sessions(round)?;
        let mut pass = paged.begin(pool, &mut sessions, round);
        for index in 0..layers {
            pass.layer(&paged.layer(index), &mut sums);
            paged.release(&mut pass, index);
            progress.step(1)?;
        }
        if with_output {
            pass.end(&mut sums);
        }
    }
    progress.end();

    let narrow = |(name, (sums, counts)): (String, (Vec<f64>, Vec<f32>))| {
        let sums = Vec::from_iter(sums.iter().map(|&sum| sum as f32));
        let is_finite = sums.iter().all(|sum| sum.is_finite());
        is_finite
            .then_some((name, sums, counts))
            .ok_or_else(|| Error::not_finite(&paged.source.path))
    };
    sums.tensors.into_iter().map(narrow).collect()
}

/// An importance matrix that is used at once, and never written.
pub(crate) fn collect_in_memory(
    pool: &Pool,
    paged: &StreamedModel,
    chunks: &[Vec<Token>],
    progress: &dyn Progress,
) -> Result<Imatrix> {
    let path = &paged.source.path;
    let mut entries = BTreeMap::new();
    for (name, mut sums, counts) in sum_squares(pool, paged, chunks, true, progress)? {
        // An output matrix that is also the embedding must stay close in every column.
        if name == "token_embd.weight" {
            let mut sorted = sums.clone();
            let median = *sorted.select_nth_unstable_by(sums.len() / 2, f32::total_cmp).1;
            sums.iter_mut().for_each(|sum| *sum += median);
        }
        let entry = Entry::new(&name, bytemuck::cast_slice(&sums).to_vec().into(), counts.into());
        entries.insert(name, entry.in_file(path)?);
    }
    Ok(Imatrix::of_entries(path, entries))
}

/// What an importance matrix is collected on.
pub(super) enum Collection {
    /// The name of a text, and its chunks.
    Text(String, Vec<Vec<Token>>),
    /// This many samples, which the model is to write.
    Samples(usize),
}

impl Collection {
    /// Refuses all that can be refused without the weights.
    pub fn new(source: &Source, text: Option<Text>, options: &ImatrixOptions) -> Result<Self> {
        let hyperparameters = source.hyperparameters()?;
        // A chunk goes through a layer in one pass.
        let chunk = format!("a chunk of {} tokens (set a smaller one with ", options.context);
        let bytes = Session::bytes_of_pass(&hyperparameters, options.context);
        memory::check_free(diagnostic![chunk, Setting::Context, ")"], bytes)?;
        if let Some(mut text) = text {
            let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
            let chunks = text.cut_into_chunks(&tokenizer, options.context, options.chunks)?;
            return Ok(Self::Text(text.name, chunks));
        }
        let chunks = options.chunks.unwrap_or(SAMPLED_CHUNKS);
        let samples = chunks.saturating_mul(options.context.div_ceil(SAMPLE_LEN));
        if !(1..=MAX_SAMPLED_TOKENS / SAMPLE_LEN).contains(&samples) {
            let problem = format!(
                "with no text, the model writes from 1 to {MAX_SAMPLED_TOKENS} tokens, and {chunks} chunks of {} are \
                 beyond that; ask for fewer with ",
                options.context
            );
            return Err(Error::invalid_options(diagnostic![problem, Setting::Chunks]));
        }
        Ok(Self::Samples(samples))
    }
}

/// Runs the model, and returns the plan of its importance matrix as a GGUF.
pub(super) fn run(
    source: &Source,
    collection: Collection,
    options: &ImatrixOptions,
    progress: &dyn Progress,
) -> Result<Plan> {
    let pool = Pool::like_rayon();
    let paged = StreamedModel::new(source)?;
    // As in llama-imatrix, an embedding gets no entry.
    let with_output = options.process_output && !paged.model.is_tied();
    let (dataset, chunks) = match collection {
        Collection::Text(name, chunks) => (name, chunks),
        Collection::Samples(count) => {
            let seed = options.seed;
            let samples = samples::write(&pool, &paged, count, seed, samples::RESIDENT_BYTES / 2, progress)?;
            (
                format!("sampled from the model, seed {seed}"),
                samples::join(&samples, options.context),
            )
        }
    };

    let mut metadata = Metadata::default();
    metadata.set("general.type", "imatrix");
    metadata.set("imatrix.datasets", Value::array(ValueType::String, [dataset.as_str()]));
    metadata.set("imatrix.chunk_count", chunks.len() as u32);
    metadata.set("imatrix.chunk_size", chunks[0].len() as u32);
    let file = Arc::<Path>::from(&*source.path);
    let mut tensors = Vec::new();
    for (name, sums, counts) in sum_squares(&pool, &paged, &chunks, with_output, progress)? {
        tensors.push(Tensor::from_values(
            &(name.clone() + SUMS_SUFFIX),
            &[sums.len() / counts.len(), counts.len()],
            &sums,
            file.clone(),
        ));
        tensors.push(Tensor::from_values(
            &(name + COUNTS_SUFFIX),
            &[1, counts.len()],
            &counts,
            file.clone(),
        ));
    }
    Ok(Plan::copy_of(&Source::new(
        &source.path,
        metadata,
        tensors,
        source.files.clone(),
    )?))
}
