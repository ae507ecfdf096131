//! Names a model's tensors, and lists the ones that its hyperparameters call for.
//!
//! The converter renames a checkpoint's tensors by [`COMMON_NAMES`]. Before a model is converted, checked or run,
//! [`Hyperparameters::tensor_faults`] compares its tensors with the list, so the engine can rely on their shapes.
//!
//! Shapes are in GGUF's order, which is the reverse of PyTorch's: a matrix is `[inputs, outputs]`, and a stack of
//! experts is `[inputs, outputs, experts]`. `width` is the width of the residual stream. A tensor's *stem* is its name
//! without the `blk.N.` prefix and the `.weight` or `.bias` suffix.

use std::collections::HashMap;

use super::{Attention, AttentionGate, DeltaNet, DenseBlockRole, Experts, Family, Hyperparameters, Layer, Mixer};

/// Maps the tensor names that most checkpoints use to GGUF stems. Both are given without `.weight` or `.bias`.
///
/// - In a checkpoint's name, `~` stands for a layer's prefix (`model.layers.N`), and `#` for an expert's number.
/// - Several GGUF stems joined by `+` mean that the tensor is fused, and is split by rows.
/// - A GGUF stem that ends in `.bias` or `.scale` keeps that suffix, whatever the checkpoint's suffix is.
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

/// Splits a GGUF tensor name such as `blk.3.attn_q.weight` into the layer's index and the rest of the name.
/// Returns `None` for a tensor that belongs to no layer.
pub fn layer_of(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// Returns a sort key that orders tensors as llama-quantize does: first those outside the layers, then layer by layer,
/// and by name within each group.
pub(crate) fn file_order(name: &str) -> (Option<usize>, String) {
    (layer_of(name).map(|(layer, _)| layer), name.into())
}

/// Whether conversion keeps a tensor in F32, whatever the output type. That holds for vectors, norms, expert routers,
/// convolution kernels, BERT's small tables and a classifier, because llama.cpp aborts on some of them in any other type.
pub(crate) fn stays_f32(name: &str, shape: &[usize]) -> bool {
    const NAME_PARTS: [&str; 7] = [
        "_norm.weight",
        "ffn_gate_inp",
        "ssm_conv1d",
        "shortconv.conv.",
        "position_embd",
        "token_types",
        "cls.output",
    ];
    shape.len() < 2 || !name.ends_with(".weight") || NAME_PARTS.iter().any(|part| name.contains(part))
}

/// Removes the trailing dimensions of size 1 from a shape, so that `[n, 1]` compares equal to `[n]`, as in ggml.
pub(crate) fn without_trailing_ones(mut shape: &[usize]) -> &[usize] {
    while let [rest @ .., 1] = shape {
        shape = rest;
    }
    shape
}

/// A tensor that a model must have, or may have.
pub(super) struct ExpectedTensor {
    name: String,
    shape: Vec<usize>,
    required: bool,
}

impl ExpectedTensor {
    pub fn required(name: &str, shape: &[usize]) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            required: true,
        }
    }

    pub fn optional(name: &str, shape: &[usize]) -> Self {
        Self {
            required: false,
            ..Self::required(name, shape)
        }
    }
}

/// Builds the list of a model's expected tensors, one part of the model at a time.
struct TensorListBuilder<'a> {
    hyperparameters: &'a Hyperparameters,
    /// Tells whether the model has the tensor with a given full name, which decides between fused and separate
    /// matrices.
    is_present: &'a dyn Fn(&str) -> bool,
    /// The prefix of the names that are being added: `blk.N.` within a layer, and empty outside the layers.
    prefix: String,
    tensors: Vec<ExpectedTensor>,
}

