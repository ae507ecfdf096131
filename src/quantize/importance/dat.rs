//! Writes an importance matrix in llama.cpp's older `.dat` form.

use super::file::SUMS_SUFFIX;
use crate::write::Plan;

/// `plan` is what [`super::collect::run`] made: sums and counts in turn.
pub(crate) fn encode(plan: &Plan) -> Result<Vec<u8>, String> {
    let number = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [number(text.len()), text.into()].concat();
    let chunk_size: usize = plan.metadata.required("imatrix.chunk_size")?;

    let (pairs, _) = plan.tensors.as_chunks();
    let mut bytes = number(pairs.len());
    for [sums, counts] in pairs {
        let counts = counts.origin.values(0..counts.origin.row_count());
        // The form holds each mean square times the number of chunks behind it.
        let calls = (counts.iter().copied().fold(1.0, f32::max) as usize).div_ceil(chunk_size);
        bytes.extend(text(sums.name.trim_end_matches(SUMS_SUFFIX)));
        bytes.extend([number(calls), number(sums.origin.weight_count())].concat());
        for (matrix, &count) in counts.iter().enumerate() {
            // It cannot say that no token reached an expert, so all of that one's columns count alike.
            let mean = |sum: f32| if count > 0.0 { sum / count } else { 1.0 };
            bytes.extend(
                sums.origin
                    .values(matrix..matrix + 1)
                    .into_iter()
                    .flat_map(|sum| (mean(sum) * calls as f32).to_le_bytes()),
            );
        }
    }
    bytes.extend(number(plan.metadata.required("imatrix.chunk_count")?));
    bytes.extend(text(
        &plan.metadata.required::<Vec<String>>("imatrix.datasets")?.concat(),
    ));
    Ok(bytes)
}
