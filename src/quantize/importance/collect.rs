//! Makes an importance matrix, by watching the model read a text.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::entry::Entry;
use super::file::{COUNTS_SUFFIX, Imatrix, SUMS_SUFFIX};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::setting::Setting;
use crate::engine::{Observer, Paged, Session, Site};
use crate::evaluate;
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
    paged: &Paged,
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
    paged: &Paged,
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

/// The plan of an importance matrix for `source`. Without a text in `options`, the model writes one from `seed`.
/// `dataset` is what the file says the text was.
pub(crate) fn collect(
    source: &Source,
    options: &evaluate::Options,
    seed: u64,
    dataset: &str,
    with_output: bool,
    progress: &dyn Progress,
) -> Result<Plan> {
    let pool = Pool::like_rayon();
    let paged = Paged::new(source)?;
    // As in llama-imatrix, an embedding gets no entry.
    let with_output = with_output && !paged.model.is_tied();
    // A chunk goes through a layer in one pass.
    let bytes = Session::bytes_of_pass(&paged.model.hyperparameters, options.context);
    let what = format!(
        "a chunk of {} tokens (set a smaller one with {})",
        options.context,
        Setting::Context
    );
    memory::check_free(&what, bytes)?;
    let chunks = if options.text.is_some() {
        evaluate::chunks(&Tokenizer::new(&source.metadata).in_file(&source.path)?, options)?
    } else {
        let count = options.chunks.unwrap_or(SAMPLED_CHUNKS).max(1) * options.context.div_ceil(SAMPLE_LEN);
        samples::join(
            &samples::write(&pool, &paged, count, seed, samples::RESIDENT_BYTES / 2, progress)?,
            options.context,
        )
    };

    let mut metadata = Metadata::default();
    metadata.set("general.type", "imatrix");
    metadata.set("imatrix.datasets", Value::array(ValueType::String, [dataset]));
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
