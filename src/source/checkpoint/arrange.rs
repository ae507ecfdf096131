//! Gives a checkpoint's tensor the form that GGUF has for it. Only vectors are read for that.

use crate::arch::{DeltaNet, Hyperparameters, Layer, Mixer, layer_of, stays_f32};
use crate::common::error::Result;
use crate::gguf::TensorType;
use crate::source::Tensor;

/// What a checkpoint's tensor becomes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    pub layer: Option<usize>,
    /// As in the table of names, so possibly several joined by `+`.
    pub stems: &'static str,
    pub suffix: &'static str,
}

impl Target {
    /// Renames and splits it, and reorders its rows.
    pub fn arrange(&self, whole: Tensor, hyperparameters: &Hyperparameters) -> Result<Vec<Tensor>> {
        let family = hyperparameters.family;
        let prefix = self.layer.map_or(String::new(), |layer| format!("blk.{layer}."));
        let stems = Vec::from_iter(self.stems.split('+'));
        let layer = self.layer.and_then(|layer| hyperparameters.layers.get(layer));
        let pieces = match layer.and_then(Layer::attention) {
            _ if family.transposes_experts && self.stems.ends_with("_exps") => deal(whole, stems.len(), self.suffix)?,
            Some(attention) if stems.len() == 3 => split(whole, &attention.qkv_rows())?,
            _ => split(whole, &vec![1; stems.len()])?,
        };
        let finish = |(stem, mut tensor): (&str, Tensor)| {
            tensor.name = format!("{prefix}{stem}{}", self.suffix);
            match tensor.shape[..] {
                [] => tensor.shape = vec![1],
                // PyTorch's convolutions have an axis for the channels that each output reads.
                [taps, 1, channels] if stem.contains("conv") => tensor.shape = vec![taps, channels],
                _ => {}
            }
            if stays_f32(&tensor.name, &tensor.shape) {
                tensor.ty = TensorType::F32;
            }
            if stem == "ssm_a" {
                tensor = with_values(&tensor, |logarithm| -logarithm.exp());
            } else if family.centres_norms && stem.ends_with("_norm") && stem != "ssm_norm" {
                tensor = with_values(&tensor, |weight| weight + 1.0);
            }
            match (layer.map(|layer| layer.mixer), stem) {
                (Some(Mixer::Attention(attention)), "attn_q" | "attn_k") if family.reorders_qk => {
                    by_rows(tensor, |tensor| pair_halves(tensor, attention.head_dim))
                }
                (Some(Mixer::DeltaNet(net)), "attn_qkv" | "ssm_conv1d") => {
                    by_rows(tensor, |tensor| reorder_value_heads(tensor, net, 2 * net.key_heads))
                }
                (Some(Mixer::DeltaNet(net)), "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt") => {
                    by_rows(tensor, |tensor| reorder_value_heads(tensor, net, 0))
                }
                _ => Ok(tensor),
            }
        };
        stems.into_iter().zip(pieces).map(finish).collect()
    }
}

/// Puts the columns of `tensor` in the order that the GGUF tensor `name` has them in.
pub(in crate::source) fn reorder_columns(hyperparameters: &Hyperparameters, name: &str, tensor: &mut Tensor) {
    if let Some((layer, "ssm_out.weight")) = layer_of(name)
        && let Some(Layer {
            mixer: Mixer::DeltaNet(net),
            ..
        }) = hyperparameters.layers.get(layer)
        && net.key_heads != net.value_heads
        && tensor.row_len() == net.value_width()
    {
        tensor.column_order = Some(value_head_order(*net).collect());
    }
}

/// A checkpoint keeps the value heads of each key head together. In a GGUF the key heads take turns.
fn value_head_order(net: DeltaNet) -> impl Iterator<Item = usize> {
    let group = net.value_heads / net.key_heads;
    (0..net.value_heads).map(move |head| head % net.key_heads * group + head / net.key_heads)
}

/// The value heads come after `others` that stay in place.
fn reorder_value_heads(mut tensor: Tensor, net: DeltaNet, others: usize) -> Result<Tensor> {
    let heads = others + net.value_heads;
    if !tensor.row_count().is_multiple_of(heads) {
        return Err(tensor.fault(format!("its {} rows are not {heads} whole heads", tensor.row_count())));
    }
    if net.key_heads != net.value_heads {
        let rows = tensor.row_count() / heads;
        let order = (0..others).chain(value_head_order(net).map(|head| others + head));
        let parts = order.map(|head| tensor.parts[0].rows(head * rows..(head + 1) * rows, tensor.row_len()));
        tensor.parts = parts.collect();
    }
    Ok(tensor)
}

