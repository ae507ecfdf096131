//! A tensor's rows as a matrix to multiply by, with what adapters change in them.
//!
//! LoRA stays beside the stored weights, as in llama.cpp, so a quantized base is neither copied nor rounded again.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View};
use rayon::prelude::*;

use crate::common::ranges;
use crate::gguf::TensorType;
use crate::ops::{Linear, Packed};
use crate::source::{Change, LowRank, Patch, Tensor};
use crate::sys::bytes::Bytes;

fn matrix(ty: TensorType, columns: usize, bytes: Bytes) -> Linear {
    Linear {
        name: String::new(),
        first_row: 0,
        codec: ty.codec(),
        columns,
        bytes,
        bias: None,
        loras: Vec::new(),
        packed: None,
    }
}

fn of_floats(columns: usize, values: &[f32]) -> Linear {
    matrix(TensorType::F32, columns, bytemuck::cast_slice(values).to_vec().into())
}

/// `patch` may cover more or fewer rows than `rows`.
fn detour(patch: &Patch, update: &LowRank, rows: &Range<usize>) -> [Linear; 2] {
    let rank = update.rank();
    let shared = patch.shared_with(rows);
    let mut left = vec![0.0; rows.len() * rank];
    let own = shared.start - patch.rows.start..shared.end - patch.rows.start;
    left[(shared.start - rows.start) * rank..][..shared.len() * rank]
        .copy_from_slice(&update.left(own, update.scale * patch.strength));
    [
        of_floats(update.right.row_len(), &update.right.values(0..rank)),
        of_floats(rank, &left),
    ]
}

/// A copy with all patches applied, in a type that is fine enough to keep them.
fn merged(tensor: &Tensor, rows: Range<usize>) -> Linear {
    const ROWS_AT_ONCE: usize = 64;
    let ty = if tensor.ty == TensorType::F32 {
        TensorType::F32
    } else {
        TensorType::F16
    };
    let row_bytes = ty.bytes_for(tensor.row_len());
    let mut bytes = vec![0; rows.len() * row_bytes];
    bytes
        .par_chunks_mut(ROWS_AT_ONCE * row_bytes)
        .enumerate()
        .for_each(|(index, bytes)| {
            let start = rows.start + index * ROWS_AT_ONCE;
            ty.encode(&tensor.values(start..start + bytes.len() / row_bytes), None, bytes);
        });
    tensor.release(rows);
    matrix(ty, tensor.row_len(), bytes.into())
}

/// The same as [`rows_of`], with a packed copy.
pub(super) fn packed_rows_of(tensor: &Tensor, rows: Range<usize>) -> Linear {
    let strips = Vec::from_iter(ranges::cut(rows.clone(), STRIP));
    let panels = strips.into_par_iter().map(|strip| {
        let values = tensor.values(strip.clone());
        tensor.release(strip);
        Isa::best().pack_rows(View::new(&values, tensor.row_len()))
    });
    // Only the length of the bytes counts, and zeros that are never read take no memory.
    let bytes = vec![0; TensorType::F16.bytes_for(rows.len() * tensor.row_len())];
    Linear {
        packed: Some(Packed(panels.collect()).into()),
        ..matrix(TensorType::F16, tensor.row_len(), bytes.into())
    }
}

/// It has neither name nor bias yet.
pub(super) fn rows_of(tensor: &Tensor, rows: Range<usize>) -> Linear {
    let mut loras = Vec::new();
    for patch in tensor
        .patches
        .iter()
        .filter(|patch| !patch.shared_with(&rows).is_empty())
    {
        match &patch.change {
            Change::Add(update) => loras.push(detour(patch, update, &rows)),
            Change::Resize => {}
            _ => return merged(tensor, rows),
        }
    }

    let bytes = if tensor.is_patched() {
        tensor.unpatched().encoded_rows(rows)
    } else {
        tensor.encoded_rows(rows)
    };
    Linear {
        loras,
        ..matrix(tensor.ty, tensor.row_len(), bytes)
    }
}
