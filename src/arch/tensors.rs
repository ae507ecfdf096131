//! The tensors that the hyperparameters call for, and their names in a checkpoint.

use std::collections::HashMap;

use super::{Attention, AttentionGate, BesideExperts, DeltaNet, Experts, Hyperparameters, Layer, Mixer};

/// A checkpoint's name and the GGUF name, without `.weight` or `.bias`. `~` stands for a layer's prefix, and `#` for
/// an expert's number. Several GGUF names, joined by `+`, split the tensor by rows. One that ends in `.bias` or `.scale`
/// keeps that ending.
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
pub fn layer_of(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// Sorts tensors as llama-quantize does: those of no layer, then layer by layer, each lot by name.
pub(crate) fn file_order(name: &str) -> (Option<usize>, String) {
    (layer_of(name).map(|(layer, _)| layer), name.into())
}

/// Vectors, routers and convolutions. llama.cpp aborts on some of them in any other type.
pub(crate) fn stays_f32(name: &str, shape: &[usize]) -> bool {
    let parts = ["_norm.weight", "ffn_gate_inp", "ssm_conv1d", "shortconv.conv."];
    shape.len() < 2 || !name.ends_with(".weight") || parts.iter().any(|part| name.contains(part))
}

/// A tensor that a model must, or may, have.
pub(crate) struct Expected {
    pub name: String,
    pub shape: Vec<usize>,
    pub required: bool,
}

struct List<'a> {
    hyperparameters: &'a Hyperparameters,
    /// Whether the model has a tensor, which decides between fused and separate matrices.
    has: &'a dyn Fn(&str) -> bool,
    prefix: String,
    tensors: Vec<Expected>,
}

