//! Gives a checkpoint's tensor the layout that llama.cpp expects of it, once `tensor_names` has found its GGUF name.
//!
//! Fused matrices are split, the rows of Q and K are permuted for RoPE, the value heads of a gated delta net are
//! reordered, and a few vectors have their values changed. Matrices are not read for this: the change is recorded in
//! the [`Tensor`], which carries it out when its rows are read. Only vectors are copied.
//!
//! Shapes are in GGUF's order, `[columns, rows, experts]`, which is the reverse of PyTorch's.
//!
//! `as_stored` returns a tensor's bytes without a copy, if they are already as a GGUF file would hold them.

use crate::arch::{DeltaNet, Hyperparameters, Layer, Mixer, layer_of, stays_f32};
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// The GGUF tensor, or tensors, that a checkpoint's tensor becomes. The full name is `blk.LAYER.STEM` and the suffix.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    /// The index of the layer, or `None` for a tensor outside all layers, which has no `blk.` prefix.
    pub layer: Option<usize>,
    /// The entry from the name table, such as `attn_q`. Several stems joined by `+` mean that the tensor is split by
    /// rows.
    pub stems: &'static str,
    /// What follows the stem, such as `.weight` or `.bias`.
    pub suffix: &'static str,
}

impl Target {
    /// Splits `tensor` into one piece for each stem, and gives each piece its GGUF name, shape, values and row order.
    pub fn convert(&self, tensor: Tensor, hyperparameters: &Hyperparameters) -> Result<Vec<Tensor>> {
        let family = hyperparameters.family;
        let stems: Vec<&str> = self.stems.split('+').collect();
        let layer = self.layer.and_then(|index| hyperparameters.layers.get(index));
        let pieces = if family.transposes_experts && self.stems.ends_with("_exps") {
            deinterleave_experts(&tensor, stems.len(), self.suffix)?
        } else if let Some(attention) = layer.and_then(Layer::attention)
            && stems.len() == 3
        {
            // A fused QKV matrix may have fewer rows for K and V than for Q.
            split_rows(tensor, &attention.qkv_rows())?
        } else {
            split_rows(tensor, &vec![1; stems.len()])?
        };

        let mut converted = Vec::new();
        for (stem, mut piece) in stems.into_iter().zip(pieces) {
            piece.name = match self.layer {
                Some(index) => format!("blk.{index}.{stem}{}", self.suffix),
                None => format!("{stem}{}", self.suffix),
            };
            match piece.shape[..] {
                // GGUF has no scalars.
                [] => piece.shape = vec![1],
                // PyTorch's depthwise convolutions have an axis of size 1 for the channels that each output reads.
                [kernel_size, 1, channels] if stem.contains("conv") => piece.shape = vec![kernel_size, channels],
                _ => {}
            }
            if stays_f32(&piece.name, &piece.shape) {
                piece.ty = TensorType::F32;
            }
            if stem == "ssm_a" {
                // The checkpoint stores `A_log`, and GGUF stores A itself.
                piece = map_values(&piece, |a_log| -a_log.exp());
            } else if family.zero_centered_norms && stem.ends_with("norm") && stem != "ssm_norm" {
                // This family's norms multiply by `1 + weight`, and GGUF stores that sum.
                piece = map_values(&piece, |weight| weight + 1.0);
            }
            if let Some(layer) = layer {
                piece = permute_rows(piece, stem, layer.mixer, family.reorders_qk)?;
            }
            converted.push(piece);
        }
        Ok(converted)
    }
}

/// Puts the rows of a layer's tensor in GGUF's order, where that differs from the checkpoint's. `permutes_qk` says
/// whether the family's Q and K are permuted for RoPE.
fn permute_rows(tensor: Tensor, stem: &str, mixer: Mixer, permutes_qk: bool) -> Result<Tensor> {
    match (mixer, stem) {
        (Mixer::Attention(attention), "attn_q" | "attn_k") if permutes_qk => {
            permute_matrix_or_vector(tensor, |matrix| permute_for_rope(matrix, attention.head_dim))
        }
        // These have the heads of Q and K before those of V.
        (Mixer::DeltaNet(net), "attn_qkv" | "ssm_conv1d") => {
            permute_matrix_or_vector(tensor, |matrix| reorder_value_heads(matrix, net, 2 * net.key_heads))
        }
        (Mixer::DeltaNet(net), "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt") => {
            permute_matrix_or_vector(tensor, |matrix| reorder_value_heads(matrix, net, 0))
        }
        _ => Ok(tensor),
    }
}

