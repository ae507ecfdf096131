//! One safetensors file.

use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::common::text;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::sys::bytes::Bytes;

/// Stands for any type that no text model's weights have. It is a fault only if the tensor is used.
pub(super) const UNUSABLE: TensorType = TensorType::from_id(u32::MAX);

/// Becomes F32, in memory: only small files that were written by hand have it.
pub(super) const F64: TensorType = TensorType::from_id(u32::MAX - 1);

/// Of use only as the codes and scales of MXFP4.
pub(super) const U8: TensorType = TensorType::from_id(u32::MAX - 16);

pub(super) fn tensor(name: &str, shape: &[usize], ty: TensorType, bytes: Bytes, file: &Arc<Path>) -> Tensor {
    if ty != F64 {
        return Tensor::new(name, shape, ty, bytes, file.clone());
    }
    let values = Vec::from_iter(
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|&number| f64::from_le_bytes(number) as f32),
    );
    bytes.release();
    Tensor::from_values(name, shape, &values, file.clone())
}

pub(super) fn read(bytes: &Bytes, file: &Arc<Path>) -> Result<Vec<Tensor>, String> {
    // The file starts with the length of its header, which is JSON.
    if let Some((len, rest)) = bytes.split_first_chunk()
        && let Some(header) = rest.get(..u64::from_le_bytes(*len) as usize)
    {
        text::check_json_values(header, text::MAX_JSON_VALUES).map_err(|problem| format!("its header: {problem}"))?;
    }
    let (header_len, header) = SafeTensors::read_metadata(bytes).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            "the file is cut short, or its length differs from what its header says; download it again".into()
        }
        SafeTensorError::HeaderTooLarge | SafeTensorError::HeaderTooSmall => {
            format!("not a safetensors file: {}", text::describe_start(bytes))
        }
        other => format!("damaged safetensors header: {other}"),
    })?;
    let data = bytes.slice(8 + header_len..bytes.len());
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let ty = match info.dtype {
            Dtype::F64 => F64,
            Dtype::F32 => TensorType::F32,
            Dtype::F16 => TensorType::F16,
            Dtype::BF16 => TensorType::BF16,
            Dtype::F8_E4M3 => TensorType::F8_E4M3,
            Dtype::U8 => U8,
            _ => UNUSABLE,
        };
        let shape = Vec::from_iter(info.shape.iter().rev().copied());
        tensor(
            &name,
            &shape,
            ty,
            data.slice(info.data_offsets.0..info.data_offsets.1),
            file,
        )
    });
    Ok(tensors.collect())
}
