//! Takes the original and the quantized model through the layers side by side, calibrating each matrix on what the
//! matrices before it, already quantized, really give it.

use std::collections::HashMap;

use super::fit::{Drift, Fallback, Fitter, Inputs, Matrix};
use super::paged::Paged;
use super::stream::{ExpertInputs, Stream};
use crate::error::Result;
use crate::kernels::Isa;
use crate::model::LayerWeights;
use crate::ops::{Linear, Rows};
use crate::output::Plan;
use crate::quant::TensorType;
use crate::quant::codes::Codes;
use crate::source::Source;
use crate::tokenizer::Token;

pub(super) struct Walk<'a> {
    fitter: Fitter<'a>,
    plan: &'a Plan,
    positions: HashMap<&'a str, usize>,
    rescales: bool,
    source: &'a Source,
    /// The output as it stands, which always holds a whole model.
    staged: &'a Source,
    original: Stream<'a>,
    quantized: Stream<'a>,
    /// For each matrix that was calibrated, why it got only weighted rounding, if it did.
    pub outcomes: Vec<Option<Fallback>>,
}

/// Errors matter in proportion to the residual that they land in, since what follows normalises it.
fn weights_in_residual(stream: &Stream) -> Vec<Vec<f32>> {
    let mut weights = stream.token_weights();
    for (weight, x) in weights.iter_mut().flatten().zip(stream.residuals.iter().flat_map(Rows::rows)) {
        *weight *= (x.len() as f32 / Isa::best().dot(x, x).max(1e-12)).sqrt();
    }
    weights
}

fn divide_columns(pieces: &mut [Rows], scales: &[f32]) {
    pieces
        .iter_mut()
        .flat_map(Rows::rows_mut)
        .for_each(|row| row.iter_mut().zip(scales).for_each(|(x, scale)| *x /= scale));
}

impl<'a> Walk<'a> {
    pub fn new(
        fitter: Fitter<'a>,
        plan: &'a Plan,
        [original, quantized]: [&'a Paged; 2],
        sequences: &[Vec<Token>],
        rescales: bool,
    ) -> Result<Self> {
        Ok(Self {
            plan,
            positions: plan.tensors.iter().map(|tensor| tensor.name.as_str()).zip(0..).collect(),
            rescales,
            source: original.source,
            staged: quantized.source,
            original: Stream::new(fitter.pool, &original.model, sequences)?,
            quantized: Stream::new(fitter.pool, &quantized.model, sequences)?,
            fitter,
            outcomes: Vec::new(),
        })
    }

    fn named(&self, name: &str, expert: usize) -> Option<Matrix<'a>> {
        let index = *self.positions.get(name)?;
        let tensor = &self.plan.tensors[index];
        let rows = tensor.origin.matrix_rows();
        Some(Matrix { index, tensor, rows: expert * rows..(expert + 1) * rows })
    }