/// Puts the columns of `tensor` in the order that the GGUF tensor `gguf_name` has them in.
///
/// This changes only the output projection of a gated delta net, whose inputs are the value heads that are reordered.
pub(in crate::source) fn permute_columns(hyperparameters: &Hyperparameters, gguf_name: &str, tensor: &mut Tensor) {
    if let Some((index, "ssm_out.weight")) = layer_of(gguf_name)
        && let Some(layer) = hyperparameters.layers.get(index)
        && let Mixer::DeltaNet(net) = layer.mixer
        && net.key_heads != net.value_heads
        && tensor.row_len() == net.value_width()
    {
        tensor.column_group_order = Some(value_head_order(net).collect());
        if !tensor.keeps_blocks_whole(tensor.ty) {
            tensor.ty = TensorType::F32;
        }
    }
}

/// Yields, for each value head in GGUF's order, its index in the checkpoint.
///
/// Several value heads share each key head. A checkpoint keeps those together, so that their key heads run 0, 0, 1, 1.
/// In GGUF, their key heads run 0, 1, 0, 1.
fn value_head_order(net: DeltaNet) -> impl Iterator<Item = usize> {
    let values_per_key = net.value_heads / net.key_heads;
    (0..net.value_heads).map(move |head| {
        let key_head = head % net.key_heads;
        key_head * values_per_key + head / net.key_heads
    })
}

/// Puts the rows of the value heads in GGUF's order. They follow `leading_heads` other heads, which stay in place.
fn reorder_value_heads(mut tensor: Tensor, net: DeltaNet, leading_heads: usize) -> Result<Tensor> {
    let heads = leading_heads + net.value_heads;
    if !tensor.row_count().is_multiple_of(heads) {
        return Err(tensor.error(format!("its {} rows are not {heads} whole heads", tensor.row_count())));
    }
    if net.key_heads != net.value_heads {
        let head_rows = tensor.row_count() / heads;
        let value_heads = value_head_order(net).map(|head| leading_heads + head);
        tensor.segments = (0..leading_heads)
            .chain(value_heads)
            .map(|head| tensor.segments[0].rows(head * head_rows..(head + 1) * head_rows, tensor.row_len()))
            .collect();
    }
    Ok(tensor)
}

/// Marks the rows of Q or K to be permuted, so that the two dimensions that RoPE rotates together become adjacent. In
/// the checkpoint they are half a head apart.
pub(super) fn permute_for_rope(mut tensor: Tensor, head_dim: usize) -> Result<Tensor> {
    if !tensor.row_count().is_multiple_of(head_dim) || head_dim % 2 == 1 {
        return Err(tensor.error(format!(
            "its {} rows are not whole heads of an even size {head_dim}",
            tensor.row_count()
        )));
    }
    tensor.rope_permutation_head_dim = Some(head_dim);
    Ok(tensor)
}

/// Applies a permutation of rows to a matrix. A vector, such as a bias, is permuted as a matrix with one column.
fn permute_matrix_or_vector(tensor: Tensor, permute: impl Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let [len] = tensor.shape[..] else {
        return permute(tensor);
    };
    let column = Tensor::from_values(&tensor.name, &[1, len], &tensor.values(0..1), tensor.file.clone());
    let permuted = permute(column)?.values(0..len);
    Ok(Tensor::from_values(&tensor.name, &[len], &permuted, tensor.file))
}

/// Returns an F32 copy of `tensor` in memory, with `function` applied to each value.
pub(super) fn map_values(tensor: &Tensor, function: impl Fn(f32) -> f32) -> Tensor {
    let values: Vec<f32> = tensor.values(0..tensor.row_count()).into_iter().map(function).collect();
    Tensor::from_values(&tensor.name, &tensor.shape, &values, tensor.file.clone())
}