/// Makes the dimensions that RoPE turns together adjacent.
fn pair_halves(mut tensor: Tensor, head_dim: usize) -> Result<Tensor> {
    if !tensor.row_count().is_multiple_of(head_dim) || head_dim % 2 == 1 {
        return Err(tensor.fault(format!(
            "its {} rows are not whole heads of an even size {head_dim}",
            tensor.row_count()
        )));
    }
    tensor.reordered_head = Some(head_dim);
    Ok(tensor)
}

/// Applies `reorder` to a matrix, or to a vector as if each value were a row.
fn by_rows(tensor: Tensor, reorder: impl Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let [len] = tensor.shape[..] else {
        return reorder(tensor);
    };
    let in_memory = with_values(&tensor, |value| value);
    let column = reorder(Tensor {
        shape: vec![1, len],
        ..in_memory
    })?;
    Ok(Tensor::from_values(
        &tensor.name,
        &[len],
        &column.values(0..len),
        tensor.file,
    ))
}

/// A changed copy in memory.
fn with_values(tensor: &Tensor, change: impl Fn(f32) -> f32) -> Tensor {
    let values = Vec::from_iter(tensor.values(0..tensor.row_count()).into_iter().map(change));
    Tensor::from_values(&tensor.name, &tensor.shape, &values, tensor.file.clone())
}

/// For stacked experts whose outputs take turns among `hands` matrices. Float weights have a column for each output.
fn deal(whole: Tensor, hands: usize, suffix: &str) -> Result<Vec<Tensor>> {
    let hand = |first: usize| match whole.shape[..] {
        [outputs, experts] if suffix == ".bias" && outputs.is_multiple_of(hands) => {
            let values = Vec::from_iter(whole.values(0..experts).into_iter().skip(first).step_by(hands));
            Some(Tensor::from_values(
                &whole.name,
                &[outputs / hands, experts],
                &values,
                whole.file.clone(),
            ))
        }
        [inputs, outputs, experts] if whole.ty == TensorType::MXFP4 => outputs.is_multiple_of(hands).then(|| Tensor {
            shape: vec![inputs, outputs / hands, experts],
            parts: vec![whole.parts[0].every(hands, first, inputs)],
            ..whole.clone()
        }),
        [outputs, inputs, experts] if outputs.is_multiple_of(hands) && whole.as_stored().is_some() => {
            let matrices =
                (0..experts).map(|expert| whole.parts[0].rows(expert * inputs..(expert + 1) * inputs, outputs));
            Some(Tensor {
                shape: vec![inputs, outputs / hands, experts],
                parts: matrices
                    .map(|matrix| matrix.transposed(whole.ty, outputs).every(hands, first, inputs))
                    .collect(),
                ..whole.clone()
            })
        }
        _ => None,
    };
    let dealt: Option<_> = (0..hands).map(hand).collect();
    dealt.ok_or_else(|| whole.fault("it does not have the shape or the type of this family's stacked experts"))
}

/// Divides the rows of each matrix in proportion to `shares`. A vector's values are divided likewise.
fn split(whole: Tensor, shares: &[usize]) -> Result<Vec<Tensor>> {
    if shares.len() == 1 {
        return Ok(vec![whole]);
    }
    let axis = usize::from(whole.shape.len() > 1);
    let rows = whole.shape.get(axis).copied().unwrap_or(1);
    let total = shares.iter().sum::<usize>();
    if !rows.is_multiple_of(total) {
        return Err(whole.fault(format!("its {rows} rows do not divide as {shares:?}")));
    }
    let row_len = if axis == 1 { whole.row_len() } else { 1 };
    let matrices = whole.shape.iter().skip(2).product::<usize>();
    let mut start = 0;
    let pieces = shares.iter().map(|share| {
        let mut piece = whole.clone();
        piece.shape[axis] = rows / total * share;
        let first_rows = (0..matrices).map(|matrix| matrix * rows + start);
        piece.parts = first_rows
            .map(|first| whole.parts[0].rows(first..first + piece.shape[axis], row_len))
            .collect();
        start += piece.shape[axis];
        piece
    });
    Ok(pieces.collect())
}
