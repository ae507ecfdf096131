//! Tells a tensor that was merely rounded from one that holds a mistake, and names the mistake.
//!
//! A tensor is at fault if its error is far beyond what rounding to its type gives. Each kind of mistake is then undone in
//! turn, until the error that remains is no more than rounding explains.

use ggmill_kernels::Isa;
use serde::Serialize;

use super::pair::{Pair, TensorPair};
use super::tolerance::{SAMPLED_ROWS, Tolerance, energy, sample, squared_distance};
use crate::ops::Rows;
use crate::source::{Source, Tensor};

/// The most weights by which a tensor's data is looked for before or after its place.
const MAX_SHIFT: usize = 4096;
/// The most weights in a tensor that is decoded whole, as the search for a permutation needs.
const MAX_DECODED_WEIGHTS: usize = 1 << 28;

/// The kinds of mistake that a tensor can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// The base has it, and the model does not.
    Missing,
    /// It holds NaN or infinity.
    NotFinite,
    /// Its rows and columns are exchanged.
    Transposed,
    /// It has the right values in another order of rows or of columns.
    Permuted,
    /// A constant has been added to its values, or they have been moved along in the file.
    Offset,
    /// Its values have been multiplied by a constant.
    Scaled,
    /// It holds the values of another tensor of the base.
    Misplaced,
    /// It comes from another model, or from another fine-tune of the same one.
    OtherModel,
    /// Its error is far beyond its type's, as after damage or after rounding twice.
    ExcessError,
}

/// A mistake in a tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// What kind of mistake it is.
    pub kind: FaultKind,
    /// The rest of a sentence that begins with the tensor's name, such as "is transposed".
    pub detail: String,
}

impl Fault {
    fn new(kind: FaultKind, detail: impl Into<String>) -> Self {
        Self {
            kind,
            detail: detail.into(),
        }
    }
}

/// Returns the mistake in a tensor of `models`, or `None` if it was merely rounded. `is_plain` says that most of
/// the model's tensors are plainly rounded.
pub(super) fn diagnose(pair: TensorPair, models: &Pair, is_plain: bool) -> Option<Fault> {
    let TensorPair {
        current,
        original,
        is_missing,
    } = pair;
    if is_missing {
        // Some files hold a tied embedding twice, and lose nothing without the copy.
        let embedding = models.base.tensor("token_embd.weight");
        let is_copy =
            original.name == "output.weight" && embedding.is_some_and(|other| *sample(other) == *sample(original));
        return (!is_copy).then(|| Fault::new(FaultKind::Missing, "is missing"));
    }
    let (shape, original_shape) = (current.trimmed_shape(), original.trimmed_shape());
    if shape != original_shape {
        if shape.iter().rev().eq(&original_shape) {
            return Some(Fault::new(FaultKind::Transposed, "is transposed"));
        }
        let detail = format!("has the shape {shape:?}, and not {original_shape:?}, so it is from another model");
        return Some(Fault::new(FaultKind::OtherModel, detail));
    }
    if current.weight_count() == 0 {
        return None;
    }

    // Each row has its squared error, and the squared length of its original.
    let mut rows: Vec<(f32, f32)> = Vec::new();
    for chunk in current.row_chunks() {
        let (values, originals) = (current.values(chunk.clone()), original.values(chunk.clone()));
        if !Isa::best().largest_magnitude(&values).is_finite() {
            let index = values.iter().position(|x| !x.is_finite()).unwrap_or(0);
            let position = current.describe_position(chunk.start * current.row_len() + index);
            return Some(Fault::new(
                FaultKind::NotFinite,
                format!("is not finite: it has NaN or infinity at {position}"),
            ));
        }
        for (row, original) in values
            .chunks(current.row_len())
            .zip(originals.chunks(current.row_len()))
        {
            rows.push((squared_distance(row, original), energy(original)));
        }
    }
    let tolerance = Tolerance::of(pair, models.model);
    let total_energy: f32 = rows.iter().map(|(_, energy)| energy).sum();
    let error = (rows.iter().map(|(error, _)| error).sum::<f32>() / total_energy.max(f32::MIN_POSITIVE)).sqrt();
    // A single row's error varies more than the whole tensor's, and a short row may have the error of a usual one.
    let mut row_limit = (2.0 * tolerance.limit).min(tolerance.limit.max(0.95));
    if models.model.is_calibrated() {
        // Calibration moves the rows that matter least very far, so only one that holds other values is wrong.
        row_limit = 1.2;
    }
    let mean_energy = total_energy / rows.len() as f32;
    let is_wrong = |(error, energy): (f32, f32)| {
        let is_zeroed = error == energy && energy > 0.1 * mean_energy;
        is_zeroed || error > row_limit.powi(2) * energy.max(mean_energy)
    };
    let wrong_rows: Vec<usize> = (0..rows.len()).filter(|&row| is_wrong(rows[row])).collect();
    if error <= tolerance.limit && wrong_rows.is_empty() {
        if is_plain && tolerance.exceeds_plain_rounding() {
            let figures = tolerance.describe(tolerance.sampled_error, current.ty);
            let detail = format!("seems to be from another fine-tune: {figures}");
            return Some(Fault::new(FaultKind::OtherModel, detail));
        }
        return None;
    }

    if let Some(fault) = explain_by_arithmetic(pair, &tolerance, models.base) {
        return Some(fault);
    }
    if current.weight_count() <= MAX_DECODED_WEIGHTS
        && let Some(fault) = explain_by_order(pair, &tolerance, &wrong_rows)
    {
        return Some(fault);
    }
    if !wrong_rows.is_empty() && wrong_rows.len() <= rows.len() / 4 {
        let detail = format!(
            "is damaged: its error is far beyond {}'s in {} of its {} rows, from row {} on",
            current.ty,
            wrong_rows.len(),
            rows.len(),
            wrong_rows[0]
        );
        return Some(Fault::new(FaultKind::ExcessError, detail));
    }
    Some(explain_by_distance(pair, error, &tolerance))
}