    /// Those of `stems` that the layer has.
    fn matrices(&self, layer: usize, stems: &[&str], expert: usize) -> Vec<Matrix<'a>> {
        stems.iter().filter_map(|stem| self.named(&format!("blk.{layer}.{stem}.weight"), expert)).collect()
    }

    /// The quantized layer as it is now. It must be dropped before the next write.
    fn current(&self, layer: usize) -> LayerWeights {
        self.quantized.model.load_layer(self.staged, layer)
    }

    fn fit(
        &mut self,
        matrices: &[Matrix],
        inputs: &Inputs,
        channel: Option<&dyn Fn(usize) -> usize>,
    ) -> Result<Option<Vec<f32>>> {
        let fitted = self.fitter.fit(matrices, inputs, channel.filter(|_| self.rescales))?;
        self.outcomes.extend(matrices.iter().filter(|matrix| matrix.is_calibrated()).map(|_| fitted.fallback));
        Ok(fitted.scales)
    }

    /// Matrices that read a norm's result. The norm's weight takes up their rescaling, unless something else reads it.
    fn fit_after_norm(&mut self, matrices: &[Matrix], norm: &Matrix, is_only_reader: bool) -> Result<()> {
        let weight = norm.tensor.origin.values(0..1);
        let (wanted, values) = (self.original.normed(&weight), self.quantized.normed(&weight));
        let inputs = Inputs { values: &values, weights: &self.original.token_weights(), drift: Drift::Inputs(&wanted) };
        let may_rescale = is_only_reader && norm.tensor.ty == TensorType::F32;
        let Some(scales) = self.fit(matrices, &inputs, may_rescale.then_some(&|column| column))? else { return Ok(()) };
        let weight = Vec::from_iter(weight.iter().zip(scales).map(|(weight, scale)| weight / scale));
        norm.put(self.fitter.staged, 0, bytemuck::cast_slice(&weight))
    }

    /// A matrix that reads, channel by channel, what the rows of `producer` give. Those take up its rescaling.
    /// `heads` is the width of a head and how many of them share one of V, if the producer is V.
    fn fit_after_rows(
        &mut self,
        matrix: &[Matrix],
        inputs: &Inputs,
        producer: Option<Matrix>,
        heads: Option<(usize, usize)>,
    ) -> Result<Option<Vec<f32>>> {
        // With grouped attention, `group` heads of `head_dim` columns read the same rows.
        let (head_dim, group) = heads.unwrap_or((1, 1));
        let channel = |column: usize| column / (head_dim * group) * head_dim * group + column % head_dim;
        let producer = producer.filter(Matrix::is_calibrated);
        let scales = self.fit(matrix, inputs, producer.as_ref().map(|_| &channel as _))?;
        if let Some((producer, scales)) = producer.zip(scales.as_ref()) {
            let (ty, tensor) = (producer.tensor.ty, &self.staged.tensors[producer.index]);
            let (mut bytes, mut codes) = (tensor.encoded_rows(producer.rows.clone()).to_vec(), Codes::new(ty));
            for (row, blocks) in bytes.chunks_exact_mut(ty.bytes_for(tensor.row_len())).enumerate() {
                for block in blocks.chunks_exact_mut(ty.block_bytes()) {
                    codes.unpack(block);
                    codes.rescale(1.0 / scales[row / head_dim * head_dim * group + row % head_dim]);
                    codes.pack(block);
                }
            }
            producer.put(self.fitter.staged, producer.rows.start, &bytes)?;
        }
        Ok(scales)
    }

    /// What `matrix` should add to the quantized residuals to make them the original's, which has taken that step.
    fn shortfall(&self, matrix: &Linear) -> Vec<Rows> {
        let pieces = self.original.residuals.iter().zip(&self.quantized.residuals).map(|(wanted, have)| {
            let mut shortfall = wanted.clone();
            shortfall.iter_mut().zip(have.iter()).for_each(|(wanted, have)| *wanted -= have);
            for (row, bias) in shortfall.rows_mut().filter_map(|row| Some((row, matrix.bias.as_ref()?))) {
                row.iter_mut().zip(bias).for_each(|(x, bias)| *x -= bias);
            }
            shortfall
        });
        pieces.collect()
    }

    /// A matrix whose result joins the residual. The original has taken that step already. `direct` is its matrix, if
    /// the step was nothing but adding that matrix's result.
    fn fit_into_residual(
        &mut self,
        matrix: &[Matrix],
        values: &mut [Rows],
        direct: Option<&Linear>,
        producer: Option<Matrix>,
        heads: Option<(usize, usize)>,
    ) -> Result<()> {
        let (weights, shortfall) = (weights_in_residual(&self.original), direct.map(|matrix| self.shortfall(matrix)));
        let inputs =
            Inputs { values, weights: &weights, drift: shortfall.as_deref().map_or(Drift::Unknown, Drift::Outputs) };
        if let Some(scales) = self.fit_after_rows(matrix, &inputs, producer, heads)? {
            divide_columns(values, &scales);
        }
        Ok(())
    }

    fn attention(&mut self, layer: &LayerWeights) -> Result<()> {
        let (index, blueprint) = (layer.index, &self.original.model.blueprint);
        let shape = &blueprint.layers[index];
        let readers = self.matrices(index, &["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate"], 0);
        self.fit_after_norm(&readers, &self.matrices(index, &["attn_norm"], 0)[0], true)?;

        self.original.attend(layer);
        let mut heads = self.quantized.heads(&self.current(index));
        // V's rows are the last of their tensor, fused or not.
        let values = self
            .matrices(index, &["attn_v", "attn_qkv"], 0)
            .pop()
            .map(|all| Matrix { rows: all.rows.end - shape.kv_width()..all.rows.end, ..all });
        let values = values.filter(|_| {
            !blueprint.family.value_norm && layer.key_value.as_ref().is_some_and(|[_, v]| v.bias.is_none())
        });
        let direct = layer.post_attention_norm.is_none().then_some(&layer.attention_output);
        let grouping = Some((shape.head_dim, shape.heads / shape.kv_heads));
        self.fit_into_residual(&self.matrices(index, &["attn_output"], 0), &mut heads, direct, values, grouping)?;
        self.quantized.join(&self.current(index).attention_output, &heads, layer.post_attention_norm.as_deref());
        Ok(())
    }

    /// The up matrix, if dividing its rows divides the hidden channels and does nothing else.
    fn scalable_up(&self, layer: usize, suffix: &str, expert: usize) -> Option<Matrix<'a>> {
        let plain = self.original.model.blueprint.layers[layer].clamp.is_none()
            && self.named(&format!("blk.{layer}.ffn_up{suffix}.bias"), 0).is_none();
        self.matrices(layer, &[&format!("ffn_up{suffix}")], expert).pop().filter(|_| plain)
    }

    fn feed_forward(&mut self, layer: &LayerWeights) -> Result<()> {
        let (index, is_dense) = (layer.index, layer.experts.is_empty());
        let suffix = self.original.model.blueprint.layers[index].dense_suffix();
        let readers = self.matrices(index, &[&format!("ffn_gate{suffix}"), &format!("ffn_up{suffix}")], 0);
        self.fit_after_norm(&readers, &self.matrices(index, &["ffn_norm"], 0)[0], is_dense)?;
        self.original.feed_forward(layer);

        let inputs = self.quantized.normed(&self.current(index).feed_forward_norm);
        if !is_dense {
            self.experts(layer, &inputs)?;
        }
        let hidden = self.current(index).dense.map(|block| self.quantized.hidden(index, &block, &inputs));
        if let Some((mut hidden, block)) = hidden.zip(layer.dense.as_ref()) {
            let direct = (is_dense && layer.post_feed_forward_norm.is_none()).then_some(&block.down);
            let down = self.matrices(index, &[&format!("ffn_down{suffix}")], 0);
            self.fit_into_residual(&down, &mut hidden, direct, self.scalable_up(index, suffix, 0), None)?;
            if let Some(block) = self.current(index).dense.filter(|_| is_dense) {
                self.quantized.join(&block.down, &hidden, layer.post_feed_forward_norm.as_deref());
            }
        }
        if !is_dense {
            self.quantized.feed_forward(&self.current(index));
        }
        Ok(())
    }

    fn experts(&mut self, layer: &LayerWeights, inputs: &[Rows]) -> Result<()> {
        let (index, routings) = (layer.index, self.quantized.route(layer, inputs));
        for expert in 0..layer.experts.len() {
            let [readers, down] = [&["ffn_gate_exps", "ffn_up_exps"][..], &["ffn_down_exps"]]
                .map(|stems| self.matrices(index, stems, expert));
            if !readers.iter().chain(&down).any(Matrix::is_calibrated) {
                break;
            }
            let ExpertInputs { inputs, weights } = ExpertInputs::gather(expert, &routings, inputs);
            self.fit(&readers, &Inputs { values: &inputs, weights: &weights, drift: Drift::Unknown }, None)?;
            let hidden = self.quantized.hidden(index, &self.current(index).experts[expert], &inputs);
            let hidden = Inputs { values: &hidden, weights: &weights, drift: Drift::Unknown };
            self.fit_after_rows(&down, &hidden, self.scalable_up(index, "_exps", expert), None)?;
        }
        Ok(())
    }

    pub fn layer(&mut self, index: usize) -> Result<()> {
        let layer = self.original.model.load_layer(self.source, index);
        self.attention(&layer)?;
        self.feed_forward(&layer)?;
        self.original.finish_layer(&layer);
        self.quantized.finish_layer(&self.current(index));
        [self.source, self.staged].iter().for_each(|source| source.release(Some(index)));
        Ok(())
    }

    /// The output matrix, unless it is also the embedding.
    pub fn output(&mut self) -> Result<()> {
        match self.named("output.weight", 0).zip(self.named("output_norm.weight", 0)) {
            Some((output, norm)) => self.fit_after_norm(&[output], &norm, true),
            None => Ok(()),
        }
    }
}
