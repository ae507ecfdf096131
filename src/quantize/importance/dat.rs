//! Serializes an importance matrix in llama.cpp's older `.dat` format.
//!
//! Integers are 32 bits and little-endian, and a string is its length followed by its bytes. The file holds, in order:
//!
//! 1. The number of entries.
//! 2. For each entry, the tensor's name, a call count, the number of values, and the values as F32. The call count is the
//!    number of chunks of text behind the entry, and each value is a column's mean squared activation times that count.
//! 3. The number of chunks in the whole text, and the name of that text.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use super::SUMS_SUFFIX;
use crate::write::Plan;

/// Returns the contents of the `.dat` file. `plan` is the same matrix in the GGUF format, as
/// [`collect_as_gguf`](super::collect::collect_as_gguf) returns it, in which each tensor of sums is followed by its
/// counts.
pub(crate) fn encode(plan: &Plan) -> Result<Vec<u8>, String> {
    let chunk_size: usize = plan.metadata.required("imatrix.chunk_size")?;
    let (entries, _) = plan.tensors.as_chunks();

    let mut bytes = Vec::new();
    push_u32(&mut bytes, entries.len());
    for [sums, counts] in entries {
        let token_counts = counts.origin.values(0..counts.origin.row_count());
        let max_token_count = token_counts.iter().copied().fold(1.0, f32::max) as usize;
        let call_count = max_token_count.div_ceil(chunk_size);
        push_string(&mut bytes, sums.name.trim_end_matches(SUMS_SUFFIX));
        push_u32(&mut bytes, call_count);
        push_u32(&mut bytes, sums.origin.weight_count());
        for (expert, &token_count) in token_counts.iter().enumerate() {
            for sum in sums.origin.values(expert..expert + 1) {
                // The format cannot say that no token reached an expert, so all its columns get the same importance.
                let mean = if token_count > 0.0 { sum / token_count } else { 1.0 };
                bytes.extend((mean * call_count as f32).to_le_bytes());
            }
        }
    }
    push_u32(&mut bytes, plan.metadata.required("imatrix.chunk_count")?);
    let datasets: Vec<String> = plan.metadata.required("imatrix.datasets")?;
    push_string(&mut bytes, &datasets.concat());
    Ok(bytes)
}

fn push_u32(bytes: &mut Vec<u8>, number: usize) {
    bytes.extend((number as u32).to_le_bytes());
}

fn push_string(bytes: &mut Vec<u8>, text: &str) {
    push_u32(bytes, text.len());
    bytes.extend(text.as_bytes());
}
