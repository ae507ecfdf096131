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
        })
    }

    pub fn serves_as_output(&self, name: &str) -> bool {
        name == "output.weight" || (self.tied && is_embedding(name))
    }

    /// The type for a tensor, and the rule behind it.
    pub fn choose(&mut self, name: &str, row_len: usize) -> (T, &'static str) {
        let eight_experts = self.experts == 8;
        let (ty, rule) = if self.serves_as_output(name) {
            let eight_bits = self.is_falcon || self.base == T::Q8_0 || !self.base.fits(row_len);
            (if eight_bits { T::Q8_0 } else { T::Q6_K }, "mix: output matrix")
        } else if is_embedding(name) && self.file_type == F::TQ2_0 {
            (T::Q4_K, "mix: embedding")
        } else if is_value_matrix(name) {
            self.values_seen += 1;
            (
                if eight_experts {
                    T::Q8_0
                } else {
                    self.value_type(self.values_seen - 1)
                },
                "mix: attention values",
            )
        } else if name.contains("ffn_down") {
            self.downs_seen += 1;
            let numbered = layer_of(name).filter(|_| self.experts > 1).map(|(layer, _)| layer);
            (
                self.down_type(numbered.unwrap_or(self.downs_seen - 1)),
                "mix: feed-forward output",
            )
        } else if eight_experts && name.contains("attn_k.weight") {
            (T::Q8_0, "mix: eight experts")
        } else if eight_experts
            && !self.is_falcon
            && name.contains("attn_output.weight")
            && matches!(self.base, T::Q4_K | T::IQ4_NL)
        {
            (T::Q5_K, "mix: eight experts")
        } else {
            (self.base, "")
        };
        (ty, if ty == self.base { "base type" } else { rule })
    }

    fn value_type(&self, index: usize) -> T {
        match self.file_type {
            F::Q4_K_M | F::Q5_K_M if deserves_more(index, self.value_matrices) => T::Q6_K,
            F::Q4_K_S if index < 4 => T::Q5_K,
            F::Q4_K_S | F::Q4_K_M if self.is_70b => T::Q5_K,
            F::IQ4_NL if self.heads_per_kv_head >= 4 => T::Q5_K,
            _ => self.base,
        }
    }

    fn down_type(&self, layer: usize) -> T {
        let early = layer < self.layers / 8;
        let more = deserves_more(layer, self.layers);
        match self.file_type {
            F::Q4_K_M if self.is_falcon && layer >= self.layers / 16 && more => T::Q5_K,
            F::Q4_K_M | F::Q5_K_M if more => T::Q6_K,
            F::Q4_K_S if early && !self.is_falcon => T::Q5_K,
            F::IQ4_NL if early && !self.has_imatrix => T::Q5_K,
            F::Q4_0 if early && self.has_imatrix => T::Q4_1,
            F::Q5_0 if early && self.has_imatrix => T::Q5_1,
            _ => self.base,
        }
    }
}
