//! Implements `ggmill diff`, which compares the metadata and the tensors of two models, called A and B.
//!
//! Tensors of the same shape are compared by their dequantized values, so the two may have different types. With an
//! original as A and its quantized copy as B, the report gives the quantization error of each tensor.
//!
//! `as_stored` returns a tensor's bytes without a copy, if they are already as a GGUF file would hold them.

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
    /// The metadata keys that differ, by name.
    pub metadata: IndexMap<String, KeyDifference>,
    /// The tensors that differ, by name.
    pub tensors: IndexMap<String, TensorDifference>,
    /// The number of tensors that have the same type and values in both models.
    pub equal_tensors: usize,
}

/// A key that the two models have different values for, or that only one of them has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeyDifference {
    /// The value in A, or `None` if A lacks the key.
    #[serde(serialize_with = "serialize_with_type")]
    pub a: Option<Value>,
    /// The value in B, or `None` if B lacks the key.
    #[serde(serialize_with = "serialize_with_type")]
    pub b: Option<Value>,
}

/// A tensor that differs between the two models, or that only one of them has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDifference {
    /// The type and shape in A, or `None` if A lacks the tensor.
    pub a: Option<TensorForm>,
    /// The type and shape in B, or `None` if B lacks the tensor.
    pub b: Option<TensorForm>,
    /// The difference between the values. It is known only if both models have the tensor, with the same shape and in
    /// types that can be dequantized.
    pub error: Option<ValueError>,
}

/// A tensor's type and shape.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorForm {
    /// The type in which the tensor is stored.
    #[serde(rename = "type", serialize_with = "json::displayed")]
    pub tensor_type: TensorType,
    /// The tensor's dimensions in GGUF's order, with the length of a row first.
    pub shape: Vec<usize>,
}

/// The error of a tensor's values in B, with its values in A as the reference.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ValueError {
    /// The root mean square of the differences.
    pub rms: f64,
    /// The ratio of `rms` to the root mean square of A's values.
    pub relative: f64,
    /// The largest absolute difference.
    pub max: f64,
}

/// Serializes a metadata value together with its GGUF type, since two values may differ only in that.
fn serialize_with_type<S: serde::Serializer>(value: &Option<Value>, serializer: S) -> Result<S::Ok, S::Error> {
    let typed = |value: &Value| serde_json::json!({"type": value.type_name(), "value": value});
    value.as_ref().map(typed).serialize(serializer)
}

/// Dequantizes two tensors of the same shape, a few rows at a time, and measures the error of `b` against `a`.
fn value_error(a: &Tensor, b: &Tensor) -> ValueError {
    let mut sum_of_squares = 0.0;
    let mut sum_of_squared_errors = 0.0;
    let mut max = 0.0f64;
    for (chunk_a, chunk_b) in a.value_chunks().zip(b.value_chunks()) {
        for (&a, &b) in chunk_a.iter().zip(&chunk_b) {
            // Equal bits count as equal even if they are a NaN or an infinity.
            let error = if a.to_bits() == b.to_bits() {
                0.0
            } else {
                (f64::from(a) - f64::from(b)).abs()
            };
            sum_of_squares += f64::from(a).powi(2);
            sum_of_squared_errors += error * error;
            max = max.max(error);
        }
    }
    ValueError {
        rms: (sum_of_squared_errors / a.weight_count().max(1) as f64).sqrt(),
        relative: if sum_of_squared_errors == 0.0 {
            0.0
        } else {
            (sum_of_squared_errors / sum_of_squares).sqrt()
        },
        max,
    }
}

/// Whether two tensors have the same type and the same stored bytes, which is much faster to test than their values.
fn has_same_bytes(a: &Tensor, b: &Tensor) -> bool {
    let (Some(bytes_of_a), Some(bytes_of_b)) = (a.as_stored(), b.as_stored()) else {
        return false;
    };
    let is_same = a.ty == b.ty && **bytes_of_a == **bytes_of_b;
    if is_same {
        // These pages will not be read again, so they need not stay in memory.
        bytes_of_a.release();
        bytes_of_b.release();
    }
    is_same
}

/// Compares the tensors of one name in A and in B, either of which may be absent. Returns `None` if they are equal.
fn compare_tensors(a: Option<&Tensor>, b: Option<&Tensor>) -> Option<TensorDifference> {
    let mut error = None;
    if let (Some(a), Some(b)) = (a, b)
        && a.trimmed_shape() == b.trimmed_shape()
    {
        if has_same_bytes(a, b) {
            return None;
        }
        if a.check_readable().is_ok() && b.check_readable().is_ok() {
            let measured = value_error(a, b);
            if a.ty == b.ty && measured.rms == 0.0 {
                return None;
            }
            error = Some(measured);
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

/// Lists the keys whose values differ between `a` and `b`, or that only one of them has. The keys of `a` come first, in
/// their own order.
pub(crate) fn differing_keys(a: &Metadata, b: &Metadata) -> IndexMap<String, KeyDifference> {
    let keys: IndexSet<&str> = a.iter().chain(b.iter()).map(|(key, _)| key).collect();
    let mut differences = IndexMap::new();
    for key in keys {
        let (in_a, in_b) = (a.get(key), b.get(key));
        if in_a != in_b {
            let difference = KeyDifference {
                a: in_a.cloned(),
                b: in_b.cloned(),
            };
            differences.insert(key.to_owned(), difference);
        }
    }
    differences
}

/// Compares the keys and tensors of two models. The errors of `b` are measured against `a`.
pub fn diff(a: &Source, b: &Source, progress: &dyn Progress) -> Result<DiffReport> {
    let (a, b) = (a.with_weights(progress)?, b.with_weights(progress)?);
    let metadata = differing_keys(&a.metadata, &b.metadata);
    let unique_names: IndexSet<&str> = a.shapes().chain(b.shapes()).map(|(name, _)| name).collect();
    let names: Vec<&str> = unique_names.into_iter().collect();
    let tensors: Vec<(String, TensorDifference)> = names
        .par_iter()
        .filter_map(|&name| {
            let difference = compare_tensors(a.tensor(name), b.tensor(name))?;
            Some((name.to_owned(), difference))
        })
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
