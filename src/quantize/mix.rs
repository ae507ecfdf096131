//! llama-quantize's policy: which tensors are quantized at all, and which of them get more bits than the rest.

use super::FileType as F;
use crate::arch::{Keys, layer_of};
use crate::gguf::Metadata;
use crate::gguf::TensorType as T;
use crate::source::Tensor;

/// Tensors that are small and sensitive, or that llama.cpp uses in operations that take no quantized type.
const KEPT: &[&str] = &[
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_tid2eid.weight",
    "engram_gate.weight",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "ssm_conv1d",
    "shortconv.conv.weight",
    "conv2d_spatial.weight",
    "conv_dw",
    "indexer.k_proj.weight",
    "indexer.q_proj.weight",
    "attn_rel_b.weight",
    ".position_embd",
    "sam.pos_embd",
    "sam.neck.",
    "sam.net_",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
    "a.rvq.codebook",
    "mm.a.code_embd",
];
const KEPT_PREFIXES: &[&str] = &[
    "position_embd.weight",
    "token_types.weight",
    "a.conv1d.",
    "a.gen.wav.quant.",
];
const KEPT_TIME_MIXES: &[&str] = &[
    "first",
    "w0",
    "w1",
    "w2",
    "v0",
    "v1",
    "v2",
    "a0",
    "a1",
    "a2",
    "g1",
    "g2",
    "decay_w1",
    "decay_w2",
    "lerp_fused",
];

pub(super) fn is_quantizable(tensor: &Tensor) -> bool {
    let name = &tensor.name;
    let time_mix = name
        .split_once("time_mix_")
        .and_then(|(_, rest)| rest.strip_suffix(".weight"));
    tensor.trimmed_shape().len() >= 2
        && name.ends_with("weight")
        && !KEPT.iter().any(|part| name.contains(part))
        && !KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !time_mix.is_some_and(|kind| KEPT_TIME_MIXES.contains(&kind))
}

pub(super) fn is_embedding(name: &str) -> bool {
    matches!(name, "token_embd.weight" | "per_layer_token_embd.weight")
}

fn is_value_matrix(name: &str) -> bool {
    [
        "attn_v.weight",
        "attn_qkv.weight",
        "attn_qkv_gate.weight",
        "attn_kv_b.weight",
    ]
    .iter()
    .any(|part| name.contains(part))
}

/// What stands in for `ty` in rows that its blocks do not divide.
pub(super) fn fallback(ty: T, row_len: usize) -> T {
    let substitute = ty.encoder().and_then(|encoder| encoder.substitute.parse::<T>().ok());
    substitute
        .filter(|substitute| substitute.fits(row_len))
        .unwrap_or(T::F16)
}

/// The first and last eighth of the layers, and every third one between.
fn deserves_more(index: usize, count: usize) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

/// Whether llama-quantize refuses to round this tensor without an importance matrix.
pub(super) fn needs_importance(file_type: F, name: &str, ty: T) -> bool {
    let is_coarse =
        matches!(ty, T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS) || (ty, file_type) == (T::Q2_K, F::Q2_K_S);
    is_coarse && !is_embedding(name) && name != "output.weight"
}

/// Counts one more, and returns how many came before it.
fn count(seen: &mut usize) -> usize {
    std::mem::replace(seen, *seen + 1)
}

/// Chooses types for tensors, which it must see in the order of the output.
pub(super) struct Mix {
    file_type: F,
    base: T,
    pub tied: bool,
    has_imatrix: bool,
    is_falcon: bool,
    is_70b: bool,
    layers: usize,
    experts: usize,
    heads_per_kv_head: usize,
    value_matrices: usize,
    values_seen: usize,
    downs_seen: usize,
    gates_and_ups_seen: [usize; 2],
}

