//! Runs several models over the same chunks, and scores each one's predictions against the first one's.

use super::{Prediction, Score};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::engine::{Model, Session};
use crate::ops::{Pool, Rows};
use crate::tokenizer::Token;

/// Logits are made for this many tokens at a time, since each token's take up to a megabyte.
const LOGIT_ROWS: usize = 64;

/// Scores chunks one after another. Every model sees each chunk in turn, so no logits need to be stored.
pub(super) struct Scorer {
    pool: Pool,
    /// The base comes first.
    models: Vec<(Model, Session)>,
}

impl Scorer {
    pub fn new(models: Vec<Model>, context: usize) -> Result<Self> {
        let mut with_sessions = Vec::new();
        for model in models {
            let session = Session::new(&model.hyperparameters, context)?;
            with_sessions.push((model, session));
        }
        Ok(Self {
            pool: Pool::like_rayon(),
            models: with_sessions,
        })
    }

    /// Returns, for each model, its scores for the second half of each chunk.
    pub fn score(&mut self, chunks: &[Vec<Token>], progress: &dyn Progress) -> Result<Vec<Vec<Score>>> {
        let mut scores = vec![Vec::new(); self.models.len()];
        for chunk in chunks {
            // The last token is only a target.
            let inputs = &chunk[..chunk.len() - 1];
            let targets = &chunk[chunk.len() / 2 + 1..];
            let mut states = Vec::new();
            for (model, session) in &mut self.models {
                session.truncate(0);
                states.push((&*model, model.forward(&self.pool, session, inputs, targets.len())));
            }
            score_states(&self.pool, &states, targets, &mut scores)?;
            progress.step(1)?;
        }
        Ok(scores)
    }
}

/// Appends each model's scores for `targets`, given its final hidden states. The first model is the base.
pub(crate) fn score_states(
    pool: &Pool,
    models: &[(&Model, Rows)],
    targets: &[Token],
    scores: &mut [Vec<Score>],
) -> Result<()> {
    for (part, targets) in targets.chunks(LOGIT_ROWS).enumerate() {
        let rows = part * LOGIT_ROWS..part * LOGIT_ROWS + targets.len();
        let logits: Vec<Rows> = models
            .iter()
            .map(|(model, states)| model.logits(pool, &states.select(rows.clone())))
            .collect();
        let by_token: Vec<Vec<Score>> = pool.map(targets.iter().enumerate(), |(row, &target)| {
            let predictions: Vec<_> = logits.iter().map(|logits| Prediction::new(logits.row(row))).collect();
            let base = &predictions[0];
            predictions.iter().map(|own| own.score(target, base)).collect()
        });
        for (index, (model, _)) in models.iter().enumerate() {
            if by_token.iter().any(|token| !token[index].is_finite()) {
                return Err(Error::not_finite(&model.path));
            }
            scores[index].extend(by_token.iter().map(|token| token[index]));
        }
    }
    Ok(())
}
