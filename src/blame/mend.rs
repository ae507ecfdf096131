//! Copies a GGUF file, and makes some of its tensors again from the base. All other tensors keep their bytes.

use std::path::Path;

use serde::Serialize;

use super::pair::{self, Pair, with_replacements};
use super::reference::Reference;
use super::{analysis, chunk_limit, keys, tolerance, with_limited_chunks};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::{json, text};
use crate::engine::Model;
use crate::evaluate::{self, Validation};
use crate::gguf::{TensorType, alignment};
use crate::quantize::{TypeRule, best_upgrades, fallback_type, is_quantizable};
use crate::source::Source;
use crate::sys::atomic;
use crate::write::report::Written;
use crate::write::{MENDED_KEY, OutputKind, OutputTensor, OverwriteGuard, Plan, would_replace_files};

/// The most bytes by which [`MENDED_KEY`] grows the header, when it records a size.
const KEY_BYTES: u64 = 96;

/// The options of [`mend`]. Exactly one of `tensor_types` and `add_size` must be set.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MendOptions {
    /// The tensors to make again, with their types. The first rule that matches a tensor wins. A tensor that is never
    /// quantized, such as a norm, is matched only by a rule that has its own type.
    pub tensor_types: Vec<TypeRule>,
    /// The most bytes by which the file may grow. The tensors and their types are chosen so as to use them best, and any
    /// tensor that holds a mistake is made again too.
    pub add_size: Option<u64>,
    /// The texts to measure on. With `validate`, its gates and side files apply too.
    pub scoring: evaluate::Options,
    /// Also compares the result with the base, as [`validate`](evaluate::validate) does.
    pub validate: bool,
    /// Replaces existing files even if they are not an earlier output of the same job.
    pub overwrite: bool,
}

/// A tensor that was made again.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MendedTensor {
    /// The tensor's name.
    pub name: String,
    /// The type that it had. For a tensor that was missing, it is the same as `to`.
    #[serde(serialize_with = "json::displayed")]
    pub from: TensorType,
    /// The type that it has now.
    #[serde(serialize_with = "json::displayed")]
    pub to: TensorType,
}

/// How a mend ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MendOutcome {
    /// The file was written.
    Written,
    /// The mended model was further from the base than before, or could not run, so nothing was written.
    Worse,
    /// The mended model failed its validation, so the file that was already at the output path stays.
    KeptOlder,
}

/// The result of [`mend`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MendReport {
    /// Whether the file was written, and if not, why.
    pub outcome: MendOutcome,
    /// The files of the mended model, whether or not they were written.
    #[serde(flatten)]
    pub written: Written,
    /// How many bytes larger than the model those are.
    pub added_bytes: i64,
    /// The tensors that were made again.
    pub tensors: Vec<MendedTensor>,
    /// The mean KL divergence before the mend, if it was measured and the model could run.
    pub kld_before: Option<f64>,
    /// The mean KL divergence after the mend, if it was measured.
    pub kld_after: Option<f64>,
    /// The validation of the mended model, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation: Option<evaluate::Report>,
}

impl MendReport {
    /// Returns whether the file was written, and passed any validation.
    pub fn passed(&self) -> bool {
        self.outcome == MendOutcome::Written && self.validation.as_ref().is_none_or(evaluate::Report::passed)
    }
}

