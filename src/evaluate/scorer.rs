//! Runs several models over the same chunks of text or conversations, and scores each model's predictions against those of the first,
//! which is the base model.
//!
//! Validation uses [`Scorer`]. Calibration and the search for a target size run their models themselves, and pass the
//! final hidden states to [`score_states`].

use super::statistics::TextScores;
use super::{Prediction, Score};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::dataset::{Example, Sequence};
use crate::engine::{Model, Session};
use crate::ops::{Pool, Rows};
use crate::tokenizer::Token;

/// Logits are computed for this many tokens at a time, since those of one token take up to a megabyte.
const LOGITS_BATCH_LEN: usize = 64;
/// A start that a sequence shares with the one before is kept in the KV cache if it has at least this many tokens.
const MIN_REUSED_TOKENS: usize = 16;

/// Scores chunks of text with several models. All models run one chunk before any runs the next, so the base model's
/// logits never need to be stored.
pub(super) struct Scorer {
    pool: Pool,
    /// Each model with its KV cache. The base model comes first.
    models: Vec<(Model, Session)>,
}

impl Scorer {
    /// Allocates a KV cache of `context` tokens for each of `models`, of which the first is the base.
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

    /// Returns each model's scores on `examples`.
    pub fn score(&mut self, examples: &[Example], progress: &dyn Progress) -> Result<Vec<TextScores>> {
        let mut scores = vec![Vec::new(); self.models.len()];
        let mut example_lens = Vec::new();
        for example in examples {
            for sequence in &example.sequences {
                self.score_sequence(sequence, &mut scores)?;
            }
            if example.scored_len() > 0 {
                example_lens.push(example.scored_len());
            }
            progress.step(1)?;
        }
        let with_lens = |scores| TextScores {
            scores,
            example_lens: example_lens.clone(),
        };
        Ok(scores.into_iter().map(with_lens).collect())
    }

    /// Has each model read `sequence` from its start, and appends the scores of model number `i` to `scores[i]`.
    fn score_sequence(&mut self, sequence: &Sequence, scores: &mut [Vec<Score>]) -> Result<()> {
        let Some(first_scored) = sequence.scored.first() else {
            return Ok(());
        };
        // Conversations often share a long system message or list of tools, which need not be read again.
        for (_, session) in &mut self.models {
            let shared = session.cached_prefix_len(&sequence.tokens[..first_scored.start]);
            session.truncate(if shared >= MIN_REUSED_TOKENS { shared } else { 0 });
        }
        for positions in &sequence.scored {
            let targets = &sequence.tokens[positions.clone()];
            let mut hidden_states = Vec::new();
            for (model, session) in &mut self.models {
                // The last target is only predicted, so it is not an input yet.
                let inputs = &sequence.tokens[session.len()..positions.end - 1];
                hidden_states.push((&*model, model.forward(&self.pool, session, inputs, targets.len())));
            }
            score_states(&self.pool, &hidden_states, targets, scores)?;
        }
        Ok(())
    }
}

/// Computes logits from final hidden states, and appends the scores of model number `i` to `scores[i]`.
///
/// Each of `models` comes with its hidden states, of shape `[targets, hidden size]`, in which row `t` predicts
/// `targets[t]`. The first model is the base. It is an error if any model's logits are not finite.
pub(crate) fn score_states(
    pool: &Pool,
    models: &[(&Model, Rows)],
    targets: &[Token],
    scores: &mut [Vec<Score>],
) -> Result<()> {
    for (batch_index, batch_targets) in targets.chunks(LOGITS_BATCH_LEN).enumerate() {
        let first_row = batch_index * LOGITS_BATCH_LEN;
        let rows = first_row..first_row + batch_targets.len();
        let logits_by_model: Vec<Rows> = models
            .iter()
            .map(|(model, hidden_states)| model.logits(pool, &hidden_states.select(rows.clone())))
            .collect();
        let scores_by_token = pool.map(batch_targets.iter().enumerate(), |(row, &target)| {
            score_token(&logits_by_model, row, target)
        });
        for (model_index, (model, _)) in models.iter().enumerate() {
            if scores_by_token.iter().any(|token| !token[model_index].is_finite()) {
                return Err(Error::not_finite(&model.path));
            }
            scores[model_index].extend(scores_by_token.iter().map(|token| token[model_index]));
        }
    }
    Ok(())
}

/// Returns each model's score for the token `target`, which row `row` of its logits predicts.
fn score_token(logits_by_model: &[Rows], row: usize, target: Token) -> Vec<Score> {
    let predictions: Vec<Prediction> = logits_by_model
        .iter()
        .map(|logits| Prediction::new(logits.row(row)))
        .collect();
    let base = &predictions[0];
    predictions
        .iter()
        .map(|prediction| prediction.score(target, base))
        .collect()
}
