//! Calibrates the matrices of one quantized model from inside its forward pass.
//!
//! The engine calls an [`Observer`] at each *site*: a set of matrices that share an input, such as Q, K and V. The
//! observer here quantizes those matrices again just before they are used. So each matrix is calibrated on the input
//! that the quantized matrices before it really produce, and the pass goes on with the new weights.
//!
//! This file turns the engine's description of a site into a task for `matrix_quantizer.rs`. If that rescales the input
//! channels, this file folds the inverse scales into the norm or the matrix that produced the input.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use ggmill_kernels::Isa;

use super::drift::Drift;
use super::hessian::ActivationError;
use super::matrix::PlannedMatrix;
use super::matrix_quantizer::{Fallback, MatrixQuantizer, SharedInput};
use super::output_hessian::OutputHessians;
use super::rescale::ChannelLayout;
use super::vocabulary_hessian::VocabularyHessian;
use crate::arch::layer_of;
use crate::common::error::Result;
use crate::engine::{Norm, Observer, Producer, Role, Site};
use crate::gguf::TensorType;
use crate::ops::{Linear, Rows};
use crate::quantize::mix::is_embedding;
use crate::write::Plan;

/// How many matrices of a model were calibrated. The journal stores this struct as raw bytes.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct MatrixCounts {
    /// The number of calibrated matrices, including those that the other two fields count.
    pub matrices: usize,
    /// The number that got no error feedback, only importance-weighted rounding, because they saw too few tokens.
    pub few_tokens: usize,
    /// The number that got no error feedback because their Hessian had no Cholesky factor.
    pub no_factor: usize,
}

/// Overwrites the plainly rounded tensors of one output file with calibrated ones.
pub(super) struct ModelCalibrator<'a> {
    quantizer: MatrixQuantizer<'a>,
    plan: &'a Plan,
    /// Maps a tensor's name to its index in the plan.
    tensor_indices: HashMap<&'a str, usize>,
    /// Whether the user allows input channels to be rescaled.
    rescales_channels: bool,
    /// How much each calibration token's errors matter.
    token_weights: &'a [f32],
    pub counts: MatrixCounts,
}

/// What is known of the original model in the step that the quantized model is taking. The activations are
/// [tokens, model width].
#[derive(Clone, Copy)]
struct OriginalStep<'a> {
    /// The normalised residual stream, which the step's first matrices read.
    input: Option<&'a Rows>,
    /// The residual stream after the step. It is `None` at the output matrix, which comes after the last layer.
    residual: Option<&'a Rows>,
    /// The Hessians of the outputs of the current layer's matrices.
    output_hessians: &'a OutputHessians,
}

/// The [`Observer`] that calibrates each site that a quantized model reaches during one step of a layer.
pub(super) struct CalibratingObserver<'a, 'b> {
    calibrator: &'b mut ModelCalibrator<'a>,
    /// See [`OriginalStep::input`]. It is dropped as soon as it has been used, since it is large, and the matrix
    /// that needs the most memory comes later in the step.
    original_input: Option<Rc<Rows>>,
    /// See [`OriginalStep::residual`].
    original_residual: Option<&'b Rows>,
    output_hessians: &'b OutputHessians,
    /// The first error, if there was one. An observer cannot stop a forward pass, so the caller checks this after the
    /// step.
    pub status: Result<()>,
}

impl Observer for CalibratingObserver<'_, '_> {
    fn observe(&mut self, site: &Site, input: &mut Rows) {
        if self.status.is_err() {
            return;
        }
        let original_input = match site.role {
            Role::ReadsResidual => self.original_input.take(),
            _ => None,
        };
        let original = OriginalStep {
            input: original_input.as_deref(),
            residual: self.original_residual,
            output_hessians: self.output_hessians,
        };
        self.status = self.calibrator.calibrate_site(site, input, original);
    }
}

impl<'a> ModelCalibrator<'a> {
    /// `quantizer` must write to the staged file of `plan`.
    pub fn new(
        quantizer: MatrixQuantizer<'a>,
        plan: &'a Plan,
        token_weights: &'a [f32],
        rescales_channels: bool,
    ) -> Self {
        let mut tensor_indices = HashMap::new();
        for (index, tensor) in plan.tensors.iter().enumerate() {
            tensor_indices.insert(tensor.name.as_str(), index);
        }
        Self {
            quantizer,
            plan,
            tensor_indices,
            rescales_channels,
            token_weights,
            counts: MatrixCounts::default(),
        }
    }

