//! The tensors that the hyperparameters call for, and their names in a checkpoint.

use std::collections::HashMap;

use super::{Hyperparameters, Layer};

/// A checkpoint's name and the GGUF name, without `.weight` or `.bias`. `~` stands for a layer's prefix, and `#` for
/// an expert's number. Several GGUF names, joined by `+`, split the tensor by rows.
pub(crate) const COMMON_NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("~.input_layernorm", "attn_norm"),
    ("~.self_attn.q_proj", "attn_q"),
    ("~.self_attn.k_proj", "attn_k"),
    ("~.self_attn.v_proj", "attn_v"),
    ("~.self_attn.o_proj", "attn_output"),
    ("~.self_attn.q_norm", "attn_q_norm"),
    ("~.self_attn.k_norm", "attn_k_norm"),
    ("~.post_attention_layernorm", "ffn_norm"),
    ("~.mlp.gate_proj", "ffn_gate"),
    ("~.mlp.up_proj", "ffn_up"),
    ("~.mlp.down_proj", "ffn_down"),
    ("~.mlp.gate", "ffn_gate_inp"),
    ("~.mlp.experts.#.gate_proj", "ffn_gate_exps"),
    ("~.mlp.experts.#.up_proj", "ffn_up_exps"),
    ("~.mlp.experts.#.down_proj", "ffn_down_exps"),
    ("~.mlp.experts.gate_proj", "ffn_gate_exps"),
    ("~.mlp.experts.up_proj", "ffn_up_exps"),
    ("~.mlp.experts.gate_up_proj", "ffn_gate_exps+ffn_up_exps"),
    ("~.mlp.experts.down_proj", "ffn_down_exps"),
];

/// The layer number in a GGUF tensor's name, and the rest of the name.
pub(crate) fn layer_of(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// Sorts tensors as llama-quantize does: those of no layer, then layer by layer, each lot by name.
pub(crate) fn file_order(name: &str) -> (Option<usize>, String) {
    (layer_of(name).map(|(layer, _)| layer), name.into())
}

/// A tensor that a model must, or may, have.
pub(crate) struct Expected {
    pub name: String,
    pub shape: Vec<usize>,
    pub required: bool,
}

struct List {
    prefix: String,
    tensors: Vec<Expected>,
}

impl List {
    fn add(&mut self, name: &str, shape: &[usize], required: bool) {
        self.tensors.push(Expected {
            name: format!("{}{name}", self.prefix),
            shape: shape.into(),
            required,
        });
    }

    fn weight(&mut self, stem: &str, shape: &[usize]) {
        self.add(&format!("{stem}.weight"), shape, true);
    }

    /// A matrix, and its bias if `biases` allows one.
    fn linear(&mut self, stem: &str, [columns, rows]: [usize; 2], required: bool, biases: &[&str]) {
        self.add(&format!("{stem}.weight"), &[columns, rows], required);
        if biases.contains(&stem) {
            self.add(&format!("{stem}.bias"), &[rows], false);
        }
    }
}

pub(crate) fn without_trailing_ones(shape: &[usize]) -> &[usize] {
    &shape[..shape.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)]
}

impl Hyperparameters {
    /// `has` says whether the model has a tensor, which decides between fused and separate Q, K and V.
    pub fn expected_tensors(&self, has: impl Fn(&str) -> bool) -> Vec<Expected> {
        let mut list = List {
            prefix: String::new(),
            tensors: Vec::new(),
        };
        list.weight("token_embd", &[self.width, self.vocabulary]);
        list.weight("output_norm", &[self.width]);
        list.linear(
            "output",
            [self.width, self.vocabulary],
            !self.family.may_tie_output,
            self.family.biases,
        );
        if let Some(rope) = self
            .layers
            .iter()
            .filter_map(|layer| layer.rope)
            .find(|rope| rope.uses_divisors)
        {
            list.add("rope_freqs.weight", &[rope.dims / 2], false);
        }
        if self.layer_input_width > 0 {
            let all_layers = self.layer_input_width * self.layers.len();
            list.weight("per_layer_token_embd", &[all_layers, self.vocabulary]);
            list.weight("per_layer_model_proj", &[self.width, all_layers]);
            list.weight("per_layer_proj_norm", &[self.layer_input_width]);
        }
        for (index, layer) in self.layers.iter().enumerate() {
            list.prefix = format!("blk.{index}.");
            let fused = has(&format!("blk.{index}.attn_qkv.weight"));
            self.list_attention(&mut list, layer, layer.cache_layer == index, fused);
            self.list_feed_forward(&mut list, layer);
        }
        list.tensors
    }

