//! Lists the tensors in one safetensors file, as views of its mapped bytes.
//!
//! Such a file is a little-endian `u64`, a JSON header of that length, and then the data. The `safetensors` crate
//! parses and validates the header. This file bounds its size first, and explains its errors.

use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::dtype;
use crate::common::text;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::sys::bytes::Bytes;

/// The size of the number at the start of the file that gives the header's length.
const LENGTH_PREFIX_BYTES: usize = 8;

/// Returns the tensors in `bytes`, which are the contents of `file`, under their checkpoint names.
pub(super) fn read(bytes: &Bytes, file: &Arc<Path>) -> Result<Vec<Tensor>, String> {
    // A header of very many small values would take far more memory to parse than it takes in the file.
    if let Some((header_len, rest)) = bytes.split_first_chunk::<LENGTH_PREFIX_BYTES>()
        && let Some(header) = rest.get(..u64::from_le_bytes(*header_len) as usize)
    {
        text::check_json_values(header, text::MAX_JSON_VALUES).map_err(|problem| format!("its header: {problem}"))?;
    }
    let (header_len, header) = SafeTensors::read_metadata(bytes).map_err(|error| describe_error(error, bytes))?;
    let data = bytes.slice(LENGTH_PREFIX_BYTES + header_len..bytes.len());
    let mut tensors = Vec::new();
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let ty = tensor_type(info.dtype);
        tensors.push(dtype::new_tensor(&name, &info.shape, ty, data.slice(start..end), file));
    }
    Ok(tensors)
}

fn tensor_type(stored: Dtype) -> TensorType {
    match stored {
        Dtype::F64 => dtype::F64,
        Dtype::F32 => TensorType::F32,
        Dtype::F16 => TensorType::F16,
        Dtype::BF16 => TensorType::BF16,
        Dtype::F8_E4M3 => TensorType::F8_E4M3,
        Dtype::U8 => dtype::U8,
        Dtype::I8 => TensorType::I8,
        Dtype::I32 => TensorType::I32,
        Dtype::I64 => TensorType::I64,
        _ => dtype::UNSUPPORTED,
    }
}

/// Words an error in parsing the file `bytes` by its likely cause.
fn describe_error(error: SafeTensorError, bytes: &[u8]) -> String {
    match error {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            "the file is cut short, or its length differs from what its header says; download it again".into()
        }
        SafeTensorError::HeaderTooLarge | SafeTensorError::HeaderTooSmall => {
            format!("not a safetensors file: {}", text::describe_start(bytes))
        }
        other => format!("damaged safetensors header: {other}"),
    }
}
