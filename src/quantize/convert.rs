//! Converts a checkpoint to GGUF, as llama.cpp's `convert_hf_to_gguf.py` does. This is the job behind `ggmill convert`.
//!
//! The [`Source`] has already mapped the checkpoint's tensor names and settings to GGUF's. This file only chooses each
//! tensor's type, by the converter's rules, which are simpler than llama-quantize's, and hands the plan to the writer.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use std::path::{Path, PathBuf};

use super::chooser::Choice;
use super::mix::is_embedding;
use super::projector::ProjectorOutput;
use super::recipe::QUANTIZATION_VERSION;
use super::report::OutputReport;
use super::{FileType, Recipe, dry_run, lora_adapter, target, ternary};
use crate::arch::{Family, Projector, stays_f32};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::engine::RunSettings;
use crate::gguf::{TensorType, TypeShare};
use crate::source::Source;
use crate::write::{OutputKind, OutputTensor, OverwriteGuard, Plan};

/// The options of [`convert_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// The type of the matrices: F32, F16, BF16, Q8_0 or TQ2_0. The default is the checkpoint's own 16-bit type, and
    /// for an adapter F32. A quantized checkpoint's matrices stay quantized wherever a GGUF type holds their values
    /// exactly, unless a float type is asked for.
    pub file_type: Option<FileType>,
    /// Writes only the source's LoRA adapters, in llama.cpp's GGUF adapter format, instead of merging them into the
    /// model.
    pub adapter_only: bool,
    /// Writes TQ2_0 even from weights that are not ternary.
    pub force: bool,
    /// Reports each tensor's type and the exact size, and writes nothing.
    pub dry_run: bool,
    /// Replaces a file even if it is not an earlier output of the same job.
    pub overwrite: bool,
}

impl ConvertOptions {
    /// Returns the file type that was asked for, or else the default one for `source`.
    fn file_type_for(&self, source: &Source) -> FileType {
        match self.file_type {
            Some(file_type) => file_type,
            None if self.adapter_only => FileType::F32,
            None => default_float_type(source),
        }
    }

    /// Returns the output path that the program uses if it is given none, such as `NAME-BF16.gguf` in the current
    /// folder.
    pub fn default_output(&self, source: &Source) -> PathBuf {
        let file_type = self.file_type_for(source);
        if self.adapter_only {
            target::file_name_for_model(source, &format!("{file_type}-LoRA"))
        } else if let Some(kept) = most_common_kept_type(&tensors_to_convert(source, self.file_type))
            && kept != TensorType::MXFP4
        {
            target::default_path(source, &kept)
        } else {
            target::default_path(source, &file_type)
        }
    }
}

/// Writes `source` as llama.cpp's converter would, with its matrices in `file_type`. This calls [`convert_with`] with
/// the defaults for all other options.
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

/// Writes `source` as llama.cpp's converter would. The file appears whole or not at all. A multimodal
/// checkpoint's projector is written beside it, unless the source was opened without that.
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
    let plan_outputs = |source: &Source| {
        let recipe = conversion(source, options.file_type, options.force)?;
        let type_name = recipe
            .plan
            .metadata
            .required(FileType::KEY)
            .ok()
            .and_then(FileType::name_of);
        let projector = ProjectorOutput::new(source, Some(file_type), output, &type_name.unwrap_or_default())?;
        Ok::<_, Error>((recipe, projector))
    };
    let (mut recipe, mut projector) = plan_outputs(source)?;
    let mut report;
    if options.dry_run {
        report = dry_run::report_output(source, &recipe, output, RunSettings::default(), progress)?;
    } else {
        // For a model on the Hub, only the headers have been fetched so far. Checking the outputs first can save the
        // download.
        guard.check(OutputKind::Model(&recipe.plan), &[output.into()])?;
        if let Some(projector) = &projector {
            projector.check(&mut guard)?;
        }
        if !source.has_weights {
            (recipe, projector) = plan_outputs(&*source.with_weights(progress)?)?;
        }
        // Neither file gets its name before both are whole.
        let staged_projector = projector.as_ref().map(|output| output.stage(progress)).transpose()?;
        guard.write(OutputKind::Model(&recipe.plan), &recipe.plan, output, "Converting")?;
        if let Some((projector, staged)) = projector.as_ref().zip(staged_projector) {
            projector.commit(staged, &mut guard)?;
        }
        report = OutputReport::new(source, &recipe, output)?;
    }
    if let Some(projector) = &projector {
        report.mmproj = Some(projector.report()?);
    }
    Ok(report)
}

/// Writes the LoRA adapters of `source` as a GGUF adapter. The base model's weights are downloaded only if they are
/// needed.
fn convert_adapter(
    source: &Source,
    output: &Path,
    options: &ConvertOptions,
    guard: &mut OverwriteGuard,
    progress: &dyn Progress,
) -> Result<OutputReport> {
    let source = if lora_adapter::needs_base_weights(source) {
        source.with_weights(progress)?
    } else {
        source.with_adapter_weights(progress)?
    };
    let recipe = Recipe {
        plan: lora_adapter::plan(&source, options.file_type_for(&source))?,
        choices: Vec::new(),
        repacked: None,
    };
    if !options.dry_run {
        guard.write(OutputKind::Model(&recipe.plan), &recipe.plan, output, "Converting")?;
    }
    Ok(OutputReport {
        // Each adapted tensor is written as two, `lora_a` and `lora_b`.
        adapted_tensors: Some(recipe.plan.tensors.len() / 2),
        ..OutputReport::new(&source, &recipe, output)?
    })
}

