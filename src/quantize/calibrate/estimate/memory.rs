//! Estimates the peak memory of a calibration from the model's shapes.
//!
//! The job has two phases, which do not overlap: generating the samples, which needs KV caches and the smallest
//! quantized model, and calibrating the layers, which needs the activations of all tokens and one layer at a time. The
//! backward pass between them takes only a few tokens through a layer at once, and is not counted.
//!
//! A session holds one sequence's tokens and its states, which are each layer's KV cache or recurrent state.

use super::{SiteShape, Workload};
use crate::common::diagnostic::diagnostic;
use crate::common::error::Result;
use crate::common::setting::Setting;
use crate::engine::Session;
use crate::quantize::samples::{CACHE_BUDGET, RESIDENT_BYTES, SAMPLE_LEN};
use crate::sys::memory;
use crate::write::Plan;

/// An allowance for what is not counted, such as the tokenizer and each thread's buffers. It was fitted to SmolLM2.
const UNCOUNTED_BYTES: u64 = 192 << 20;

impl Workload<'_> {
    /// The peak memory of the whole job, in bytes. `sampling_plan` is the plan of the model that generates the samples.
    pub fn peak_memory(&self, sampling_plan: &Plan) -> u64 {
        let weight_bytes = sampling_plan.tensor_bytes().min(self.resident_weight_bytes());
        let sampling_bytes = self.kv_cache_bytes() + weight_bytes;
        UNCOUNTED_BYTES + self.calibration_bytes().max(sampling_bytes)
    }

    /// Refuses a job that cannot fit in the free memory.
    pub fn check_memory(&self) -> Result<()> {
        // The sampling model's weights do not count, since the system can drop the pages of a mapped file.
        let needed = self.calibration_bytes().max(self.kv_cache_bytes());
        memory::check_free(
            diagnostic!["calibration (", Setting::CalibrationTokens, " sets its size)"],
            needed,
        )
    }

    /// How many bytes of the model that generates the samples may stay in memory, without raising the job's peak by
    /// much.
    pub fn resident_weight_bytes(&self) -> u64 {
        self.calibration_bytes()
            .saturating_sub(2 * CACHE_BUDGET)
            .max(RESIDENT_BYTES)
    }

    /// The size of the KV caches and recurrent states of one batch of samples.
    fn kv_cache_bytes(&self) -> u64 {
        self.sampling_batch_len() as u64 * Session::bytes(self.hyperparameters, SAMPLE_LEN)
    }

    /// The peak memory while the layers are calibrated, which the most demanding layer sets.
    fn calibration_bytes(&self) -> u64 {
        let layer_bytes = self.sites_by_layer().map(|sites| self.layer_bytes(&sites));
        layer_bytes.fold(0.0, f64::max) as u64
    }

    /// The memory that is in use while a layer with these `sites` is calibrated.
    fn layer_bytes(&self, sites: &[SiteShape]) -> f64 {
        let hyperparameters = self.hyperparameters;
        let width = hyperparameters.width;
        let most_columns = sites.iter().map(|site| site.columns).fold(0.0, f64::max);

        // For each token, every pass holds its residual stream and any per-layer embeddings. The current step adds two
        // more vectors of the model's width, and its widest activation.
        let passes = 1 + self.outputs;
        let per_layer_embeddings = hyperparameters.layer_input_width * hyperparameters.layers.len();
        let stream_floats = (passes * (width + per_layer_embeddings) + 2 * width) as f64;
        // A recurrent mixer holds its projections both before and after its convolution.
        let mixer_floats = if hyperparameters.is_recurrent() {
            2.0 * sites[0].rows
        } else {
            0.0
        };
        let activation_floats = self.tokens as f64 * (stream_floats + most_columns.max(mixer_floats));

        // The Hessian and its factor are half a square each, and drift correction's cross products are
        // [width, columns].
        let statistics_floats = most_columns * (most_columns + width as f64);

        // Half of each block of the outputs' Hessians is stored. The block of rows that is being rounded has its weights,
        // its targets, and about half as much for its codes.
        let output_hessians = sites
            .iter()
            .map(|site| site.rows * site.output_block_len(width as f64) / 2.0);
        let rounding_floats = output_hessians.sum::<f64>() + 2.5 * width as f64 * most_columns;

        // A weight is allowed four bytes for the original, which is both mapped and packed, and one for each output.
        let weights: f64 = sites.iter().map(|site| site.copies * site.rows * site.columns).sum();
        let bytes_per_weight = (4 + self.outputs) as f64;

        size_of::<f32>() as f64 * (activation_floats + statistics_floats + rounding_floats) + bytes_per_weight * weights
    }
}
