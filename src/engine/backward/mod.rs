//! The backward pass: the gradient of a loss with respect to the output of every weight matrix.
//!
//! Calibration and `blame` learn from it which errors the predictions care about. No weight's gradient is computed.
//!
//! As with gradient checkpointing in PyTorch, the forward pass keeps nothing. The caller saves the residual stream
//! before each step, wherever it likes, and hands it back when the gradient reaches that step, which then computes its
//! inner activations again. So only one step's activations are ever in memory.
//!
//! A name that starts with `d_` is the gradient of the activation of that name. In the shapes, T is the number of
//! tokens, and E the model's width.

#[cfg(test)]
mod tests;
mod whole_model;

use std::collections::HashMap;

use super::forward::{Pass, Step};
use super::layer::Layer;
use super::linear;
use super::norm::Norm;
use super::observer::NoObserver;
use crate::common::error::Result;
use crate::ops::{GatedActivation, Linear, Pool, Rows};
use crate::source::Source;
pub(crate) use whole_model::{LayerObserver, ModelBackprop};

/// Sees the gradient at the output of each weight matrix, much like a backward hook in PyTorch.
pub(crate) trait GradientObserver {
    /// Is called with `products` that multiplied the same `input`, `[tokens, columns]`. An expert has only the tokens that
    /// were routed to it.
    fn observe(&mut self, input: &Rows, products: &[Product]);
}

/// One matrix's product with its input, with the gradients on both sides.
pub(crate) struct Product<'a> {
    pub matrix: &'a Linear,
    /// The gradient of the output. `[tokens, rows]`
    pub d_output: &'a Rows,
    /// This matrix's part of the gradient of the input. `[tokens, columns]`
    pub d_input: &'a Rows,
}

/// A layer, with a transposed copy of each of its matrices.
struct DifferentiableLayer {
    pub layer: Layer,
    /// The transposes, by the name of each matrix's tensor and its first row there.
    transposes: HashMap<(String, usize), Linear>,
}

impl DifferentiableLayer {
    /// `layer` must have been loaded from `source`.
    pub fn new(source: &Source, layer: Layer) -> Self {
        let mut transposes = HashMap::new();
        for matrix in layer.matrices() {
            let tensor = source.tensor(&matrix.name).expect("the layer came from this source");
            let transpose = linear::packed_transpose(tensor, matrix.first_row..matrix.first_row + matrix.rows());
            transposes.insert((matrix.name.clone(), matrix.first_row), transpose);
        }
        Self { layer, transposes }
    }
}

/// What the parts of a layer need to take a gradient through their matrices.
pub(super) struct Backprop<'a> {
    pub pool: &'a Pool,
    layer: &'a DifferentiableLayer,
    pub observer: &'a mut dyn GradientObserver,
}

impl Backprop<'_> {
    /// Returns the gradient of the input of `matrix`, which is `d_output · weights`.
    pub fn input_gradient(&self, matrix: &Linear, d_output: &Rows) -> Rows {
        self.layer.transposes[&(matrix.name.clone(), matrix.first_row)].apply(self.pool, d_output)
    }

    /// Shows the observer the `gradients` of `matrices`, and returns the gradient of the `input` that they share.
    pub fn through(&mut self, matrices: &[&Linear], input: &Rows, gradients: &[Rows]) -> Rows {
        let pairs = || matrices.iter().zip(gradients);
        let parts: Vec<Rows> = pairs()
            .map(|(matrix, d_output)| self.input_gradient(matrix, d_output))
            .collect();
        let mut products = Vec::new();
        for ((matrix, d_output), d_input) in pairs().zip(&parts) {
            products.push(Product {
                matrix,
                d_output,
                d_input,
            });
        }
        self.observer.observe(input, &products);

        let mut parts = parts.into_iter();
        let mut d_input = parts.next().expect("there is a matrix");
        for part in parts {
            d_input.add(self.pool, &part);
        }
        d_input
    }
}

/// A gradient on its way from the last layer to the first, for the tokens of one forward pass.
struct BackwardPass<'a> {
    /// The forward pass, which still has the layout of the batch, and the KV caches that several layers share.
    forward: Pass<'a>,
    /// The gradient of the residual stream. `[T, E]`
    d_residual: Rows,
}

impl<'a> BackwardPass<'a> {
    /// Turns `forward` around, after its last layer. It must have started every sequence at position 0, wanted all
    /// outputs, and released states only through [`Pass::release_unshared_state`].
    ///
    /// `loss_gradient` gets the final hidden states, `[T, E]`, and returns their gradient.
    pub fn begin(mut forward: Pass<'a>, loss_gradient: impl FnOnce(&Rows) -> Rows) -> Self {
        let (norm, pool) = (&forward.model.output_norm, forward.pool);
        let width = forward.residual.width();
        let residual = std::mem::replace(&mut forward.residual, Rows::zeros(0, width));
        let mut d_residual = loss_gradient(&norm.apply(pool, &residual));
        norm.backward(pool, &residual, &mut d_residual);
        Self { forward, d_residual }
    }

