//! A model's weights, which any number of sessions share.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::layer::Layer;
use super::norm::Norm;
use super::tensor_loader::TensorLoader;
use crate::arch::Hyperparameters;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::{Metadata, Value};
use crate::ops::{Linear, Pool, Rows, numa};
use crate::source::{Source, Tensor};
use crate::tokenizer::Token;

pub(crate) struct Model {
    pub path: PathBuf,
    pub hyperparameters: Hyperparameters,
    /// Tokens that are never sampled, such as the placeholders for images.
    pub suppressed: Vec<Token>,
    embedding: Tensor,
    layer_embeddings: Option<LayerEmbeddings>,
    /// For a context within the original one, and for a longer one.
    rope_divisors: [Option<Vec<f32>>; 2],
    /// Empty in a model that is run one layer at a time.
    pub(super) layers: Vec<Layer>,
    pub(super) output_norm: Norm,
    pub(super) output: Linear,
}

/// Makes the embedding of its own that each layer receives.
struct LayerEmbeddings {
    table: Tensor,
    projection: Linear,
    norm: Norm,
}

fn look_up(pool: &Pool, table: &Tensor, tokens: &[Token], scale: f32) -> Rows {
    let mut rows = Rows::scratch(tokens.len(), table.row_len());
    rows.update(pool, |index, row| {
        let token = tokens[index] as usize;
        table.decode_rows(token..token + 1, row);
        row.iter_mut().for_each(|x| *x *= scale);
    });
    rows
}

/// Refuses a source that cannot be run.
fn check(source: &Source, hyperparameters: &Hyperparameters) -> Result<()> {
    let faults = hyperparameters.tensor_faults(source.shapes());
    if !faults.is_empty() {
        return Err(Error::file(&source.path, text::some_of(&faults)));
    }
    source.tensors.iter().try_for_each(Tensor::check_readable)?;
    for (index, layer) in hyperparameters.layers.iter().enumerate() {
        let fused = [
            (
                "attn_qkv",
                layer.attention().map_or(0, |attention| attention.kv_width()),
            ),
            ("shortconv.in_proj", hyperparameters.width),
            ("ffn_up", layer.dense_width),
            ("ffn_gate_up_exps", layer.experts.map_or(0, |experts| experts.width)),
        ];
        for (stem, part_rows) in fused {
            let tensor = source.tensor(&format!("blk.{index}.{stem}.weight"));
            if let Some(tensor) = tensor.filter(|tensor| !part_rows.is_multiple_of(tensor.ty.interleaved_rows())) {
                let message = diagnostic![
                    format!(
                        "tensor {}: its records mix rows of the matrices that it joins; ",
                        tensor.name
                    ),
                    Setting::PlainLayout,
                    " mends that"
                ];
                return Err(Error::refused(Refusal::Repacked, &tensor.file, message));
            }
        }
    }
    Ok(())
}

/// As in llama.cpp, an id that is not in the vocabulary is passed over.
fn read_suppressed(metadata: &Metadata, vocabulary_len: usize) -> Result<Vec<Token>, String> {
    const KEY: &str = "tokenizer.ggml.suppress_tokens";
    let Some(value) = metadata.get(KEY) else {
        return Ok(Vec::new());
    };
    let malformed = || format!("key {KEY} must be an array of integers, but is {value:.40}");
    let Value::Array(ids) = value else {
        return Err(malformed());
    };
    let mut tokens = BTreeSet::new();
    for id in ids.iter() {
        let id = id.as_integer().ok_or_else(malformed)?;
        if (0..vocabulary_len as i128).contains(&id) {
            tokens.insert(id as Token);
        }
    }
    if tokens.len() == vocabulary_len {
        return Err(format!("key {KEY} lists every token, which leaves none to sample"));
    }
    Ok(tokens.into_iter().collect())
}

impl Model {
    pub fn load(source: &Source) -> Result<Self> {
        let mut model = Self::without_layers(source)?;
        let count = model.hyperparameters.layers.len();
        model.layers = (0..count)
            .map(|index| Layer::load(source, &model.hyperparameters, index))
            .collect();
        let nodes = numa::Nodes::installed();
        for matrix in model.layers.iter().flat_map(Layer::matrices).chain([&model.output]) {
            nodes.place(matrix);
        }
        Ok(model)
    }

    pub fn without_layers(source: &Source) -> Result<Self> {
        let hyperparameters = source.hyperparameters()?;
        check(source, &hyperparameters)?;
        let find = TensorLoader::new(source, &hyperparameters, None);
        let layer_embeddings = (hyperparameters.layer_input_width > 0).then(|| LayerEmbeddings {
            table: find.required("per_layer_token_embd").clone(),
            projection: find.matrix("per_layer_model_proj", 0),
            norm: find.norm("per_layer_proj_norm"),
        });
        let embedding = find.required("token_embd").clone();
        Ok(Self {
            path: source.path.clone(),
            suppressed: read_suppressed(&source.metadata, embedding.row_count()).in_file(&source.path)?,
            embedding,
            layer_embeddings,
            rope_divisors: ["rope_factors_short.weight", "rope_factors_long.weight"].map(|name| {
                find.optional_vector(name)
                    .or_else(|| find.optional_vector("rope_freqs.weight"))
            }),
            layers: Vec::new(),
            output_norm: find.norm(hyperparameters.family.output_norm),
            output: find
                .optional_matrix("output")
                .unwrap_or_else(|| find.matrix("token_embd", 0)),
            hyperparameters,
        })
    }

    /// Whether the embedding is also the output matrix.
    pub fn is_tied(&self) -> bool {
        self.output.name == self.embedding.name
    }

    /// llama.cpp goes by the context that it allocates, not by the text's length.
    pub(super) fn rope_divisors(&self, context: usize) -> Option<&[f32]> {
        let is_long = context.next_multiple_of(256) > self.hyperparameters.original_context;
        self.rope_divisors[usize::from(is_long)].as_deref()
    }

    pub(super) fn embed(&self, pool: &Pool, tokens: &[Token]) -> Rows {
        look_up(pool, &self.embedding, tokens, self.hyperparameters.embedding_scale)
    }

    /// The layers' own embeddings, side by side, in a family that has them.
    pub(super) fn embed_for_layers(&self, pool: &Pool, tokens: &[Token], embedded: &Rows) -> Option<Rows> {
        let weights = self.layer_embeddings.as_ref()?;
        let Hyperparameters {
            width,
            layer_input_width,
            ..
        } = self.hyperparameters;
        let mut projected = weights.projection.apply(pool, embedded);
        projected.scale(1.0 / (width as f32).sqrt());
        let mut inputs = weights.norm.apply(pool, &projected);
        inputs.add(
            pool,
            &look_up(pool, &weights.table, tokens, (layer_input_width as f32).sqrt()),
        );
        inputs.scale(std::f32::consts::FRAC_1_SQRT_2);
        Some(inputs)
    }

    /// From final states to a row of logits for each.
    pub fn logits(&self, pool: &Pool, states: &Rows) -> Rows {
        let mut logits = self.output.apply(pool, states);
        logits.scale(self.hyperparameters.logit_scale);
        if let Some(cap) = self.hyperparameters.logit_cap {
            pool.for_each(logits.chunks_mut(8192), |logits| {
                logits.iter_mut().for_each(|z| *z = cap * (*z / cap).tanh())
            });
        }
        logits
    }
}
