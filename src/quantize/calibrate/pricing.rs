//! Predicts the KL divergence that a matrix would add in each type, once calibration has rounded it. The search for a
//! target size chooses its mix from these prices.
//!
//! One backward pass prices all matrices. An error E in a matrix adds `½·mean((gₜᵀ·E·xₜ)²)`, where xₜ is the input of
//! token t, and gₜ the gradient at the output. With G and H for the Hessians of those two, that is about
//!
//! ```text
//! tr(Eᵀ·G·E·H) / (2·tokens·Σₜ |gₜ|²)        where H = Σₜ |gₜ|²·xₜ·xₜᵀ
//! ```
//!
//! The tokens in H are weighted because those with huge inputs, such as attention sinks, tend to have tiny gradients.
//! `E·H·Eᵀ` comes from really rounding a few rows with error feedback, and the factor of G says how much of that the
//! feedback between rows will cancel.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use ggmill_kernels::Isa;

use super::backprop::{Backprop, LayerObserver};
use super::beam::BeamSearch;
use super::block_rounder::round_block;
use super::feedback::{ErrorFeedback, FactoredHessian, Grouping};
use super::grids::Grids;
use super::hessian::Hessian;
use super::matrix_quantizer::damping_strength;
use super::output_hessian::{Clipping, OutputHessians};
use super::rescale;
use super::row_feedback::RowFeedback;
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::engine::{GradientObserver, Layer, StreamedModel};
use crate::gguf::TensorType;
use crate::ops::{Linear, Pool, Rows};
use crate::source::Tensor;
use crate::tokenizer::Token;

/// About this many weights of each tensor are rounded to each type, which gives the error to within about 2%.
const SAMPLED_WEIGHTS: usize = 1 << 15;
/// At least this many rows are rounded, however long they are.
const MIN_SAMPLED_ROWS: usize = 8;
/// The order of rounding that is used for all types, so that each Hessian is factored once. Every type can follow it.
const GROUPING: Grouping = Grouping::unsorted(32);

/// For each tensor, by its name, the divergence that it would add in each type that was asked about.
pub(crate) type Prices = HashMap<String, Vec<f64>>;

/// What is to be priced.
pub(crate) struct PriceRequest<'a> {
    /// The types to price each tensor in, by the tensor's name.
    pub types: HashMap<&'a str, Vec<TensorType>>,
    /// The tokens that the model runs on.
    pub texts: &'a [Vec<Token>],
    /// Whether calibration will rescale the columns.
    pub rescales_channels: bool,
    /// The folder for a large temporary file.
    pub scratch_folder: &'a Path,
}

/// Prices those of the requested tensors that belong to a mixer or to a dense MLP. The others, such as embeddings and
/// experts, get no entry, and neither does one whose gradients are not finite.
pub(crate) fn price(
    pool: &Pool,
    original: &StreamedModel,
    request: &PriceRequest,
    progress: &dyn Progress,
) -> Result<Prices> {
    let mut pricer = Pricer {
        pool,
        original,
        request,
        output_hessians: OutputHessians::default(),
        sites: BTreeMap::new(),
        prices: Prices::new(),
    };
    let backprop = Backprop {
        pool,
        original,
        sequences: request.texts,
        seed: 0,
        scratch_folder: request.scratch_folder,
    };
    backprop.run(&mut pricer, "Pricing tensors", progress)?;
    Ok(pricer.prices)
}

/// The statistics of the matrices that share one input.
struct Site {
    /// H of this file's header.
    hessian: Hessian,
    /// `Σₜ |gₜ|²`, where gₜ has the gradients of all the matrices.
    gradient_energy: f64,
    tokens: usize,
}

/// Accumulates the statistics of each layer during the backward pass, and prices its tensors when it is done.
struct Pricer<'a> {
    pool: &'a Pool,
    original: &'a StreamedModel<'a>,
    request: &'a PriceRequest<'a>,
    output_hessians: OutputHessians,
    /// The current layer's sites, by the names of their tensors.
    sites: BTreeMap<Vec<String>, Site>,
    prices: Prices,
}

impl GradientObserver for Pricer<'_> {
    fn observe(&mut self, matrices: &[&Linear], input: &Rows, gradients: &[Rows]) {
        if !self.output_hessians.covers(matrices[0]) {
            return;
        }
        let mut energies = vec![0.0; input.count()];
        for (matrix, gradients) in matrices.iter().zip(gradients) {
            let Clipping { lengths, factors } = Clipping::of(self.pool, gradients);
            self.output_hessians.add(self.pool, matrix, gradients, &factors);
            for ((energy, length), factor) in energies.iter_mut().zip(lengths).zip(factors) {
                *energy += (length * factor).powi(2);
            }
        }

        let mut names: Vec<String> = matrices.iter().map(|matrix| matrix.name.clone()).collect();
        names.dedup();
        let site = self.sites.entry(names).or_insert_with(|| Site {
            hessian: Hessian::zeros(input.width()),
            gradient_energy: 0.0,
            tokens: 0,
        });
        let token_weights: Vec<f32> = energies.iter().copied().map(f32::sqrt).collect();
        site.hessian.add(self.pool, input.view(), &token_weights);
        site.gradient_energy += energies.iter().copied().map(f64::from).sum::<f64>();
        site.tokens += input.count();
    }
}