/// Tries whether the tensor is its original plus or times a constant, or another tensor of `base`.
fn explain_by_arithmetic(pair: TensorPair, tolerance: &Tolerance, base: &Source) -> Option<Fault> {
    let (values, original) = (sample(pair.current), sample(pair.original));
    if tolerance.allows(&values, &original) {
        // The mistake is in other rows than these.
        return None;
    }
    let offset = (values.iter().sum::<f32>() - original.iter().sum::<f32>()) / values.len() as f32;
    let shifted: Vec<f32> = original.iter().map(|x| x + offset).collect();
    let factor = Isa::best().dot(&values, &original) / energy(&original);
    let scaled: Vec<f32> = original.iter().map(|x| x * factor).collect();
    // In a norm, whose weights are all alike, both can fit, and the better one is named.
    let is_offset_better = squared_distance(&values, &shifted) <= squared_distance(&values, &scaled);
    if is_offset_better && tolerance.allows(&values, &shifted) {
        return Some(Fault::new(
            FaultKind::Offset,
            format!("is offset: {offset:.3} has been added to every value"),
        ));
    }
    if tolerance.allows(&values, &scaled) {
        return Some(Fault::new(
            FaultKind::Scaled,
            format!("is scaled: every value is multiplied by {factor:.3}"),
        ));
    }
    let is_source = |other: &&Tensor| {
        other.shape == pair.original.shape && other.ty.is_readable() && tolerance.allows(&values, &sample(other))
    };
    let other = base.tensors.iter().find(is_source)?;
    Some(Fault::new(
        FaultKind::Misplaced,
        format!("holds the values of {}", other.name),
    ))
}

