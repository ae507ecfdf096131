//! The types that llama.cpp's converter gives a checkpoint's tensors, which are simpler than the quantizer's mix.

use super::chooser::Choice;
use super::mix::is_embedding;
use super::{FileType, Recipe, ternary};
use crate::arch::stays_f32;
use crate::common::error::{Error, Result};
use crate::common::setting::Setting;
use crate::gguf::TensorType as T;
use crate::source::Source;
use crate::write::{Plan, Planned};

/// BF16 if the first 16-bit matrix is, else F16.
pub(crate) fn natural_type(source: &Source) -> FileType {
    let first = source
        .tensors
        .iter()
        .find(|tensor| tensor.shape.len() >= 2 && matches!(tensor.ty, T::F16 | T::BF16));
    if first.is_some_and(|tensor| tensor.ty == T::BF16) {
        FileType::BF16
    } else {
        FileType::F16
    }
}

fn choose(tensor: &Planned, base: T) -> (T, Choice) {
    let name = &tensor.name;
    let (ty, rule, instead_of) = if tensor.origin.ty == T::MXFP4 {
        (T::MXFP4, "kept as released", None)
    } else if stays_f32(name, &tensor.shape) {
        (T::F32, "never quantized", None)
    } else if base == T::TQ2_0 && (is_embedding(name) || name == "output.weight") {
        (T::F16, "not ternary", None)
    } else if base.fits(tensor.origin.row_len()) {
        (base, "base type", None)
    } else {
        (T::F16, "base type", Some(base))
    };
    (
        ty,
        Choice {
            rule: rule.into(),
            is_explicit: false,
            instead_of,
        },
    )
}

pub(crate) fn conversion(source: &Source, file_type: FileType, force: bool) -> Result<Recipe> {
    let has_floats_only = source.tensors.iter().all(|tensor| tensor.ty.is_float());
    // The only blocks that a checkpoint can have are those of MXFP4 experts.
    let label = if has_floats_only {
        file_type
    } else {
        FileType::MXFP4_MOE
    };
    let Some(((id, _), (_, base))) = label
        .id_and_base()
        .zip(file_type.id_and_base())
        .filter(|_| has_floats_only || source.is_checkpoint)
    else {
        return Err(Error::file(
            &source.path,
            format!("it is already quantized; use {}", Setting::Requantize),
        ));
    };
    let mut plan = Plan {
        checks_copies: true,
        ..Plan::copy_of(source)
    };
    plan.metadata.set(FileType::KEY, id);
    plan.metadata.set("general.quantization_version", 2u32);
    let mut choices = Vec::new();
    for tensor in &mut plan.tensors {
        let (ty, choice) = choose(tensor, base);
        tensor.ty = ty;
        choices.push(choice);
    }
    if !force {
        ternary::check(&plan.tensors)?;
    }
    Ok(Recipe {
        plan,
        choices,
        repacked: None,
    })
}
