//! Predicts the KL divergence that a matrix would add in each type, once calibration has rounded it. The search for a
//! target size chooses its mix from these prices.
//!
//! One backward pass prices all matrices, and leaves its Hessians in the journal for the rounding.
//! An error E in a matrix adds `½·mean((gₜᵀ·E·xₜ)²)`, where xₜ is the input of
//! token t, and gₜ the gradient at the output. With G and H for the Hessians of those two, that is about
//!
//! ```text
//! tr(Eᵀ·G·E·H) / (2·tokens·Σₜ |gₜ|²)        where H = Σₜ |gₜ|²·xₜ·xₜᵀ
//! ```
//!
//! The tokens in H are weighted because those with huge inputs, such as attention sinks, tend to have tiny gradients.
//! `E·H·Eᵀ` comes from really rounding a few rows with error feedback, and the factor of G says how much of that the
//! feedback between rows will cancel. `activations.rs` adds the cost of rounding the matrix's input when it runs.

mod activations;
mod sample;

use std::collections::BTreeMap;

use ggmill_kernels::Isa;

use super::dataset::Dataset;
use super::feedback::{FactoredHessian, Grouping};
use super::hessian::Hessian;
use super::matrix_quantizer::damping_strength;
use super::output_hessian::Clipping;
use super::recorder::Recorder;
use super::vocabulary_hessian::VocabularyHessian;
use super::{Journal, Settings, rescale};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::engine::{GradientObserver, Layer, LayerObserver, ModelBackprop, Product, StreamedModel};
use crate::gguf::TensorType;
use crate::ops::{Pool, Rows};
use crate::source::Tensor;
use crate::tokenizer::Token;
use activations::ActivationDamage;
use sample::RowSample;

/// The order of rounding that is used for all types, so that each Hessian is factored once. Every type can follow it.
const GROUPING: Grouping = Grouping::unsorted(32);
/// How much of the cost of rounding a matrix's input counts. A file should suit the runtimes that pay none of it too,
/// such as llama.cpp with BLAS.
const ACTIVATION_SHARE: f64 = 0.5;

/// For each tensor, by its name, the divergence that it would add in each type that was asked about.
pub(crate) type Prices = BTreeMap<String, Vec<f64>>;
/// The types to price each tensor in, by the tensor's name.
pub(crate) type Request<'a> = BTreeMap<&'a str, Vec<TensorType>>;

/// Prices the requested tensors. Experts and per-layer embeddings get no entry, and neither does a tensor whose
/// gradients are not finite.
///
/// A dry run has no `journal`. With one, prices that an interrupted run saved there are not found again.
pub(crate) fn price(
    pool: &Pool,
    original: &StreamedModel,
    settings: &Settings,
    request: &Request,
    mut journal: Option<&mut Journal>,
    progress: &dyn Progress,
) -> Result<Prices> {
    // The record holds the bits of each price, so that a resumed job chooses exactly the same mix.
    type SavedPrices = (String, BTreeMap<String, Vec<u64>>);
    let description = format!("{request:?}");
    if let Some(record) = journal.as_ref().and_then(|journal| journal.prices())
        && let Ok((saved_description, saved)) = serde_json::from_slice::<SavedPrices>(&record)
        && saved_description == description
    {
        let from_bits = |(name, bits): (String, Vec<u64>)| (name, bytemuck::cast_slice(&bits).to_vec());
        return Ok(saved.into_iter().map(from_bits).collect());
    }

    // The system's folder for temporary files is often in memory, but a dry run may not write anywhere else.
    let scratch_folder = match &mut journal {
        Some(journal) => journal.create_folder()?.to_owned(),
        None => std::env::temp_dir(),
    };
    let dataset = Dataset::new(original, settings)?;
    let backprop = ModelBackprop {
        pool,
        streamed: original,
        sequences: &dataset.sequences,
        scratch_folder: &scratch_folder,
    };
    let mut pricer = Pricer {
        pool,
        original,
        request,
        rescales_channels: !settings.keep_channels,
        recorder: Recorder::new(pool, original, settings.seed, journal),
        sites: BTreeMap::new(),
        output_matrix: VocabularyHessian::zeros(original.model.hyperparameters.width),
        activation_damages: BTreeMap::new(),
        prices: Prices::new(),
    };
    backprop.run(&mut pricer, "Pricing tensors", progress)?;
    let tokens = dataset.sequences.iter().map(Vec::len).sum();
    pricer.price_vocabulary(tokens);
    pricer.add_activation_prices(tokens);

    if let Some(journal) = pricer.recorder.journal {
        let to_bits = |(name, prices): (&String, &Vec<f64>)| (name.clone(), bytemuck::cast_slice(prices).to_vec());
        let saved: SavedPrices = (description, pricer.prices.iter().map(to_bits).collect());
        journal.save_prices(&serde_json::to_vec(&saved).expect("the keys are strings"))?;
    }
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
    request: &'a Request<'a>,
    rescales_channels: bool,
    recorder: Recorder<'a>,
    /// The current layer's sites, by the names of their tensors.
    sites: BTreeMap<Vec<String>, Site>,
    /// The Hessian of the output matrix, if that is not the embedding.
    output_matrix: VocabularyHessian,
    /// What rounding its input does, by the name of each tensor.
    activation_damages: BTreeMap<String, ActivationDamage>,
    prices: Prices,
}