/// Tries whether the tensor has the right values in the wrong places. `wrong_rows` are far from their originals.
fn explain_by_order(pair: TensorPair, tolerance: &Tolerance, wrong_rows: &[usize]) -> Option<Fault> {
    let whole = |tensor: &Tensor| Rows::from_values(tensor.values(0..tensor.row_count()), tensor.row_len());
    let (values, original) = (whole(pair.current), whole(pair.original));
    let original_columns = original.transposed();
    if values.count() > 1 && tolerance.allows(&values, &original_columns) {
        return Some(Fault::new(FaultKind::Transposed, "is transposed"));
    }
    if let Some(shift) = find_shift(&values, &original, tolerance) {
        let detail = format!("is offset: each of its values belongs {shift} places further on");
        return Some(Fault::new(FaultKind::Offset, detail));
    }
    if values.count() == 1 {
        let sorted = |values: &[f32]| {
            let mut sorted = values.to_vec();
            sorted.sort_by(f32::total_cmp);
            sorted
        };
        let is_permuted = sorted(&values) == sorted(&original);
        return is_permuted.then(|| Fault::new(FaultKind::Permuted, "is permuted: its values are in another order"));
    }
    if are_found_elsewhere(&values, &original, wrong_rows, tolerance) {
        return Some(Fault::new(
            FaultKind::Permuted,
            "is permuted: its rows are in another order",
        ));
    }
    let columns = values.transposed();
    let is_wrong = |&column: &usize| !tolerance.allows(columns.row(column), original_columns.row(column));
    let wrong_columns: Vec<usize> = (0..columns.count()).filter(is_wrong).collect();
    are_found_elsewhere(&columns, &original_columns, &wrong_columns, tolerance)
        .then(|| Fault::new(FaultKind::Permuted, "is permuted: its columns are in another order"))
}

/// Returns the number of places by which all `values` would have to be moved on to match `original`, if there is one.
fn find_shift(values: &[f32], original: &[f32], tolerance: &Tolerance) -> Option<isize> {
    const WINDOW_LEN: usize = 256;
    let margin = MAX_SHIFT.min(values.len() / 4);
    let inner = margin..values.len() - margin;
    let matches = |start: usize, len: usize| tolerance.allows(&values[margin..][..len], &original[start..][..len]);
    let mut starts = (0..=2 * margin).filter(|&start| start != margin);
    let start = starts.find(|&start| matches(start, WINDOW_LEN.min(inner.len())) && matches(start, inner.len()))?;
    Some(start as isize - margin as isize)
}

/// Whether most of a sample of the `wrong` rows of `values` match some other row of `original`.
fn are_found_elsewhere(values: &Rows, original: &Rows, wrong: &[usize], tolerance: &Tolerance) -> bool {
    let sampled = || wrong.iter().step_by(wrong.len().div_ceil(SAMPLED_ROWS).max(1));
    let is_found = |&&row: &&usize| original.rows().any(|other| tolerance.allows(values.row(row), other));
    2 * sampled().filter(is_found).count() > sampled().count()
}

/// Names a tensor whose `error` is spread over all of it.
fn explain_by_distance(pair: TensorPair, error: f32, tolerance: &Tolerance) -> Fault {
    let (mut errors, original) = (sample(pair.current), sample(pair.original));
    let cosine = Isa::best().dot(&errors, &original) / (energy(&errors) * energy(&original)).sqrt();
    if cosine < 0.3 {
        return Fault::new(
            FaultKind::OtherModel,
            "has nothing in common with the base's, so it is from another model",
        );
    }
    for (value, original) in errors.iter_mut().zip(original.iter()) {
        *value -= original;
    }
    let figures = tolerance.describe(error, pair.current.ty);
    // Noise leaves the rows' errors independent, while training moves many rows in the same few directions.
    if errors.count() == 1 || mean_squared_cosine(&errors) * errors.width() as f32 > 2.0 {
        return Fault::new(
            FaultKind::OtherModel,
            format!("seems to be from another fine-tune: {figures}"),
        );
    }
    Fault::new(
        FaultKind::ExcessError,
        format!("has an error far beyond its type's: {figures}"),
    )
}

/// The mean over all pairs of `rows` of their squared cosine. For independent noise, it is 1 over the rows' length.
fn mean_squared_cosine(rows: &Rows) -> f32 {
    let mut squares = Vec::new();
    for (index, a) in rows.rows().enumerate() {
        for b in rows.rows().take(index) {
            squares.push(Isa::best().dot(a, b).powi(2) / (energy(a) * energy(b)).max(f32::MIN_POSITIVE));
        }
    }
    squares.iter().sum::<f32>() / squares.len() as f32
}