/// Writes `model` to `output`, with some tensors made again from `base`, the original that it was made from.
///
/// With `add_size`, and always in a calibrated model, the result is measured. If it is worse than `model`, nothing is
/// written. That is no error: the report says so, and [`MendReport::passed`] is then false.
pub fn mend(
    model: &Source,
    base: &Source,
    output: impl AsRef<Path>,
    options: &MendOptions,
    progress: &dyn Progress,
) -> Result<MendReport> {
    let output = output.as_ref();
    if options.tensor_types.is_empty() == options.add_size.is_none() {
        let message = diagnostic!["mending needs either ", Setting::TensorType, " or ", Setting::AddSize];
        return Err(Error::invalid_options(message));
    }
    if model.is_checkpoint {
        return Err(Error::file(&model.path, "only a GGUF file can be mended"));
    }
    pair::check_comparable(model, base)?;
    let inputs = [&*model.files, &base.files, &options.scoring.files].concat();
    let mut guard = OverwriteGuard::new(&inputs, options.overwrite, progress);
    let outline = plan_with(model, base, options, Vec::new());
    guard.check(OutputKind::Model(&outline), &outline.paths(output)?)?;
    let side_files = if options.validate {
        options.scoring.side_files()?
    } else {
        Vec::new()
    };
    for (path, _) in &side_files {
        guard.check(OutputKind::SideFile, std::slice::from_ref(path))?;
    }
    // A rule that matches nothing is found here, before any download.
    tensors_by_rules(&Pair::new(model, base, &())?, &options.tensor_types, &())?;
    let is_measured = options.add_size.is_some() || model.is_calibrated();
    // A gate must see the whole text, as it does in `validate`.
    let scoring = if options.validate {
        options.scoring.clone()
    } else {
        with_limited_chunks(&options.scoring)
    };
    let mut validation = None;
    if is_measured || options.validate {
        validation = Some(Validation::new(base, &scoring, None, progress)?);
    } else if !scoring.inputs().is_empty() {
        progress.advise(&diagnostic![
            "the text is not used, since this mend is measured only with ",
            Setting::Validate
        ]);
    }

    let (model, base) = (&*model.with_weights(progress)?, &*base.with_weights(progress)?);
    let pair = Pair::new(model, base, progress)?;
    check_same_origin(&pair)?;
    let mut reference = None;
    if is_measured && let Some(validation) = &validation {
        let sequences = validation.scored_sequences(chunk_limit(&scoring));
        reference = Some(Reference::new(base, sequences, progress)?);
    }
    let remade = match (options.add_size, &reference) {
        (Some(bytes), Some(reference)) => tensors_by_size(&pair, bytes, reference, progress)?,
        _ => tensors_by_rules(&pair, &options.tensor_types, progress)?,
    };
    let mut tensors = Vec::new();
    for tensor in &remade {
        let from = model.tensor(&tensor.name).map_or(tensor.ty, |old| old.ty);
        tensors.push(MendedTensor {
            name: tensor.name.clone(),
            from,
            to: tensor.ty,
        });
    }
    let plan = plan_with(model, base, options, remade);
    let written = Written::new(&plan, output)?;
    atomic::check_free_space(output, written.bytes)?;
    let staged = plan.stage(output, "Mending", progress)?;
    let mut report = MendReport {
        outcome: MendOutcome::Written,
        added_bytes: written.bytes as i64 - model.file_bytes() as i64,
        written,
        tensors,
        kld_before: None,
        kld_after: None,
        validation: None,
    };

    if let Some(reference) = &reference {
        let mended = staged.as_source()?;
        // A model with a tensor of the wrong shape does not load, and anything is better than that.
        let sources = if Model::without_layers(model).is_ok() {
            vec![&mended, model]
        } else {
            vec![&mended]
        };
        let divergences = reference.divergences(&sources, "Scoring", progress)?;
        (report.kld_after, report.kld_before) = (divergences[0], divergences.get(1).copied().flatten());
        if report.kld_after.unwrap_or(f64::INFINITY) > report.kld_before.unwrap_or(f64::MAX) {
            report.outcome = MendOutcome::Worse;
            return Ok(report);
        }
    }
    if options.validate
        && let Some(validation) = &validation
    {
        let judged = validation.run(base, &[&staged.as_source()?], progress)?;
        for (path, rendering) in side_files {
            guard.write_side_file(&path, &judged.render(rendering)?)?;
        }
        if !judged.passed() && would_replace_files(&staged.paths) {
            report.outcome = MendOutcome::KeptOlder;
        }
        report.validation = Some(judged);
    }
    if report.outcome == MendOutcome::Written {
        guard.commit(OutputKind::Model(&plan), staged)?;
    }
    Ok(report)
}

/// Plans a copy of `model` in which each of `remade` takes the place of the tensor of its name, or is added.
fn plan_with(model: &Source, base: &Source, options: &MendOptions, remade: Vec<OutputTensor>) -> Plan {
    let mut plan = Plan::same_files_as(model);
    plan.inputs.extend_from_slice(&base.files);
    let rules: Vec<&str> = options.tensor_types.iter().map(|rule| &*rule.as_given).collect();
    let request = options
        .add_size
        .map_or(rules.join(" "), |bytes| format!("{bytes} bytes more"));
    plan.metadata.replace(MENDED_KEY, request);
    for mut tensor in remade {
        tensor.shape = tensor.origin.trimmed_shape();
        match plan.tensors.iter_mut().find(|planned| planned.name == tensor.name) {
            Some(planned) => {
                tensor.origin.shard = planned.origin.shard;
                *planned = tensor;
            }
            None => {
                tensor.origin.shard = model.shard_count() - 1;
                plan.tensors.push(tensor);
            }
        }
    }
    plan
}

