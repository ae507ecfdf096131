//! Takes the original and the quantized model through the layers side by side, calibrating each matrix on what the
//! matrices before it, already quantized, really give it.

use std::collections::HashMap;

use ggmill_kernels::Isa;

use super::fit::{Drift, Fallback, Fitter, Inputs, Matrix};
use crate::common::error::Result;
use crate::common::progress::{Progress, Unit};
use crate::engine::{Norm, Observer, Paged, Producer, Role, Site, Step};
use crate::gguf::TensorType;
use crate::ops::{Linear, Rows};
use crate::tokenizer::Token;
use crate::write::Plan;

/// Most heads rest their attention on a sequence's first token, so an error there reaches every later one.
const FIRST_TOKEN_WEIGHT: f32 = 6.0;

pub(super) struct Walk<'a> {
    fitter: Fitter<'a>,
    plan: &'a Plan,
    /// Where each tensor is in the plan.
    indices: HashMap<&'a str, usize>,
    rescales: bool,
    /// The output as it stands, which always holds a whole model.
    quantized: &'a Paged<'a>,
    sequences: &'a [Vec<Token>],
    /// How much each token's errors matter.
    token_weights: Vec<f32>,
    /// For each matrix that was calibrated, why it got only weighted rounding, if it did.
    outcomes: Vec<Option<Fallback>>,
}

/// Keeps what the original's matrices read of the residual in one step.
#[derive(Default)]
struct Recorder(Option<Rows>);

impl Observer for Recorder {
    fn see(&mut self, site: &Site, input: &mut Rows) {
        if let Role::ReadsResidual = site.role {
            self.0 = Some(input.clone());
        }
    }
}

/// Follows the quantized model through a step that the original has taken, and rewrites each matrix before it is used.
struct Calibrator<'a, 'b> {
    walk: &'b mut Walk<'a>,
    original_input: Option<Rows>,
    /// After the step. `None` past the last layer.
    original_residual: Option<&'b Rows>,
    /// A forward pass cannot fail, so the first error waits here.
    status: Result<()>,
}

impl Observer for Calibrator<'_, '_> {
    fn see(&mut self, site: &Site, input: &mut Rows) {
        if self.status.is_ok() {
            self.status = self.calibrate(site, input);
        }
    }
}

/// What `matrix` should add to the residual to make it the `wanted` one.
fn shortfall(wanted: &Rows, residual: &Rows, matrix: &Linear) -> Rows {
    let mut shortfall = wanted.clone();
    shortfall
        .iter_mut()
        .zip(residual.iter())
        .for_each(|(wanted, have)| *wanted -= have);
    if let Some(bias) = &matrix.bias {
        shortfall
            .rows_mut()
            .for_each(|row| row.iter_mut().zip(bias).for_each(|(x, bias)| *x -= bias));
    }
    shortfall
}

impl Calibrator<'_, '_> {
    fn calibrate(&mut self, site: &Site, input: &mut Rows) -> Result<()> {
        let mut weights = self.walk.token_weights.clone();
        match site.role {
            Role::ReadsResidual => {
                let wanted = self.original_input.take().expect("the original has the same sites");
                self.walk.fit(site, input, &weights, Drift::Inputs(&wanted))
            }
            Role::JoinsResidual { directly } => {
                let wanted = self.original_residual.expect("only a layer adds to the residual");
                // Errors matter in proportion to the residual that they land in, since what follows normalises it.
                for (weight, x) in weights.iter_mut().zip(wanted.rows()) {
                    *weight *= (x.len() as f32 / Isa::best().dot(x, x).max(1e-12)).sqrt();
                }
                let shortfall = directly.then(|| shortfall(wanted, site.residual, site.matrices[0]));
                self.walk.fit(
                    site,
                    input,
                    &weights,
                    shortfall.as_ref().map_or(Drift::Unknown, Drift::Outputs),
                )
            }
            Role::InExpert { weights } => self.walk.fit(site, input, weights, Drift::Unknown),
        }
    }
}

impl<'a> Walk<'a> {
    pub fn new(
        fitter: Fitter<'a>,
        plan: &'a Plan,
        quantized: &'a Paged,
        sequences: &'a [Vec<Token>],
        rescales: bool,
    ) -> Self {
        let positions = sequences.iter().flat_map(|sequence| 0..sequence.len());
        Self {
            fitter,
            plan,
            indices: plan
                .tensors
                .iter()
                .map(|tensor| tensor.name.as_str())
                .zip(0..)
                .collect(),
            rescales,
            quantized,
            sequences,
            token_weights: positions
                .map(|position| if position == 0 { FIRST_TOKEN_WEIGHT } else { 1.0 })
                .collect(),
            outcomes: Vec::new(),
        }
    }

