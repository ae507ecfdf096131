//! Lists the names and shapes of a model's tensors from its `config.json`, as each family's published checkpoints have
//! them. `checkpoint.rs` fills them with random values to make a toy model for tests.
//!
//! Shapes are in PyTorch's order, so a linear layer's weight is `[outputs, inputs]`.

use serde_json::Value as Json;

/// Collects the tensors of one model. Most methods add the tensors of the module that they are named after.
struct Layout<'a> {
    config: &'a Json,
    /// The config's `model_type`.
    family: &'a str,
    /// The config's `hidden_size`, which is the width of the residual stream.
    width: usize,
    /// The start of the names being added, such as `model.layers.3.`.
    prefix: String,
    tensors: Vec<(String, Vec<usize>)>,
}

impl Layout<'_> {
    /// Returns the value of the first of `settings` that the config has, or 0 if it has none.
    fn size(&self, settings: &[&str]) -> usize {
        settings
            .iter()
            .find_map(|setting| self.config[setting].as_u64())
            .unwrap_or(0) as usize
    }

    /// Adds a tensor under the current prefix.
    fn tensor(&mut self, name: &str, shape: &[usize]) {
        self.tensors.push((format!("{}{name}", self.prefix), shape.into()));
    }

    /// Adds the tensor `{stem}.weight`.
    fn weight(&mut self, stem: &str, shape: &[usize]) {
        self.tensor(&format!("{stem}.weight"), shape);
    }

    /// Adds a linear layer's weight, and its bias if it has one.
    fn linear(&mut self, stem: &str, rows: usize, columns: usize, biased: bool) {
        self.weight(stem, &[rows, columns]);
        if biased {
            self.tensor(&format!("{stem}.bias"), &[rows]);
        }
    }

    /// Adds the gate, up and down projections of an MLP whose intermediate size is `hidden`.
    fn feed_forward(&mut self, stem: &str, hidden: usize) {
        let names = match self.family {
            "mixtral" | "lfm2" => ["w1", "w3", "w2"],
            "phi3" => {
                self.weight("mlp.gate_up_proj", &[2 * hidden, self.width]);
                self.weight("mlp.down_proj", &[self.width, hidden]);
                return;
            }
            _ => ["gate_proj", "up_proj", "down_proj"],
        };
        let shapes = [(hidden, self.width), (hidden, self.width), (self.width, hidden)];
        for (name, (rows, columns)) in names.into_iter().zip(shapes) {
            self.linear(
                &format!("{stem}.{name}"),
                rows,
                columns,
                self.config["mlp_bias"] == true,
            );
        }
    }

    /// Adds an attention block. `shares_cache` means that it reads an earlier layer's KV cache.
    fn attention(&mut self, layer: usize, shares_cache: bool) {
        let is_full = self.config["layer_types"][layer] == "full_attention";
        let head_dim = self.size(if is_full {
            &["global_head_dim", "head_dim"]
        } else {
            &["head_dim"]
        });
        let heads = self.size(&["num_attention_heads"]);
        let width = self.width;
        let query_rows = heads * head_dim;
        let keys_are_values = is_full && self.config["attention_k_eq_v"] == true;
        let kv_heads = if keys_are_values {
            self.size(&["num_global_key_value_heads"])
        } else {
            self.size(&["num_key_value_heads"])
        };
        let key_rows = kv_heads * head_dim;
        if self.family == "phi3" {
            self.weight("self_attn.qkv_proj", &[query_rows + 2 * key_rows, width]);
            self.weight("self_attn.o_proj", &[width, query_rows]);
            return;
        }
        if self.family == "spark2_5" {
            self.weight("self_attn.q_k_v_proj", &[query_rows + 2 * key_rows, width]);
            self.weight("self_attn.g_proj", &[heads, width]);
            self.weight("self_attn.out_proj", &[width, query_rows]);
            return;
        }
        let biased = self.config["attention_bias"] == true;
        // Qwen3.5's query projection also computes a gate for the attention output.
        let gate_rows = if self.family.starts_with("qwen3_5") {
            query_rows
        } else {
            0
        };
        // A layer has Q, K and V, unless it reads another layer's KV cache or uses its keys as values.
        let projection_count = if shares_cache {
            1
        } else if keys_are_values {
            2
        } else {
            3
        };
        let (norm, output) = if self.family == "lfm2" {
            ("layernorm", "out_proj")
        } else {
            ("norm", "o_proj")
        };
        let has_norms = ["qwen3", "maple", "gemma", "lfm2"]
            .iter()
            .any(|start| self.family.starts_with(start));
        for (part, rows) in [("q", query_rows + gate_rows), ("k", key_rows), ("v", key_rows)]
            .into_iter()
            .take(projection_count)
        {
            self.linear(
                &format!("self_attn.{part}_proj"),
                rows,
                width,
                biased || self.family == "qwen2",
            );
            if part != "v" && has_norms {
                self.weight(&format!("self_attn.{part}_{norm}"), &[head_dim]);
            }
        }
        self.linear(&format!("self_attn.{output}"), width, query_rows, biased);
        if self.family == "gpt_oss" {
            self.tensor("self_attn.sinks", &[heads]);
        }
    }

    /// Adds a gated delta net, which is Qwen3.5's linear attention.
    fn delta_net(&mut self) {
        let head_dim = self.size(&["linear_key_head_dim"]);
        let heads = self.size(&["linear_num_value_heads"]);
        let channels = head_dim * (heads + 2 * self.size(&["linear_num_key_heads"]));
        for (part, rows) in [("qkv", channels), ("z", heads * head_dim), ("a", heads), ("b", heads)] {
            self.weight(&format!("linear_attn.in_proj_{part}"), &[rows, self.width]);
        }
        self.weight(
            "linear_attn.conv1d",
            &[channels, 1, self.size(&["linear_conv_kernel_dim"])],
        );
        self.tensor("linear_attn.A_log", &[heads]);
        self.tensor("linear_attn.dt_bias", &[heads]);
        self.weight("linear_attn.norm", &[head_dim]);
        self.weight("linear_attn.out_proj", &[self.width, heads * head_dim]);
    }

    /// Adds LFM2's short convolution block.
    fn convolution(&mut self) {
        self.weight("conv.in_proj", &[3 * self.width, self.width]);
        self.weight("conv.conv", &[self.width, 1, self.size(&["conv_L_cache"])]);
        self.weight("conv.out_proj", &[self.width, self.width]);
    }

    /// Adds one decoder layer: its norms, its attention or recurrent block, and its MLP or experts.
    fn layer(&mut self, layer: usize) {
        let shares_cache = layer + self.size(&["num_kv_shared_layers"]) >= self.size(&["num_hidden_layers"]);
        let norms: &[_] = match self.family {
            "lfm2" => &["operator_norm", "ffn_norm"],
            "gemma3_text" | "gemma4_text" => &[
                "input_layernorm",
                "post_attention_layernorm",
                "pre_feedforward_layernorm",
                "post_feedforward_layernorm",
            ],
            _ => &["input_layernorm", "post_attention_layernorm"],
        };
        for norm in norms {
            self.weight(norm, &[self.width]);
        }
        match self.config["layer_types"][layer].as_str() {
            Some("linear_attention") => self.delta_net(),
            Some("conv") => self.convolution(),
            _ => self.attention(layer, shares_cache),
        }
        match self.family {
            "gpt_oss" => self.transposed_experts(),
            "gemma4_text" => self.gemma4_feed_forward(shares_cache),
            "lfm2" => self.feed_forward("feed_forward", self.size(&["intermediate_size"])),
            _ => self.dense_or_experts(layer),
        }
    }

    /// Adds gpt-oss's router and experts, whose weights are stacked as `[experts, inputs, outputs]`.
    fn transposed_experts(&mut self) {
        let [width, hidden, experts] = [
            self.width,
            self.size(&["intermediate_size"]),
            self.size(&["num_local_experts"]),
        ];
        self.linear("mlp.router", experts, width, true);
        for (part, inputs, outputs) in [("gate_up", width, 2 * hidden), ("down", hidden, width)] {
            self.tensor(&format!("mlp.experts.{part}_proj"), &[experts, inputs, outputs]);
            self.tensor(&format!("mlp.experts.{part}_proj_bias"), &[experts, outputs]);
        }
    }

    /// Adds Gemma 4's dense MLP, and its per-layer input projections and experts if it has them.
    fn gemma4_feed_forward(&mut self, shares_cache: bool) {
        let width = self.width;
        let is_doubled = shares_cache && self.config["use_double_wide_mlp"] == true;
        self.feed_forward(
            "mlp",
            self.size(&["intermediate_size"]) * if is_doubled { 2 } else { 1 },
        );
        self.tensor("layer_scalar", &[1]);
        let per_layer_width = self.size(&["hidden_size_per_layer_input"]);
        if per_layer_width > 0 {
            self.weight("post_per_layer_input_norm", &[width]);
            self.weight("per_layer_input_gate", &[per_layer_width, width]);
            self.weight("per_layer_projection", &[width, per_layer_width]);
        }
        let experts = self.size(&["num_experts"]);
        if experts > 0 {
            let hidden = self.size(&["moe_intermediate_size"]);
            self.weight("router.proj", &[experts, width]);
            self.tensor("router.scale", &[width]);
            self.tensor("router.per_expert_scale", &[experts]);
            self.tensor("experts.gate_up_proj", &[experts, 2 * hidden, width]);
            self.tensor("experts.down_proj", &[experts, width, hidden]);
            for norm in [
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            ] {
                self.weight(norm, &[width]);
            }
        }
    }

    /// Adds a dense MLP, or else a router with one MLP for each expert and any shared experts.
    fn dense_or_experts(&mut self, layer: usize) {
        let width = self.width;
        let experts = self.size(&["num_experts", "num_local_experts", "moe_num_experts"]);
        if experts == 0 || layer < self.size(&["moe_layer_start_index"]) {
            self.feed_forward("mlp", self.size(&["intermediate_size"]));
        } else {
            let block = if self.family == "mixtral" {
                "block_sparse_moe"
            } else {
                "mlp"
            };
            let hidden = self.size(&["moe_intermediate_size", "intermediate_size"]);
            self.weight(&format!("{block}.gate"), &[experts, width]);
            for expert in 0..experts {
                self.feed_forward(&format!("{block}.experts.{expert}"), hidden);
            }
            if self.family == "ernie4_5_moe" {
                self.tensor("mlp.moe_statics.e_score_correction_bias", &[1, experts]);
                self.feed_forward("mlp.shared_experts", hidden * self.size(&["moe_num_shared_experts"]));
            } else if let shared @ 1.. = self.size(&["shared_expert_intermediate_size"]) {
                self.feed_forward("mlp.shared_expert", shared);
                self.weight("mlp.shared_expert_gate", &[1, width]);
            }
        }
    }
}

