//! Refuses to convert ordinary weights to a ternary type (TQ1_0 or TQ2_0), which would ruin the model.
//!
//! Those types hold only -1, 0 and 1 times a scale, and are meant for models that were trained that way, such as BitNet
//! b1.58. Converting and quantizing both run this check before they write anything, unless `force` is set.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use ggmill_kernels::Isa;
use rayon::prelude::*;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Refusal, Result};
use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::write::OutputTensor;

/// The largest relative error that is accepted. Ternary weights suffer only from the rounding of their scale, which is
/// at most 0.05%, whereas ordinary weights get an error of about 80%.
const MAX_RELATIVE_ERROR: f64 = 0.01;
/// The most rows of a tensor on which the error is measured.
const SAMPLED_ROWS: usize = 256;

/// Fails for the first of `tensors` that is to become ternary although its weights are not.
pub(crate) fn check(tensors: &[OutputTensor]) -> Result<()> {
    let first_error = tensors
        .par_iter()
        .filter(|tensor| tensor.ty.is_ternary() && tensor.origin.ty != tensor.ty)
        .find_map_first(|tensor| check_tensor(&tensor.origin, tensor.ty).err());
    match first_error {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Fails unless the ternary type `ty` holds the weights of `tensor` almost exactly.
fn check_tensor(tensor: &Tensor, ty: TensorType) -> Result<()> {
    tensor.check_readable()?;
    let error = relative_error(tensor, ty);
    if error > MAX_RELATIVE_ERROR {
        let problem = format!(
            "its weights are not ternary, so {ty} would change them by {:.0}% and the model would write nonsense; \
             choose Q4_0 or larger, or give ",
            100.0 * error
        );
        return Err(tensor.refusal(Refusal::NotTernary, diagnostic![problem, Setting::Force]));
    }
    Ok(())
}

/// Returns the RMS of the quantization error in `ty` divided by the RMS of the weights, measured on evenly spaced rows.
fn relative_error(tensor: &Tensor, ty: TensorType) -> f64 {
    let isa = Isa::best();
    let mut encoded = vec![0; ty.bytes_for(tensor.row_len())];
    let mut decoded = vec![0.0; tensor.row_len()];
    let mut squared_errors = 0.0;
    // Starting above zero avoids a division by zero for a tensor of zeros.
    let mut squared_weights = f64::MIN_POSITIVE;
    let row_step = tensor.row_count().div_ceil(SAMPLED_ROWS).max(1);
    for row in (0..tensor.row_count()).step_by(row_step) {
        let values = tensor.values(row..row + 1);
        tensor.release(row..tensor.row_count());
        // `None` means that there is no importance matrix.
        ty.encode(&values, None, &mut encoded);
        ty.decode(&encoded, &mut decoded);
        squared_weights += f64::from(isa.dot(&values, &values));
        squared_errors += values
            .iter()
            .zip(&decoded)
            .map(|(x, y)| f64::from(x - y).powi(2))
            .sum::<f64>();
    }
    (squared_errors / squared_weights).sqrt()
}