impl TensorListBuilder<'_> {
    /// Whether the current layer has the tensor `<stem>.weight`.
    fn has_weight(&self, stem: &str) -> bool {
        (self.is_present)(&format!("{}{stem}.weight", self.prefix))
    }

    /// Adds a tensor whose `name` includes its suffix.
    fn add(&mut self, name: &str, shape: &[usize], required: bool) {
        self.tensors.push(ExpectedTensor {
            name: format!("{}{name}", self.prefix),
            shape: shape.into(),
            required,
        });
    }

    fn add_required(&mut self, name: &str, shape: &[usize]) {
        self.add(name, shape, /* required */ true);
    }

    fn add_optional(&mut self, name: &str, shape: &[usize]) {
        self.add(name, shape, /* required */ false);
    }

    /// Adds the required tensor `<stem>.weight`.
    fn add_weight(&mut self, stem: &str, shape: &[usize]) {
        self.add_required(&format!("{stem}.weight"), shape);
    }

    /// Adds a required matrix or stack of matrices, and its bias and global scale if the family allows those.
    fn add_linear(&mut self, stem: &str, shape: &[usize]) {
        self.add_linear_required_if(true, stem, shape);
    }

    /// Adds a matrix and its bias as [`Self::add_linear`] does, but lets the matrix be absent unless `required`.
    fn add_linear_required_if(&mut self, required: bool, stem: &str, shape: &[usize]) {
        let family = self.hyperparameters.family;
        self.add(&format!("{stem}.weight"), shape, required);
        if family.biases.contains(&stem) {
            self.add(&format!("{stem}.bias"), &shape[1..], family.requires_biases);
        }
        if family.takes_global_scale(&format!("{}{stem}", self.prefix)) {
            self.add_optional(&format!("{stem}.scale"), shape.get(2..).unwrap_or_default());
        }
    }

    /// Adds the tensors that belong to no layer: the embeddings, the final norm, the output matrix and RoPE's divisors.
    fn add_global_tensors(&mut self) {
        let &Hyperparameters {
            family,
            width,
            vocabulary,
            layer_input_width,
            ref layers,
            ..
        } = self.hyperparameters;
        self.add_weight("token_embd", &[width, vocabulary]);
        self.add_weight(family.output_norm, &[width]);
        self.add_linear_required_if(!family.may_tie_output, "output", &[width, vocabulary]);

        let mut ropes = layers.iter().filter_map(|layer| layer.attention()?.rope);
        if let Some(rope) = ropes.find(|rope| rope.uses_divisors) {
            let pairs = rope.dims / 2;
            if family.long_rope {
                self.add_optional("rope_factors_long.weight", &[pairs]);
                self.add_optional("rope_factors_short.weight", &[pairs]);
            } else {
                self.add_optional("rope_freqs.weight", &[pairs]);
            }
        }

        // Gemma 4's per-layer embeddings for all layers lie side by side in one table.
        if layer_input_width > 0 {
            let total_width = layer_input_width * layers.len();
            self.add_weight("per_layer_token_embd", &[total_width, vocabulary]);
            self.add_weight("per_layer_model_proj", &[width, total_width]);
            self.add_weight("per_layer_proj_norm", &[layer_input_width]);
        }
    }

    /// Adds all tensors of the layer with this index.
    fn add_layer(&mut self, index: usize, layer: &Layer) {
        let &Hyperparameters {
            family,
            width,
            layer_input_width,
            ..
        } = self.hyperparameters;
        self.prefix = format!("blk.{index}.");

        self.add_weight("attn_norm", &[width]);
        match &layer.mixer {
            Mixer::Attention(attention) => self.add_attention(attention, attention.cache_layer == index),
            Mixer::DeltaNet(net) => self.add_delta_net(net),
            &Mixer::Convolution { taps } => {
                self.add_weight("shortconv.in_proj", &[width, 3 * width]);
                self.add_weight("shortconv.conv", &[taps, width]);
                self.add_weight("shortconv.out_proj", &[width, width]);
            }
        }

        self.add_weight(family.feed_forward_norm, &[width]);
        if layer.dense_width > 0 {
            self.add_feed_forward(self.hyperparameters.dense_suffix(layer), layer.dense_width, None);
        }
        if let Some(experts) = layer.experts {
            self.add_experts(experts);
        }

        if family.post_norms {
            self.add_weight("post_attention_norm", &[width]);
            self.add_weight("post_ffw_norm", &[width]);
            self.add_optional("layer_output_scale.weight", &[1]);
        }
        // These mix the layer's own token embedding into the residual stream.
        if layer_input_width > 0 {
            self.add_weight("inp_gate", &[width, layer_input_width]);
            self.add_weight("proj", &[layer_input_width, width]);
            self.add_weight("post_norm", &[width]);
        }
    }

    /// Adds the tensors of a multi-token prediction layer, which is built like `layer`.
    fn add_mtp_layer(&mut self, index: usize, mut layer: Layer) {
        let width = self.hyperparameters.width;
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.cache_layer = index;
        }
        self.add_layer(index, &layer);
        self.add_linear("nextn.eh_proj", &[2 * width, width]);
        self.add_weight("nextn.enorm", &[width]);
        self.add_weight("nextn.hnorm", &[width]);
        self.add_optional("nextn.shared_head_norm.weight", &[width]);
    }

    /// Adds the tensors of attention. A layer that reads another layer's KV cache needs none for K and V.
    fn add_attention(&mut self, attention: &Attention, writes_cache: bool) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        let [q_rows, k_rows, v_rows] = attention.qkv_rows();
        if self.has_weight("attn_qkv") {
            self.add_linear("attn_qkv", &[width, q_rows + k_rows + v_rows]);
        } else {
            let may_use_k_as_v = family.keys_as_values && attention.window.is_none();
            self.add_linear("attn_q", &[width, q_rows]);
            self.add_linear_required_if(writes_cache, "attn_k", &[width, k_rows]);
            self.add_linear_required_if(writes_cache && !may_use_k_as_v, "attn_v", &[width, v_rows]);
        }
        self.add_linear("attn_output", &[attention.query_width(), width]);
        if family.qk_norm {
            self.add_weight("attn_q_norm", &[attention.head_dim]);
            self.add("attn_k_norm.weight", &[attention.head_dim], writes_cache);
        }
        if attention.gate == Some(AttentionGate::PerHead) {
            self.add_weight("attn_gate", &[width, attention.heads]);
        }
        if family.sinks {
            self.add_weight("attn_sinks", &[attention.heads]);
        }
    }

    /// Adds the tensors of a Gated DeltaNet. GGUF gives most of them the `ssm_` prefix of state-space models.
    fn add_delta_net(&mut self, net: &DeltaNet) {
        let width = self.hyperparameters.width;
        self.add_linear("attn_qkv", &[width, net.channels()]);
        self.add_linear("attn_gate", &[width, net.value_width()]);
        self.add_linear("ssm_alpha", &[width, net.value_heads]);
        self.add_linear("ssm_beta", &[width, net.value_heads]);
        self.add_weight("ssm_conv1d", &[net.kernel_size, net.channels()]);
        self.add_required("ssm_a", &[net.value_heads]);
        self.add_required("ssm_dt.bias", &[net.value_heads]);
        self.add_weight("ssm_norm", &[net.head_dim]);
        self.add_linear("ssm_out", &[net.value_width(), width]);
    }

    /// Adds the gate, up and down matrices of a feed-forward block, with `suffix` after each stem. With an
    /// `expert_count`, each tensor is a stack of that many matrices.
    fn add_feed_forward(&mut self, suffix: &str, intermediate_width: usize, expert_count: Option<usize>) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        let shape = |inputs: usize, outputs: usize| match expert_count {
            Some(experts) => vec![inputs, outputs, experts],
            None => vec![inputs, outputs],
        };
        if family.gate_in_up {
            self.add_linear(&format!("ffn_up{suffix}"), &shape(width, 2 * intermediate_width));
        } else if family.fuses_experts && expert_count.is_some() && self.has_weight("ffn_gate_up_exps") {
            self.add_linear(&format!("ffn_gate_up{suffix}"), &shape(width, 2 * intermediate_width));
        } else {
            self.add_linear(&format!("ffn_gate{suffix}"), &shape(width, intermediate_width));
            self.add_linear(&format!("ffn_up{suffix}"), &shape(width, intermediate_width));
        }
        self.add_linear(&format!("ffn_down{suffix}"), &shape(intermediate_width, width));
    }

    /// Adds the router (`ffn_gate_inp`), the routed experts, and whatever combines them with a dense block.
    fn add_experts(&mut self, experts: Experts) {
        let &Hyperparameters { family, width, .. } = self.hyperparameters;
        self.add_linear("ffn_gate_inp", &[width, experts.count]);
        self.add_feed_forward("_exps", experts.width, Some(experts.count));
        if family.biases.contains(&"exp_probs_b") {
            self.add_optional("exp_probs_b.bias", &[experts.count]);
        }
        match family.dense_block_role {
            DenseBlockRole::Shared => {}
            DenseBlockRole::SharedAndGated => self.add_weight("ffn_gate_inp_shexp", &[width]),
            DenseBlockRole::Apart => {
                self.add_required("ffn_gate_inp.scale", &[width]);
                self.add_required("ffn_down_exps.scale", &[experts.count]);
                for norm in ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
                    self.add_weight(norm, &[width]);
                }
            }
        }
    }
}

