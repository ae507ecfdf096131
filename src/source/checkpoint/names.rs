//! Turns a checkpoint's tensors into a GGUF's: finds each one's name, and stacks the experts.

use std::collections::BTreeMap;

use super::arrange::{Target, reorder_columns};
use crate::arch::{COMMON_NAMES, Family, Hyperparameters, file_order};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// What a text model leaves out, and the parts of names that mark it.
const OTHER_PARTS: &[(&str, &[&str])] = &[
    ("vision", &["vision_", "vision.", "visual.", "projector.", "_vision"]),
    ("audio", &["audio_", "audio.", "_audio"]),
    ("multi-token prediction", &["model.mtp_", "mtp."]),
];

/// Parts of names that mark buffers, and heads for training.
const UNUSED: &[&str] = &[
    ".rotary_emb.inv_freq",
    ".position_ids",
    "v_head.",
    ".attention.bias",
    ".attention.masked_bias",
    ".input_scale",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".activation_scale",
];

/// What wrappers put before a name: for several GPUs, compiling, and PEFT.
const WRAPPERS_BEFORE: &[&str] = &["module.", "_forward_module.", "base_model.model."];
/// What they put anywhere in it, and other tools' spellings.
const RESPELLINGS: &[(&str, &str)] = &[
    ("_orig_mod.", ""),
    ("_fsdp_wrapped_module.", ""),
    ("_checkpoint_wrapped_module.", ""),
    ("token_adapter.", ""),
    ("base_layer.", ""),
    ("original_module.", ""),
    ("language_model.", ""),
    ("ernie.", "model."),
    ("model.model.", "model."),
    ("model.lm_head", "lm_head"),
    ("switch_mlp.", "experts."),
];

/// For each GGUF tensor, the checkpoint's tensors that make it, by expert number.
pub(super) struct Mapped(BTreeMap<Target, BTreeMap<Option<usize>, Tensor>>);

/// Replaces `prefix` and the number after it by `mark`.
fn take_number(name: &mut String, prefix: &str, mark: &str) -> Option<usize> {
    let start = name.find(prefix)?;
    let digits = name[start + prefix.len()..].split('.').next()?;
    let number = digits.parse().ok()?;
    name.replace_range(start..start + prefix.len() + digits.len(), mark);
    Some(number)
}

/// Whether this is PEFT's, saved with the model's own before they were merged.
pub(super) fn belongs_to_adapter(name: &str) -> bool {
    [".lora_", ".modules_to_save.", ".trainable_tokens_"]
        .iter()
        .any(|mark| name.contains(mark))
}

/// The name that the model itself has for a tensor.
pub(in crate::source) fn without_wrappers(mut name: &str) -> &str {
    while let Some(rest) = WRAPPERS_BEFORE
        .iter()
        .chain(&["_orig_mod."])
        .find_map(|wrapper| name.strip_prefix(wrapper))
    {
        name = rest;
    }
    name
}

fn other_part(tensor: &Tensor) -> Option<&'static str> {
    let is_marked = |marks: &[&str]| marks.iter().any(|mark| tensor.name.contains(mark));
    OTHER_PARTS
        .iter()
        .find(|(_, marks)| is_marked(marks))
        .map(|(part, _)| *part)
}

/// The parts that a text model leaves out, and the bytes of each.
pub(super) fn left_out(stored: &[Tensor]) -> BTreeMap<&'static str, u64> {
    let mut parts = BTreeMap::new();
    for tensor in stored {
        if let Some(part) = other_part(tensor) {
            *parts.entry(part).or_default() += tensor.parts[0].bytes.len() as u64;
        }
    }
    parts
}

/// Where a tensor goes, and its expert's number. `None` if the text model does not use it.
fn locate(family: &Family, tensor: &Tensor) -> Result<Option<(Target, Option<usize>)>> {
    if other_part(tensor).is_some() || UNUSED.iter().any(|mark| tensor.name.contains(mark)) {
        return Ok(None);
    }
    let bare = without_wrappers(&tensor.name).to_owned();
    let mut name = RESPELLINGS
        .iter()
        .fold(bare, |name, (theirs, ours)| name.replace(theirs, ours));
    if !name.starts_with("model.") && !name.starts_with("lm_head") {
        name.insert_str(0, "model."); // A bare model, saved with no head.
    }
    let layer = take_number(&mut name, "model.layers.", "~");
    let expert = take_number(&mut name, ".experts.", ".experts.#");
    let (stem, suffix) = name
        .strip_suffix(".bias")
        .map_or((name.trim_end_matches(".weight"), ".weight"), |stem| (stem, ".bias"));
    let Some(&(_, stems)) = family
        .names
        .iter()
        .chain(COMMON_NAMES)
        .find(|(known, _)| *known == stem)
    else {
        return Err(tensor.fault(format!("a {} model has no such tensor", family.name)));
    };
    let is_mxfp4 = tensor.ty == TensorType::MXFP4 && stems.ends_with("_exps") && suffix == ".weight";
    if !(tensor.ty.is_float() || is_mxfp4) || tensor.weight_count() == 0 {
        return Err(tensor.fault("it is empty, or of a type other than F64, F32, F16, BF16 and FP8"));
    }
    let own_ending = [".bias", ".scale"]
        .into_iter()
        .find_map(|ending| Some((stems.strip_suffix(ending)?, ending)));
    // One name in GGUF has no ending at all.
    let (stems, suffix) = own_ending.unwrap_or((stems, if stems == "ssm_a" { "" } else { suffix }));
    Ok(Some((Target { layer, stems, suffix }, expert)))
}

