//! Measures how fast a model runs on this machine, and estimates the memory that it takes, for the table of a validation.

use serde::Serialize;

use crate::common::error::{InFile, Result};
use crate::common::setting::Setting;
use crate::engine::{MemoryToRun, Model, RunSettings, SpeedTest};
use crate::ops::Pool;
use crate::source::Source;

const PROMPT_TOKENS: usize = 256;
const GENERATED_TOKENS: usize = 32;
/// Each test is timed this often, and the median counts.
const REPETITIONS: usize = 3;

/// What it takes to run a model on this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Speed {
    /// The speed of prefill in tokens per second, for a prompt of 256 tokens.
    pub prompt_per_second: f64,
    /// The speed of decode in tokens per second, from an empty context.
    pub tokens_per_second: f64,
    /// The memory that running the model takes with a full context.
    pub memory: MemoryToRun,
}

/// Times `source` as `ggmill bench` does, on as many threads as the current rayon pool has.
pub(super) fn measure(source: &Source, run_settings: RunSettings) -> Result<Speed> {
    let mut model = Model::load(source)?;
    model.hyperparameters.cache_types = run_settings.cache_types;
    let pool = Pool::like_rayon();
    let rate = |prompt: usize, generated: usize| -> Result<f64> {
        let test = SpeedTest {
            prompt,
            generated,
            depth: 0,
        };
        let mut times = test.time(&model, &pool, REPETITIONS, Setting::Context)?;
        times.sort();
        Ok((prompt + generated) as f64 / times[REPETITIONS / 2].as_secs_f64())
    };
    Ok(Speed {
        prompt_per_second: rate(PROMPT_TOKENS, 0)?,
        tokens_per_second: rate(0, GENERATED_TOKENS)?,
        memory: MemoryToRun::new(&source.metadata, source.tensor_bytes(), run_settings).in_file(&source.path)?,
    })
}
