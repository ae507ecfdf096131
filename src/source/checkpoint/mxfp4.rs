//! Joins the two tensors in which a checkpoint such as gpt-oss stores each stack of MXFP4 experts.
//!
//! MXFP4 is a 4-bit float format in which each block of 32 weights shares a one-byte scale. A checkpoint keeps the
//! codes in `NAME_blocks` and the scales in `NAME_scales`, both as `uint8`. GGUF has the same numbers in one tensor, so
//! the conversion loses nothing. It is done in `segment` when rows are read.

use std::collections::BTreeMap;

use super::dtype;
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;
use crate::source::segment::{Encoding, MXFP4_BLOCK_LEN, MXFP4_CODE_BYTES};

/// Replaces each pair `NAME_blocks` and `NAME_scales` in `tensors` by one MXFP4 tensor called `NAME`.
pub(super) fn attach_scales(tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let code_tensors: Vec<(String, Tensor)> = tensors
        .extract_if(.., |name, tensor| name.ends_with("_blocks") && tensor.ty == dtype::U8)
        .collect();
    for (codes_name, codes) in code_tensors {
        let name = codes_name.trim_end_matches("_blocks");
        let scales = match tensors.remove(&format!("{name}_scales")) {
            Some(scales) if scales.ty == dtype::U8 => scales,
            _ => return Err(codes.error("it is MXFP4, but its scales are missing")),
        };
        let shape = match codes.shape[..] {
            [MXFP4_CODE_BYTES, blocks_per_row, rows, experts] if scales.shape == [blocks_per_row, rows, experts] => {
                vec![blocks_per_row * MXFP4_BLOCK_LEN, rows, experts]
            }
            _ => return Err(codes.error(format!("its shape does not fit that of its scales, {:?}", scales.shape))),
        };
        let mut joined = Tensor {
            name: name.into(),
            shape,
            ty: TensorType::MXFP4,
            ..codes
        };
        joined.segments[0].encoding = Encoding::Mxfp4 {
            scales: scales.segments[0].bytes.clone(),
            row_len: joined.row_len(),
            stride: 1,
        };
        if let Some(duplicate) = tensors.insert(name.into(), joined) {
            return Err(duplicate.error("the checkpoint has it in MXFP4 too"));
        }
    }
    Ok(())
}
