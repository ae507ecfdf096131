//! Times the runner as llama-bench does: on random tokens, with no sampling.

use std::time::{Duration, Instant};

use crate::common::error::Result;
use crate::engine::{Model, Session};
use crate::ops::Pool;
use crate::tokenizer::Token;

/// A prompt, then tokens one at a time, after `depth` tokens that are not timed.
#[derive(Clone, Copy)]
pub(crate) struct BenchTest {
    pub prompt: usize,
    pub generated: usize,
    pub depth: usize,
}

impl BenchTest {
    pub fn run(self, model: &Model, pool: &Pool, repetitions: usize) -> Result<Vec<Duration>> {
        let total = self.depth.saturating_add(self.prompt).saturating_add(self.generated);
        let mut session = Session::new(&model.hyperparameters, total)?;
        let mut random = fastrand::Rng::with_seed(0);
        let tokens: Vec<_> = (0..total)
            .map(|_| random.u32(..model.hyperparameters.vocabulary as Token))
            .collect();
        let (past, timed) = tokens.split_at(self.depth);
        let (prompt, generated) = timed.split_at(self.prompt);

        let mut time = |generated: &[Token]| {
            session.truncate(past.len());
            let missing = &past[session.len()..];
            model.read(pool, &mut session, missing, 0);
            let start = Instant::now();
            for tokens in [prompt]
                .into_iter()
                .filter(|prompt| !prompt.is_empty())
                .chain(generated.chunks(1))
            {
                std::hint::black_box(model.logits(pool, &model.read(pool, &mut session, tokens, 1)));
            }
            start.elapsed()
        };
        let _warm_up = time(&generated[..generated.len().min(1)]);
        Ok((0..repetitions).map(|_| time(generated)).collect())
    }
}
