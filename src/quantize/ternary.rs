//! Keeps the ternary types from ruining a model that is not ternary.

use rayon::prelude::*;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Refusal, Result};
use crate::common::setting::Setting;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::write::Planned;
use ggmill_kernels::Isa;

/// Ternary weights lose only the rounding of their scale, at most 0.05%. Ordinary ones lose about 80%.
const MAX_LOSS: f64 = 0.01;
const SAMPLED_ROWS: usize = 256;

/// The root mean square of the type's error over that of the weights, on evenly spread rows.
fn loss(tensor: &Tensor, ty: TensorType) -> f64 {
    let isa = Isa::best();
    let mut bytes = vec![0; ty.bytes_for(tensor.row_len())];
    let mut rounded = vec![0.0; tensor.row_len()];
    let mut error = 0.0;
    let mut total = f64::MIN_POSITIVE;
    for row in (0..tensor.row_count()).step_by(tensor.row_count().div_ceil(SAMPLED_ROWS).max(1)) {
        let values = tensor.values(row..row + 1);
        tensor.release(row..tensor.row_count());
        ty.encode(&values, None, &mut bytes);
        ty.decode(&bytes, &mut rounded);
        total += f64::from(isa.dot(&values, &values));
        error += values
            .iter()
            .zip(&rounded)
            .map(|(x, y)| f64::from(x - y).powi(2))
            .sum::<f64>();
    }
    (error / total).sqrt()
}

pub(crate) fn check(tensors: &[Planned]) -> Result<()> {
    let becoming_ternary = tensors
        .par_iter()
        .filter(|tensor| tensor.ty.is_ternary() && tensor.origin.ty != tensor.ty);
    let refusal = becoming_ternary.find_map_first(|Planned { origin, ty, .. }| {
        origin.check_readable().err().or_else(|| {
            let loss = Some(loss(origin, *ty)).filter(|&loss| loss > MAX_LOSS)?;
            let problem = format!(
                "its weights are not ternary, so {ty} would change them by {:.0}% and the model would write nonsense; \
                 choose Q4_0 or larger, or give ",
                100.0 * loss
            );
            Some(origin.refusal(Refusal::NotTernary, diagnostic![problem, Setting::Force]))
        })
    });
    refusal.map_or(Ok(()), Err)
}
