//! Moves a model's Q4_0 matrices between the plain layout and the interleaved ones. No value changes.

use crate::error::{Error, Result};
use crate::kernels::Isa;
use crate::output::Plan;
use crate::quant::TensorType as T;
use crate::source::Source;

/// Each layout's name, tensor type and `general.file_type`.
pub(crate) const LAYOUTS: [(&str, T, u32); 4] =
    [("plain", T::Q4_0, 2), ("4x4", T::Q4_0_4_4, 33), ("4x8", T::Q4_0_4_8, 34), ("8x8", T::Q4_0_8_8, 35)];

/// What every message about a repacked file says.
pub(crate) const WHO_OPENS: &str = "repacked files open in ggmill, in ik_llama.cpp and in llama.cpp from before December 2024, but not in \
    today's llama.cpp or in ArcLight; `ggmill repack INPUT OUTPUT --layout plain` undoes it";

/// The layout that llama.cpp would use on this CPU.
pub(crate) fn layout_for_this_cpu() -> T {
    match Isa::best().name() {
        "avx2" | "avx512" => T::Q4_0_8_8,
        "i8mm" => T::Q4_0_4_8,
        _ => T::Q4_0_4_4,
    }
}

/// Tensors of Q4_0, by what became of them.
#[derive(Default)]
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
        (*count, tensor.ty) = (*count + 1, ty);
    }
    // Another label, such as that of a mix with some Q4_0 in it, stays: there would be no way to restore it.
    let label = plan.metadata.optional::<u32>("general.file_type").ok().flatten();
    if let Some((.., id)) =
        LAYOUTS.iter().find(|(_, ty, _)| *ty == layout).filter(|_| LAYOUTS.iter().any(|(.., id)| Some(*id) == label))
    {
        plan.metadata.replace("general.file_type", *id);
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
