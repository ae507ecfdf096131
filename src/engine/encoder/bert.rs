//! The forward pass of BERT.
//!
//! ```text
//! x = norm(token embedding + position embedding + token type embedding)    [T, E]
//! for each layer:
//!     x = norm(x + output(attention(q(x), k(x), v(x))))                    [T, E]
//!     x = norm(x + down(gelu(up(x))))                                      [T, E]
//! ```
//!
//! T is the number of tokens in the batch, whose texts follow one another without padding, and E the model's width.

use ggmill_kernels::Isa;

use super::Input;
use crate::arch::Bert;
use crate::engine::tensor_loader::TensorLoader;
use crate::ops::{self, BidirectionalAttention, Linear, Pool, Rows};
use crate::source::{Source, Tensor};

/// LayerNorm (Ba et al., arXiv 1607.06450): `weight ⊙ (x − mean(x)) / √(variance(x) + ε) + bias`.
struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl LayerNorm {
    fn load(loader: &TensorLoader, stem: &str) -> Self {
        let norm = loader.norm(stem);
        Self {
            weight: norm.weight,
            bias: loader.vector(&format!("{stem}.bias")),
            epsilon: norm.epsilon,
        }
    }

    fn apply_to_row(&self, row: &mut [f32]) {
        Isa::best().layer_norm(row, &self.weight, &self.bias, self.epsilon);
    }

    /// Computes `x = norm(x + addend)`.
    fn add_and_apply(&self, pool: &Pool, x: &mut Rows, addend: &Rows) {
        x.update(pool, |token, row| {
            ops::add_assign(row, addend.row(token));
            self.apply_to_row(row);
        });
    }
}

struct Layer {
    qkv: [Linear; 3],
    output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

/// The weights of a BERT model.
pub(super) struct BertModel {
    head_dim: usize,
    /// The tables of the tokens', the positions' and the token types' embeddings.
    embeddings: [Tensor; 3],
    embedding_norm: LayerNorm,
    layers: Vec<Layer>,
}

impl BertModel {
    /// Loads a model whose tensors have been checked against `bert`.
    pub fn load(source: &Source, bert: &Bert) -> Self {
        let mut layers = Vec::new();
        for index in 0..bert.layer_count {
            let loader = TensorLoader::with_epsilon(source, bert.epsilon, Some(index));
            layers.push(Layer {
                qkv: ["attn_q", "attn_k", "attn_v"].map(|stem| loader.matrix(stem)),
                output: loader.matrix("attn_output"),
                attention_norm: LayerNorm::load(&loader, "attn_output_norm"),
                up: loader.matrix("ffn_up"),
                down: loader.matrix("ffn_down"),
                output_norm: LayerNorm::load(&loader, "layer_output_norm"),
            });
        }
        let loader = TensorLoader::with_epsilon(source, bert.epsilon, None);
        Self {
            head_dim: bert.width / bert.heads,
            embeddings: ["token_embd", "position_embd", "token_types"].map(|stem| loader.weight(stem).clone()),
            embedding_norm: LayerNorm::load(&loader, "token_embd_norm"),
            layers,
        }
    }

    /// Returns the final states of all tokens of `inputs`, none of which may be longer than the context. `[T, E]`
    pub fn forward(&self, pool: &Pool, inputs: &[Input]) -> Rows {
        let text_lens: Vec<usize> = inputs.iter().map(|input| input.tokens.len()).collect();
        let mut x = self.embed(pool, inputs);
        for layer in &self.layers {
            let [queries, keys, values] = Linear::apply_all(&layer.qkv, pool, &x);
            let attention = BidirectionalAttention {
                queries: &queries,
                keys: &keys,
                values: &values,
                head_dim: self.head_dim,
                scale: 1.0 / (self.head_dim as f32).sqrt(),
                reach: None,
            };
            let attended = layer.output.apply(pool, &attention.attend(pool, &text_lens));
            layer.attention_norm.add_and_apply(pool, &mut x, &attended);

            let mut hidden = layer.up.apply(pool, &x);
            hidden.update(pool, |_, row| Isa::best().gelu(row));
            layer
                .output_norm
                .add_and_apply(pool, &mut x, &layer.down.apply(pool, &hidden));
        }
        x
    }

    /// Sums the three embeddings of each token, and normalizes the sum. `[T, E]`
    fn embed(&self, pool: &Pool, inputs: &[Input]) -> Rows {
        let [token_table, _, type_table] = &self.embeddings;
        let mut rows_in_tables = Vec::new();
        for input in inputs {
            for (position, &token) in input.tokens.iter().enumerate() {
                let is_in_second_text = input.second_text_start.is_some_and(|start| position >= start);
                let token_type = usize::from(is_in_second_text).min(type_table.row_count() - 1);
                rows_in_tables.push([token as usize, position, token_type]);
            }
        }
        let mut x = Rows::zeros(rows_in_tables.len(), token_table.row_len());
        x.update(pool, |index, row| {
            for (table, table_row) in self.embeddings.iter().zip(rows_in_tables[index]) {
                ops::add_assign(row, &table.values(table_row..table_row + 1));
            }
            self.embedding_norm.apply_to_row(row);
        });
        x
    }
}
