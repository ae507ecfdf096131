//! Reads llama.cpp's GGUF adapters.

use super::{EMBEDDING, Edit};
use crate::common::error::{Error, InFile, Result};
use crate::source::{Change, LowRank, Source};

pub(super) fn edits(adapter: &Source, architecture: &str) -> Result<Vec<Edit>> {
    let own = adapter.metadata.architecture().in_file(&adapter.path)?;
    if own != architecture {
        return Err(Error::file(
            &adapter.path,
            format!("it is an adapter for a {own:.40} model, not for {architecture}"),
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
    // llama.cpp ignores the norms that its converter copies into an adapter.
    for tensor in adapter
        .tensors
        .iter()
        .filter(|tensor| !tensor.name.ends_with("_norm.weight"))
    {
        let pair = tensor
            .name
            .strip_suffix(".lora_a")
            .or(tensor.name.strip_suffix(".lora_b"))
            .and_then(|name| {
                Some((
                    name,
                    adapter.tensor(&format!("{name}.lora_a"))?,
                    adapter.tensor(&format!("{name}.lora_b"))?,
                ))
            });
        let (name, a, b) = pair.ok_or_else(|| tensor.fault("it is not one of a pair of lora_a and lora_b"))?;
        tensor.check_readable()?;
        if tensor.weight_count() == 0 || a.shape.get(2..) != b.shape.get(2..) {
            return Err(tensor.fault("it is empty, or has another number of experts than its partner"));
        }
        if tensor.name != b.name {
            continue;
        }
        a.check_readable()?;
        let experts = b.row_count() / b.matrix_rows();
        for index in 0..if a.weight_count() > 0 { experts } else { 0 } {
            let [a, b] =
                [a, b].map(|factor| factor.part(index * factor.matrix_rows()..(index + 1) * factor.matrix_rows()));
            let scale = if alpha == 0.0 { 1.0 } else { alpha / b.row_len() as f32 };
            // The embedding's factors both have rows as long as the rank.
            let (left, right) = if name == EMBEDDING { (a, b.transposed()) } else { (b, a) };
            let change = Change::Add(LowRank::new(left, right, scale));
            edits.push(Edit {
                name: name.into(),
                expert: (experts > 1).then_some(index),
                change,
                keeps_tie: false,
            });
        }
    }
    Ok(edits)
}
