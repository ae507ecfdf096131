//! Plans the conversion of a model's Q4_0 matrices between the plain layout and the interleaved ones, such as
//! `Q4_0_4_4`.
//!
//! An interleaved layout stores the blocks of several consecutive rows together, so that SIMD code can load them at
//! once. No weight changes its value. `ggmill repack` calls [`plan`], and quantizing to an interleaved type calls
//! [`apply_layout`]. Both only set the tensors' output types; the writer moves the bytes.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use serde::Serialize;

use crate::common::error::{Error, Result};
use crate::gguf::{FileType, Metadata, TensorType};
use crate::source::Source;
use crate::write::Plan;

/// Says which layout a model's Q4_0 tensors were given, and how many of them stayed plain.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayoutReport {
    /// The layout, such as `Q4_0_4_4`.
    #[serde(rename = "type")]
    pub layout: TensorType,
    /// The number of tensors that have that layout.
    pub tensors: usize,
    /// The number of embeddings that stayed plain, since their rows are looked up one by one.
    pub plain_embeddings: usize,
    /// The number of matrices that stayed plain, since their row count is not a multiple of the rows that are
    /// interleaved.
    pub plain_matrices: usize,
}

/// Plans a copy of `source` whose Q4_0 matrices have the given layout. Fails if it has no Q4_0 tensor.
pub(crate) fn plan(source: &Source, layout: TensorType) -> Result<(Plan, LayoutReport)> {
    let has_q4_0 = source
        .tensors
        .iter()
        .any(|tensor| tensor.ty.plain() == TensorType::Q4_0);
    if !has_q4_0 {
        return Err(Error::file(
            &source.path,
            "it has no Q4_0 tensor to repack; `ggmill quantize` makes one from the original model",
        ));
    }
    let mut plan = Plan::same_files_as(source);
    let report = apply_layout(&mut plan, layout);
    Ok((plan, report))
}

/// Gives `layout` to each Q4_0 tensor of `plan` that can take it, and the plain layout to the other Q4_0 tensors.
pub(crate) fn apply_layout(plan: &mut Plan, layout: TensorType) -> LayoutReport {
    let mut report = LayoutReport {
        layout,
        tensors: 0,
        plain_embeddings: 0,
        plain_matrices: 0,
    };
    for tensor in &mut plan.tensors {
        if tensor.ty.plain() != TensorType::Q4_0 {
            continue;
        }
        let is_embedding = tensor.name.contains("embd") || tensor.name.starts_with("token_types");
        if is_embedding && layout.is_interleaved() {
            tensor.ty = TensorType::Q4_0;
            report.plain_embeddings += 1;
        } else if !tensor.origin.matrix_rows().is_multiple_of(layout.interleaved_rows()) {
            tensor.ty = TensorType::Q4_0;
            report.plain_matrices += 1;
        } else {
            tensor.ty = layout;
            report.tensors += 1;
        }
    }
    // Any other file type, such as that of a mix with some Q4_0 in it, is kept, since repacking back could not restore
    // it.
    if has_q4_0_file_type(&plan.metadata)
        && let Some(id) = FileType::id_for(layout)
    {
        plan.metadata.replace(FileType::KEY, id);
    }
    report
}

/// Returns whether `general.file_type` is Q4_0, in any layout.
fn has_q4_0_file_type(metadata: &Metadata) -> bool {
    if let Ok(Some(id)) = metadata.optional(FileType::KEY)
        && let Some(file_type) = FileType::from_id(id)
        && let Some((_, base_type)) = file_type.id_and_base()
    {
        return base_type.plain() == TensorType::Q4_0;
    }
    false
}
