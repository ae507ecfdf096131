//! Times a model as llama-bench does: on random tokens, with no sampling. `bench` and `validate --speed` both use it.

use std::time::{Duration, Instant};

use super::{Model, Session};
use crate::common::error::Result;
use crate::common::setting::Setting;
use crate::ops::Pool;
use crate::tokenizer::Token;

/// The work that is timed: a prompt in whole batches, and then tokens one at a time.
#[derive(Clone, Copy)]
pub(crate) struct SpeedTest {
    /// The number of tokens in the prompt.
    pub prompt: usize,
    /// The number of tokens that are decoded after it.
    pub generated: usize,
    /// The number of tokens that are in the context before the prompt, and are not timed.
    pub depth: usize,
}

impl SpeedTest {
    /// Runs the test once to warm up, and returns the time of each of the `repetitions` after that. If its context does not
    /// fit in memory, the error names `sized_by` as the option to lower.
    pub fn time(self, model: &Model, pool: &Pool, repetitions: usize, sized_by: Setting) -> Result<Vec<Duration>> {
        let total = self.depth.saturating_add(self.prompt).saturating_add(self.generated);
        let mut session = Session::sized_by(sized_by, &model.hyperparameters, total)?;
        let mut random = fastrand::Rng::with_seed(0);
        let vocabulary = model.hyperparameters.vocabulary as Token;
        let tokens: Vec<Token> = (0..total).map(|_| random.u32(..vocabulary)).collect();
        let (past, timed) = tokens.split_at(self.depth);
        let (prompt, generated) = timed.split_at(self.prompt);

        let mut run = |generated: &[Token]| {
            session.truncate(past.len());
            let missing = &past[session.len()..];
            model.forward(pool, &mut session, missing, 0);
            let start = Instant::now();
            for tokens in std::iter::once(prompt).chain(generated.chunks(1)) {
                if !tokens.is_empty() {
                    let hidden = model.forward(pool, &mut session, tokens, 1);
                    std::hint::black_box(model.logits(pool, &hidden));
                }
            }
            start.elapsed()
        };
        // As in llama-bench, the warm-up generates only one token.
        run(&generated[..generated.len().min(1)]);
        Ok((0..repetitions).map(|_| run(generated)).collect())
    }
}
