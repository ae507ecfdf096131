//! Finds a model's weights in its source. Matrices stay where they are mapped; only vectors are copied.

use std::ops::Range;
use std::path::PathBuf;

use crate::arch::{Blueprint, Layer};
use crate::error::{Error, InFile, Result};
use crate::ops::{Linear, numa};
use crate::source::{Source, Tensor};
use crate::text;

pub(crate) struct Model {
    pub path: PathBuf,
    pub blueprint: Blueprint,
    pub(super) embedding: Tensor,
    pub(super) layer_inputs: Option<LayerInputs>,
    pub(super) rope_divisors: Option<Vec<f32>>,
    /// Empty in a model that is run one layer at a time.
    pub layers: Vec<LayerWeights>,
    pub output_norm: Vec<f32>,
    pub output: Linear,
}

/// Makes the extra embedding that each layer receives.
pub(super) struct LayerInputs {
    pub embedding: Tensor,
    pub projection: Linear,
    pub norm: Vec<f32>,
}

#[derive(Clone)]
pub(crate) struct FeedForward {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

/// Mixes a layer's extra embedding into the residual.
#[derive(Clone)]
pub(crate) struct InputMixer {
    pub gate: Linear,
    pub projection: Linear,
    pub norm: Vec<f32>,
}

#[derive(Clone)]
pub(crate) struct LayerWeights {
    pub index: usize,
    pub attention_norm: Vec<f32>,
    pub query: Linear,
    /// Absent in a layer that reads another's cache.
    pub key_value: Option<[Linear; 2]>,
    pub query_norm: Option<Vec<f32>>,
    pub key_norm: Option<Vec<f32>>,
    pub head_gate: Option<Linear>,
    pub attention_output: Linear,
    pub post_attention_norm: Option<Vec<f32>>,

    pub feed_forward_norm: Vec<f32>,
    pub dense: Option<FeedForward>,
    pub router: Option<Linear>,
    pub router_bias: Option<Vec<f32>>,
    pub experts: Vec<FeedForward>,
    pub post_feed_forward_norm: Option<Vec<f32>>,
    pub input_mixer: Option<InputMixer>,
    pub output_scale: Option<f32>,
}

impl LayerWeights {
    fn matrices(&self) -> impl Iterator<Item = &Linear> {
        let attention = [&self.query, &self.attention_output].into_iter().chain(self.key_value.iter().flatten());
        let blocks = self.dense.iter().chain(&self.experts).flat_map(|block| [&block.gate, &block.up, &block.down]);
        let mixer = self.input_mixer.iter().flat_map(|mixer| [&mixer.gate, &mixer.projection]);
        attention.chain(blocks).chain(mixer).chain(&self.head_gate).chain(&self.router)
    }
}

/// Looks up tensors by stem. The source has been checked against the blueprint, so those that it requires are there.
struct Finder<'a> {
    source: &'a Source,
    prefix: String,
}

impl Finder<'_> {
    fn tensor(&self, stem: &str, suffix: &str) -> Option<&Tensor> {
        self.source.tensor(&format!("{}{stem}.{suffix}", self.prefix))
    }

    fn required(&self, stem: &str) -> &Tensor {
        self.tensor(stem, "weight").expect("the tensors were checked")
    }

    fn optional_vector(&self, stem: &str, suffix: &str) -> Option<Vec<f32>> {
        self.tensor(stem, suffix).map(|tensor| tensor.values(0..1))
    }

    fn vector(&self, stem: &str) -> Vec<f32> {
        self.required(stem).values(0..1)
    }

    fn rows(&self, stem: &str, rows: Range<usize>) -> Linear {
        let tensor = self.required(stem);
        let bias = self.optional_vector(stem, "bias").map(|bias| bias[rows.clone()].to_vec());
        Linear { ty: tensor.ty, columns: tensor.row_len(), bytes: tensor.encoded_rows(rows), bias }
    }

    /// Matrix number `index` of a tensor.
    fn matrix(&self, stem: &str, index: usize) -> Linear {
        let rows = self.required(stem).matrix_rows();
        self.rows(stem, index * rows..(index + 1) * rows)
    }

    fn optional_matrix(&self, stem: &str) -> Option<Linear> {
        self.tensor(stem, "weight").map(|_| self.matrix(stem, 0))
    }

    fn feed_forward(&self, suffix: &str, index: usize) -> FeedForward {
        let [gate, up, down] = ["gate", "up", "down"].map(|part| self.matrix(&format!("ffn_{part}{suffix}"), index));
        FeedForward { gate, up, down }
    }

    /// Q, K or V (0, 1 or 2), whether or not they are fused.
    fn projection(&self, layer: &Layer, which: usize) -> Linear {
        let ends = [
            0,
            layer.query_width(),
            layer.query_width() + layer.kv_width(),
            layer.query_width() + 2 * layer.kv_width(),
        ];
        match self.tensor("attn_qkv", "weight") {
            Some(_) => self.rows("attn_qkv", ends[which]..ends[which + 1]),
            None => self.matrix(["attn_q", "attn_k", "attn_v"][which], 0),
        }
    }
}

