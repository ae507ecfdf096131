//! How long calibration will take and how much memory it needs, said before it starts.

use std::time::{Duration, Instant};

use ggmill_kernels::{STRIP, TOKEN_TILE};

use super::beam::{BeamSearch, beams_for};
use super::cholesky::Factor;
use super::feedback::Sequence;
use super::fit::grid_for;
use crate::arch::{self, Hyperparameters};
use crate::common::diagnostic::diagnostic;
use crate::common::error::Result;
use crate::common::setting::Setting;
use crate::engine::{Layer, Session, StreamedModel};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::{self, CACHE_BUDGET, RESIDENT_BYTES, SAMPLE_LEN};
use crate::sys::memory;
use crate::write::Plan;

/// What is not counted, such as attention, norms and copies, makes the whole job this much slower. Fitted to SmolLM2.
const SLOWDOWN: f64 = 1.2;

/// What is not counted, such as the tokenizer and each thread's buffers. Fitted to SmolLM2.
const OTHER_BYTES: u64 = 192 << 20;

/// The size of a job.
pub(super) struct Work<'a> {
    pub hyperparameters: &'a Hyperparameters,
    pub tokens: usize,
    /// How many the model writes.
    pub samples: usize,
    pub beams: usize,
    pub rungs: usize,
}

/// Matrices that share an input, in multiples of one expert's where a layer has experts.
struct Site {
    columns: f64,
    rows: f64,
    /// The width of the drift that is measured there.
    drift: f64,
    /// How many of them a token meets, and how many there are.
    met: f64,
    count: f64,
}

/// Seconds for each, on all threads.
#[derive(Default)]
struct Costs {
    packed_product: f64,
    float_product: f64,
    quantized_product: f64,
    /// For a token that is written, in a batch of the size that memory allows.
    sampled_product: f64,
    /// For one weight in one beam.
    search: f64,
}

fn sites(width: usize, layer: &arch::Layer) -> Vec<Site> {
    let site = |columns: usize, rows: usize, drift: usize, [met, count]: [usize; 2]| {
        let [columns, rows, drift, met, count] = [columns, rows, drift, met, count].map(|number| number as f64);
        Site {
            columns,
            rows,
            drift,
            met,
            count,
        }
    };
    let [reading_rows, writing_columns] = layer.mixer_widths(width);
    let mut sites = vec![
        site(width, reading_rows, width, [1, 1]),
        site(writing_columns, width, width, [1, 1]),
    ];
    if layer.dense_width > 0 {
        sites.extend([
            site(width, 2 * layer.dense_width, width, [1, 1]),
            site(layer.dense_width, width, width, [1, 1]),
        ]);
    }
    if let Some(experts) = layer.experts {
        let share = [experts.used, experts.count];
        sites.extend([
            site(width, 2 * experts.width, 0, share),
            site(experts.width, width, 0, share),
        ]);
    }
    sites
}

/// The median time of `task`, over `units`.
fn time(units: usize, task: impl Fn()) -> f64 {
    let mut times = [(); 5].map(|()| {
        let start = Instant::now();
        task();
        start.elapsed()
    });
    times.sort();
    times[2].as_secs_f64() / units.max(1) as f64
}