    /// Returns, for each matrix that was calibrated, why it got only weighted rounding, if it did.
    pub fn run(mut self, original: &Paged, progress: &dyn Progress) -> Result<Vec<Option<Fallback>>> {
        let Self {
            fitter: Fitter { pool, .. },
            quantized,
            sequences,
            ..
        } = self;
        let mut original_sessions = original.sessions(sequences)?;
        let mut quantized_sessions = quantized.sessions(sequences)?;
        let mut original_pass = original.begin(pool, &mut original_sessions, sequences);
        let mut quantized_pass = quantized.begin(pool, &mut quantized_sessions, sequences);

        progress.begin("Calibrating layers", original.layer_count() as u64, Unit::Steps);
        for index in 0..original.layer_count() {
            let original_layer = original.layer(index);
            // Its matrices lie in the mapped output, so each shows its new bytes once it is rewritten.
            let quantized_layer = quantized.layer(index);
            for step in Step::ALL {
                let mut recorder = Recorder::default();
                original_pass.step(&original_layer, step, &mut recorder);
                original_pass.release_states(index);
                let mut calibrator = self.calibrator(recorder, Some(original_pass.residual()));
                quantized_pass.step(&quantized_layer, step, &mut calibrator);
                quantized_pass.release_states(index);
                calibrator.status?;
            }
            original.release(&mut original_pass, index);
            quantized.release(&mut quantized_pass, index);
            progress.advance(1);
        }
        if !original.model.is_tied() {
            let mut calibrator = self.calibrator(Recorder(Some(original_pass.end(&mut ()))), None);
            quantized_pass.end(&mut calibrator);
            calibrator.status?;
        }
        progress.end();
        Ok(self.outcomes)
    }

    fn calibrator<'b>(&'b mut self, recorder: Recorder, original_residual: Option<&'b Rows>) -> Calibrator<'a, 'b> {
        Calibrator {
            walk: self,
            original_input: recorder.0,
            original_residual,
            status: Ok(()),
        }
    }

    fn planned(&self, name: &str, rows: std::ops::Range<usize>) -> Matrix<'a> {
        let index = self.indices[name];
        Matrix {
            index,
            tensor: &self.plan.tensors[index],
            rows,
        }
    }

    fn matrix(&self, linear: &Linear) -> Matrix<'a> {
        self.planned(&linear.name, linear.first_row..linear.first_row + linear.rows())
    }

    /// The site's matrices, with the parts of a fused one joined again.
    fn matrices(&self, site: &Site) -> Vec<Matrix<'a>> {
        let join = |parts: &[&Linear]| {
            let first = self.matrix(parts[0]);
            let end = self.matrix(parts[parts.len() - 1]).rows.end;
            Matrix {
                rows: first.rows.start..end,
                ..first
            }
        };
        site.matrices.chunk_by(|a, b| a.name == b.name).map(join).collect()
    }

    /// Rewrites the site's matrices. If their columns are rescaled, the producer and `input` take that up.
    fn fit(&mut self, site: &Site, input: &mut Rows, weights: &[f32], drift: Drift) -> Result<()> {
        let (head_dim, repeats, may_rescale) = match site.producer {
            Producer::None => (1, 1, false),
            Producer::Norm(norm) => (1, 1, self.planned(&norm.name, 0..1).tensor.ty == TensorType::F32),
            Producer::Rows {
                matrix,
                head_dim,
                repeats,
            } => (head_dim, repeats, self.matrix(matrix).is_calibrated()),
        };
        // Columns that come from the same row must share its scale.
        let channel = |column: usize| column / (head_dim * repeats) * head_dim * repeats + column % head_dim;
        let channel = (may_rescale && self.rescales).then_some(&channel as _);

        let matrices = self.matrices(site);
        let fitted = self.fitter.fit(
            &matrices,
            &Inputs {
                values: input,
                weights,
                drift,
            },
            channel,
        )?;
        self.outcomes.extend(
            matrices
                .iter()
                .filter(|matrix| matrix.is_calibrated())
                .map(|_| fitted.fallback),
        );
        match (fitted.scales, site.producer) {
            (Some(scales), Producer::Norm(norm)) => {
                *input = self.divide_norm(norm, &scales)?.apply(self.fitter.pool, site.residual)
            }
            (Some(scales), Producer::Rows { matrix, .. }) => {
                self.divide_rows(matrix, |row| {
                    scales[row / head_dim * head_dim * repeats + row % head_dim]
                })?;
                input
                    .rows_mut()
                    .for_each(|row| row.iter_mut().zip(&scales).for_each(|(x, scale)| *x /= scale));
            }
            _ => {}
        }
        Ok(())
    }

    fn divide_norm(&self, norm: &Norm, scales: &[f32]) -> Result<Norm> {
        let mut norm = norm.clone();
        norm.weight
            .iter_mut()
            .zip(scales)
            .for_each(|(weight, scale)| *weight /= scale);
        self.planned(&norm.name, 0..1)
            .put(self.fitter.staged, 0, bytemuck::cast_slice(&norm.weight))?;
        Ok(norm)
    }

    /// Only the blocks' scales change, so nothing is rounded again.
    fn divide_rows(&self, matrix: &Linear, scale_of: impl Fn(usize) -> f32) -> Result<()> {
        let mut bytes = matrix.bytes.to_vec();
        for (row, blocks) in bytes.chunks_exact_mut(matrix.row_bytes()).enumerate() {
            for block in blocks.chunks_exact_mut(matrix.codec.layout.block_bytes) {
                let mut codes = matrix.codec.unpack(block);
                codes.rescale(1.0 / scale_of(row));
                matrix.codec.pack(&codes, block);
            }
        }
        self.matrix(matrix).put(self.fitter.staged, matrix.first_row, &bytes)
    }
}
