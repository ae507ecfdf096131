//! Defines the report of [`blame`](super::blame), with its sums and its advice. It serializes to what `ggmill blame
//! --json` prints.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::analysis::{Findings, TensorFinding};
use super::faults::FaultKind;
use super::pair::Pair;
use crate::arch::layer_of;
use crate::common::{json, text};
use crate::evaluate::Difference;
use crate::gguf::{TensorType, Value};

/// One more bit for every weight removes about this share of a file's divergence, since it halves every error.
const SHARE_REMOVED_BY_ONE_BIT: f64 = 0.75;
/// If no tensor stands out, the advice is to add this share of the file's size.
const USUAL_ADDED_SHARE: f64 = 0.03;

/// One tensor, with what it costs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlamedTensor {
    /// The tensor's name.
    pub name: String,
    /// The type that it has in the model.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub tensor_type: TensorType,
    /// How much lower the mean KL divergence would be with this tensor alone made again from the base, in Q8_0. It is
    /// negative if the model would get worse, and `None` for a mistake whose cost could not be found.
    pub kld_removed: Option<f64>,
    /// Whether `kld_removed` comes from really restoring the tensor, and is no estimate.
    pub measured: bool,
    /// The backward pass's estimate of `kld_removed`, even if that was measured. Only a layer's matrices have one.
    pub kld_estimated: Option<f64>,
    /// How many bytes restoring the tensor would add to the file.
    pub bytes_to_restore: u64,
    /// The mistake that the tensor holds, or `None` if it was merely rounded.
    pub fault: Option<FaultKind>,
    /// That mistake in words, as the rest of a sentence that begins with the tensor's name.
    pub fault_detail: Option<String>,
}

impl BlamedTensor {
    /// Returns the tensor's layer, if it is in one, and its kind, such as `ffn_down`.
    pub(super) fn layer_and_kind(&self) -> (Option<usize>, &str) {
        let name = self.name.strip_suffix(".weight").unwrap_or(&self.name);
        layer_of(name).map_or((None, name), |(layer, kind)| (Some(layer), kind))
    }
}

/// A metadata key that makes the model compute something else than the base.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlamedKey {
    /// The key's name.
    pub key: String,
    /// Its value in the model, or `None` if the model lacks it.
    pub value: Option<Value>,
    /// Its value in the base, or `None` if the base lacks it.
    pub base_value: Option<Value>,
    /// How much lower the mean KL divergence is with the base's value, if that could be measured.
    pub kld_removed: Option<f64>,
}

/// The sum over the tensors of one layer, or of one kind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Sum {
    /// The layer, such as `blk.3`, or the kind, such as `ffn_down`.
    pub name: String,
    /// The sum of the tensors' `kld_removed`.
    pub kld_removed: f64,
    /// The sum of their `bytes_to_restore`.
    pub bytes_to_restore: u64,
}

/// What to do about the model's tensors. At most one of `tensor_types` and `add_size` is set.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The rules with which [`mend`](super::mend) makes the tensors that hold mistakes again.
    pub tensor_types: Vec<String>,
    /// The bytes that `mend` should add.
    pub add_size: Option<u64>,
    /// The reason, as a sentence.
    pub text: String,
}

/// The result of [`blame`](super::blame).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The model's path or Hub name, as it was given.
    #[serde(serialize_with = "json::path")]
    pub path: PathBuf,
    /// The model's mean KL divergence from the base. It is `None` if a mistake keeps the model from running, and the
    /// tensors' figures are then for the model without its mistakes.
    pub kld_mean: Option<f64>,
    /// The mean KL divergence once every mistake is put right, or `None` if there is no mistake.
    pub kld_without_faults: Option<f64>,
    /// The number of tokens that were scored.
    pub tokens: usize,
    /// Whether the model was calibrated. Its later layers then make up for earlier errors, so estimates are too high.
    pub calibrated: bool,
    /// The tensors that hold a mistake or have fewer bits than Q8_0, worst first.
    pub tensors: Vec<BlamedTensor>,
    /// The sums for each layer, worst first.
    pub layers: Vec<Sum>,
    /// The sums for each kind of tensor, worst first.
    pub kinds: Vec<Sum>,
    /// The keys that change what the model computes.
    pub keys: Vec<BlamedKey>,
    /// The ways in which the model's tokenizer and chat template differ from the base's. No divergence shows these.
    pub differences: Vec<Difference>,
    /// What to do about the tensors.
    pub advice: Advice,
}