    /// Takes the gradient back through one step of `layer`. `residual` is the residual stream that the step began with.
    /// The layers and their steps must come in reverse order.
    pub fn step(
        &mut self,
        layer: &DifferentiableLayer,
        step: Step,
        residual: &Rows,
        observer: &mut dyn GradientObserver,
    ) -> Result<()> {
        let mut backprop = Backprop {
            pool: self.forward.pool,
            layer,
            observer,
        };
        match step {
            Step::Mixer => self.mixer_block(&layer.layer, residual, &mut backprop)?,
            Step::FeedForward => self.feed_forward_block(&layer.layer, residual, &mut backprop),
            Step::Epilogue => self.epilogue(&layer.layer, residual, &mut backprop),
        }
        Ok(())
    }

    /// Returns the gradient of a block's output, which the forward pass put through `post_norm`, scaled, and added to
    /// the residual stream. `output` computes that output again, and is called only if there is such a norm.
    fn output_gradient(&mut self, post_norm: Option<&Norm>, output: impl FnOnce(&mut Pass) -> Rows) -> Rows {
        let mut d_output = self.d_residual.clone();
        d_output.scale(self.forward.model.hyperparameters.residual_scale);
        if let Some(norm) = post_norm {
            let output = output(&mut self.forward);
            norm.backward(self.forward.pool, &output, &mut d_output);
        }
        d_output
    }

    /// Differentiates `x = x + mixer(norm(x))`.
    fn mixer_block(&mut self, layer: &Layer, residual: &Rows, backprop: &mut Backprop) -> Result<()> {
        let (pool, mixer) = (backprop.pool, &layer.mixer);
        let projection = mixer.output_projection();
        let hyperparameters = &self.forward.model.hyperparameters;
        self.forward
            .batch
            .allocate_released_state(hyperparameters, layer.index)?;

        let input = layer.mixer_norm.apply(pool, residual);
        let d_output = self.output_gradient(layer.post_mixer_norm.as_ref(), |pass| {
            let intermediate = mixer.update_state(pool, &input, &mut pass.batch);
            projection.apply(pool, &mixer.mix(pool, input.clone(), intermediate, &pass.batch))
        });
        let d_mixed = backprop.input_gradient(projection, &d_output);
        let gradients = mixer.backward(pool, &input, d_mixed.clone(), &mut self.forward.batch);
        let product = Product {
            matrix: projection,
            d_output: &d_output,
            d_input: &d_mixed,
        };
        backprop.observer.observe(&gradients.mixed, &[product]);
        self.forward.batch.release_state(layer.index);

        let mut d_input = backprop.through(&mixer.input_projections(), &input, &gradients.d_projections);
        layer.mixer_norm.backward(pool, residual, &mut d_input);
        self.d_residual.add(pool, &d_input);
        Ok(())
    }

    /// Differentiates `x = x + feed_forward(norm(x))`.
    fn feed_forward_block(&mut self, layer: &Layer, residual: &Rows, backprop: &mut Backprop) {
        let pool = backprop.pool;
        let d_output = self.output_gradient(layer.post_feed_forward_norm.as_ref(), |pass| {
            pass.feed_forward_output(layer, residual, &mut NoObserver)
        });
        for branch in &layer.feed_forwards {
            self.d_residual
                .add(pool, &branch.backward(backprop, residual, &d_output));
        }
    }

    /// Differentiates the per-layer embedding's block and the output scale.
    fn epilogue(&mut self, layer: &Layer, residual: &Rows, backprop: &mut Backprop) {
        let pool = backprop.pool;
        self.d_residual.scale(layer.output_scale.unwrap_or(1.0));
        let (Some(block), Some(all_embeddings)) = (&layer.per_layer_input, &self.forward.per_layer_embeddings) else {
            return;
        };
        let columns = layer.index * block.gate.rows()..(layer.index + 1) * block.gate.rows();
        let mut embeddings = Rows::from_view(all_embeddings.view().part(0..residual.count(), columns));
        let activation = GatedActivation::unclamped(layer.feed_forwards[0].activation.coefficients);
        let mut gate = block.gate.apply(pool, residual);

        let mut gated = gate.clone();
        for (row, embedding) in gated.rows_mut().zip(embeddings.rows_mut()) {
            activation.combine(row, embedding);
        }
        let d_output = self.output_gradient(Some(&block.post_norm), |_| block.projection.apply(pool, &gated));
        let d_gated = backprop.through(&[&block.projection], &gated, &[d_output]);
        activation.backward_rows(pool, &mut gate, &mut embeddings, &d_gated);
        let d_input = backprop.through(&[&block.gate], residual, &[gate]);
        self.d_residual.add(pool, &d_input);
    }

    /// Returns the gradient of the residual stream, as the steps so far have left it. `[T, E]`
    pub fn gradient(&self) -> &Rows {
        &self.d_residual
    }
}
