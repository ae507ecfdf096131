//! Moves a model's Q4_0 matrices between the plain layout and the interleaved ones. No value changes.

use serde::Serialize;

use crate::common::error::{Error, Result};
use crate::gguf::FileType;
use crate::gguf::TensorType as T;
use crate::source::Source;
use crate::write::Plan;

/// Which layout a model's Q4_0 tensors were given, and which of them stayed plain.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayoutReport {
    /// The layout, such as `Q4_0_4_4`.
    #[serde(rename = "type")]
    pub layout: T,
    /// How many tensors have that layout.
    pub tensors: usize,
    /// How many embeddings stayed plain, since their rows are looked up one by one.
    pub plain_embeddings: usize,
    /// How many matrices stayed plain, since their rows do not divide into the layout's groups.
    pub plain_matrices: usize,
}

/// Gives the Q4_0 matrices of `plan` the type `layout`.
pub(crate) fn arrange(plan: &mut Plan, layout: T) -> LayoutReport {
    let mut report = LayoutReport {
        layout,
        tensors: 0,
        plain_embeddings: 0,
        plain_matrices: 0,
    };
    for tensor in plan.tensors.iter_mut().filter(|tensor| tensor.ty.plain() == T::Q4_0) {
        let is_embedding = tensor.name.contains("embd") || tensor.name.starts_with("token_types");
        tensor.ty = T::Q4_0;
        if is_embedding && layout.is_interleaved() {
            report.plain_embeddings += 1;
        } else if !tensor.origin.matrix_rows().is_multiple_of(layout.interleaved_rows()) {
            report.plain_matrices += 1;
        } else {
            report.tensors += 1;
            tensor.ty = layout;
        }
    }
    // Another label, such as that of a mix with some Q4_0 in it, stays: there would be no way to restore it.
    let label = plan
        .metadata
        .optional(FileType::KEY)
        .ok()
        .flatten()
        .and_then(FileType::from_id);
    let is_q4_0 = label
        .and_then(FileType::id_and_base)
        .is_some_and(|(_, base)| base.plain() == T::Q4_0);
    if let Some(id) = FileType::id_for(layout).filter(|_| is_q4_0) {
        plan.metadata.replace(FileType::KEY, id);
    }
    report
}

pub(crate) fn plan(source: &Source, layout: T) -> Result<(Plan, LayoutReport)> {
    if !source.tensors.iter().any(|tensor| tensor.ty.plain() == T::Q4_0) {
        return Err(Error::file(
            &source.path,
            "it has no Q4_0 tensor to repack; `ggmill quantize` makes one from the original model",
        ));
    }
    let mut plan = Plan::same_files_as(source);
    let report = arrange(&mut plan, layout);
    Ok((plan, report))
}
