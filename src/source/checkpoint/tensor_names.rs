//! Maps a checkpoint's tensors to GGUF's, by name.
//!
//! Each name is cleared of the prefixes that training wrappers add, and looked up in the model family's table and then
//! in [`COMMON_NAMES`]. So `model.layers.3.self_attn.q_proj.weight` becomes `blk.3.attn_q.weight`. Tensors that the
//! text model does not use are dropped, and the experts of a layer are stacked into one tensor. `layout` then gives
//! each tensor the shape and order that GGUF has for it.

use std::collections::BTreeMap;

use super::layout::{Target, permute_columns, transpose_experts};
use crate::arch::{COMMON_NAMES, Family, Hyperparameters, file_order};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::parts::{AUDIO, LeftOut, MTP, VISION};

/// The components of a checkpoint that are not part of the text model, each with the substrings that mark its tensors.
const NON_TEXT_COMPONENTS: &[(&str, &[&str])] = &[
    (
        VISION,
        &["vision_", "vision.", "visual.", "projector.", "connector.", "_vision"],
    ),
    (AUDIO, &["audio_", "audio.", "_audio"]),
    (MTP, &["model.mtp_", "mtp."]),
];

/// Substrings that mark tensors which are dropped without a report: buffers, heads that are only for training, and the
/// scales for quantizing activations.
const UNUSED_TENSOR_MARKERS: &[&str] = &[
    ".rotary_emb.inv_freq",
    ".position_ids",
    "v_head.",
    ".attention.bias",
    ".attention.masked_bias",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".activation_scale",
];

/// The prefixes that a name gets from wrappers around the whole model: for training on several GPUs, for PEFT, and for
/// `torch.compile`.
const WRAPPER_PREFIXES: &[&str] = &["module.", "_forward_module.", "base_model.model.", "_orig_mod."];

/// Replacements that are made anywhere in a name, in this order. They remove the wrappers around single modules, and
/// turn the spellings of other tools into those of the name tables.
const NAME_REPLACEMENTS: &[(&str, &str)] = &[
    ("_orig_mod.", ""),
    ("_fsdp_wrapped_module.", ""),
    ("_checkpoint_wrapped_module.", ""),
    ("token_adapter.", ""),
    ("base_layer.", ""),
    ("original_module.", ""),
    ("language_model.", ""),
    ("text_model.", ""),
    ("ernie.", "model."),
    ("model.model.", "model."),
    ("model.lm_head", "lm_head"),
    ("switch_mlp.", "experts."),
];

const EMBEDDING: Target = Target {
    layer: None,
    stems: "token_embd",
    suffix: ".weight",
};
const OUTPUT: Target = Target {
    layer: None,
    stems: "output",
    suffix: ".weight",
};

/// The checkpoint's tensors that make up one GGUF tensor, by expert number. If they are not stored one for each expert,
/// there is a single tensor under the key `None`.
type TensorsByExpert = BTreeMap<Option<usize>, Tensor>;

/// A checkpoint's tensors, grouped by the GGUF tensor that they become.
pub(super) struct TensorsByTarget(BTreeMap<Target, TensorsByExpert>);

impl TensorsByTarget {
    /// Looks up each tensor's name. It fails on a name that the family does not have.
    pub fn new(family: &Family, tensors: Vec<Tensor>) -> Result<Self> {
        let mut by_target = BTreeMap::<Target, TensorsByExpert>::new();
        for tensor in tensors {
            let Some((target, expert)) = find_target(family, &tensor)? else {
                continue;
            };
            if let Some(duplicate) = by_target.entry(target).or_default().insert(expert, tensor) {
                return Err(duplicate.error("the checkpoint has it under two names"));
            }
        }
        Ok(Self(by_target))
    }

    /// Returns the tensor for a target that has no experts.
    fn get(&self, target: &Target) -> Option<&Tensor> {
        self.0.get(target)?.get(&None)
    }

