//! How long calibration will take and how much memory it needs, said before it starts.

use std::time::{Duration, Instant};

use crate::arch::{Hyperparameters, Layer};
use crate::common::error::Result;
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::engine::BATCH;
use crate::engine::Paged;
use crate::ops::{Pool, Rows};
use crate::quantize::samples::CACHE_BUDGET;
use crate::sys::memory;

/// Sampling, two forward passes and the statistics, in forward passes of the original; fitted to SmolLM2.
const PASSES: f64 = 4.5;
/// Trying the grids of one beam, in multiplications for each weight.
const SEARCH_COST: f64 = 1500.0;
/// The whole job's multiplications are this much slower than the best of a few whose weights are in the cache.
const SLOWDOWN: f64 = 1.4;

/// The weights that one token meets in a layer, and all of them.
fn weights(hyperparameters: &Hyperparameters, layer: &Layer) -> (f64, f64) {
    let with_experts = |experts: usize| {
        let hidden =
            layer.dense_width as f64 + experts as f64 * layer.experts.map_or(0, |experts| experts.width) as f64;
        hyperparameters.width as f64 * (2.0 * (layer.query_width() + layer.kv_width()) as f64 + 3.0 * hidden)
    };
    (
        with_experts(layer.experts.map_or(0, |experts| experts.used)),
        with_experts(layer.experts.map_or(0, |experts| experts.count)),
    )
}

/// Refuses a job that cannot fit in memory.
pub(super) fn announce(
    pool: &Pool,
    original: &Paged,
    tokens: usize,
    beams: usize,
    progress: &dyn Progress,
) -> Result<()> {
    let hyperparameters = &original.model.hyperparameters;
    let sizes = Vec::from_iter(
        hyperparameters
            .layers
            .iter()
            .map(|layer| weights(hyperparameters, layer)),
    );
    let widest = hyperparameters
        .layers
        .iter()
        .map(|layer| layer.dense_width.max(layer.query_width()).max(hyperparameters.width))
        .max()
        .unwrap_or(0) as f64;
    let per_token = widest
        + (4 * hyperparameters.width + 2 * hyperparameters.layer_input_width * hyperparameters.layers.len()) as f64;
    let largest_layer = sizes.iter().map(|&(_, all)| all).fold(0.0, f64::max);
    let output = (hyperparameters.width * hyperparameters.vocabulary) as f64;
    let walking = 4.0 * (tokens as f64 * per_token + 5.0 * widest * widest) + 3.0 * (largest_layer + output);
    let bytes = (walking as u64).max(CACHE_BUDGET + original.source.tensor_bytes().min(1 << 30) / 2);
    memory::check_free(
        &format!("calibration ({} sets its size)", Setting::CalibrationTokens),
        bytes,
    )?;

    let first_layer = original.layer(0);
    let query = first_layer.matrices()[0];
    let input = Rows::zeros(BATCH, query.columns);
    let time = |_| {
        let start = Instant::now();
        query.apply(pool, &input);
        start.elapsed()
    };
    let seconds_each = (0..4).map(time).min().unwrap_or_default().as_secs_f64() / (input.len() * query.rows()) as f64;
    let work: f64 = sizes
        .iter()
        .map(|(met, all)| PASSES * met * tokens as f64 + (SEARCH_COST + widest / 2.0) * all * beams as f64)
        .sum();
    let duration =
        indicatif::HumanDuration(Duration::try_from_secs_f64(SLOWDOWN * work * seconds_each).unwrap_or_default());
    progress.note(&format!(
        "calibrating on {tokens} tokens will take roughly {duration} and {} of memory",
        text::size(bytes)
    ));
    Ok(())
}
