//! Finds what each tensor and key of a model costs: looks for mistakes, estimates every matrix by a backward pass, and
//! then measures the worst by really restoring them.

use rayon::prelude::*;

use super::faults::{self, Fault, FaultKind};
use super::pair::{Pair, TensorPair, with_replacements};
use super::reference::Reference;
use super::report::BlamedKey;
use super::{gradient, keys, tolerance};
use crate::arch::layer_of;
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::engine::Model;
use crate::source::Source;
use crate::write::OutputTensor;

/// The number of the highest estimates that are confirmed by a measurement.
const CONFIRMED_ESTIMATES: usize = 5;
/// The most tensors with a mistake that are measured.
const MEASURED_FAULTS: usize = 8;

/// What is known of one tensor.
pub(super) struct TensorFinding<'a> {
    pub pair: TensorPair<'a>,
    pub fault: Option<Fault>,
    /// See [`BlamedTensor::kld_removed`](super::BlamedTensor::kld_removed).
    pub kld_removed: Option<f64>,
    pub is_measured: bool,
    /// The backward pass's estimate of the same, if it has one.
    pub kld_estimated: Option<f64>,
}

pub(super) struct Findings<'a> {
    /// The mean KL divergence of the model, or `None` if it cannot run.
    pub kld_mean: Option<f64>,
    /// The same with every mistake put right, if there is any.
    pub kld_without_faults: Option<f64>,
    /// The tensors that have a mistake or could have more bits.
    pub tensors: Vec<TensorFinding<'a>>,
    pub keys: Vec<BlamedKey>,
}

/// Returns the tensors that have a mistake or could have more bits, with no divergences yet.
pub(super) fn find_faults<'a>(pair: &Pair<'a>) -> Vec<TensorFinding<'a>> {
    let is_plain = tolerance::is_plainly_rounded(pair);
    let findings = pair.tensors.par_iter().map(|&tensor| TensorFinding {
        pair: tensor,
        fault: faults::diagnose(tensor, pair, is_plain),
        kld_removed: None,
        is_measured: false,
        kld_estimated: None,
    });
    findings
        .filter(|finding| finding.fault.is_some() || finding.pair.is_coarse())
        .collect()
}

/// Plans each of `tensors` that has a mistake again, in the type that it has.
pub(super) fn corrections(tensors: &[TensorFinding]) -> Vec<OutputTensor> {
    let faulty = tensors.iter().filter(|finding| finding.fault.is_some());
    faulty
        .map(|finding| finding.pair.remade(finding.pair.own_type()))
        .collect()
}

/// Whether `model` has a chance of running, given what was found in its `tensors`.
fn can_run(model: &Source, tensors: &[TensorFinding]) -> bool {
    let mut faults = tensors.iter().filter_map(|finding| finding.fault.as_ref());
    Model::without_layers(model).is_ok() && faults.all(|fault| fault.kind != FaultKind::NotFinite)
}

/// Examines the model of `pair`.
pub(super) fn analyse<'a>(pair: &Pair<'a>, reference: &Reference, progress: &dyn Progress) -> Result<Findings<'a>> {
    let model = pair.model;
    let mut tensors = find_faults(pair);
    let mut keys = keys::changed_keys(pair)?;
    let corrections = corrections(&tensors);
    let mut corrected = None;
    if !corrections.is_empty() || !keys.is_empty() {
        corrected = Some(with_replacements(
            model,
            keys::with_restored(&model.metadata, &keys),
            &corrections,
        )?);
    }
    let measure = |source: &Source| Ok::<_, Error>(reference.divergences(&[source], "Scoring", progress)?[0]);
    // With no mistake to explain it, whatever keeps the model from running is an error.
    let kld_mean = if corrected.is_none() || can_run(model, &tensors) {
        measure(model)?
    } else {
        None
    };
    let kld_without_faults = corrected.as_ref().map(measure).transpose()?.flatten();

    match (kld_mean, corrected.as_ref().zip(kld_without_faults)) {
        (Some(kld), _) => {
            rank(model, kld, tensors.iter_mut().collect(), reference, progress)?;
            for key in &mut keys {
                let metadata = keys::with_restored(&model.metadata, std::slice::from_ref(key));
                // A key that acts together with another may be invalid alone.
                let restored = with_replacements(model, metadata, &[])?;
                if Model::without_layers(&restored).is_ok() {
                    key.kld_removed = measure(&restored)?.map(|remaining| kld - remaining);
                }
            }
        }
        // A model that cannot run tells nothing of its rounding, so that is ranked with the mistakes put right.
        (None, Some((corrected, kld))) => {
            let sound = tensors.iter_mut().filter(|finding| finding.fault.is_none());
            rank(corrected, kld, sound.collect(), reference, progress)?;
        }
        (None, None) => return Err(Error::not_finite(&model.path)),
    }
    Ok(Findings {
        kld_mean,
        kld_without_faults,
        tensors,
        keys,
    })
}

/// Fills in what restoring each of `tensors` would remove of `kld`, which is the divergence of `model`.
pub(super) fn rank(
    model: &Source,
    kld: f64,
    mut tensors: Vec<&mut TensorFinding>,
    reference: &Reference,
    progress: &dyn Progress,
) -> Result<()> {
    if tensors.is_empty() {
        return Ok(());
    }
    let pairs: Vec<TensorPair> = tensors.iter().map(|finding| finding.pair).collect();
    let shares = gradient::shares(model, &pairs, reference, progress)?;
    for finding in &mut tensors {
        let name = &finding.pair.current.name;
        // A tensor of a layer that has no share, such as an expert that no token reached, does no harm on this text.
        let is_rounded_in_layer = layer_of(name).is_some() && finding.fault.is_none();
        finding.kld_removed = match shares.get(name) {
            Some(share) => share.is_finite().then_some(*share),
            None => is_rounded_in_layer.then_some(0.0),
        };
        finding.kld_estimated = finding.kld_removed;
    }

    // Those with no estimate, such as the embedding, come first, and are measured as far as the limits allow.
    let estimate = |finding: &TensorFinding| finding.kld_removed.unwrap_or(f64::INFINITY);
    tensors.sort_by(|a, b| estimate(b).total_cmp(&estimate(a)));
    let (faulty, sound): (Vec<_>, Vec<_>) = tensors.into_iter().partition(|finding| finding.fault.is_some());
    let unestimated = sound.iter().filter(|finding| finding.kld_removed.is_none()).count();
    let mut chosen: Vec<&mut TensorFinding> = faulty.into_iter().take(MEASURED_FAULTS).collect();
    chosen.extend(
        sound
            .into_iter()
            .take(unestimated.min(MEASURED_FAULTS) + CONFIRMED_ESTIMATES),
    );

    let mut restored = Vec::new();
    for finding in &chosen {
        restored.push(with_replacements(
            model,
            model.metadata.clone(),
            &[finding.pair.restored()],
        )?);
    }
    let divergences = reference.divergences(&Vec::from_iter(&restored), "Restoring tensors", progress)?;
    for (finding, remaining) in chosen.into_iter().zip(divergences) {
        if let Some(remaining) = remaining {
            finding.kld_removed = Some(kld - remaining);
            finding.is_measured = true;
        }
    }
    Ok(())
}
