//! The distribution of one tensor's values.

use serde::Serialize;

use crate::common::error::Result;
use crate::source::Tensor;

/// All but the counts leave out values that are NaN or infinite.
#[derive(Serialize)]
pub(crate) struct Statistics {
    pub tensor: String,
    pub shape: Vec<usize>,
    #[serde(rename = "type")]
    pub type_name: String,
    pub weights: usize,
    pub min: f32,
    pub max: f32,
    pub mean: f64,
    pub standard_deviation: f64,
    pub zeros: usize,
    pub non_finite: usize,
}

impl Statistics {
    pub fn of(tensor: &Tensor) -> Result<Self> {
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
            min,
            max,
            mean,
            standard_deviation,
            zeros,
            non_finite: weights - finite,
        })
    }
}