impl LayerObserver for Pricer<'_> {
    fn begin_layer(&mut self, layer: &Layer) {
        self.output_hessians = OutputHessians::zeros(layer);
    }

    fn end_layer(&mut self, _index: usize) -> Result<()> {
        for (names, site) in std::mem::take(&mut self.sites) {
            self.price_site(&names, &site);
        }
        Ok(())
    }
}

impl Pricer<'_> {
    /// Prices those of the tensors `names`, which share `site`, that were requested.
    fn price_site(&mut self, names: &[String], site: &Site) {
        let mut tensors = Vec::new();
        for name in names {
            if let Some(types) = self.request.types.get(name.as_str())
                && let Some(tensor) = self.original.source.tensor(name)
            {
                tensors.push((tensor, types, sample_rows(tensor)));
            }
        }
        let diagonal = site
            .hessian
            .damped_diagonal(damping_strength(site.hessian.size, site.tokens));
        let Some(factored) = FactoredHessian::new(self.pool, &site.hessian, &diagonal, GROUPING) else {
            return;
        };
        let mut channel_scales = None;
        if self.request.rescales_channels {
            let rows = tensors.iter().flat_map(|(_, _, sample)| sample.rows());
            channel_scales = Some(rescale::optimal_scales(
                &factored.costs,
                &rescale::column_energies(rows, diagonal.len()),
            ));
        }
        let feedback = factored.into_feedback(self.pool, channel_scales.as_deref());

        // Damping made every error look dearer than it is.
        let undamped_share = site.hessian.diagonal().iter().sum::<f32>() / diagonal.iter().sum::<f32>();
        let unit = f64::from(undamped_share) * f64::from(feedback.cost_unit)
            / (2.0 * site.tokens as f64 * site.gradient_energy);
        for (tensor, types, mut sample) in tensors {
            let energies: Vec<f32> = sample.rows().map(|row| Isa::best().dot(row, row)).collect();
            if let Some(scales) = &channel_scales {
                rescale::scale_columns(&mut sample, scales);
            }
            let sensitivity = unit * self.weighted_energy(tensor);
            if !sensitivity.is_finite() {
                continue;
            }
            let prices = self.pool.map(types, |&ty| {
                if ty == tensor.ty && !tensor.is_patched() {
                    return 0.0;
                }
                let losses = row_losses(ty, &sample, &feedback).into_iter().zip(&energies);
                let total: f64 = losses
                    .map(|(loss, energy)| f64::from(loss / energy.max(f32::MIN_POSITIVE)))
                    .sum();
                // If the type cannot hold the weights, its loss is infinite or NaN, and `min` makes both the largest number.
                (sensitivity * total / energies.len() as f64).min(f64::MAX)
            });
            self.prices.insert(tensor.name.clone(), prices);
        }
    }

    /// Returns the sum over the rows of `tensor` of the row's squared length, to which its error is proportional, times
    /// what a unit of that error costs after feedback between rows.
    fn weighted_energy(&self, tensor: &Tensor) -> f64 {
        let mut total = 0.0;
        for block in self
            .output_hessians
            .blocks
            .iter()
            .filter(|block| block.name == tensor.name)
        {
            let remaining_cost = block
                .row_feedback(self.pool)
                .map_or(f32::NAN, |feedback| feedback.remaining_cost);
            for (row, cost) in block.rows.clone().zip(block.hessian.diagonal()) {
                let weights = tensor.values(row..row + 1);
                total += f64::from(remaining_cost * cost) * f64::from(Isa::best().dot(&weights, &weights));
            }
        }
        total
    }
}

/// Returns rows that are spread evenly over `tensor`.
fn sample_rows(tensor: &Tensor) -> Rows {
    let wanted_rows = (SAMPLED_WEIGHTS / tensor.row_len()).max(MIN_SAMPLED_ROWS);
    let values = tensor
        .spread_rows(wanted_rows)
        .flat_map(|row| tensor.values(row..row + 1));
    Rows::from_values(values.collect(), tensor.row_len())
}

/// Rounds each row of `sample` to `ty` as calibration would, and returns its loss.
fn row_losses(ty: TensorType, sample: &Rows, feedback: &ErrorFeedback) -> Vec<f32> {
    let Some(grids) = Grids::of(ty) else {
        // A float type is only converted.
        let mut bytes = vec![0; ty.bytes_for(sample.len())];
        let mut rounded = sample.clone();
        ty.encode(sample, None, &mut bytes);
        ty.decode(&bytes, &mut rounded);
        let costs = feedback.costs_by_column();
        let loss =
            |(row, rounded): (&[f32], &[f32])| (0..row.len()).map(|k| costs[k] * (row[k] - rounded[k]).powi(2)).sum();
        return sample.rows().zip(rounded.rows()).map(loss).collect();
    };
    let search = BeamSearch {
        grids: &grids,
        feedback,
        beams: 1,
    };
    let rows = round_block(
        &Pool::single_threaded(),
        &search,
        &RowFeedback::none(sample.count()),
        sample.clone(),
    );
    rows.iter().map(|row| row.loss).collect()
}