/// Splits stacked experts as gpt-oss stores them into `count` tensors. Their outputs are interleaved, so that with a
/// count of 2 the even ones are the gate projection's and the odd ones are the up projection's.
fn deinterleave_experts(stack: &Tensor, count: usize, suffix: &str) -> Result<Vec<Tensor>> {
    let mut pieces = Vec::new();
    for first in 0..count {
        let Some(piece) = select_expert_outputs(stack, first, count, suffix) else {
            return Err(stack.error("it does not have the shape or the type of this family's stacked experts"));
        };
        pieces.push(piece);
    }
    Ok(pieces)
}

/// Takes the outputs `first`, `first + step` and so on of every expert in `stack`. It returns `None` if the stack is in
/// none of the three forms that such a checkpoint has.
fn select_expert_outputs(stack: &Tensor, first: usize, step: usize, suffix: &str) -> Option<Tensor> {
    match stack.shape[..] {
        // A bias has a value for each output, and is small enough to copy.
        [outputs, experts] if suffix == ".bias" && outputs.is_multiple_of(step) => {
            let values: Vec<f32> = stack.values(0..experts).into_iter().skip(first).step_by(step).collect();
            let shape = [outputs / step, experts];
            Some(Tensor::from_values(&stack.name, &shape, &values, stack.file.clone()))
        }
        // MXFP4 weights have a row for each output, as GGUF does.
        [inputs, outputs, experts] if stack.ty == TensorType::MXFP4 => {
            if !outputs.is_multiple_of(step) {
                return None;
            }
            Some(Tensor {
                shape: vec![inputs, outputs / step, experts],
                segments: vec![stack.segments[0].strided_rows(first, step, inputs)],
                ..stack.clone()
            })
        }
        // Float weights have a column for each output, so each expert's matrix is transposed too.
        [outputs, inputs, experts] if outputs.is_multiple_of(step) => {
            let transposed = transpose_experts(stack)?;
            let segments = transposed.segments.iter();
            Some(Tensor {
                shape: vec![inputs, outputs / step, experts],
                segments: segments
                    .map(|matrix| matrix.strided_rows(first, step, inputs))
                    .collect(),
                ..transposed
            })
        }
        _ => None,
    }
}

/// Transposes each matrix in a stack of experts. It returns `None` unless that is a stack of floats.
pub(super) fn transpose_experts(stack: &Tensor) -> Option<Tensor> {
    let [columns, rows, experts] = stack.shape[..] else {
        return None;
    };
    stack.as_stored()?;
    let mut segments = Vec::new();
    for expert in 0..experts {
        let matrix = stack.segments[0].rows(expert * rows..(expert + 1) * rows, columns);
        segments.push(matrix.transposed(stack.ty, columns));
    }
    Some(Tensor {
        shape: vec![rows, columns, experts],
        segments,
        ..stack.clone()
    })
}

/// Splits a fused tensor into consecutive ranges of rows, whose sizes are in the ratio of `proportions`. Each matrix in
/// a stack of experts is split in this way, and a vector is split as if each value were a row.
fn split_rows(fused: Tensor, proportions: &[usize]) -> Result<Vec<Tensor>> {
    if proportions.len() == 1 {
        return Ok(vec![fused]);
    }
    let is_matrix = fused.shape.len() > 1;
    let (split_axis, row_len) = if is_matrix { (1, fused.row_len()) } else { (0, 1) };
    let rows = fused.shape.get(split_axis).copied().unwrap_or(1);
    let total: usize = proportions.iter().sum();
    if !rows.is_multiple_of(total) {
        return Err(fused.error(format!("its {rows} rows do not divide as {proportions:?}")));
    }
    let matrix_count: usize = fused.shape.iter().skip(2).product();
    let matrices_per_segment = matrix_count / fused.segments.len();

    let mut pieces = Vec::new();
    let mut first_row = 0;
    for proportion in proportions {
        let piece_rows = rows / total * proportion;
        let mut piece = fused.clone();
        piece.shape[split_axis] = piece_rows;
        piece.segments = (0..matrix_count)
            .map(|matrix| {
                let start = matrix % matrices_per_segment * rows + first_row;
                fused.segments[matrix / matrices_per_segment].rows(start..start + piece_rows, row_len)
            })
            .collect();
        pieces.push(piece);
        first_row += piece_rows;
    }
    Ok(pieces)
}