    fn list_attention(&self, list: &mut List, layer: &Layer, writes_cache: bool, fused: bool) {
        let width = self.width;
        let biases = self.family.biases;
        list.weight("attn_norm", &[width]);
        if fused {
            list.linear(
                "attn_qkv",
                [width, layer.query_width() + 2 * layer.kv_width()],
                true,
                biases,
            );
        } else {
            list.linear("attn_q", [width, layer.query_width()], true, biases);
            list.linear("attn_k", [width, layer.kv_width()], writes_cache, biases);
            list.linear("attn_v", [width, layer.kv_width()], writes_cache, biases);
        }
        list.linear("attn_output", [layer.query_width(), width], true, biases);
        if self.family.qk_norm {
            list.weight("attn_q_norm", &[layer.head_dim]);
            list.add("attn_k_norm.weight", &[layer.head_dim], writes_cache);
        }
        if self.family.head_gate {
            list.weight("attn_gate", &[width, layer.heads]);
        }
    }

    fn list_feed_forward(&self, list: &mut List, layer: &Layer) {
        let width = self.width;
        let biases = self.family.biases;
        list.weight("ffn_norm", &[width]);
        if layer.dense_width > 0 {
            let suffix = layer.dense_suffix();
            list.linear(&format!("ffn_gate{suffix}"), [width, layer.dense_width], true, biases);
            list.linear(&format!("ffn_up{suffix}"), [width, layer.dense_width], true, biases);
            list.linear(&format!("ffn_down{suffix}"), [layer.dense_width, width], true, biases);
        }
        if let Some(experts) = layer.experts {
            list.weight("ffn_gate_inp", &[width, experts.count]);
            list.weight("ffn_gate_exps", &[width, experts.width, experts.count]);
            list.weight("ffn_up_exps", &[width, experts.width, experts.count]);
            list.weight("ffn_down_exps", &[experts.width, width, experts.count]);
            if biases.contains(&"exp_probs_b") {
                list.add("exp_probs_b.bias", &[experts.count], false);
            }
        }
        if self.family.post_norms {
            list.weight("post_attention_norm", &[width]);
            list.weight("post_ffw_norm", &[width]);
            list.add("layer_output_scale.weight", &[1], false);
        }
        if self.layer_input_width > 0 {
            list.weight("inp_gate", &[width, self.layer_input_width]);
            list.weight("proj", &[self.layer_input_width, width]);
            list.weight("post_norm", &[width]);
        }
    }

    /// Every way in which the tensors, given as name and shape, differ from what the hyperparameters call for.
    pub fn tensor_faults<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Vec<String> {
        let mut present: HashMap<_, _> = tensors.collect();
        let mut faults = Vec::new();
        for Expected { name, shape, required } in self.expected_tensors(|name| present.contains_key(name)) {
            match present.remove(name.as_str()) {
                None if required => faults.push(format!("tensor {name} is missing")),
                Some(found) if without_trailing_ones(found) != without_trailing_ones(&shape) => {
                    faults.push(format!(
                        "tensor {name} has the shape {found:?}, but the model's settings call for {shape:?}"
                    ));
                }
                _ => {}
            }
        }
        let mut surplus: Vec<_> = present.into_keys().collect();
        surplus.sort_unstable();
        faults.extend(
            surplus
                .iter()
                .map(|name| format!("tensor {name} has no place in a {} model", self.family.name)),
        );
        faults
    }
}

impl Layer {
    /// Beside routed experts, the block that every token passes is called the shared expert.
    pub fn dense_suffix(&self) -> &'static str {
        if self.experts.is_some() { "_shexp" } else { "" }
    }
}
