//! Turns a checkpoint's tensors into a GGUF's: renamed, split, stacked and reordered, all without reading them.

use std::collections::BTreeMap;

use crate::arch::{COMMON_NAMES, Family, Hyperparameters, file_order};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// Parts of names that mark what a text model does not use: buffers, other media, and extra prediction heads.
const UNUSED: &[&str] = &[
    ".rotary_emb.inv_freq",
    ".attention.bias",
    ".attention.masked_bias",
    ".input_scale",
    "vision_",
    "vision.",
    "visual.",
    "audio_",
    "audio.",
    "projector.",
    "_vision",
    "_audio",
    "model.mtp_",
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    layer: Option<usize>,
    /// As in the table of names, so possibly several joined by `+`.
    stems: &'static str,
    suffix: &'static str,
}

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

pub(super) fn map(family: &Family, stored: Vec<Tensor>) -> Result<Mapped> {
    let mut mapped = BTreeMap::<_, BTreeMap<_, _>>::new();
    for tensor in stored
        .into_iter()
        .filter(|tensor| !UNUSED.iter().any(|mark| tensor.name.contains(mark)))
    {
        let mut name = tensor.name.replace("language_model.", "").replace("ernie.", "model.");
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
        if !tensor.ty.is_float() || tensor.weight_count() == 0 {
            return Err(tensor.fault("it is empty, or of a type other than F32, F16, BF16 and FP8"));
        }
        let (stems, suffix) = stems
            .strip_suffix(".bias")
            .map_or((stems, suffix), |stem| (stem, ".bias"));
        if let Some(twin) = mapped
            .entry(Target { layer, stems, suffix })
            .or_default()
            .insert(expert, tensor)
        {
            return Err(twin.fault("the checkpoint has it under two names"));
        }
    }
    Ok(Mapped(mapped))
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

    pub fn embedding_rows(&self) -> Result<usize, String> {
        self.find("token_embd")
            .map(Tensor::row_count)
            .ok_or_else(|| "the token embedding is missing".into())
    }

    /// Holds `tie_word_embeddings` against the tensors that are there.
    pub fn reconcile_output(&mut self, tied: Option<bool>, progress: &dyn Progress) -> Result<(), String> {
        match (tied, self.find("output").zip(self.find("token_embd"))) {
            (Some(false), None) => {
                return Err("tie_word_embeddings is false in config.json, but lm_head.weight is missing".into());
            }
            (Some(true), Some((output, embedding))) if output.runs_of_values().ne(embedding.runs_of_values()) => {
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
            let whole = stack(experts)?;
            let prefix = target.layer.map_or(String::new(), |layer| format!("blk.{layer}."));
            let stems: Vec<_> = target.stems.split('+').collect();
            let layer = target.layer.and_then(|layer| hyperparameters.layers.get(layer));
            let shares = match layer {
                Some(layer) if stems.len() == 3 => vec![layer.query_width(), layer.kv_width(), layer.kv_width()],
                _ => vec![1; stems.len()],
            };
            for (stem, mut tensor) in stems.iter().zip(split(whole, &shares)?) {
                tensor.name = format!("{prefix}{stem}{}", target.suffix);
                if tensor.shape.is_empty() {
                    tensor.shape = vec![1];
                }
                // Vectors and routers are always kept in full precision.
                if tensor.shape.len() == 1 || target.suffix != ".weight" || *stem == "ffn_gate_inp" {
                    tensor.ty = TensorType::F32;
                }
                match layer.filter(|_| hyperparameters.family.reorders_qk && matches!(*stem, "attn_q" | "attn_k")) {
                    Some(layer) => tensors.push(reorder_heads(tensor, layer.head_dim)?),
                    None => tensors.push(tensor),
                }
            }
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

/// Divides the rows of each matrix in proportion to `shares`. A vector's values are divided likewise.
fn split(whole: Tensor, shares: &[usize]) -> Result<Vec<Tensor>> {
    if shares.len() == 1 {
        return Ok(vec![whole]);
    }
    let axis = usize::from(whole.shape.len() > 1);
    let rows = whole.shape.get(axis).copied().unwrap_or(1);
    let total = shares.iter().sum::<usize>();
    if !rows.is_multiple_of(total) {
        return Err(whole.fault(format!("its {rows} rows do not divide as {shares:?}")));
    }
    let row_len = if axis == 1 { whole.row_len() } else { 1 };
    let matrices = whole.shape.iter().skip(2).product::<usize>();
    let mut start = 0;
    let pieces = shares.iter().map(|share| {
        let mut piece = whole.clone();
        piece.shape[axis] = rows / total * share;
        let first_rows = (0..matrices).map(|matrix| matrix * rows + start);
        piece.parts = first_rows
            .map(|first| whole.parts[0].rows(first..first + piece.shape[axis], row_len))
            .collect();
        start += piece.shape[axis];
        piece
    });
    Ok(pieces.collect())
}

/// Makes the dimensions that RoPE turns together adjacent.
fn reorder_heads(mut tensor: Tensor, head_dim: usize) -> Result<Tensor> {
    let shape = tensor.shape.clone();
    if let [len] = shape[..] {
        tensor.shape = vec![1, len];
    }
    if !tensor.row_count().is_multiple_of(head_dim) || head_dim % 2 == 1 {
        return Err(tensor.fault(format!(
            "its {} rows are not whole heads of an even size {head_dim}",
            tensor.row_count()
        )));
    }
    tensor.reordered_head = Some(head_dim);
    Ok(match shape[..] {
        [len] => Tensor::from_values(&tensor.name, &shape, &tensor.values(0..len), tensor.file.clone()),
        _ => tensor,
    })
}