impl List<'_> {
    fn has(&self, stem: &str) -> bool {
        (self.has)(&format!("{}{stem}.weight", self.prefix))
    }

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

    /// A matrix or a stack of them, and its bias if the family allows one.
    fn linear(&mut self, stem: &str, shape: &[usize], required: bool) {
        let family = self.hyperparameters.family;
        self.add(&format!("{stem}.weight"), shape, required);
        if family.biases.contains(&stem) {
            self.add(&format!("{stem}.bias"), &shape[1..], family.requires_biases);
        }
    }

    fn outside_layers(&mut self) {
        let &Hyperparameters {
            family,
            width,
            vocabulary,
            layer_input_width,
            ref layers,
            ..
        } = self.hyperparameters;
        self.weight("token_embd", &[width, vocabulary]);
        self.weight(family.output_norm, &[width]);
        self.linear("output", &[width, vocabulary], !family.may_tie_output);
        let mut ropes = layers.iter().filter_map(|layer| layer.attention()?.rope);
        if let Some(rope) = ropes.find(|rope| rope.uses_divisors) {
            let stems: &[_] = if family.long_rope {
                &["rope_factors_long", "rope_factors_short"]
            } else {
                &["rope_freqs"]
            };
            for stem in stems {
                self.add(&format!("{stem}.weight"), &[rope.dims / 2], false);
            }
        }
        if layer_input_width > 0 {
            let all_layers = layer_input_width * layers.len();
            self.weight("per_layer_token_embd", &[all_layers, vocabulary]);
            self.weight("per_layer_model_proj", &[width, all_layers]);
            self.weight("per_layer_proj_norm", &[layer_input_width]);
        }
    }

    fn layer(&mut self, index: usize, layer: &Layer) {
        let &Hyperparameters {
            family,
            width,
            layer_input_width,
            ..
        } = self.hyperparameters;
        self.prefix = format!("blk.{index}.");
        self.weight("attn_norm", &[width]);
        match &layer.mixer {
            Mixer::Attention(attention) => self.attention(attention, attention.cache_layer == index),
            Mixer::DeltaNet(net) => self.delta_net(net),
            &Mixer::Convolution { taps } => {
                self.weight("shortconv.in_proj", &[width, 3 * width]);
                self.weight("shortconv.conv", &[taps, width]);
                self.weight("shortconv.out_proj", &[width, width]);
            }
        }
        self.weight(family.feed_forward_norm, &[width]);
        if layer.dense_width > 0 {
            self.block(self.hyperparameters.dense_suffix(layer), layer.dense_width, &[]);
        }
        if let Some(experts) = layer.experts {
            self.experts(experts);
        }
        if family.post_norms {
            self.weight("post_attention_norm", &[width]);
            self.weight("post_ffw_norm", &[width]);
            self.add("layer_output_scale.weight", &[1], false);
        }
        if layer_input_width > 0 {
            self.weight("inp_gate", &[width, layer_input_width]);
            self.weight("proj", &[layer_input_width, width]);
            self.weight("post_norm", &[width]);
        }
    }

    fn attention(&mut self, attention: &Attention, writes_cache: bool) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        let [queries, keys, values] = attention.qkv_rows();
        if self.has("attn_qkv") {
            self.linear("attn_qkv", &[width, queries + keys + values], true);
        } else {
            let may_reuse_keys = family.keys_as_values && attention.window.is_none();
            self.linear("attn_q", &[width, queries], true);
            self.linear("attn_k", &[width, keys], writes_cache);
            self.linear("attn_v", &[width, values], writes_cache && !may_reuse_keys);
        }
        self.linear("attn_output", &[attention.query_width(), width], true);
        if family.qk_norm {
            self.weight("attn_q_norm", &[attention.head_dim]);
            self.add("attn_k_norm.weight", &[attention.head_dim], writes_cache);
        }
        if attention.gate == Some(AttentionGate::ForEachHead) {
            self.weight("attn_gate", &[width, attention.heads]);
        }
        if family.sinks {
            self.weight("attn_sinks", &[attention.heads]);
        }
    }

    fn delta_net(&mut self, net: &DeltaNet) {
        let width = self.hyperparameters.width;
        self.weight("attn_qkv", &[width, net.channels()]);
        self.weight("attn_gate", &[width, net.value_width()]);
        self.weight("ssm_alpha", &[width, net.value_heads]);
        self.weight("ssm_beta", &[width, net.value_heads]);
        self.weight("ssm_conv1d", &[net.taps, net.channels()]);
        self.add("ssm_a", &[net.value_heads], true);
        self.add("ssm_dt.bias", &[net.value_heads], true);
        self.weight("ssm_norm", &[net.head_dim]);
        self.weight("ssm_out", &[net.value_width(), width]);
    }

    /// A feed-forward block, or a `stack` of them.
    fn block(&mut self, suffix: &str, hidden: usize, stack: &[usize]) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        let readers: &[_] = if family.gate_in_up {
            &[("up", 2 * hidden)]
        } else if family.fuses_experts && !stack.is_empty() && self.has("ffn_gate_up_exps") {
            &[("gate_up", 2 * hidden)]
        } else {
            &[("gate", hidden), ("up", hidden)]
        };
        for &(part, rows) in readers {
            self.linear(&format!("ffn_{part}{suffix}"), &[&[width, rows], stack].concat(), true);
        }
        self.linear(&format!("ffn_down{suffix}"), &[&[hidden, width], stack].concat(), true);
    }

    fn experts(&mut self, experts: Experts) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        self.linear("ffn_gate_inp", &[width, experts.count], true);
        self.block("_exps", experts.width, &[experts.count]);
        if family.biases.contains(&"exp_probs_b") {
            self.add("exp_probs_b.bias", &[experts.count], false);
        }
        match family.beside_experts {
            BesideExperts::Shared => {}
            BesideExperts::SharedAndGated => self.weight("ffn_gate_inp_shexp", &[width]),
            BesideExperts::Apart => {
                self.add("ffn_gate_inp.scale", &[width], true);
                self.add("ffn_down_exps.scale", &[experts.count], true);
                for norm in ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
                    self.weight(norm, &[width]);
                }
            }
        }
    }
}

pub(crate) fn without_trailing_ones(shape: &[usize]) -> &[usize] {
    &shape[..shape.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)]
}

impl Hyperparameters {
    pub fn expected_tensors(&self, has: impl Fn(&str) -> bool) -> Vec<Expected> {
        let mut list = List {
            hyperparameters: self,
            has: &has,
            prefix: String::new(),
            tensors: Vec::new(),
        };
        list.outside_layers();
        for (index, layer) in self.layers.iter().enumerate() {
            list.layer(index, layer);
        }
        list.tensors
    }

    /// How the names of the block that every token passes end.
    pub fn dense_suffix(&self, layer: &Layer) -> &'static str {
        let is_shared_expert = layer.experts.is_some() && self.family.beside_experts != BesideExperts::Apart;
        if is_shared_expert { "_shexp" } else { "" }
    }

    /// Every way in which the tensors, given as name and shape, differ from what the hyperparameters call for.
    pub fn tensor_faults<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Vec<String> {
        let mut present: HashMap<_, _> = tensors.filter(|(name, _)| !self.is_draft(name)).collect();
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
