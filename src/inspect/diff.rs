//! How two models differ, in their metadata and in their tensors' values.

use rayon::prelude::*;
use serde::Serialize;

use crate::gguf::{Metadata, Value};
use crate::source::{Source, Tensor};

pub(crate) struct Differences<'a> {
    pub keys: Vec<(&'a str, [Option<&'a Value>; 2])>,
    pub tensors: Vec<TensorDifference<'a>>,
    pub equal_tensors: usize,
}

pub(crate) struct TensorDifference<'a> {
    pub name: &'a str,
    pub sides: [Option<&'a Tensor>; 2],
    /// Known where both have the tensor, in one shape and in types that can be decoded.
    pub error: Option<ValueError>,
}

/// Of the second tensor against the first.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct ValueError {
    pub rms: f64,
    /// `rms` over the root mean square of the first.
    pub relative: f64,
    pub max: f64,
}

fn value_error(a: &Tensor, b: &Tensor) -> ValueError {
    let mut squares = 0.0;
    let mut misses = 0.0;
    let mut max = 0.0f64;
    for (a, b) in a.runs_of_values().zip(b.runs_of_values()) {
        for (&a, &b) in a.iter().zip(&b) {
            let miss = if a.to_bits() == b.to_bits() {
                0.0
            } else {
                (f64::from(a) - f64::from(b)).abs()
            };
            squares += f64::from(a).powi(2);
            misses += miss * miss;
            max = max.max(miss);
        }
    }
    let relative = if misses == 0.0 { 0.0 } else { (misses / squares).sqrt() };
    ValueError {
        rms: (misses / a.weight_count().max(1) as f64).sqrt(),
        relative,
        max,
    }
}

/// `None` if the tensors are the same.
fn compare<'a>(name: &'a str, sides: [Option<&'a Tensor>; 2]) -> Option<TensorDifference<'a>> {
    let Some((a, b)) = sides[0]
        .zip(sides[1])
        .filter(|(a, b)| a.trimmed_shape() == b.trimmed_shape())
    else {
        return Some(TensorDifference {
            name,
            sides,
            error: None,
        });
    };
    if a.ty == b.ty && a.as_stored().zip(b.as_stored()).is_some_and(|(a, b)| **a == **b) {
        [a, b]
            .iter()
            .flat_map(|tensor| tensor.as_stored())
            .for_each(|bytes| bytes.release());
        return None;
    }
    let error = (a.check_readable().is_ok() && b.check_readable().is_ok()).then(|| value_error(a, b));
    (a.ty != b.ty || error.is_none_or(|error| error.rms != 0.0)).then_some(TensorDifference { name, sides, error })
}

/// Each key that differs, with its value on either side.
pub(crate) fn differing_keys(sides: [&Metadata; 2]) -> Vec<(&str, [Option<&Value>; 2])> {
    let keys = indexmap::IndexSet::<_>::from_iter(sides.iter().flat_map(|side| side.iter()).map(|(key, _)| key));
    keys.into_iter()
        .map(|key| (key, sides.map(|side| side.get(key))))
        .filter(|(_, [a, b])| a != b)
        .collect()
}

impl<'a> Differences<'a> {
    pub fn between(models: [&'a Source; 2]) -> Self {
        let names = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(
            models.iter().flat_map(|model| model.shapes()).map(|(name, _)| name),
        ));
        let tensors: Vec<_> = names
            .par_iter()
            .filter_map(|name| compare(name, models.map(|model| model.tensor(name))))
            .collect();
        Self {
            keys: differing_keys(models.map(|model| &model.metadata)),
            equal_tensors: names.len() - tensors.len(),
            tensors,
        }
    }
}