/// Returns the 16-bit file type that matches the source. It is BF16 if the first 16-bit matrix is BF16, and otherwise
/// F16.
fn default_float_type(source: &Source) -> FileType {
    let first_16_bit_matrix = source
        .tensors
        .iter()
        .find(|tensor| tensor.shape.len() >= 2 && matches!(tensor.ty, TensorType::F16 | TensorType::BF16));
    match first_16_bit_matrix {
        Some(matrix) if matrix.ty == TensorType::BF16 => FileType::BF16,
        _ => FileType::F16,
    }
}

/// Lists the tensors to write. Each has the quantized type that it keeps, or else a float type that is yet to be replaced.
fn tensors_to_convert(source: &Source, asked_for: Option<FileType>) -> Vec<OutputTensor> {
    let wants_floats = matches!(asked_for, Some(FileType::F32 | FileType::F16 | FileType::BF16));
    let family = source.metadata.architecture().and_then(|name| Family::named(&name));
    let mut tensors = Vec::new();
    for tensor in &source.tensors {
        // gpt-oss was trained in MXFP4, so floats would only make its experts larger.
        let is_dequantized = tensor.is_patched() || (wants_floats && tensor.ty != TensorType::MXFP4);
        if is_dequantized {
            tensors.push(OutputTensor::new(tensor, TensorType::F32));
        } else if family
            .as_ref()
            .is_ok_and(|family| family.takes_global_scale(&tensor.name))
            && let Some(parts) = tensor.split_global_scale()
        {
            tensors.extend(parts.iter().map(|part| OutputTensor::new(part, part.ty)));
        } else {
            tensors.push(OutputTensor::new(tensor, tensor.ty));
        }
    }
    tensors
}

/// Returns the quantized type that most of `tensors` keep, if any keeps one.
fn most_common_kept_type(tensors: &[OutputTensor]) -> Option<TensorType> {
    let kept = tensors.iter().filter(|tensor| tensor.ty.is_quantized());
    let shares = TypeShare::tally(kept.map(|tensor| (tensor.ty, tensor.origin.weight_count(), tensor.byte_len())));
    shares.first()?.name.parse().ok()
}

/// Builds the recipe for converting `source` to the type that was `asked_for`, or else to its own. With `force`, it does
/// not check that the weights suit a ternary type.
pub(crate) fn conversion(source: &Source, asked_for: Option<FileType>, force: bool) -> Result<Recipe> {
    let already_quantized = || {
        let message = diagnostic!["it is already quantized; use ", Setting::Requantize];
        Error::refused(Refusal::AlreadyQuantized, &source.path, message)
    };
    if !source.is_checkpoint && !source.tensors.iter().all(|tensor| tensor.ty.is_float()) {
        return Err(already_quantized());
    }
    let file_type = asked_for.unwrap_or_else(|| default_float_type(source));
    let (own_id, base_type) = file_type.id_and_base().ok_or_else(already_quantized)?;
    let mut plan = Plan {
        tensors: tensors_to_convert(source, asked_for),
        checks_copies_for_nan: true,
        ..Plan::copy_of(source)
    };
    // Tensors that stay quantized give the file its type.
    let kept_id = match most_common_kept_type(&plan.tensors) {
        Some(TensorType::MXFP4) => FileType::MXFP4_MOE.id_and_base().map(|(id, _)| id),
        kept => kept.and_then(FileType::id_for),
    };
    plan.metadata.set(FileType::KEY, kept_id.unwrap_or(own_id));
    plan.metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    let projector = Projector::of_metadata(&source.metadata);
    let mut choices = Vec::new();
    for tensor in &mut plan.tensors {
        let (ty, choice) = choose_type(tensor, base_type, projector);
        tensor.ty = ty;
        choices.push(choice);
    }
    if !force {
        ternary::check(&plan.tensors)?;
    }
    let recipe = Recipe {
        plan,
        choices,
        repacked: None,
    };
    recipe.check_no_requantization(source, Setting::Requantize)?;
    Ok(recipe)
}

/// Returns the type that llama.cpp's converter gives `tensor` when it is asked for `base_type`, and the reason for it.
/// `projector` is the kind of projector that the tensor belongs to, if it belongs to one.
fn choose_type(tensor: &OutputTensor, base_type: TensorType, projector: Option<&Projector>) -> (TensorType, Choice) {
    let name = &tensor.name;
    let mut instead_of = None;
    let (ty, rule) = if tensor.ty.is_quantized() {
        (tensor.ty, "kept as released")
    } else if let Some(ty) = projector.and_then(|projector| projector.fixed_type(name, base_type)) {
        (ty, "never quantized")
    } else if stays_f32(name, &tensor.shape) {
        (TensorType::F32, "never quantized")
    } else if base_type == TensorType::TQ2_0 && (is_embedding(name) || name == "output.weight") {
        (TensorType::F16, "not ternary")
    } else if base_type.fits(tensor.origin.row_len()) {
        (base_type, "base type")
    } else {
        instead_of = Some(base_type);
        (TensorType::F16, "base type")
    };
    let choice = Choice {
        rule: rule.into(),
        is_explicit: false,
        instead_of,
    };
    (ty, choice)
}
