//! How two models differ, in their metadata and in their tensors' values.

use indexmap::{IndexMap, IndexSet};
use rayon::prelude::*;
use serde::Serialize;

use crate::common::error::Result;
use crate::common::json;
use crate::common::progress::Progress;
use crate::gguf::{Metadata, TensorType, Value};
use crate::source::{Source, Tensor};

/// The keys and tensors in which two models, A and B, differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiffReport {
    /// The keys that differ.
    pub metadata: IndexMap<String, KeyDifference>,
    /// The tensors that differ.
    pub tensors: IndexMap<String, TensorDifference>,
    /// How many tensors have the same type and values in both.
    pub equal_tensors: usize,
}

/// A key that the two models have different values for, or that only one of them has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyDifference {
    /// Its value in A.
    #[serde(serialize_with = "with_type")]
    pub a: Option<Value>,
    /// Its value in B.
    #[serde(serialize_with = "with_type")]
    pub b: Option<Value>,
}

/// A tensor that differs between the two models, or that only one of them has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The tensor in A.
    pub a: Option<TensorForm>,
    /// The tensor in B.
    pub b: Option<TensorForm>,
    /// It is known where both have the tensor, in one shape and in types that can be decoded.
    pub error: Option<ValueError>,
}

/// A tensor's type and shape.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorForm {
    /// Its type.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub tensor_type: TensorType,
    /// Its sizes, with the length of a row first.
    pub shape: Vec<usize>,
}

/// How far B's values are from A's.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ValueError {
    /// The root mean square of the differences.
    pub rms: f64,
    /// `rms` over the root mean square of A's values.
    pub relative: f64,
    /// The largest difference.
    pub max: f64,
}

fn with_type<S: serde::Serializer>(value: &Option<Value>, serializer: S) -> Result<S::Ok, S::Error> {
    let typed = |value: &Value| serde_json::json!({"type": value.type_name(), "value": value});
    value.as_ref().map(typed).serialize(serializer)
}

fn value_error(a: &Tensor, b: &Tensor) -> ValueError {
    let mut squares = 0.0;
    let mut squared_errors = 0.0;
    let mut max = 0.0f64;
    for (a, b) in a.runs_of_values().zip(b.runs_of_values()) {
        for (&a, &b) in a.iter().zip(&b) {
            // Equal bits count as equal even if they are a NaN or an infinity.
            let error = if a.to_bits() == b.to_bits() {
                0.0
            } else {
                (f64::from(a) - f64::from(b)).abs()
            };
            squares += f64::from(a).powi(2);
            squared_errors += error * error;
            max = max.max(error);
        }
    }
    ValueError {
        rms: (squared_errors / a.weight_count().max(1) as f64).sqrt(),
        relative: if squared_errors == 0.0 {
            0.0
        } else {
            (squared_errors / squares).sqrt()
        },
        max,
    }
}

/// Compares the bytes of two tensors, which is much faster than decoding them.
fn has_same_bytes(a: &Tensor, b: &Tensor) -> bool {
    let (Some(bytes_of_a), Some(bytes_of_b)) = (a.as_stored(), b.as_stored()) else {
        return false;
    };
    let is_same = a.ty == b.ty && **bytes_of_a == **bytes_of_b;
    if is_same {
        bytes_of_a.release();
        bytes_of_b.release();
    }
    is_same
}

/// Returns `None` if the tensors are the same.
fn compare(a: Option<&Tensor>, b: Option<&Tensor>) -> Option<TensorDifference> {
    let mut error = None;
    if let (Some(a), Some(b)) = (a, b)
        && a.trimmed_shape() == b.trimmed_shape()
    {
        if has_same_bytes(a, b) {
            return None;
        }
        if a.check_readable().is_ok() && b.check_readable().is_ok() {
            let found = value_error(a, b);
            if a.ty == b.ty && found.rms == 0.0 {
                return None;
            }
            error = Some(found);
        }
    }
    let form = |tensor: &Tensor| TensorForm {
        tensor_type: tensor.ty,
        shape: tensor.shape.clone(),
    };
    Some(TensorDifference {
        a: a.map(form),
        b: b.map(form),
        error,
    })
}

/// Each key that differs, with its value on either side.
pub(crate) fn differing_keys(sides: [&Metadata; 2]) -> Vec<(&str, [Option<&Value>; 2])> {
    let keys: IndexSet<&str> = sides.iter().flat_map(|side| side.iter()).map(|(key, _)| key).collect();
    keys.into_iter()
        .map(|key| (key, sides.map(|side| side.get(key))))
        .filter(|(_, [a, b])| a != b)
        .collect()
}

/// Compares the keys and tensors of two models. The errors of `b` are measured against `a`.
pub fn diff(a: &Source, b: &Source, progress: &dyn Progress) -> Result<DiffReport> {
    let (a, b) = (a.with_weights(progress)?, b.with_weights(progress)?);
    let mut metadata = IndexMap::new();
    for (key, [in_a, in_b]) in differing_keys([&a.metadata, &b.metadata]) {
        let (a, b) = (in_a.cloned(), in_b.cloned());
        metadata.insert(key.to_owned(), KeyDifference { a, b });
    }
    let names: IndexSet<&str> = a.shapes().chain(b.shapes()).map(|(name, _)| name).collect();
    let names: Vec<&str> = names.into_iter().collect();
    let tensors: Vec<(String, TensorDifference)> = names
        .par_iter()
        .filter_map(|&name| Some((name.to_owned(), compare(a.tensor(name), b.tensor(name))?)))
        .collect();
    if let Some(rescaled) = [&b, &a].into_iter().find(|source| source.is_rescaled()) {
        progress.note(&format!(
            "calibration rescaled the channels of {}, so its tensors' errors say nothing of its quality; `ggmill validate` measures that",
            rescaled.path.display()
        ));
    }
    Ok(DiffReport {
        metadata,
        equal_tensors: names.len() - tensors.len(),
        tensors: tensors.into_iter().collect(),
    })
}