impl Work<'_> {
    fn all_sites(&self) -> impl Iterator<Item = Vec<Site>> {
        self.hyperparameters
            .layers
            .iter()
            .map(|layer| sites(self.hyperparameters.width, layer))
    }

    /// While the layers are calibrated.
    fn walking_bytes(&self) -> u64 {
        let Hyperparameters {
            width,
            layer_input_width,
            layers,
            ..
        } = self.hyperparameters;
        let passes = 1 + self.rungs;
        let per_token = (passes * (width + layer_input_width * layers.len()) + 2 * width) as f64;
        let layer = |sites: Vec<Site>| {
            let weights: f64 = sites.iter().map(|site| site.count * site.rows * site.columns).sum();
            let widest = sites.iter().map(|site| site.columns).fold(0.0, f64::max);
            // A recurrent mixer holds its projections both before and after its convolution.
            let in_mixer = sites[0].rows * if self.hyperparameters.is_recurrent() { 2.0 } else { 0.0 };
            // The Hessian and its factor are half a square each.
            4.0 * (self.tokens as f64 * (per_token + widest.max(in_mixer)) + widest * (widest + *width as f64))
                + (4 + self.rungs) as f64 * weights
        };
        self.all_sites().map(layer).fold(0.0, f64::max) as u64
    }

    /// How many samples are written side by side.
    fn batch_len(&self) -> usize {
        self.samples
            .div_ceil(self.samples.div_ceil(samples::batch_len(self.hyperparameters)))
    }

    fn cache_bytes(&self) -> u64 {
        self.batch_len() as u64 * Session::bytes(self.hyperparameters, SAMPLE_LEN)
    }

    /// How much of the model that writes the samples may stay in memory, without raising the job's peak by much.
    pub fn resident_bytes(&self) -> u64 {
        self.walking_bytes()
            .saturating_sub(2 * CACHE_BUDGET)
            .max(RESIDENT_BYTES)
    }

    /// The peak.
    pub fn memory(&self, writer: &Plan) -> u64 {
        let sampling_bytes = self.cache_bytes() + writer.tensor_bytes().min(self.resident_bytes());
        OTHER_BYTES + self.walking_bytes().max(sampling_bytes)
    }

    /// Refuses a job that cannot fit.
    pub fn check_memory(&self) -> Result<()> {
        // Pages of a file can be given up when memory is short.
        let needed = self.walking_bytes().max(self.cache_bytes());
        memory::check_free(
            diagnostic!["calibration (", Setting::CalibrationTokens, " sets its size)"],
            needed,
        )
    }

    /// Times each kind of work on this machine, for a moment.
    fn costs(&self, pool: &Pool, original: &StreamedModel, quantized: &StreamedModel, plan: &Plan) -> Costs {
        let mut random = fastrand::Rng::with_seed(0);
        let mut noise =
            |count, width| Rows::from_values((0..count * width).map(|_| random.f32() - 0.5).collect(), width);
        let threads = rayon::current_num_threads();
        let mut product = |layer: Layer, tokens: usize| {
            let matrix = layer.matrices()[0];
            let input = noise(tokens, matrix.columns);
            time(input.len() * matrix.rows(), || drop(matrix.apply(pool, &input)))
        };
        let mut costs = Costs {
            packed_product: product(original.packed_layer(0), 2 * threads * TOKEN_TILE),
            quantized_product: product(quantized.layer(0), 2 * TOKEN_TILE),
            sampled_product: product(quantized.layer(0), self.batch_len()),
            ..Costs::default()
        };
        let size = self.hyperparameters.width.min(1024);
        costs.float_product = time(size.pow(3) / 6, || {
            drop(Factor::new(pool, size, |a, b| f32::from(a == b)))
        });

        let searched = plan
            .tensors
            .iter()
            .rev()
            .find_map(|tensor| Some((tensor.ty.codec(), grid_for(tensor)?)));
        if let Some((codec, grid)) = searched {
            let weights = noise(STRIP, 256);
            let feedback = Sequence::independent(vec![1.0; weights.width()]).into_feedback(pool, None);
            let search = BeamSearch {
                codec,
                grid,
                feedback: &feedback,
                beams: self.beams,
            };
            costs.search = time(threads * weights.len() * self.beams, || {
                pool.for_each(0..threads, |_| drop(search.round(&weights)))
            });
        }
        costs
    }

    /// For writing `sampled_tokens`, judging on `judged_tokens`, and all layers from `first_layer` on.
    pub fn duration(
        &self,
        pool: &Pool,
        [original, quantized]: [&StreamedModel; 2],
        plan: &Plan,
        [sampled_tokens, judged_tokens]: [usize; 2],
        first_layer: usize,
    ) -> Duration {
        let costs = self.costs(pool, original, quantized, plan);
        let [tokens, rungs] = [self.tokens, self.rungs].map(|count| count as f64);
        let calibrating = |Site {
                               columns,
                               rows,
                               drift,
                               met,
                               count,
                           }: &Site| {
            let weights = rows * columns;
            let beams = beams_for(*columns as usize, self.beams) as f64;
            let statistics = tokens * met * columns * (columns / 2.0 + drift);
            let feedback = count * weights * (columns / 2.0 + drift.min(*columns));
            let algebra = count * columns * columns * (columns / 3.0 + drift);
            let own = (statistics + feedback) * costs.packed_product
                + algebra * costs.float_product
                + tokens * met * weights * costs.quantized_product
                + count * weights * beams * costs.search;
            tokens * met * weights * costs.packed_product + rungs * own
        };
        let walking: f64 = self
            .all_sites()
            .skip(first_layer)
            .flatten()
            .map(|site| calibrating(&site))
            .sum();

        let output = (self.hyperparameters.width * self.hyperparameters.vocabulary) as f64;
        let met = output
            + self
                .all_sites()
                .flatten()
                .map(|site| site.met * site.rows * site.columns)
                .sum::<f64>();
        let sampling = sampled_tokens as f64 * met * costs.sampled_product;
        let judging = judged_tokens as f64 * met * 2.0 * (costs.packed_product + rungs * costs.quantized_product);
        let seconds = SLOWDOWN * (walking + sampling + judging + rungs * 2.0 * output * costs.search);
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }
}