impl Mix {
    pub fn new(file_type: F, base: T, metadata: &Metadata, names: &[&str], has_imatrix: bool) -> Result<Self, String> {
        let keys = Keys::new(metadata)?;
        let first_layer = |key| {
            keys.per_layer::<usize>(key)
                .ok()
                .flatten()
                .and_then(|layers| layers.first().copied())
        };
        let layers = keys.optional("block_count")?.unwrap_or(0);
        let heads = first_layer("attention.head_count").unwrap_or(0);
        let kv_heads = first_layer("attention.head_count_kv").unwrap_or(heads);
        Ok(Self {
            file_type,
            base,
            tied: !names.contains(&"output.weight"),
            has_imatrix,
            is_falcon: keys.architecture == "falcon",
            is_70b: matches!(
                (&*keys.architecture, layers),
                ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68)
            ) || (keys.architecture == "llama" && layers == 80 && kv_heads != heads),
            layers,
            experts: keys.optional("expert_count")?.unwrap_or(0),
            heads_per_kv_head: heads.checked_div(kv_heads).unwrap_or(0),
            value_matrices: names.iter().filter(|name| is_value_matrix(name)).count(),
            values_seen: 0,
            downs_seen: 0,
            gates_and_ups_seen: [0; 2],
        })
    }

    pub fn serves_as_output(&self, name: &str) -> bool {
        name == "output.weight" || (self.tied && is_embedding(name))
    }

    /// The type for a tensor, and the rule behind it.
    pub fn choose(&mut self, name: &str, tensor: &Tensor) -> (T, &'static str) {
        let (ty, rule) = if self.file_type == F::MXFP4_MOE {
            let is_stacked = tensor.shape.get(2).is_some_and(|&matrices| matrices > 1);
            (if is_stacked { T::MXFP4 } else { T::Q8_0 }, "mix: not experts")
        } else if self.serves_as_output(name) {
            (self.output_type(tensor.row_len()), "mix: output matrix")
        } else if is_embedding(name) {
            (self.embedding_type(), "mix: embedding")
        } else if is_value_matrix(name) {
            let index = count(&mut self.values_seen);
            (self.value_type(index), "mix: attention values")
        } else if name.contains("ffn_down") {
            let index = count(&mut self.downs_seen);
            let layer = if self.is_iq2() { index } else { self.layer(name, index) };
            (self.down_type(layer), "mix: feed-forward output")
        } else if name.contains("attn_k.weight") && self.experts == 8 {
            (if self.is_iq2() { T::Q4_K } else { T::Q8_0 }, "mix: eight experts")
        } else if name.contains("attn_k.weight") || name.contains("attn_q.weight") {
            (self.query_and_key_type(), "mix: queries and keys")
        } else if name.contains("attn_output.weight") {
            (self.attention_output_type(), "mix: attention output")
        } else if let Some(kind) = ["ffn_gate", "ffn_up"].iter().position(|part| name.contains(part)) {
            let index = count(&mut self.gates_and_ups_seen[kind]);
            (
                self.gate_and_up_type(self.layer(name, index)),
                "mix: feed-forward input",
            )
        } else {
            (self.base, "")
        };
        (ty, if ty == self.base { "base type" } else { rule })
    }

    /// Of a feed-forward tensor that is number `index` of its kind. With experts, a layer may have several.
    fn layer(&self, name: &str, index: usize) -> usize {
        layer_of(name)
            .filter(|_| self.experts > 1)
            .map_or(index, |(layer, _)| layer)
    }

    /// Those mixes have rules of their own.
    fn is_iq2(&self) -> bool {
        matches!(self.base, T::IQ2_XXS | T::IQ2_XS | T::IQ2_S)
    }

    /// What they give their sensitive tensors.
    fn above_iq2(&self) -> T {
        match self.file_type {
            F::IQ2_S | F::IQ2_M => T::IQ3_S,
            _ => T::Q2_K,
        }
    }

    fn output_type(&self, row_len: usize) -> T {
        if self.is_falcon || self.base == T::Q8_0 || !self.base.fits(row_len) {
            T::Q8_0
        } else if self.is_iq2() || self.file_type == F::IQ3_XXS {
            T::Q5_K
        } else {
            T::Q6_K
        }
    }

    fn embedding_type(&self) -> T {
        match self.file_type {
            F::TQ1_0 | F::TQ2_0 => T::Q4_K,
            F::IQ3_XXS => T::IQ3_S,
            _ if self.is_iq2() => self.above_iq2(),
            _ => self.base,
        }
    }

    fn query_and_key_type(&self) -> T {
        match self.file_type {
            F::IQ3_XS => T::IQ3_XXS,
            F::IQ3_XXS => T::IQ2_S,
            _ => self.base,
        }
    }

    fn value_type(&self, index: usize) -> T {
        let is_shared_widely = self.heads_per_kv_head >= 4;
        if self.is_iq2() {
            return if is_shared_widely || self.experts >= 4 {
                T::Q4_K
            } else {
                self.above_iq2()
            };
        }
        let ty = match self.file_type {
            _ if self.experts == 8 => T::Q8_0,
            F::Q4_K_M | F::Q5_K_M if deserves_more(index, self.value_matrices) => T::Q6_K,
            F::Q4_K_S if index < 4 => T::Q5_K,
            F::IQ4_NL | F::IQ4_XS if is_shared_widely => T::Q5_K,
            F::Q3_K_L => T::Q5_K,
            F::Q3_K_M if index < 2 => T::Q5_K,
            F::Q3_K_M | F::IQ3_M => T::Q4_K,
            F::Q2_K | F::Q2_K_S | F::IQ3_XXS | F::IQ3_XS | F::IQ3_S if is_shared_widely => T::Q4_K,
            F::Q2_K => T::Q3_K,
            F::IQ3_XXS if !self.has_imatrix => T::IQ3_S,
            _ => self.base,
        };
        match ty {
            T::Q3_K | T::Q4_K if self.is_70b => T::Q5_K,
            ty => ty,
        }
    }

    fn attention_output_type(&self) -> T {
        let eight_experts = self.experts == 8;
        match self.file_type {
            _ if self.is_iq2() && eight_experts => T::Q5_K,
            F::IQ2_S | F::IQ2_M => T::IQ3_S,
            F::Q3_K_L if self.is_falcon => T::Q4_K,
            _ if self.is_falcon => self.base,
            F::Q2_K | F::Q3_K_S | F::Q3_K_M | F::Q4_K_S | F::Q4_K_M if eight_experts => T::Q5_K,
            F::IQ3_XXS | F::IQ3_XS | F::IQ3_S | F::IQ3_M | F::IQ4_XS | F::IQ4_NL if eight_experts => T::Q5_K,
            _ if eight_experts => self.base,
            F::Q2_K => T::Q3_K,
            F::IQ3_XXS => T::IQ3_S,
            F::Q3_K_M | F::IQ3_M => T::Q4_K,
            F::Q3_K_L => T::Q5_K,
            _ => self.base,
        }
    }

    fn gate_and_up_type(&self, layer: usize) -> T {
        let is_inner = (self.layers / 8..7 * self.layers / 8).contains(&layer);
        if self.file_type == F::IQ3_XS && is_inner {
            T::IQ3_XXS
        } else {
            self.base
        }
    }

    fn down_type(&self, layer: usize) -> T {
        let earliest = layer < self.layers / 16;
        let early = layer < self.layers / 8;
        let more = deserves_more(layer, self.layers);
        match self.file_type {
            F::Q4_K_M if self.is_falcon && !earliest && more => T::Q5_K,
            F::Q4_K_M | F::Q5_K_M if more => T::Q6_K,
            F::Q4_K_S if early && !self.is_falcon => T::Q5_K,
            F::IQ4_NL | F::IQ4_XS if early && !self.has_imatrix => T::Q5_K,
            F::Q4_0 if early && self.has_imatrix => T::Q4_1,
            F::Q5_0 if early && self.has_imatrix => T::Q5_1,
            F::Q3_K_L if self.is_falcon => T::Q4_K,
            F::Q3_K_L => T::Q5_K,
            F::Q3_K_M if earliest => T::Q5_K,
            F::Q3_K_M if more || !self.is_falcon => T::Q4_K,
            F::Q2_K => T::Q3_K,
            F::Q2_K_S | F::IQ3_M if early => T::Q4_K,
            F::IQ3_M if more && self.experts == 8 => T::Q4_K,
            F::IQ3_XXS if !self.has_imatrix && early => T::Q4_K,
            F::IQ3_XXS if !self.has_imatrix => T::Q3_K,
            _ if early && self.is_iq2() => self.above_iq2(),
            _ => self.base,
        }
    }
}