impl Report {
    pub(super) fn new(pair: &Pair, findings: Findings, tokens: usize, differences: Vec<Difference>) -> Self {
        let mut tensors: Vec<BlamedTensor> = findings.tensors.iter().map(describe).collect();
        let rank = |tensor: &BlamedTensor| tensor.kld_removed.unwrap_or(f64::INFINITY);
        tensors.sort_by(|a, b| rank(b).total_cmp(&rank(a)));
        Self {
            path: pair.model.path.clone(),
            kld_mean: findings.kld_mean,
            kld_without_faults: findings.kld_without_faults,
            tokens,
            calibrated: pair.model.is_calibrated(),
            layers: sums(&tensors, |(layer, _)| layer.map(|layer| format!("blk.{layer}"))),
            kinds: sums(&tensors, |(_, kind)| Some(kind.into())),
            advice: advise(pair, &findings, &tensors),
            keys: findings.keys,
            tensors,
            differences,
        }
    }
}

fn describe(finding: &TensorFinding) -> BlamedTensor {
    let current = finding.pair.current;
    BlamedTensor {
        name: current.name.clone(),
        tensor_type: current.ty,
        kld_removed: finding.kld_removed,
        measured: finding.is_measured,
        kld_estimated: finding.kld_estimated,
        bytes_to_restore: finding
            .pair
            .restored()
            .byte_len()
            .saturating_sub(finding.pair.byte_len()),
        fault: finding.fault.as_ref().map(|fault| fault.kind),
        fault_detail: finding.fault.as_ref().map(|fault| fault.detail.clone()),
    }
}

/// Sums `tensors` in the groups that `group_of` makes of their layers and kinds, worst first.
fn sums(tensors: &[BlamedTensor], group_of: impl Fn((Option<usize>, &str)) -> Option<String>) -> Vec<Sum> {
    let mut groups: BTreeMap<String, (f64, u64)> = BTreeMap::new();
    for tensor in tensors {
        if let Some(group) = group_of(tensor.layer_and_kind()) {
            let (kld_removed, bytes) = groups.entry(group).or_default();
            *kld_removed += tensor.kld_removed.unwrap_or(0.0);
            *bytes += tensor.bytes_to_restore;
        }
    }
    let mut sums = Vec::new();
    for (name, (kld_removed, bytes_to_restore)) in groups {
        sums.push(Sum {
            name,
            kld_removed,
            bytes_to_restore,
        });
    }
    sums.sort_by(|a, b| b.kld_removed.total_cmp(&a.kld_removed));
    sums
}

/// Advises making the tensors with mistakes again, or else adding the bytes of those that repay them best.
fn advise(pair: &Pair, findings: &Findings, tensors: &[BlamedTensor]) -> Advice {
    let mut advice = Advice::default();
    let faulty: Vec<&TensorFinding> = findings
        .tensors
        .iter()
        .filter(|finding| finding.fault.is_some())
        .collect();
    if 2 * faulty.len() > pair.tensors.len() {
        advice.text =
            "Most tensors differ from the base's by more than rounding, so the model was not made from this base."
                .into();
    } else if !faulty.is_empty() {
        for finding in &faulty {
            // A dot matches itself as it is, and is easier to read without a backslash.
            let pattern = regex::escape(&finding.pair.current.name).replace("\\.", ".");
            advice
                .tensor_types
                .push(format!("^{pattern}$={}", finding.pair.own_type().plain()));
        }
        advice.text = format!("Make {} again from the base.", text::count(faulty.len(), "tensor"));
    } else if !findings.keys.is_empty() {
        advice.text = "No tensor holds a mistake, so put the keys right first.".into();
    } else if tensors.is_empty() {
        advice.text = "No tensor holds a mistake, and none has fewer bits than both Q8_0 and the base's.".into();
    } else if pair.model.is_calibrated() {
        advice.text = "No tensor holds a mistake. A calibrated file gains more from calibrating again at a larger size than from mending.".into();
    } else {
        // A tensor stands out if its bytes buy more than they would as a share of one more bit for every weight.
        let usual_rate =
            SHARE_REMOVED_BY_ONE_BIT * findings.kld_mean.unwrap_or(0.0) / (pair.model.weight_count() as f64 / 8.0);
        let stands_out =
            |tensor: &&BlamedTensor| tensor.kld_removed > Some(usual_rate * tensor.bytes_to_restore as f64);
        let outstanding: Vec<&BlamedTensor> = tensors.iter().filter(stands_out).collect();
        let mut bytes: u64 = outstanding.iter().map(|tensor| tensor.bytes_to_restore).sum();
        advice.text = format!("More bits pay best in {}.", text::count(outstanding.len(), "tensor"));
        if outstanding.is_empty() {
            bytes = (USUAL_ADDED_SHARE * pair.model.tensor_bytes() as f64) as u64;
            advice.text = "No tensor stands out, so a mend gains about as much as a larger type would.".into();
        }
        // Two significant digits are enough, and easy to type.
        advice.add_size = Some(bytes.next_multiple_of(10u64.pow(bytes.max(10_000).ilog10() - 1)));
    }
    advice
}
