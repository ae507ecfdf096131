//! The names and shapes of each family's tensors, as its published checkpoints have them.

use serde_json::Value as Json;

struct Layout<'a> {
    config: &'a Json,
    family: &'a str,
    width: usize,
    prefix: String,
    tensors: Vec<(String, Vec<usize>)>,
}

impl Layout<'_> {
    /// The first of `settings` that is there, or 0.
    fn size(&self, settings: &[&str]) -> usize {
        settings
            .iter()
            .find_map(|setting| self.config[setting].as_u64())
            .unwrap_or(0) as usize
    }

    fn raw(&mut self, name: &str, shape: &[usize]) {
        self.tensors.push((format!("{}{name}", self.prefix), shape.into()));
    }

    fn weight(&mut self, stem: &str, shape: &[usize]) {
        self.raw(&format!("{stem}.weight"), shape);
    }

    fn linear(&mut self, stem: &str, rows: usize, columns: usize, biased: bool) {
        self.weight(stem, &[rows, columns]);
        if biased {
            self.raw(&format!("{stem}.bias"), &[rows]);
        }
    }

    fn feed_forward(&mut self, stem: &str, hidden: usize) {
        let names = match self.family {
            "mixtral" | "lfm2" => ["w1", "w3", "w2"],
            "phi3" => {
                self.weight("mlp.gate_up_proj", &[2 * hidden, self.width]);
                return self.weight("mlp.down_proj", &[self.width, hidden]);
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

    fn attention(&mut self, layer: usize, shares_cache: bool) {
        let is_full = self.config["layer_types"][layer] == "full_attention";
        let head = self.size(if is_full {
            &["global_head_dim", "head_dim"]
        } else {
            &["head_dim"]
        });
        let heads = self.size(&["num_attention_heads"]);
        let width = self.width;
        let queries = heads * head;
        let keys_are_values = is_full && self.config["attention_k_eq_v"] == true;
        let keys = head
            * self.size(&[if keys_are_values {
                "num_global_key_value_heads"
            } else {
                "num_key_value_heads"
            }]);
        if self.family == "phi3" {
            self.weight("self_attn.qkv_proj", &[queries + 2 * keys, width]);
            return self.weight("self_attn.o_proj", &[width, queries]);
        }
        if self.family == "spark2_5" {
            self.weight("self_attn.q_k_v_proj", &[queries + 2 * keys, width]);
            self.weight("self_attn.g_proj", &[heads, width]);
            return self.weight("self_attn.out_proj", &[width, queries]);
        }
        let biased = self.config["attention_bias"] == true;
        let gates = if self.family.starts_with("qwen3_5") { queries } else { 0 };
        let parts = if shares_cache {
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
        for (part, rows) in [("q", queries + gates), ("k", keys), ("v", keys)]
            .into_iter()
            .take(parts)
        {
            self.linear(
                &format!("self_attn.{part}_proj"),
                rows,
                width,
                biased || self.family == "qwen2",
            );
            if part != "v" && has_norms {
                self.weight(&format!("self_attn.{part}_{norm}"), &[head]);
            }
        }
        self.linear(&format!("self_attn.{output}"), width, queries, biased);
        if self.family == "gpt_oss" {
            self.raw("self_attn.sinks", &[heads]);
        }
    }

    fn delta_net(&mut self) {
        let head = self.size(&["linear_key_head_dim"]);
        let heads = self.size(&["linear_num_value_heads"]);
        let channels = head * (heads + 2 * self.size(&["linear_num_key_heads"]));
        for (part, rows) in [("qkv", channels), ("z", heads * head), ("a", heads), ("b", heads)] {
            self.weight(&format!("linear_attn.in_proj_{part}"), &[rows, self.width]);
        }
        self.weight(
            "linear_attn.conv1d",
            &[channels, 1, self.size(&["linear_conv_kernel_dim"])],
        );
        self.raw("linear_attn.A_log", &[heads]);
        self.raw("linear_attn.dt_bias", &[heads]);
        self.weight("linear_attn.norm", &[head]);
        self.weight("linear_attn.out_proj", &[self.width, heads * head]);
    }

    fn convolution(&mut self) {
        self.weight("conv.in_proj", &[3 * self.width, self.width]);
        self.weight("conv.conv", &[self.width, 1, self.size(&["conv_L_cache"])]);
        self.weight("conv.out_proj", &[self.width, self.width]);
    }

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
        norms.iter().for_each(|norm| self.weight(norm, &[self.width]));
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

    fn transposed_experts(&mut self) {
        let [width, hidden, experts] = [
            self.width,
            self.size(&["intermediate_size"]),
            self.size(&["num_local_experts"]),
        ];
        self.linear("mlp.router", experts, width, true);
        for (part, inputs, outputs) in [("gate_up", width, 2 * hidden), ("down", hidden, width)] {
            self.raw(&format!("mlp.experts.{part}_proj"), &[experts, inputs, outputs]);
            self.raw(&format!("mlp.experts.{part}_proj_bias"), &[experts, outputs]);
        }
    }

    fn gemma4_feed_forward(&mut self, shares_cache: bool) {
        let width = self.width;
        let is_doubled = shares_cache && self.config["use_double_wide_mlp"] == true;
        self.feed_forward(
            "mlp",
            self.size(&["intermediate_size"]) * if is_doubled { 2 } else { 1 },
        );
        self.raw("layer_scalar", &[1]);
        if let input @ 1.. = self.size(&["hidden_size_per_layer_input"]) {
            self.weight("post_per_layer_input_norm", &[width]);
            self.weight("per_layer_input_gate", &[input, width]);
            self.weight("per_layer_projection", &[width, input]);
        }
        if let experts @ 1.. = self.size(&["num_experts"]) {
            let hidden = self.size(&["moe_intermediate_size"]);
            self.weight("router.proj", &[experts, width]);
            self.raw("router.scale", &[width]);
            self.raw("router.per_expert_scale", &[experts]);
            self.raw("experts.gate_up_proj", &[experts, 2 * hidden, width]);
            self.raw("experts.down_proj", &[experts, width, hidden]);
            for norm in [
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            ] {
                self.weight(norm, &[width]);
            }
        }
    }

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
            (0..experts).for_each(|expert| self.feed_forward(&format!("{block}.experts.{expert}"), hidden));
            if self.family == "ernie4_5_moe" {
                self.raw("mlp.moe_statics.e_score_correction_bias", &[1, experts]);
                self.feed_forward("mlp.shared_experts", hidden * self.size(&["moe_num_shared_experts"]));
            } else if let shared @ 1.. = self.size(&["shared_expert_intermediate_size"]) {
                self.feed_forward("mlp.shared_expert", shared);
                self.weight("mlp.shared_expert_gate", &[1, width]);
            }
        }
    }
}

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
    if let input @ 1.. = layout.size(&["hidden_size_per_layer_input"]) {
        layout.weight("model.embed_tokens_per_layer", &[vocabulary, layers * input]);
        layout.weight("model.per_layer_model_projection", &[layers * input, width]);
        layout.weight("model.per_layer_projection_norm", &[input]);
    }
    for layer in 0..layers {
        layout.prefix = format!("model.layers.{layer}.");
        layout.layer(layer);
    }
    layout.tensors
}