/// Returns the name and shape of every tensor of the model that `config` describes.
pub fn tensors(config: &Json) -> Vec<(String, Vec<usize>)> {
    let family = config["model_type"].as_str().unwrap_or_default();
    let mut layout = Layout {
        config,
        family,
        width: 0,
        prefix: String::new(),
        tensors: Vec::new(),
    };
    let width = layout.size(&["hidden_size"]);
    let vocabulary = layout.size(&["vocab_size"]);
    let layers = layout.size(&["num_hidden_layers"]);
    layout.width = width;

    let embedding = match family {
        "maple" => "model.word_embeddings",
        "spark2_5" => "model.embedding",
        _ => "model.embed_tokens",
    };
    layout.weight(embedding, &[vocabulary, width]);
    layout.weight(
        if family == "lfm2" {
            "model.embedding_norm"
        } else {
            "model.norm"
        },
        &[width],
    );
    if config["tie_word_embeddings"] != true {
        layout.weight("lm_head", &[vocabulary, width]);
    }
    let per_layer_width = layout.size(&["hidden_size_per_layer_input"]);
    if per_layer_width > 0 {
        layout.weight("model.embed_tokens_per_layer", &[vocabulary, layers * per_layer_width]);
        layout.weight("model.per_layer_model_projection", &[layers * per_layer_width, width]);
        layout.weight("model.per_layer_projection_norm", &[per_layer_width]);
    }
    for layer in 0..layers {
        layout.prefix = format!("model.layers.{layer}.");
        layout.layer(layer);
    }
    if config["mtp_num_hidden_layers"] == 1 {
        // The block for multi-token prediction has a layer with full attention.
        layout.prefix = "mtp.layers.0.".into();
        let is_full = |&layer: &usize| config["layer_types"][layer] == "full_attention";
        layout.layer((0..layers).find(is_full).unwrap_or(0));
        layout.prefix = "mtp.".into();
        layout.weight("fc", &[width, 2 * width]);
        for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
            layout.weight(norm, &[width]);
        }
    }
    layout.tensors
}