impl Family {
    /// Whether the matrix `name` may have a tensor beside it by which llama.cpp multiplies its product.
    pub fn takes_global_scale(&self, name: &str) -> bool {
        let takes_one = |in_layer: &str| !in_layer.starts_with("ffn_gate_inp") && !in_layer.starts_with("nextn.");
        self.global_scales && layer_of(name).is_some_and(|(_, in_layer)| takes_one(in_layer))
    }
}

impl Hyperparameters {
    /// Starts a list of expected tensors. `is_present` tells whether the model has one of a given name.
    fn tensor_list<'a>(&'a self, is_present: &'a dyn Fn(&str) -> bool) -> TensorListBuilder<'a> {
        TensorListBuilder {
            hyperparameters: self,
            is_present,
            prefix: String::new(),
            tensors: Vec::new(),
        }
    }

    /// Returns what follows `ffn_gate`, `ffn_up` and `ffn_down` in the names of the layer's dense feed-forward block:
    /// `_shexp` if the block is a shared expert, and otherwise nothing.
    pub fn dense_suffix(&self, layer: &Layer) -> &'static str {
        let is_shared_expert = layer.experts.is_some() && self.family.dense_block_role != DenseBlockRole::Apart;
        if is_shared_expert { "_shexp" } else { "" }
    }

    /// Compares a model's tensors, each given as its name and shape, with those that the hyperparameters call for.
    /// Returns a message for each one that is missing, has the wrong shape or is unexpected. The tensors of multi-token
    /// prediction layers are left to [`Self::mtp_faults`].
    pub fn tensor_faults<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Vec<String> {
        let found: HashMap<_, _> = tensors.filter(|(name, _)| !self.is_mtp_tensor(name)).collect();
        let is_present = |name: &str| found.contains_key(name);
        let mut list = self.tensor_list(&is_present);
        list.add_global_tensors();
        list.tensors.extend(self.head.expected_tensors(self.width));
        for (index, layer) in self.layers.iter().enumerate() {
            list.add_layer(index, layer);
        }
        compare_tensors(list.tensors, found.clone(), self.family.name)
    }

    /// Does the work of [`Self::tensor_faults`] for the multi-token prediction layers, each of which is like a layer with
    /// full attention.
    pub fn mtp_faults<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Vec<String> {
        let mut found: HashMap<_, _> = tensors.filter(|(name, _)| self.is_mtp_tensor(name)).collect();
        // A block may have an embedding and an output matrix of its own.
        found.retain(|name, _| !name.contains(".nextn.embed_tokens.") && !name.contains(".nextn.shared_head_head."));
        let is_present = |name: &str| found.contains_key(name);
        let mut list = self.tensor_list(&is_present);
        if let Some(pattern) = self.layers.iter().rfind(|layer| layer.attention().is_some()) {
            for index in self.layers.len()..self.layers.len() + self.mtp_layers {
                list.add_mtp_layer(index, pattern.clone());
            }
        }
        compare_tensors(list.tensors, found.clone(), self.family.name)
    }

    /// Whether `tensors` are those of a file that holds only the multi-token prediction layers, and what they share.
    pub fn is_mtp_alone<'a>(&self, mut tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> bool {
        self.mtp_layers > 0 && tensors.all(|(name, _)| layer_of(name).is_none() || self.is_mtp_tensor(name))
    }
}

/// Returns a message for each tensor that is missing from `unmatched`, has the wrong shape there, or is not `expected` in a
/// model of this `architecture`.
pub(super) fn compare_tensors(
    expected: Vec<ExpectedTensor>,
    mut unmatched: HashMap<&str, &[usize]>,
    architecture: &str,
) -> Vec<String> {
    let mut faults = Vec::new();
    for ExpectedTensor { name, shape, required } in expected {
        match unmatched.remove(name.as_str()) {
            None if required => faults.push(format!("tensor {name} is missing")),
            Some(found) if without_trailing_ones(found) != without_trailing_ones(&shape) => {
                faults.push(format!(
                    "tensor {name} has the shape {found:?}, but the model's settings call for {shape:?}"
                ));
            }
            _ => {}
        }
    }
    let mut unexpected: Vec<_> = unmatched.into_keys().collect();
    unexpected.sort_unstable();
    for name in unexpected {
        faults.push(format!("tensor {name} has no place in a {architecture} model"));
    }
    faults
}
