//! The distribution of one tensor's values.

use serde::Serialize;

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::source::{Source, Tensor};

/// Statistics of one tensor. All but the counts leave out the values that are NaN or infinite.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The tensor's name.
    pub tensor: String,
    /// Its sizes, with the length of a row first.
    pub shape: Vec<usize>,
    /// The name of its type.
    #[serde(rename = "type")]
    pub type_name: String,
    /// How many values it has.
    pub weights: usize,
    /// The least value.
    pub min: f64,
    /// The greatest value.
    pub max: f64,
    /// The mean of the values.
    pub mean: f64,
    /// Their standard deviation.
    pub standard_deviation: f64,
    /// How many values are 0.
    pub zeros: usize,
    /// How many values are NaN or infinite.
    pub non_finite: usize,
}

/// Reads the tensor `name` of `source`, and describes its values.
pub fn statistics(source: &Source, name: &str, progress: &dyn Progress) -> Result<Statistics> {
    let missing = || Error::file(&source.path, format!("it has no tensor {name}"));
    // A mistyped name must not cost a download.
    source.tensor(name).ok_or_else(missing)?;
    Statistics::of(source.with_weights(progress)?.tensor(name).ok_or_else(missing)?)
}

impl Statistics {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        tensor.check_readable()?;
        let mut min = f32::INFINITY;
        let mut max = f32::NEG_INFINITY;
        let mut sum = 0.0;
        let mut squares = 0.0;
        let mut zeros = 0;
        let mut finite = 0;
        for x in tensor.runs_of_values().flatten().filter(|x| x.is_finite()) {
            min = min.min(x);
            max = max.max(x);
            sum += f64::from(x);
            squares += f64::from(x).powi(2);
            zeros += usize::from(x == 0.0);
            finite += 1;
        }
        let weights = tensor.weight_count();
        let mean = sum / finite as f64;
        let standard_deviation = (squares / finite as f64 - mean * mean).max(0.0).sqrt();
        Ok(Self {
            tensor: tensor.name.clone(),
            shape: tensor.shape.clone(),
            type_name: tensor.ty.to_string(),
            weights,
            min: min.into(),
            max: max.into(),
            mean,
            standard_deviation,
            zeros,
            non_finite: weights - finite,
        })
    }
}