/// Refuses a base from which the model was not made, since mending would then mix two models.
fn check_same_origin(pair: &Pair) -> Result<()> {
    if !tolerance::is_made_from_base(pair) {
        let base = pair.base.path.display();
        let problem =
            format!("its tensors differ from those of {base} by more than rounding, so it was made from another model");
        return Err(Error::file(&pair.model.path, problem));
    }
    Ok(())
}

/// Plans the tensors that `rules` name, with the bytes that llama-quantize would give them.
fn tensors_by_rules(pair: &Pair, rules: &[TypeRule], progress: &dyn Progress) -> Result<Vec<OutputTensor>> {
    let refusal = |reason, message| Error::refused(reason, &pair.model.path, message);
    let applies = |rule: &TypeRule, tensor: &pair::TensorPair| {
        rule.pattern.is_match(&tensor.current.name) && (is_quantizable(tensor.original) || rule.ty == tensor.own_type())
    };
    if let Some(unused) = rules
        .iter()
        .find(|rule| !pair.tensors.iter().any(|tensor| applies(rule, tensor)))
    {
        let message = diagnostic![unused.name(), " matches no tensor that can have that type"];
        return Err(refusal(Refusal::InvalidOptions, message));
    }
    let mut remade = Vec::new();
    let mut substituted = Vec::new();
    for tensor in &pair.tensors {
        let Some(rule) = rules.iter().find(|rule| applies(rule, tensor)) else {
            continue;
        };
        let (name, row_len) = (&tensor.current.name, tensor.original.row_len());
        let mut ty = rule.ty;
        if !ty.fits(row_len) {
            ty = fallback_type(ty, row_len);
            substituted.push(format!("{name} gets {ty}"));
        }
        if ty == tensor.current.ty.plain() {
            // A repacked tensor keeps its layout.
            ty = tensor.current.ty;
        }
        if tensor.needs_importance(ty) || (ty.is_ternary() && ty != tensor.current.ty) {
            let problem = format!(" would ruin {name}: plain rounding is too coarse for {ty}, so choose a larger type");
            return Err(refusal(Refusal::NeedsImportance, diagnostic![rule.name(), problem]));
        }
        if tensor.original.ty.is_quantized() && tensor.remade(ty).byte_len() > tensor.original.byte_len() {
            let problem = format!(
                " would gain nothing: the base has {name} only in {}",
                tensor.original.ty
            );
            return Err(refusal(Refusal::AlreadyQuantized, diagnostic![rule.name(), problem]));
        }
        remade.push(tensor.remade(ty));
    }
    if !substituted.is_empty() {
        let list = text::abbreviated_list(&substituted);
        progress.note(&format!(
            "some rows do not divide into the blocks of their type, so {list}"
        ));
    }
    Ok(remade)
}

/// Plans the tensors that hold mistakes, and those in which `bytes` more remove the most divergence.
fn tensors_by_size(
    pair: &Pair,
    bytes: u64,
    reference: &Reference,
    progress: &dyn Progress,
) -> Result<Vec<OutputTensor>> {
    let model = pair.model;
    if let Some(key) = keys::changed_keys(pair)?.first() {
        let problem = format!(
            "its key {} changes what it computes; `ggmill blame` says how to put that right first",
            key.key
        );
        return Err(Error::file(&model.path, problem));
    }
    let mut findings = analysis::find_faults(pair);
    let mut remade = analysis::corrections(&findings);
    findings.retain(|finding| finding.fault.is_none());
    let corrected = with_replacements(model, model.metadata.clone(), &remade)?;
    let kld =
        reference.divergences(&[&corrected], "Scoring", progress)?[0].ok_or_else(|| Error::not_finite(&model.path))?;
    analysis::rank(&corrected, kld, findings.iter_mut().collect(), reference, progress)?;

    let mut damages = Vec::new();
    for finding in &findings {
        damages.push((
            finding.pair.current,
            finding.pair.original,
            finding.kld_removed.unwrap_or(0.0).max(0.0),
        ));
    }
    let alignment = alignment(&model.metadata).in_file(&model.path)?;
    let taken = KEY_BYTES.next_multiple_of(alignment) + corrected.tensor_bytes().saturating_sub(model.tensor_bytes());
    remade.extend(best_upgrades(
        pair.base,
        &damages,
        bytes.saturating_sub(taken),
        alignment,
        progress,
    )?);
    if remade.is_empty() {
        let problem = format!(
            "no tensor gains from a larger type within {}; raise ",
            text::size(bytes)
        );
        return Err(Error::refused(
            Refusal::InvalidOptions,
            &model.path,
            diagnostic![problem, Setting::AddSize],
        ));
    }
    Ok(remade)
}