impl Model {
    pub fn load(source: &Source) -> Result<Self> {
        let mut model = Self::without_layers(source)?;
        model.layers = (0..model.blueprint.layers.len()).map(|index| model.load_layer(source, index)).collect();
        model.layers.iter().flat_map(LayerWeights::matrices).chain([&model.output]).for_each(numa::place);
        Ok(model)
    }

    pub fn without_layers(source: &Source) -> Result<Self> {
        let blueprint = Blueprint::read(&source.metadata).in_file(&source.path)?;
        let faults = blueprint.tensor_faults(source.shapes());
        if !faults.is_empty() {
            return Err(Error::file(&source.path, text::some_of(&faults)));
        }
        source.tensors.iter().try_for_each(Tensor::check_readable)?;
        for (index, layer) in blueprint.layers.iter().enumerate() {
            let fused = source.tensor(&format!("blk.{index}.attn_qkv.weight"));
            if let Some(fused) = fused.filter(|fused| !layer.kv_width().is_multiple_of(fused.ty.interleaved_rows())) {
                return Err(
                    fused.fault("its records mix rows of Q, K and V; `ggmill repack --layout plain` mends that")
                );
            }
        }

        let find = Finder { source, prefix: String::new() };
        Ok(Self {
            path: source.path.clone(),
            embedding: find.required("token_embd").clone(),
            layer_inputs: (blueprint.layer_input_width > 0).then(|| LayerInputs {
                embedding: find.required("per_layer_token_embd").clone(),
                projection: find.matrix("per_layer_model_proj", 0),
                norm: find.vector("per_layer_proj_norm"),
            }),
            rope_divisors: find.optional_vector("rope_freqs", "weight"),
            layers: Vec::new(),
            output_norm: find.vector("output_norm"),
            output: find.optional_matrix("output").unwrap_or_else(|| find.matrix("token_embd", 0)),
            blueprint,
        })
    }

    /// `source` is the one that the model came from.
    pub fn load_layer(&self, source: &Source, index: usize) -> LayerWeights {
        let (find, layer) = (Finder { source, prefix: format!("blk.{index}.") }, &self.blueprint.layers[index]);
        LayerWeights {
            index,
            attention_norm: find.vector("attn_norm"),
            query: find.projection(layer, 0),
            key_value: (layer.cache_layer == index).then(|| [find.projection(layer, 1), find.projection(layer, 2)]),
            query_norm: find.optional_vector("attn_q_norm", "weight"),
            key_norm: find.optional_vector("attn_k_norm", "weight"),
            head_gate: find.optional_matrix("attn_gate"),
            attention_output: find.matrix("attn_output", 0),
            post_attention_norm: find.optional_vector("post_attention_norm", "weight"),
            feed_forward_norm: find.vector("ffn_norm"),
            dense: (layer.dense_width > 0).then(|| find.feed_forward(layer.dense_suffix(), 0)),
            router: find.optional_matrix("ffn_gate_inp"),
            router_bias: find.optional_vector("exp_probs_b", "bias"),
            experts: (0..layer.experts.map_or(0, |experts| experts.count))
                .map(|expert| find.feed_forward("_exps", expert))
                .collect(),
            post_feed_forward_norm: find.optional_vector("post_ffw_norm", "weight"),
            input_mixer: find.optional_matrix("inp_gate").map(|gate| InputMixer {
                gate,
                projection: find.matrix("proj", 0),
                norm: find.vector("post_norm"),
            }),
            output_scale: find.optional_vector("layer_output_scale", "weight").map(|scale| scale[0]),
        }
    }
}