    /// Creates the observer for one step, given the [`OriginalStep`] of that step.
    pub fn observer<'b>(
        &'b mut self,
        original_input: Option<Rc<Rows>>,
        original_residual: Option<&'b Rows>,
        output_hessians: &'b OutputHessians,
    ) -> CalibratingObserver<'a, 'b> {
        CalibratingObserver {
            calibrator: self,
            original_input,
            original_residual,
            output_hessians,
            status: Ok(()),
        }
    }

    /// Quantizes the token embedding by its `hessian`, and any per-layer embedding by plain squared error.
    pub fn quantize_embeddings(&mut self, hessian: &VocabularyHessian) -> Result<()> {
        for tensor in self.plan.tensors.iter().filter(|tensor| is_embedding(&tensor.name)) {
            let embedding = self.matrix_by_name(&tensor.name, 0..tensor.origin.row_count());
            if embedding.is_calibratable() {
                let hessian = (tensor.name == "token_embd.weight").then_some(hessian);
                self.quantizer.quantize_embedding(&embedding, hessian)?;
                self.counts.matrices += 1;
            }
        }
        Ok(())
    }

    /// Replaces the whole tensor `name` in the output file by `bytes`, which are already in the tensor's type.
    pub fn overwrite_tensor(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.quantizer.staged.write_at(self.tensor_indices[name], 0, bytes)
    }

    fn matrix_by_name(&self, name: &str, rows: Range<usize>) -> PlannedMatrix<'a> {
        let tensor_index = self.tensor_indices[name];
        PlannedMatrix {
            tensor_index,
            tensor: &self.plan.tensors[tensor_index],
            rows,
        }
    }

    /// Finds the rows of the output file that the engine's `linear` multiplies by.
    fn matrix_of(&self, linear: &Linear) -> PlannedMatrix<'a> {
        self.matrix_by_name(&linear.name, linear.first_row..linear.first_row + linear.rows())
    }

    /// The matrices of `site`. The engine shows a fused tensor, such as QKV, in parts, which are joined again here.
    fn matrices_of(&self, site: &Site) -> Vec<PlannedMatrix<'a>> {
        let mut matrices = Vec::new();
        for parts in site.matrices.chunk_by(|a, b| a.name == b.name) {
            let (first, last) = (parts[0], parts[parts.len() - 1]);
            matrices.push(self.matrix_by_name(&first.name, first.first_row..last.first_row + last.rows()));
        }
        matrices
    }

    /// How much the error of each token that reaches `site` matters.
    fn token_weights_at(&self, site: &Site, original: OriginalStep) -> Vec<f32> {
        match site.role {
            Role::ReadsResidual => self.token_weights.to_vec(),
            Role::JoinsResidual { .. } => {
                // Whatever reads the residual stream normalises it first. So an error matters relative to the size of
                // the residual that it is added to, and each weight is divided by that residual's RMS.
                let residual = original.residual.expect("only a layer adds to the residual");
                let mut weights = self.token_weights.to_vec();
                for (weight, x) in weights.iter_mut().zip(residual.rows()) {
                    *weight *= (x.len() as f32 / Isa::best().dot(x, x).max(1e-12)).sqrt();
                }
                weights
            }
            // An expert sees only the tokens that are routed to it, and its output is scaled by their router weights.
            Role::InExpert { weights } => weights.to_vec(),
        }
    }

    /// Describes how the input channels of `site` can be rescaled. Returns `None` if the weights that produce the input
    /// cannot absorb the inverse scales.
    fn rescalable_channels(&self, site: &Site) -> Option<ChannelLayout> {
        // A multi-token prediction block reads the output of the final norm too, and shares the output matrix.
        let has_mtp_block = self.plan.tensors.iter().any(|tensor| tensor.name.contains(".nextn."));
        match site.producer {
            Producer::Norm(norm) if has_mtp_block && layer_of(&norm.name).is_none() => None,
            Producer::Norm(norm) if self.matrix_by_name(&norm.name, 0..1).tensor.ty == TensorType::F32 => {
                Some(ChannelLayout::INDEPENDENT)
            }
            Producer::Rows {
                matrix,
                head_dim,
                repeats,
            } if self.matrix_of(matrix).is_calibratable() => Some(ChannelLayout { head_dim, repeats }),
            _ => None,
        }
    }

    /// Calibrates the matrices of `site` on `input`, [tokens, columns]. If that rescales their columns, both `input`
    /// and the weights that produced it are divided by the same scales.
    fn calibrate_site(&mut self, site: &Site, input: &mut Rows, original: OriginalStep) -> Result<()> {
        // A tied output matrix has been quantized as the embedding.
        if is_embedding(&site.matrices[0].name) {
            return Ok(());
        }
        let drift = drift_at(site, input, original);
        let channels = if self.rescales_channels {
            self.rescalable_channels(site)
        } else {
            None
        };

        let matrices = self.matrices_of(site);
        let shared_input = SharedInput {
            activations: input,
            token_weights: &self.token_weights_at(site, original),
            drift,
            output_hessians: original.output_hessians,
        };
        let outcome = self.quantizer.quantize(&matrices, &shared_input, channels)?;

        let count = matrices.iter().filter(|matrix| matrix.is_calibratable()).count();
        self.counts.matrices += count;
        match outcome.fallback {
            Some(Fallback::TooFewTokens) => self.counts.few_tokens += count,
            Some(Fallback::NoCholeskyFactor) => self.counts.no_factor += count,
            None => {}
        }
        if let Some(scales) = outcome.channel_scales {
            self.divide_input(site, input, &scales)?;
        }
        Ok(())
    }

    /// Divides each input channel of `site` by its scale: in `input`, for the pass that is under way, and in the output
    /// file's weights that produce the input, for all later passes.
    fn divide_input(&self, site: &Site, input: &mut Rows, scales: &[f32]) -> Result<()> {
        input.update(self.quantizer.pool, |_, row| {
            for (x, scale) in row.iter_mut().zip(scales) {
                *x /= scale;
            }
        });
        match site.producer {
            Producer::Norm(norm) => self.divide_norm(norm, scales),
            Producer::Rows {
                matrix,
                head_dim,
                repeats,
            } => self.divide_rows(matrix, ChannelLayout { head_dim, repeats }, scales),
            Producer::None => unreachable!("nothing was rescaled"),
        }
    }

    /// Divides the weights of `norm`, which the output file stores in F32, by `scales`.
    fn divide_norm(&self, norm: &Norm, scales: &[f32]) -> Result<()> {
        let weights = norm.weight.iter().zip(scales);
        let divided: Vec<f32> = weights.map(|(weight, scale)| weight / scale).collect();
        self.overwrite_tensor(&norm.name, bytemuck::cast_slice(&divided))
    }

    /// Divides each row of the already quantized `producer` by the scale of the channel that it produces. Only the
    /// blocks' f16 scales change, so no weight is rounded again.
    fn divide_rows(&self, producer: &Linear, channels: ChannelLayout, scales: &[f32]) -> Result<()> {
        let mut bytes = producer.bytes.to_vec();
        let rows = bytes.chunks_exact_mut(producer.row_bytes()).enumerate();
        self.quantizer.pool.for_each(rows, |(row, blocks)| {
            let scale = scales[channels.first_column_of_row(row)];
            producer.codec.layout.rescale(blocks, 1.0 / scale);
        });
        self.matrix_of(producer)
            .write_rows(self.quantizer.staged, producer.first_row, &bytes)
    }
}

/// The difference from the original model that the matrices of `site` should compensate for, if there is one that they
/// can be fitted to.
fn drift_at<'a>(site: &Site<'a>, input: &'a Rows, original: OriginalStep<'a>) -> Option<Drift<'a>> {
    match site.role {
        Role::ReadsResidual => Some(Drift::Input(ActivationError {
            original: original.input?,
            quantized: input,
            bias: None,
        })),
        Role::JoinsResidual { directly: true } => Some(Drift::Residual(ActivationError {
            original: original.residual.expect("only a layer adds to the residual"),
            quantized: site.residual,
            bias: site.matrices[0].bias.as_deref(),
        })),
        // The residual stream does not receive these matrices' outputs as they are, or it receives others with them.
        Role::JoinsResidual { directly: false } | Role::InExpert { .. } => None,
    }
}