pub(super) fn map(family: &Family, stored: Vec<Tensor>) -> Result<Mapped> {
    let mut mapped = BTreeMap::<_, BTreeMap<_, _>>::new();
    for tensor in stored {
        let Some((target, expert)) = locate(family, &tensor)? else {
            continue;
        };
        if let Some(twin) = mapped.entry(target).or_default().insert(expert, tensor) {
            return Err(twin.fault("the checkpoint has it under two names"));
        }
    }
    Ok(Mapped(mapped))
}

/// What one tensor becomes by itself, with its expert's number. Only its rows matter, so it may also be a factor of a
/// matrix, or have a value for each of a matrix's rows.
pub(in crate::source) fn convert(
    hyperparameters: &Hyperparameters,
    tensor: Tensor,
) -> Result<(Vec<Tensor>, Option<usize>)> {
    match locate(hyperparameters.family, &tensor)? {
        Some((target, expert)) => Ok((target.arrange(tensor, hyperparameters)?, expert)),
        None => Ok((Vec::new(), None)),
    }
}

impl Mapped {
    fn global(stems: &'static str) -> Target {
        Target {
            layer: None,
            stems,
            suffix: ".weight",
        }
    }

    fn find(&self, stem: &'static str) -> Option<&Tensor> {
        self.0.get(&Self::global(stem))?.get(&None)
    }

    /// Holds `tie_word_embeddings` against the tensors that are there.
    pub fn reconcile_output(&mut self, tied: Option<bool>, progress: &dyn Progress) -> Result<(), String> {
        let address = |tensor: &Tensor| (tensor.parts[0].bytes.as_ptr(), tensor.shape.clone());
        match (tied, self.find("output"), self.find("token_embd")) {
            // PyTorch's files list a tied matrix under both names, and some writers of safetensors keep only the head's.
            (_, Some(output), Some(embedding)) if address(output) == address(embedding) && tied != Some(false) => {
                self.0.remove(&Self::global("output"));
            }
            (Some(true), Some(_), None) => {
                let output = self.0.remove(&Self::global("output")).unwrap_or_default();
                self.0.insert(Self::global("token_embd"), output);
            }
            (Some(false), None, Some(_)) => {
                return Err("tie_word_embeddings is false in config.json, but lm_head.weight is missing".into());
            }
            (Some(true), Some(output), Some(embedding)) if output.runs_of_values().ne(embedding.runs_of_values()) => {
                progress
                    .note("tie_word_embeddings is true, but lm_head.weight differs from the embedding; both are kept");
            }
            _ => {}
        }
        Ok(())
    }

    pub fn into_tensors(self, hyperparameters: &Hyperparameters) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for (target, experts) in self.0 {
            tensors.extend(target.arrange(stack(experts)?, hyperparameters)?);
        }
        for tensor in &mut tensors {
            reorder_columns(hyperparameters, &tensor.name.clone(), tensor);
        }
        tensors.sort_by_cached_key(|tensor| file_order(&tensor.name));
        Ok(tensors)
    }
}

/// Lays the experts' matrices end to end. A tensor that belongs to no expert passes through.
fn stack(mut experts: BTreeMap<Option<usize>, Tensor>) -> Result<Tensor> {
    let (number, mut whole) = experts.pop_first().expect("each target has a tensor");
    if number.is_none() && experts.is_empty() {
        return Ok(whole);
    }
    if number != Some(0) {
        return Err(whole.fault("the experts' numbers must start at 0"));
    }
    for (number, expert) in experts {
        if number != Some(whole.parts.len()) || (&expert.shape, expert.ty) != (&whole.shape, whole.ty) {
            return Err(expert.fault("the expert before it is missing, or has another shape or type"));
        }
        whole.parts.extend(expert.parts);
    }
    whole.shape.push(whole.parts.len());
    Ok(whole)
}
