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
        let names = if self.family == "mixtral" {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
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
        let keys = self.size(&["num_key_value_heads"]) * head;
        if self.family == "spark2_5" {
            self.weight("self_attn.q_k_v_proj", &[queries + 2 * keys, width]);
            self.weight("self_attn.g_proj", &[heads, width]);
            return self.weight("self_attn.out_proj", &[width, queries]);
        }
        let biased = self.config["attention_bias"] == true;
        for (part, rows) in [("q", queries), ("k", keys), ("v", keys)]
            .into_iter()
            .take(if shares_cache { 1 } else { 3 })
        {
            self.linear(
                &format!("self_attn.{part}_proj"),
                rows,
                width,
                biased || self.family == "qwen2",
            );
            if part != "v" && matches!(self.family, "qwen3" | "qwen3_moe" | "maple" | "gemma4_text") {
                self.weight(&format!("self_attn.{part}_norm"), &[head]);
            }
        }
        self.linear("self_attn.o_proj", width, queries, biased);
    }

    fn layer(&mut self, layer: usize) {
        let width = self.width;
        let dense = self.size(&["intermediate_size"]);
        let shares_cache = layer + self.size(&["num_kv_shared_layers"]) >= self.size(&["num_hidden_layers"]);
        self.weight("input_layernorm", &[width]);
        self.weight("post_attention_layernorm", &[width]);
        self.attention(layer, shares_cache);

        let experts = self.size(&["num_experts", "num_local_experts", "moe_num_experts"]);
        if experts == 0 || layer < self.size(&["moe_layer_start_index"]) {
            self.feed_forward(
                "mlp",
                if shares_cache && self.config["use_double_wide_mlp"] == true {
                    2 * dense
                } else {
                    dense
                },
            );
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
            }
        }

        if self.family == "gemma4_text" {
            let input = self.size(&["hidden_size_per_layer_input"]);
            for norm in [
                "pre_feedforward_layernorm",
                "post_feedforward_layernorm",
                "post_per_layer_input_norm",
            ] {
                self.weight(norm, &[width]);
            }
            self.weight("per_layer_input_gate", &[input, width]);
            self.weight("per_layer_projection", &[width, input]);
            self.raw("layer_scalar", &[1]);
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
    layout.weight("model.norm", &[width]);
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
