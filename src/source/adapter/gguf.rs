//! Turns a LoRA adapter in llama.cpp's GGUF format into [`Edit`]s.
//!
//! For each model tensor `NAME` that it changes, such a file has the pair `NAME.lora_a` and `NAME.lora_b`. They are
//! already in GGUF's layout, so they need no renaming or permuting. For a stack of experts, both are stacks too.

use super::{EMBEDDING, Edit};
use crate::common::error::{Error, InFile, Result};
use crate::source::{Change, LowRank, Source, Tensor};

/// The two factors for one tensor of the model.
struct LoraPair<'a> {
    /// The name of the model's tensor.
    tensor_name: &'a str,
    lora_a: &'a Tensor,
    lora_b: &'a Tensor,
}

/// Checks that `adapter` is for a model of this `architecture`, and returns an edit for each matrix that it changes.
pub(super) fn read_edits(adapter: &Source, architecture: &str) -> Result<Vec<Edit>> {
    let adapter_architecture = adapter.metadata.architecture().in_file(&adapter.path)?;
    if adapter_architecture != architecture {
        return Err(Error::file(
            &adapter.path,
            format!("it is an adapter for a {adapter_architecture:.40} model, not for {architecture}"),
        ));
    }
    if adapter.metadata.get("adapter.alora.invocation_tokens").is_some() {
        return Err(Error::file(
            &adapter.path,
            "adapter.alora.invocation_tokens makes it act only after a cue, so it cannot be merged",
        ));
    }
    let alpha: f32 = adapter
        .metadata
        .optional("adapter.lora.alpha")
        .in_file(&adapter.path)?
        .unwrap_or(0.0);

    let mut edits = Vec::new();
    for tensor in &adapter.tensors {
        // llama.cpp ignores the norms that its converter copies into an adapter.
        if tensor.name.ends_with("_norm.weight") {
            continue;
        }
        let Some(pair) = LoraPair::containing(tensor, adapter) else {
            return Err(tensor.error("it is not one of a pair of lora_a and lora_b"));
        };
        tensor.check_readable()?;
        let has_same_experts = pair.lora_a.shape.get(2..) == pair.lora_b.shape.get(2..);
        if tensor.weight_count() == 0 || !has_same_experts {
            return Err(tensor.error("it is empty, or has another number of experts than its partner"));
        }
        // The loop meets each pair twice, and adds its edits at `lora_b`.
        if tensor.name == pair.lora_b.name {
            pair.lora_a.check_readable()?;
            // An empty `lora_a` is refused when the loop reaches it.
            if pair.lora_a.weight_count() > 0 {
                pair.push_edits(alpha, &mut edits);
            }
        }
    }
    Ok(edits)
}

impl<'a> LoraPair<'a> {
    /// Finds the pair in `adapter` that `tensor` is one half of.
    fn containing(tensor: &'a Tensor, adapter: &'a Source) -> Option<Self> {
        let name = &tensor.name;
        let tensor_name = name.strip_suffix(".lora_a").or(name.strip_suffix(".lora_b"))?;
        Some(Self {
            tensor_name,
            lora_a: adapter.tensor(&format!("{tensor_name}.lora_a"))?,
            lora_b: adapter.tensor(&format!("{tensor_name}.lora_b"))?,
        })
    }

    /// Adds one edit for a plain matrix, or one for each expert of a stack. The scale is `alpha / rank`, or 1 if
    /// `alpha` is 0.
    fn push_edits(&self, alpha: f32, edits: &mut Vec<Edit>) {
        let matrix_count = self.lora_b.row_count() / self.lora_b.matrix_rows();
        for index in 0..matrix_count {
            let lora_a = matrix_in_stack(self.lora_a, index);
            let lora_b = matrix_in_stack(self.lora_b, index);
            let rank = lora_b.row_len();
            let scale = if alpha == 0.0 { 1.0 } else { alpha / rank as f32 };
            let update = if self.tensor_name == EMBEDDING {
                // For the embedding, `lora_a` has the shape `vocabulary × rank`, and `lora_b` has `hidden_size × rank`.
                LowRank::new(lora_a, lora_b.transposed(), scale)
            } else {
                LowRank::new(lora_b, lora_a, scale)
            };
            edits.push(Edit {
                tensor_name: self.tensor_name.into(),
                expert: if matrix_count > 1 { Some(index) } else { None },
                change: Change::Add(update),
                keeps_tie: false,
            });
        }
    }
}

fn matrix_in_stack(stack: &Tensor, index: usize) -> Tensor {
    let rows = stack.matrix_rows();
    stack.submatrix(index * rows..(index + 1) * rows)
}
