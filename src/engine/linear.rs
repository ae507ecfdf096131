//! Builds a [`Linear`] layer from some rows of a tensor, with the changes that adapters make to those rows.
//!
//! A LoRA adapter stays beside the stored weights, as in llama.cpp, so a quantized base model is neither copied nor
//! rounded again. Any other change, such as DoRA's, is merged into a float copy. `tensor_loader.rs` calls this, and
//! then fills in the layer's name and bias.
//!
//! A strip is the `STRIP` rows or columns of a matrix that the GEMM kernel takes at a time.

use std::ops::Range;

use ggmill_kernels::{Isa, STRIP, View};
use rayon::prelude::*;

use crate::common::ranges;
use crate::gguf::TensorType;
use crate::ops::{Linear, Lora, Packed};
use crate::source::{Change, LowRank, Patch, Tensor};
use crate::sys::bytes::Bytes;

/// Builds a layer from `rows` of `tensor`, without copying them unless an adapter has to be merged.
pub(super) fn from_rows(tensor: &Tensor, rows: Range<usize>) -> Linear {
    let mut loras = Vec::new();
    for patch in &tensor.patches {
        if patch.shared_with(&rows).is_empty() {
            continue;
        }
        match &patch.change {
            Change::Add(update) => loras.push(lora_for_rows(patch, update, &rows)),
            // This only marks a tensor that the adapter has already exchanged for another.
            Change::Resize => {}
            _ => return merged_from_rows(tensor, rows),
        }
    }

    let bytes = if tensor.is_patched() {
        tensor.unpatched().encoded_rows(rows)
    } else {
        tensor.encoded_rows(rows)
    };
    Linear {
        loras,
        ..from_bytes(tensor.ty, tensor.row_len(), bytes)
    }
}

/// Builds a layer that holds `rows` of `tensor`, with all adapters merged, only as a [`Packed`] copy.
pub(super) fn packed_from_rows(tensor: &Tensor, rows: Range<usize>) -> Linear {
    let strips: Vec<Range<usize>> = ranges::split_range(rows.clone(), STRIP).collect();
    let panels = strips.into_par_iter().map(|strip| {
        let values = tensor.values(strip.clone());
        tensor.release(strip);
        Isa::best().pack_rows(View::new(&values, tensor.row_len()))
    });
    from_packed(Packed(panels.collect()), rows.len(), tensor.row_len())
}

/// Builds a layer like [`packed_from_rows`], but with the transpose of those rows as its weights.
pub(crate) fn packed_transpose(tensor: &Tensor, rows: Range<usize>) -> Linear {
    let values = tensor.values(rows.clone());
    tensor.release(rows.clone());
    let matrix = View::new(&values, tensor.row_len());
    let ones = vec![1.0; rows.len()];
    let strips: Vec<Range<usize>> = ranges::split_range(0..tensor.row_len(), STRIP).collect();
    let panels = strips
        .into_par_iter()
        .map(|columns| Isa::best().pack_columns(matrix.part(0..rows.len(), columns), &ones));
    from_packed(Packed(panels.collect()), tensor.row_len(), rows.len())
}

/// Builds a layer like [`packed_from_rows`], whose weights are `rows` of `tensor` minus the same rows of `other`.
pub(crate) fn packed_difference(tensor: &Tensor, other: &Tensor, rows: Range<usize>) -> Linear {
    let strips: Vec<Range<usize>> = ranges::split_range(rows.clone(), STRIP).collect();
    let panels = strips.into_par_iter().map(|strip| {
        let mut values = tensor.values(strip.clone());
        for (value, subtracted) in values.iter_mut().zip(other.values(strip)) {
            *value -= subtracted;
        }
        Isa::best().pack_rows(View::new(&values, tensor.row_len()))
    });
    from_packed(Packed(panels.collect()), rows.len(), tensor.row_len())
}

/// Wraps packed weights of the shape `[rows, columns]` as a layer.
fn from_packed(packed: Packed, rows: usize, columns: usize) -> Linear {
    // Only the length of these bytes is used, to count the rows. Zeros that are never read take no physical memory.
    let placeholder = vec![0; TensorType::F16.bytes_for(rows * columns)];
    Linear {
        packed: Some(packed.into()),
        ..from_bytes(TensorType::F16, columns, placeholder.into())
    }
}

/// Builds a layer from a copy of `rows` with all adapters merged, in a float type that is fine enough to keep them.
fn merged_from_rows(tensor: &Tensor, rows: Range<usize>) -> Linear {
    const ROWS_PER_TASK: usize = 64;
    let ty = if tensor.ty == TensorType::F32 {
        TensorType::F32
    } else {
        TensorType::F16
    };
    let row_bytes = ty.bytes_for(tensor.row_len());
    let mut bytes = vec![0; rows.len() * row_bytes];
    bytes
        .par_chunks_mut(ROWS_PER_TASK * row_bytes)
        .enumerate()
        .for_each(|(index, chunk)| {
            let start = rows.start + index * ROWS_PER_TASK;
            let values = tensor.values(start..start + chunk.len() / row_bytes);
            // `None` means that there is no importance matrix.
            ty.encode(&values, None, chunk);
        });
    tensor.release(rows);
    from_bytes(ty, tensor.row_len(), bytes.into())
}

/// Builds the LoRA matrices A and B for `rows` of a tensor. In a fused tensor, `patch` may cover more or fewer rows
/// than that, and B is zero in the rows that it does not cover.
fn lora_for_rows(patch: &Patch, update: &LowRank, rows: &Range<usize>) -> Lora {
    let rank = update.rank();
    let overlap = patch.shared_with(rows);
    let rows_in_patch = overlap.start - patch.rows.start..overlap.end - patch.rows.start;
    let mut b = vec![0.0; rows.len() * rank];
    b[(overlap.start - rows.start) * rank..][..overlap.len() * rank]
        .copy_from_slice(&update.left(rows_in_patch, update.scale * patch.strength));
    Lora {
        a: from_floats(update.right.row_len(), &update.right.values(0..rank)),
        b: from_floats(rank, &b),
    }
}

/// Builds an F32 layer from a copy of `values`, which are rows of `columns` weights.
fn from_floats(columns: usize, values: &[f32]) -> Linear {
    from_bytes(TensorType::F32, columns, bytemuck::cast_slice(values).to_vec().into())
}

/// Wraps encoded rows of `columns` weights as a layer with no name, bias or adapter.
fn from_bytes(ty: TensorType, columns: usize, bytes: Bytes) -> Linear {
    Linear {
        name: String::new(),
        first_row: 0,
        codec: ty.codec(),
        columns,
        bytes,
        scale: None,
        bias: None,
        loras: Vec::new(),
        packed: None,
    }
}
