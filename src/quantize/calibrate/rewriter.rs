//! Follows one quantized model through its layers, and rewrites each matrix before it is used, for what the matrices
//! before it, already quantized, really give it.

use std::collections::HashMap;
use std::rc::Rc;

use ggmill_kernels::Isa;

use super::drift::Drift;
use super::fit::{Fallback, Fitter, Inputs, Matrix};
use super::statistics::Gap;
use crate::common::error::Result;
use crate::engine::{Norm, Observer, Producer, Role, Site};
use crate::gguf::TensorType;
use crate::ops::{Linear, Rows};
use crate::quantize::mix::is_embedding;
use crate::write::Plan;

/// How many matrices were calibrated.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Counts {
    pub matrices: usize,
    /// Of those, how many got only weighted rounding: for seeing few tokens, and for a Hessian that does not factor.
    pub few_tokens: usize,
    pub no_factor: usize,
}

pub(super) struct Rewriter<'a> {
    fitter: Fitter<'a>,
    plan: &'a Plan,
    /// Where each tensor is in the plan.
    indices: HashMap<&'a str, usize>,
    rescales: bool,
    /// How much each token's errors matter.
    token_weights: &'a [f32],
    pub counts: Counts,
}

/// What the original had in the same step.
#[derive(Clone, Copy)]
struct Original<'a> {
    /// What its matrices read of the residual.
    input: Option<&'a Rows>,
    /// After the step. `None` past the last layer.
    residual: Option<&'a Rows>,
}

/// A rewriter during one step.
pub(super) struct Watch<'a, 'b> {
    rewriter: &'b mut Rewriter<'a>,
    /// Let go once it has served, since it is large and the costliest matrix comes later.
    original_input: Option<Rc<Rows>>,
    original_residual: Option<&'b Rows>,
    /// A forward pass cannot fail, so the first error waits here.
    pub status: Result<()>,
}

impl Observer for Watch<'_, '_> {
    fn see(&mut self, site: &Site, input: &mut Rows) {
        if self.status.is_ok() {
            let original_input = self
                .original_input
                .take_if(|_| matches!(site.role, Role::ReadsResidual));
            let original = Original {
                input: original_input.as_deref(),
                residual: self.original_residual,
            };
            self.status = self.rewriter.rewrite(site, input, original);
        }
    }
}

impl<'a> Rewriter<'a> {
    pub fn new(fitter: Fitter<'a>, plan: &'a Plan, token_weights: &'a [f32], rescales: bool) -> Self {
        let indices = plan
            .tensors
            .iter()
            .map(|tensor| tensor.name.as_str())
            .zip(0..)
            .collect();
        Self {
            fitter,
            plan,
            indices,
            rescales,
            token_weights,
            counts: Counts::default(),
        }
    }

    /// The arguments are those of an [`Original`].
    pub fn watch<'b>(&'b mut self, input: Option<Rc<Rows>>, residual: Option<&'b Rows>) -> Watch<'a, 'b> {
        Watch {
            rewriter: self,
            original_input: input,
            original_residual: residual,
            status: Ok(()),
        }
    }

    /// Rewrites the embeddings that are only looked up. Returns how many there are.
    pub fn rewrite_tables(&self, output_is_tied: bool) -> Result<usize> {
        let is_only_looked_up = |name: &str| is_embedding(name) && !(output_is_tied && name == "token_embd.weight");
        let tables = self
            .plan
            .tensors
            .iter()
            .filter(|tensor| is_only_looked_up(&tensor.name));
        let tables = tables
            .map(|tensor| self.planned(&tensor.name, 0..tensor.origin.row_count()))
            .filter(Matrix::is_calibrated);
        tables.map(|table| self.fitter.fit_table(&table).map(|()| 1)).sum()
    }

    /// Puts back a whole tensor that was rewritten earlier.
    pub fn restore(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.fitter.staged.put(self.indices[name], 0, bytes)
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

    /// How much each token's error matters at the site, and what has drifted there.
    fn aim<'b>(&self, site: &Site<'b>, input: &'b Rows, original: Original<'b>) -> (Vec<f32>, Option<Drift<'b>>) {
        let mut weights = self.token_weights.to_vec();
        match site.role {
            Role::ReadsResidual => {
                let drift = original.input.map(|wanted| {
                    Drift::Inputs(Gap {
                        wanted,
                        present: input,
                        bias: None,
                    })
                });
                (weights, drift)
            }
            Role::JoinsResidual { directly } => {
                let wanted = original.residual.expect("only a layer adds to the residual");
                // Errors matter in proportion to the residual that they land in, since what follows normalises it.
                for (weight, x) in weights.iter_mut().zip(wanted.rows()) {
                    *weight *= (x.len() as f32 / Isa::best().dot(x, x).max(1e-12)).sqrt();
                }
                let gap = Gap {
                    wanted,
                    present: site.residual,
                    bias: site.matrices[0].bias.as_deref(),
                };
                (weights, directly.then_some(Drift::Residual(gap)))
            }
            Role::InExpert { weights } => (weights.into(), None),
        }
    }

    /// Rewrites the site's matrices. If their columns are rescaled, the producer and `input` take that up.
    fn rewrite(&mut self, site: &Site, input: &mut Rows, original: Original) -> Result<()> {
        // Whatever moved the weights of a tied output matrix would move the embedding too.
        let is_tied = is_embedding(&site.matrices[0].name);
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
        let channel = (may_rescale && self.rescales && !is_tied).then_some(&channel as _);

        let matrices = self.matrices(site);
        let (weights, drift) = self.aim(site, input, original);
        let inputs = Inputs {
            values: input,
            weights: &weights,
            drift: drift.filter(|_| !is_tied),
            is_tied,
        };
        let fitted = self.fitter.fit(&matrices, &inputs, channel)?;
        let count = matrices.iter().filter(|matrix| matrix.is_calibrated()).count();
        self.counts.matrices += count;
        match fitted.fallback {
            Some(Fallback::FewTokens) => self.counts.few_tokens += count,
            Some(Fallback::NoFactor) => self.counts.no_factor += count,
            None => {}
        }

        let Some(scales) = fitted.scales else { return Ok(()) };
        input.update(self.fitter.pool, |_, row| {
            row.iter_mut().zip(&scales).for_each(|(x, scale)| *x /= scale)
        });
        match site.producer {
            Producer::Norm(norm) => self.divide_norm(norm, &scales),
            Producer::Rows { matrix, .. } => self.divide_rows(matrix, |row| {
                scales[row / head_dim * head_dim * repeats + row % head_dim]
            }),
            Producer::None => unreachable!("nothing was rescaled"),
        }
    }

    fn divide_norm(&self, norm: &Norm, scales: &[f32]) -> Result<()> {
        let weight = Vec::from_iter(norm.weight.iter().zip(scales).map(|(weight, scale)| weight / scale));
        self.restore(&norm.name, bytemuck::cast_slice(&weight))
    }

    /// Only the blocks' scales change, so nothing is rounded again.
    fn divide_rows(&self, matrix: &Linear, scale_of: impl Fn(usize) -> f32 + Sync) -> Result<()> {
        let mut bytes = matrix.bytes.to_vec();
        self.fitter.pool.for_each(
            bytes.chunks_exact_mut(matrix.row_bytes()).enumerate(),
            |(row, blocks)| matrix.codec.layout.rescale(blocks, 1.0 / scale_of(row)),
        );
        self.matrix(matrix).put(self.fitter.staged, matrix.first_row, &bytes)
    }
}
