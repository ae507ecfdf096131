//! Converting: a checkpoint's tensors get the types that llama.cpp's converter gives them, which are simpler than the
//! quantizer's mix.

use std::path::{Path, PathBuf};

use super::chooser::Choice;
use super::mix::is_embedding;
use super::report::OutputReport;
use super::{FileType, Recipe, adapter, dry_run, target, ternary};
use crate::arch::stays_f32;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::engine::RunSettings;
use crate::gguf::TensorType as T;
use crate::source::Source;
use crate::write::{OutputKind, OverwriteGuard, Plan, Planned};

/// How to convert.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The type of the matrices: F32, F16, BF16, Q8_0 or TQ2_0. The default is the checkpoint's own 16-bit type, and for an
    /// adapter F32.
    pub file_type: Option<FileType>,
    /// Writes only what the source's adapters change, as llama.cpp's GGUF adapter.
    pub adapter_only: bool,
    /// Writes TQ2_0 even from weights that are not ternary.
    pub force: bool,
    /// Reports each tensor's type and the exact size, and writes nothing.
    pub dry_run: bool,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

impl ConvertOptions {
    fn file_type_for(&self, source: &Source) -> FileType {
        match self.file_type {
            Some(file_type) => file_type,
            None if self.adapter_only => FileType::F32,
            None => natural_type(source),
        }
    }

    /// The output that the program uses if it is given none, such as `NAME-BF16.gguf` in the current folder.
    pub fn default_output(&self, source: &Source) -> PathBuf {
        let file_type = self.file_type_for(source);
        if self.adapter_only {
            target::named_after(source, &format!("{file_type}-LoRA"))
        } else {
            target::default_name(source, &file_type)
        }
    }
}

/// Writes `source` as llama.cpp's converter would, with its matrices in `file_type`. This is [`convert_with`] at its defaults.
pub fn convert(
    source: &Source,
    output: impl AsRef<Path>,
    file_type: Option<FileType>,
    progress: &dyn Progress,
) -> Result<OutputReport> {
    let options = ConvertOptions {
        file_type,
        ..Default::default()
    };
    convert_with(source, output.as_ref(), &options, progress)
}

/// Writes `source` as llama.cpp's converter would. The file appears whole or not at all.
pub fn convert_with(
    source: &Source,
    output: &Path,
    options: &ConvertOptions,
    progress: &dyn Progress,
) -> Result<OutputReport> {
    use FileType::{BF16, F16, F32, Q8_0, TQ2_0};
    let file_type = options.file_type_for(source);
    if ![F32, F16, BF16, Q8_0, TQ2_0].contains(&file_type) {
        return Err(Error::Request(format!(
            "{file_type} is made by quantizing, not by converting"
        )));
    }
    let mut guard = OverwriteGuard::new(&source.files, options.overwrite, progress);
    if options.adapter_only {
        return convert_adapter(source, output, options, &mut guard, progress);
    }
    let outline = conversion(source, file_type, options.force)?;
    if options.dry_run {
        return dry_run::describe(source, &outline, output, RunSettings::default(), progress);
    }
    // A download is work too, so the output is first checked against the headers alone.
    guard.check(OutputKind::Model(&outline.plan), &[output.into()])?;
    let recipe = if source.has_weights {
        outline
    } else {
        conversion(&*source.with_weights(progress)?, file_type, options.force)?
    };
    guard.write(OutputKind::Model(&recipe.plan), &recipe.plan, output, "Converting")?;
    OutputReport::new(source, &recipe, output)
}

fn convert_adapter(
    source: &Source,
    output: &Path,
    options: &ConvertOptions,
    guard: &mut OverwriteGuard,
    progress: &dyn Progress,
) -> Result<OutputReport> {
    let source = if adapter::needs_base_weights(source) {
        source.with_weights(progress)?
    } else {
        source.with_adapter_weights(progress)?
    };
    let recipe = Recipe {
        plan: adapter::plan(&source, options.file_type_for(&source))?,
        choices: Vec::new(),
        repacked: None,
    };
    if !options.dry_run {
        guard.write(OutputKind::Model(&recipe.plan), &recipe.plan, output, "Converting")?;
    }
    Ok(OutputReport {
        // Each changed tensor has two factors.
        adapted_tensors: Some(recipe.plan.tensors.len() / 2),
        ..OutputReport::new(&source, &recipe, output)?
    })
}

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
        let message = diagnostic!["it is already quantized; use ", Setting::Requantize];
        return Err(Error::refused(Refusal::AlreadyQuantized, &source.path, message));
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