    /// Checks the config's `tie_word_embeddings` against the tensors. GGUF shows tied embeddings by having no output
    /// matrix, so one that is only the embedding under another name is removed.
    pub fn resolve_tied_embeddings(
        &mut self,
        tie_word_embeddings: Option<bool>,
        progress: &dyn Progress,
    ) -> Result<(), String> {
        let must_be_tied = tie_word_embeddings == Some(true);
        let must_be_untied = tie_word_embeddings == Some(false);
        match (self.get(&EMBEDDING), self.get(&OUTPUT)) {
            // PyTorch's files list a tied matrix under both names.
            (Some(embedding), Some(output)) if !must_be_untied && is_same_storage(embedding, output) => {
                self.0.remove(&OUTPUT);
            }
            (Some(embedding), Some(output)) if must_be_tied && !has_same_values(embedding, output) => {
                progress
                    .note("tie_word_embeddings is true, but lm_head.weight differs from the embedding; both are kept");
            }
            // Some writers of safetensors keep a tied matrix only under the name `lm_head`.
            (None, Some(_)) if must_be_tied => {
                let output = self.0.remove(&OUTPUT).unwrap_or_default();
                self.0.insert(EMBEDDING, output);
            }
            (Some(_), None) if must_be_untied => {
                return Err("tie_word_embeddings is false in config.json, but lm_head.weight is missing".into());
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the experts are stacked with a column for each output. A square matrix does not show that, but the fused gate
    /// and up projections and the down projection cannot both be square.
    fn has_transposed_experts(&self, hyperparameters: &Hyperparameters) -> bool {
        let Some(experts) = hyperparameters.layers.iter().find_map(|layer| layer.experts) else {
            return false;
        };
        let is_transposed = |(target, by_expert): (&Target, &TensorsByExpert)| {
            let inputs = match target.stems {
                "ffn_down_exps" => experts.width,
                "ffn_gate_exps+ffn_up_exps" => hyperparameters.width,
                _ => return false,
            };
            by_expert.get(&None).is_some_and(|stack| stack.row_len() != inputs)
        };
        hyperparameters.family.may_transpose_experts && self.0.iter().any(is_transposed)
    }

    /// Stacks the experts, gives each tensor its GGUF name and layout, and sorts them into the order of a GGUF file.
    pub fn into_gguf_tensors(self, hyperparameters: &Hyperparameters) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        let has_transposed_experts = self.has_transposed_experts(hyperparameters);
        for (target, by_expert) in self.0 {
            let mut tensor = stack_experts(by_expert)?;
            if has_transposed_experts && target.stems.ends_with("_exps") {
                tensor =
                    transpose_experts(&tensor).ok_or_else(|| tensor.error("it is not a stack of float matrices"))?;
            }
            tensors.extend(target.convert(tensor, hyperparameters)?);
        }
        for tensor in &mut tensors {
            let name = tensor.name.clone();
            permute_columns(hyperparameters, &name, tensor);
        }
        tensors.sort_by_cached_key(|tensor| file_order(&tensor.name));
        Ok(tensors)
    }
}

/// What [`convert_one`] makes of a tensor.
#[derive(Default)]
pub(in crate::source) struct ConvertedTensor {
    /// The GGUF tensors. There are several if the tensor is split, and none if the text model does not use it.
    pub pieces: Vec<Tensor>,
    /// The number of the expert that the tensor belongs to, if it belongs to a single one.
    pub expert: Option<usize>,
}

/// Renames and splits one tensor and permutes its rows, without stacking experts or touching its columns.
///
/// Adapters use this for anything that has a row for each row of a model's matrix, such as LoRA's B or DoRA's
/// magnitudes.
pub(in crate::source) fn convert_one(hyperparameters: &Hyperparameters, tensor: Tensor) -> Result<ConvertedTensor> {
    let Some((target, expert)) = find_target(hyperparameters.family, &tensor)? else {
        return Ok(ConvertedTensor::default());
    };
    let pieces = target.convert(tensor, hyperparameters)?;
    Ok(ConvertedTensor { pieces, expert })
}

/// Whether a tensor belongs to a PEFT adapter that was saved among the model's own tensors without being merged.
pub(super) fn belongs_to_adapter(name: &str) -> bool {
    [".lora_", ".modules_to_save.", ".trainable_tokens_"]
        .iter()
        .any(|marker| name.contains(marker))
}

/// Removes the prefixes of wrappers, which leaves the name that the model itself has for a tensor.
pub(in crate::source) fn strip_wrapper_prefixes(mut name: &str) -> &str {
    while let Some(rest) = WRAPPER_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}

/// Lists the components that are not part of the text model, such as "vision", with their sizes.
pub(super) fn non_text_components(tensors: &[Tensor]) -> Vec<LeftOut> {
    let mut sizes = BTreeMap::new();
    for tensor in tensors {
        if let Some(component) = non_text_component(&tensor.name) {
            *sizes.entry(component).or_default() += tensor.stored_bytes().len() as u64;
        }
    }
    let left_out = sizes.into_iter().map(|(part, bytes)| LeftOut {
        part: part.into(),
        bytes,
        problem: None,
    });
    left_out.collect()
}

/// Returns those of `tensors` that belong to one of `components`.
pub(super) fn tensors_of(components: &[&str], tensors: &[Tensor]) -> Vec<Tensor> {
    let belongs = |tensor: &&Tensor| non_text_component(&tensor.name).is_some_and(|own| components.contains(&own));
    tensors.iter().filter(belongs).cloned().collect()
}

/// Whether the tensor `name` is dropped without a report.
pub(super) fn is_unused(name: &str) -> bool {
    UNUSED_TENSOR_MARKERS.iter().any(|marker| name.contains(marker))
}

/// Returns the component that the tensor `name` belongs to, unless that is the text model.
pub(in crate::source) fn non_text_component(name: &str) -> Option<&'static str> {
    for (component, markers) in NON_TEXT_COMPONENTS {
        if markers.iter().any(|marker| name.contains(marker)) {
            return Some(component);
        }
    }
    None
}

/// Finds what a tensor becomes in GGUF, and the number of its expert if it has one. It returns `None` for a tensor that
/// the text model does not use.
fn find_target(family: &Family, tensor: &Tensor) -> Result<Option<(Target, Option<usize>)>> {
    if is_unused(&tensor.name) || non_text_component(&tensor.name).is_some() {
        return Ok(None);
    }

    // In the name tables, `~` stands for a layer's prefix and `#` for an expert's number, and names have no suffix.
    let mut name = normalize_name(&tensor.name);
    let layer = replace_number(&mut name, "model.layers.", "~");
    let expert = replace_number(&mut name, ".experts.", ".experts.#");
    let (table_key, suffix) = match name.strip_suffix(".bias") {
        Some(module) => (module, ".bias"),
        None => (name.trim_end_matches(".weight"), ".weight"),
    };
    let mut table = family.names.iter().chain(COMMON_NAMES);
    let Some(&(_, stems)) = table.find(|(key, _)| *key == table_key) else {
        return Err(tensor.error(format!("a {} model has no such tensor", family.name)));
    };

    check_holds_weights(tensor)?;

    // A GGUF name in the table may have a suffix of its own, and `ssm_a` is the one name that has none at all.
    let (stems, suffix) = if let Some(stems) = stems.strip_suffix(".bias") {
        (stems, ".bias")
    } else if let Some(stems) = stems.strip_suffix(".scale") {
        (stems, ".scale")
    } else if stems == "ssm_a" {
        (stems, "")
    } else {
        (stems, suffix)
    };
    Ok(Some((Target { layer, stems, suffix }, expert)))
}

/// Fails unless `tensor` holds floats, or has been joined to the scales that make floats of it.
pub(super) fn check_holds_weights(tensor: &Tensor) -> Result<()> {
    if !(tensor.ty.is_float() || tensor.is_packed()) || tensor.weight_count() == 0 {
        return Err(tensor.error("it is empty, or of a type other than F64, F32, F16, BF16 and FP8"));
    }
    Ok(())
}

/// Returns the name that a tensor would have in a plain `…ForCausalLM` model of transformers.
pub(super) fn normalize_name(name: &str) -> String {
    let mut name = strip_wrapper_prefixes(name).to_owned();
    for (from, to) in NAME_REPLACEMENTS {
        name = name.replace(from, to);
    }
    // A model that was saved without its language-model head lacks this prefix.
    if !name.starts_with("model.") && !name.starts_with("lm_head") {
        name.insert_str(0, "model.");
    }
    name
}

/// If `name` has `prefix` followed by a number, replaces both by `placeholder` and returns the number.
pub(super) fn replace_number(name: &mut String, prefix: &str, placeholder: &str) -> Option<usize> {
    let start = name.find(prefix)?;
    let digits = name[start + prefix.len()..].split('.').next()?;
    let number = digits.parse().ok()?;
    name.replace_range(start..start + prefix.len() + digits.len(), placeholder);
    Some(number)
}

/// Whether two tensors are views of the same bytes.
fn is_same_storage(a: &Tensor, b: &Tensor) -> bool {
    a.segments[0].bytes.as_ptr() == b.segments[0].bytes.as_ptr() && a.shape == b.shape
}

/// Compares two tensors by reading them, one chunk at a time.
fn has_same_values(a: &Tensor, b: &Tensor) -> bool {
    a.value_chunks().eq(b.value_chunks())
}

/// Stacks the experts' matrices along a new last dimension, without copying them. A tensor that belongs to no single
/// expert is returned as it is.
fn stack_experts(mut by_expert: TensorsByExpert) -> Result<Tensor> {
    let (first_number, mut stack) = by_expert.pop_first().expect("each target has a tensor");
    if first_number.is_none() && by_expert.is_empty() {
        return Ok(stack);
    }
    if first_number != Some(0) {
        return Err(stack.error("the experts' numbers must start at 0"));
    }
    // Each expert adds one segment, so the number of segments is the number that the next expert must have.
    for (number, expert) in by_expert {
        // In a quantized checkpoint, some experts may have an exact type that others lack.
        let has_fitting_type = expert.ty == stack.ty || (expert.is_packed() && stack.is_packed());
        if number != Some(stack.segments.len()) || expert.shape != stack.shape || !has_fitting_type {
            return Err(expert.error("the expert before it is missing, or has another shape or type"));
        }
        if expert.ty != stack.ty {
            stack.ty = TensorType::F32;
        }
        stack.segments.extend(expert.segments);
    }
    stack.shape.push(stack.segments.len());
    Ok(stack)
}
