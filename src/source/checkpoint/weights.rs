//! The safetensors files of a checkpoint: one, or the shards that its index names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::Folder;
use super::fp8::Fp8;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::tensor::{Encoding, Part};
use crate::sys::bytes::Bytes;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// Stands for any type that no text model's weights have. It is a fault only if the tensor is used.
const UNUSABLE: TensorType = TensorType::from_id(u32::MAX);

/// The tensors under their checkpoint names, and the files that hold them.
pub(super) fn read(folder: Folder, scale_block: Option<[usize; 2]>) -> Result<(Vec<Tensor>, Vec<PathBuf>)> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = folder.json::<Index>(INDEX)?.map(|index| index.weight_map);
    let names: BTreeSet<&str> = index
        .as_ref()
        .map_or([SINGLE].into(), |index| index.values().map(String::as_str).collect());
    if index.is_none() && !folder.path(SINGLE).exists() {
        return Err(Error::file(
            folder.0,
            format!("it has neither {SINGLE} nor {INDEX}; only safetensors weights are read"),
        ));
    }

    let mut tensors = BTreeMap::new();
    for &name in &names {
        if Path::new(name).file_name().is_none_or(|bare| bare != name) {
            return Err(Error::file(
                &folder.path(INDEX),
                format!("the shard {name:?} lies outside the checkpoint's folder"),
            ));
        }
        let listed_here = |tensor: &Tensor| {
            index
                .as_ref()
                .is_none_or(|index| index.get(&tensor.name).is_some_and(|file| file == name))
        };
        tensors.extend(
            read_file(&folder.path(name))?
                .into_iter()
                .filter(listed_here)
                .map(|tensor| (tensor.name.clone(), tensor)),
        );
    }
    if let Some((tensor, file)) = index
        .iter()
        .flatten()
        .find(|(tensor, _)| !tensors.contains_key(*tensor))
    {
        return Err(Error::file(
            &folder.path(file),
            format!("{INDEX} puts tensor {tensor} here, but the file lacks it"),
        ));
    }
    attach_fp8_scales(&mut tensors, scale_block)?;
    Ok((
        tensors.into_values().collect(),
        names.iter().map(|name| folder.path(name)).collect(),
    ))
}

fn read_file(path: &Path) -> Result<Vec<Tensor>> {
    let bytes = Bytes::map(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
        let problem = match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                "the file is cut short, or its length differs from what its header says; download it again".into()
            }
            SafeTensorError::HeaderTooLarge | SafeTensorError::HeaderTooSmall => {
                format!("not a safetensors file: {}", text::describe_start(&bytes))
            }
            other => format!("damaged safetensors header: {other}"),
        };
        Error::file(path, problem)
    })?;
    let data = bytes.slice(8 + header_len..bytes.len());
    let file = Arc::<Path>::from(path);
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let ty = match info.dtype {
            Dtype::F32 => TensorType::F32,
            Dtype::F16 => TensorType::F16,
            Dtype::BF16 => TensorType::BF16,
            Dtype::F8_E4M3 => TensorType::F8_E4M3,
            _ => UNUSABLE,
        };
        let shape: Vec<_> = info.shape.iter().rev().copied().collect();
        Tensor::new(
            &name,
            &shape,
            ty,
            data.slice(info.data_offsets.0..info.data_offsets.1),
            file.clone(),
        )
    });
    Ok(tensors.collect())
}

fn attach_fp8_scales(tensors: &mut BTreeMap<String, Tensor>, block: Option<[usize; 2]>) -> Result<()> {
    let names: Vec<_> = tensors
        .values()
        .filter(|tensor| tensor.ty == TensorType::F8_E4M3)
        .map(|tensor| tensor.name.clone())
        .collect();
    for name in names {
        let scales = ["_scale_inv", "_scale"]
            .iter()
            .find_map(|suffix| tensors.remove(&format!("{name}{suffix}")));
        let Some(tensor) = tensors.get_mut(&name) else { continue };
        let scales = scales
            .filter(|scales| scales.ty.is_float())
            .ok_or_else(|| tensor.fault("it is FP8, but its scales are missing"))?;
        let fp8 = Fp8::new(
            scales.values(0..scales.row_count()),
            block,
            tensor.row_count(),
            tensor.row_len(),
        );
        let encoding = Encoding::Fp8(fp8.map_err(|problem| tensor.fault(problem))?);
        tensor.parts = vec![Part {
            bytes: tensor.parts[0].bytes.clone(),
            encoding,
        }];
        tensor.ty = TensorType::F32;
    }
    Ok(())
}
