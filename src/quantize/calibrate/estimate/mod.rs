//! Estimates how long a calibration will take and how much memory it needs, before it starts.
//!
//! A dry run reports these figures through [`cost`]. A real run prints them, and refuses a job that cannot fit in
//! memory. This file describes the size of a job, from which `memory.rs` and `time.rs` compute the two estimates.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made. A channel is one element of a
//! token's activation vector, and so one column of the matrix that reads it. The beam search rounds a row while it
//! keeps several candidate roundings; their number is the beam width.

mod memory;
mod time;

use std::time::Duration;

use super::Settings;
use super::dataset::Dataset;
use super::output_hessian::TALL_MATRIX_BLOCK_LEN;
use crate::arch::{self, Hyperparameters};
use crate::common::error::Result;
use crate::engine::StreamedModel;
use crate::ops::Pool;
use crate::quantize::budget::measured_tokens;
use crate::quantize::samples;
use crate::source::Source;
use crate::write::Plan;
pub(super) use time::RemainingWork;

/// What a calibration would take on this machine.
pub(crate) struct Cost {
    /// The number of calibration tokens.
    pub tokens: usize,
    /// The time of the whole job.
    pub time: Duration,
    /// The part of that time in which a target size's types are priced.
    pub pricing_time: Duration,
    /// The peak memory, in bytes.
    pub memory: u64,
}

/// Estimates the cost of calibrating all `plans` in one run, without writing anything. `is_priced` says that the job
/// first chooses their types, for a target size.
pub(crate) fn cost(source: &Source, plans: &[&Plan], settings: &Settings, is_priced: bool) -> Result<Cost> {
    let original = StreamedModel::new(source)?;
    let workload = Workload::new(&original, &Dataset::new(&original, settings)?, settings, plans.len());
    let smallest_plan = plans
        .iter()
        .min_by_key(|plan| plan.tensor_bytes())
        .expect("there is a plan");

    // Only the first matrix of the first layer is timed, so the stand-in for the quantized model has only that one
    // rounded.
    let timed_name = original.layer(0).matrices()[0].name.clone();
    let mut tensors = Vec::new();
    for planned in &smallest_plan.tensors {
        if planned.name == timed_name {
            tensors.push(planned.in_memory()?);
        } else {
            tensors.push(planned.origin.clone());
        }
    }
    let stand_in = Source::new(&source.path, source.metadata.clone(), tensors, Vec::new())?;
    let quantized = StreamedModel::new(&stand_in)?;

    let everything = RemainingWork {
        samples: workload.samples,
        // Pricing includes the backward pass.
        backward_pass: !is_priced,
        first_layer: 0,
    };
    let times = workload.measure_unit_times(&Pool::like_rayon(), &original, &quantized, smallest_plan);
    let pricing_time = if is_priced {
        workload.pricing_duration(&times, measured_tokens(&original.model.hyperparameters, Some(settings)))
    } else {
        Duration::ZERO
    };
    Ok(Cost {
        tokens: workload.tokens,
        time: workload.duration(&times, everything) + pricing_time,
        pricing_time,
        memory: workload.peak_memory(smallest_plan),
    })
}

/// The size of a calibration job.
pub(super) struct Workload<'a> {
    hyperparameters: &'a Hyperparameters,
    /// The number of calibration tokens.
    pub tokens: usize,
    /// The number of those that the backward pass reads.
    backward_tokens: usize,
    /// The number of samples that the model generates, including the held-out ones.
    pub samples: usize,
    held_out_samples: usize,
    /// The width of the beam search for short rows.
    max_beams: usize,
    /// The number of quantized models that are calibrated together.
    outputs: usize,
}

impl<'a> Workload<'a> {
    pub fn new(original: &'a StreamedModel, dataset: &Dataset, settings: &Settings, outputs: usize) -> Self {
        Self {
            hyperparameters: &original.model.hyperparameters,
            tokens: dataset.token_count(),
            backward_tokens: dataset.sequences.iter().map(Vec::len).sum(),
            samples: dataset.sample_count + settings.held_out_samples,
            held_out_samples: settings.held_out_samples,
            max_beams: settings.beams,
            outputs,
        }
    }

    /// The shapes of the sites of each layer in turn.
    fn sites_by_layer(&self) -> impl Iterator<Item = Vec<SiteShape>> {
        let layers = self.hyperparameters.layers.iter();
        layers.map(|layer| sites_of_layer(self.hyperparameters.width, layer))
    }

    /// The number of samples that are generated in one batch, when they are spread evenly over as few batches as fit.
    fn sampling_batch_len(&self) -> usize {
        let batches = self.samples.div_ceil(samples::batch_len(self.hyperparameters));
        self.samples.div_ceil(batches)
    }
}

/// The shape of a *site*: the matrices that share an input, stacked into one. In a mixture of experts, it is the shape
/// for one expert. The numbers are floats because the estimates multiply several of them together.
struct SiteShape {
    columns: f64,
    rows: f64,
    /// The number of channels of the error that drift correction fits here, or 0 if there is no drift correction.
    drift_channels: f64,
    /// How many copies of the site a token goes through: the number of active experts, or 1.
    active_copies: f64,
    /// How many copies of the site the layer has: the number of experts, or 1.
    copies: f64,
}

impl SiteShape {
    /// About how many rows a block of the Hessian of the site's outputs has, in a model of this `width`.
    fn output_block_len(&self, width: f64) -> f64 {
        // Q, K and V are a block each, and together have at most three times as many rows as the model is wide.
        if self.rows > 3.0 * width {
            TALL_MATRIX_BLOCK_LEN as f64
        } else {
            width
        }
    }
}

/// Lists the sites of `layer`, in a model whose residual stream has `width` channels. The first is the input of the
/// token mixer, such as Q, K and V.
fn sites_of_layer(width: usize, layer: &arch::Layer) -> Vec<SiteShape> {
    let dense_site = |columns: usize, rows: usize| SiteShape {
        columns: columns as f64,
        rows: rows as f64,
        drift_channels: width as f64,
        active_copies: 1.0,
        copies: 1.0,
    };
    let [mixer_input_rows, mixer_output_columns] = layer.mixer_widths(width);
    let mut sites = vec![
        dense_site(width, mixer_input_rows),
        dense_site(mixer_output_columns, width),
    ];

    // A feed-forward block has one site for its gate and up matrices, and one for its down matrix.
    if layer.dense_width > 0 {
        sites.push(dense_site(width, 2 * layer.dense_width));
        sites.push(dense_site(layer.dense_width, width));
    }
    if let Some(experts) = layer.experts {
        let expert_site = |columns: usize, rows: usize| SiteShape {
            columns: columns as f64,
            rows: rows as f64,
            drift_channels: 0.0,
            active_copies: experts.used as f64,
            copies: experts.count as f64,
        };
        sites.push(expert_site(width, 2 * experts.width));
        sites.push(expert_site(experts.width, width));
    }
    sites
}
