//! Moves a model's Q4_0 matrices between the plain layout and the interleaved ones. No value changes.

use crate::common::error::{Error, Result};
use crate::gguf::FileType;
use crate::gguf::TensorType as T;
use crate::source::Source;
use crate::write::Plan;

/// Tensors of Q4_0, by what became of them.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub in_layout: usize,
    /// Left plain, since their rows are looked up one by one.
    pub embeddings: usize,
    /// Left plain, since their rows do not fill whole records.
    pub ragged: usize,
}

/// Gives the Q4_0 matrices of `plan` the type `layout`.
pub(crate) fn arrange(plan: &mut Plan, layout: T) -> Tally {
    let mut tally = Tally::default();
    for tensor in plan.tensors.iter_mut().filter(|tensor| tensor.ty.plain() == T::Q4_0) {
        let is_table =
            layout.is_interleaved() && (tensor.name.contains("embd") || tensor.name.starts_with("token_types"));
        let (count, ty) = match tensor.origin.matrix_rows().is_multiple_of(layout.interleaved_rows()) {
            _ if is_table => (&mut tally.embeddings, T::Q4_0),
            false => (&mut tally.ragged, T::Q4_0),
            true => (&mut tally.in_layout, layout),
        };
        *count += 1;
        tensor.ty = ty;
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
    tally
}

pub(crate) fn plan(source: &Source, layout: T) -> Result<(Plan, Tally)> {
    if !source.tensors.iter().any(|tensor| tensor.ty.plain() == T::Q4_0) {
        return Err(Error::file(
            &source.path,
            "it has no Q4_0 tensor to repack; `ggmill quantize` makes one from the original model",
        ));
    }
    let mut plan = Plan::same_files_as(source);
    let tally = arrange(&mut plan, layout);
    Ok((plan, tally))
}
