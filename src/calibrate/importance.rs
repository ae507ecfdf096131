//! llama.cpp's importance matrix: for each weight tensor, the sum of squares of each column's input.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::paged::Paged;
use super::samples::{self, SAMPLE_LEN};
use super::stream::{ExpertInputs, Stream};
use crate::error::{Error, InFile, Result};
use crate::evaluate;
use crate::gguf::{Metadata, Value, ValueType};
use crate::model::LayerWeights;
use crate::ops::{Pool, Rows};
use crate::output::Plan;
use crate::progress::{Progress, Unit};
use crate::quantize::imatrix::{COUNTS_SUFFIX, SUMS_SUFFIX};
use crate::source::{Source, Tensor};
use crate::tokenizer::Tokenizer;

/// Tokens that go through the layers together. This bounds the memory for a text of any length.
const ROUND_TOKENS: usize = 8192;
/// Without a text or a number of chunks, the model writes this many.
const SAMPLED_CHUNKS: usize = 32;

/// For each tensor: a row of sums for each of its matrices, and each one's count of tokens.
struct Sums<'a> {
    source: &'a Source,
    tensors: BTreeMap<String, (Vec<f64>, Vec<f32>)>,
}

impl Sums<'_> {
    fn add(&mut self, names: impl Iterator<Item = String>, expert: usize, inputs: &[Rows]) {
        for tensor in names.filter_map(|name| self.source.tensor(&name)) {
            let (columns, matrices) = (tensor.row_len(), tensor.row_count() / tensor.matrix_rows());
            let (sums, counts) = self
                .tensors
                .entry(tensor.name.clone())
                .or_insert_with(|| (vec![0.0; matrices * columns], vec![0.0; matrices]));
            for row in inputs.iter().flat_map(Rows::rows) {
                sums[expert * columns..].iter_mut().zip(row).for_each(|(sum, x)| *sum += f64::from(x * x));
            }
            counts[expert] += inputs.iter().map(Rows::count).sum::<usize>() as f32;
        }
    }

    fn layer(&mut self, stream: &mut Stream, layer: &LayerWeights) {
        let index = layer.index;
        let mut add = |stems: &[&str], suffix: &str, expert, inputs: &[Rows]| {
            self.add(stems.iter().map(|stem| format!("blk.{index}.{stem}{suffix}.weight")), expert, inputs);
        };
        add(&["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate"], "", 0, &stream.normed(&layer.attention_norm));
        add(&["attn_output"], "", 0, &stream.attend(layer));

        let (inputs, suffix) =
            (stream.normed(&layer.feed_forward_norm), stream.model.blueprint.layers[index].dense_suffix());
        let routings = stream.route(layer, &inputs);
        for (expert, block) in layer.experts.iter().enumerate() {
            let inputs = ExpertInputs::gather(expert, &routings, &inputs).inputs;
            add(&["ffn_gate", "ffn_up"], "_exps", expert, &inputs);
            add(&["ffn_down"], "_exps", expert, &stream.hidden(index, block, &inputs));
        }
        let dense = layer.dense.as_ref().map(|block| (block, stream.hidden(index, block, &inputs)));
        if let Some((_, hidden)) = &dense {
            add(&["ffn_gate", "ffn_up"], suffix, 0, &inputs);
            add(&["ffn_down"], suffix, 0, hidden);
        }
        match dense.filter(|_| layer.experts.is_empty()) {
            Some((block, hidden)) => stream.join(&block.down, &hidden, layer.post_feed_forward_norm.as_deref()),
            None => stream.feed_forward(layer),
        }
        stream.finish_layer(layer);
    }
}

/// The plan of an importance matrix for `source`. Without a text in `options`, the model writes one from `seed`.
/// `dataset` is what the file says the text was.
pub(crate) fn importance_matrix(
    source: &Source,
    options: &evaluate::Options,
    seed: u64,
    dataset: &str,
    with_output: bool,
    progress: &dyn Progress,
) -> Result<Plan> {
    let (pool, paged) = (Pool::like_rayon(), Paged::new(source)?);
    let chunks = if options.text.is_some() {
        evaluate::chunks(&Tokenizer::new(&source.metadata).in_file(&source.path)?, options)?
    } else {
        let count = options.chunks.unwrap_or(SAMPLED_CHUNKS).max(1) * options.context.div_ceil(SAMPLE_LEN);
        samples::join(&samples::write(&pool, &paged, count, seed, progress)?, options.context)
    };

    let (mut sums, layers) = (Sums { source, tensors: BTreeMap::new() }, paged.model.blueprint.layers.len());
    let rounds = chunks.chunks(ROUND_TOKENS.div_ceil(options.context));
    progress.begin("Collecting", (rounds.len() * layers) as u64, Unit::Steps);
    for round in rounds {
        let mut stream = Stream::new(&pool, &paged.model, round)?;
        for index in 0..layers {
            sums.layer(&mut stream, &paged.model.load_layer(source, index));
            source.release(Some(index));
            progress.advance(1);
        }
        sums.add(with_output.then(|| "output.weight".into()).into_iter(), 0, &stream.normed(&paged.model.output_norm));
    }
    progress.end();

    let mut metadata = Metadata::default();
    metadata.set("general.type", "imatrix");
    metadata.set("imatrix.datasets", Value::array(ValueType::String, [dataset]));
    metadata.set("imatrix.chunk_count", chunks.len() as u32);
    metadata.set("imatrix.chunk_size", chunks[0].len() as u32);
    let (file, mut tensors) = (Arc::<Path>::from(&*source.path), Vec::new());
    for (name, (sums, counts)) in sums.tensors {
        let sums = Vec::from_iter(sums.iter().map(|&sum| sum as f32));
        if !sums.iter().all(|sum| sum.is_finite()) {
            return Err(Error::not_finite(&source.path));
        }
        tensors.push(Tensor::from_values(
            &(name.clone() + SUMS_SUFFIX),
            &[sums.len() / counts.len(), counts.len()],
            &sums,
            file.clone(),
        ));
        tensors.push(Tensor::from_values(&(name + COUNTS_SUFFIX), &[1, counts.len()], &counts, file.clone()));
    }
    Ok(Plan::copy_of(&Source::new(&source.path, metadata, tensors, source.files.clone())?))
}