impl GradientObserver for Pricer<'_> {
    fn observe(&mut self, input: &Rows, products: &[Product]) {
        let mut energies = vec![0.0; input.count()];
        for product @ Product { matrix, d_input, .. } in products {
            let Some(Clipping { lengths, factors }) = self.recorder.record(product) else {
                return;
            };
            let damage = self.activation_damages.entry(matrix.name.clone()).or_default();
            damage.add(self.pool, input, d_input, &factors);
            for ((energy, length), factor) in energies.iter_mut().zip(lengths).zip(factors) {
                *energy += (length * factor).powi(2);
            }
        }

        let mut names: Vec<String> = products.iter().map(|product| product.matrix.name.clone()).collect();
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
        self.recorder.begin_layer(layer);
    }

    fn end_layer(&mut self, index: usize) -> Result<()> {
        for (names, site) in std::mem::take(&mut self.sites) {
            self.price_site(&names, &site);
        }
        self.recorder.end_layer(index)
    }

    fn loss_gradient(&mut self, sequences: &[Vec<Token>], hidden: &Rows) -> Rows {
        let (gradient, logit_energies) = self.recorder.record_outputs(sequences, hidden);
        let name = self.original.output_tensor().name.clone();
        let damage = self.activation_damages.entry(name).or_default();
        damage.add(self.pool, hidden, &gradient, &vec![1.0; hidden.count()]);
        if !self.original.model.is_tied() {
            self.output_matrix.add_outputs(self.pool, hidden, &logit_energies);
        }
        gradient
    }

    fn observe_embeddings(&mut self, embeddings: &Rows, gradients: &Rows) {
        self.recorder.observe_embeddings(embeddings, gradients);
    }
}

impl<'a> Pricer<'a> {
    /// Returns the tensor `name` with the types to price it in, if it was requested.
    fn requested(&self, name: &str) -> Option<(&'a Tensor, &'a [TensorType])> {
        Some((self.original.source.tensor(name)?, self.request.get(name)?))
    }

    /// Prices the token embedding and the output matrix, once the backward pass has read its `tokens` tokens.
    fn price_vocabulary(&mut self, tokens: usize) {
        let mut hessians = vec![("token_embd.weight", &self.recorder.embedding)];
        if !self.original.model.is_tied() {
            hessians.push((&self.original.output_tensor().name, &self.output_matrix));
        }
        for (name, vocabulary) in hessians {
            let strength = damping_strength(vocabulary.hessian.size, vocabulary.uses());
            let diagonal = vocabulary.hessian.damped_diagonal(strength);
            if let Some((tensor, types)) = self.requested(name)
                && let Some(factored) = FactoredHessian::new(self.pool, &vocabulary.hessian, &diagonal, GROUPING)
            {
                let feedback = factored.into_feedback(self.pool, None);
                let losses = RowSample::of(tensor).relative_losses(self.pool, types, &feedback);
                let sensitivity = f64::from(vocabulary.hessian.undamped_share(strength)) / (2.0 * tokens as f64);
                insert_prices(&mut self.prices, name, sensitivity, losses);
            }
        }
    }

    /// Adds to every price the cost of rounding the tensor's input, of which `tokens` tokens were seen.
    fn add_activation_prices(&mut self, tokens: usize) {
        for (name, prices) in &mut self.prices {
            if let Some(damage) = self.activation_damages.get(name) {
                for (price, &ty) in prices.iter_mut().zip(&self.request[name.as_str()]) {
                    *price = (*price + ACTIVATION_SHARE * damage.price(ty, tokens)).min(f64::MAX);
                }
            }
        }
    }

    /// Prices those of the tensors `names`, which share `site`, that were requested.
    fn price_site(&mut self, names: &[String], site: &Site) {
        let mut samples = Vec::new();
        for (tensor, types) in names.iter().filter_map(|name| self.requested(name)) {
            samples.push((RowSample::of(tensor), types));
        }
        let strength = damping_strength(site.hessian.size, site.tokens);
        let diagonal = site.hessian.damped_diagonal(strength);
        let Some(factored) = FactoredHessian::new(self.pool, &site.hessian, &diagonal, GROUPING) else {
            return;
        };
        let mut channel_scales = None;
        if self.rescales_channels {
            let rows = samples.iter().flat_map(|(sample, _)| sample.rows.rows());
            let scales = rescale::optimal_scales(&factored.costs, &rescale::column_energies(rows, diagonal.len()));
            for (sample, _) in &mut samples {
                sample.scale_columns(&scales);
            }
            channel_scales = Some(scales);
        }
        let feedback = factored.into_feedback(self.pool, channel_scales.as_deref());

        let unit = f64::from(site.hessian.undamped_share(strength)) / (2.0 * site.tokens as f64 * site.gradient_energy);
        for (sample, types) in samples {
            let sensitivity = unit * self.weighted_energy(sample.tensor);
            let losses = sample.relative_losses(self.pool, types, &feedback);
            insert_prices(&mut self.prices, &sample.tensor.name, sensitivity, losses);
        }
    }

    /// Returns the sum over the rows of `tensor` of the row's squared length, to which its error is proportional, times
    /// what a unit of that error costs after feedback between rows.
    fn weighted_energy(&self, tensor: &Tensor) -> f64 {
        let mut total = 0.0;
        for block in self
            .recorder
            .layer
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

/// Prices the tensor `name` at `sensitivity` times its loss in each type, unless the sensitivity is not finite.
fn insert_prices(prices: &mut Prices, name: &str, sensitivity: f64, losses: Vec<f64>) {
    if sensitivity.is_finite() {
        // If a type cannot hold the weights, its loss is infinite or NaN, and `min` makes both the largest number.
        let divergences = losses.iter().map(|loss| (sensitivity * loss).min(f64::MAX));
        prices.insert(name.into(), divergences.collect());
    }
}
