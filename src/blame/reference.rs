//! Holds the base's predictions on the text, and measures the KL divergence of any number of models from them.
//!
//! The base runs only once. Its final hidden states are kept, since they are far smaller than its logits.

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::ranges::split_range;
use crate::common::setting::Setting;
use crate::dataset::Sequence;
use crate::engine::{Model, Session};
use crate::evaluate::Prediction;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::sys::memory;

/// Logits are computed for this many tokens at a time, since those of one token take up to a megabyte.
pub(super) const LOGITS_BATCH_LEN: usize = 64;

pub(super) struct Reference<'a> {
    pub pool: Pool,
    pub base: Model,
    pub sequences: Vec<&'a Sequence>,
    /// The base's final hidden states at the [`predicting_positions`] of each sequence.
    pub states: Vec<Rows>,
}

/// Returns the positions in `sequence` whose predictions are scored. Each comes just before a scored token.
pub(super) fn predicting_positions(sequence: &Sequence) -> Vec<usize> {
    let scored = sequence.scored.iter().cloned().flatten();
    scored.map(|position| position - 1).collect()
}

impl<'a> Reference<'a> {
    /// Runs `base` over `sequences`, each of which must have a scored token.
    pub fn new(base: &Source, sequences: Vec<&'a Sequence>, progress: &dyn Progress) -> Result<Self> {
        let mut reference = Self {
            pool: Pool::like_rayon(),
            base: Model::load(base)?,
            sequences,
            states: Vec::new(),
        };
        let floats = reference.scored_tokens() * reference.base.hyperparameters.width;
        let purpose = diagnostic!["the base's predictions (", Setting::Chunks, " sets their number)"];
        memory::check_free(purpose, (floats * size_of::<f32>()) as u64)?;

        progress.begin("Running the base", reference.sequences.len() as u64, Unit::Steps);
        for index in 0..reference.sequences.len() {
            let states = reference.hidden_states(&reference.base, reference.sequences[index])?;
            if !states.iter().all(|x| x.is_finite()) {
                return Err(Error::not_finite(&base.path));
            }
            reference.states.push(states);
            progress.step(1)?;
        }
        progress.end();
        Ok(reference)
    }

    pub fn scored_tokens(&self) -> usize {
        let ranges = self.sequences.iter().flat_map(|sequence| &sequence.scored);
        ranges.map(ExactSizeIterator::len).sum()
    }

    /// Returns the final hidden states of `model` at the [`predicting_positions`] of `sequence`.
    fn hidden_states(&self, model: &Model, sequence: &Sequence) -> Result<Rows> {
        let longest = self
            .sequences
            .iter()
            .map(|other| other.tokens.len())
            .fold(1, usize::max);
        let mut session = Session::new(&model.hyperparameters, longest)?;
        let positions = predicting_positions(sequence);
        let (first, last) = (positions[0], positions[positions.len() - 1]);
        let states = model.forward(&self.pool, &mut session, &sequence.tokens[..=last], last + 1 - first);
        Ok(states.select(positions.iter().map(|position| position - first)))
    }

    /// Returns the mean KL divergence of each of `sources`, or `None` for one whose logits are not finite.
    pub fn divergences(&self, sources: &[&Source], stage: &str, progress: &dyn Progress) -> Result<Vec<Option<f64>>> {
        let models: Vec<Model> = sources
            .iter()
            .map(|source| Model::load(source))
            .collect::<Result<_>>()?;
        let mut totals = vec![0.0; models.len()];
        progress.begin(stage, self.sequences.len() as u64, Unit::Steps);
        for (sequence, base_states) in self.sequences.iter().zip(&self.states) {
            let mut states = Vec::new();
            for model in &models {
                states.push(self.hidden_states(model, sequence)?);
            }
            for tokens in split_range(0..base_states.count(), LOGITS_BATCH_LEN) {
                let base_logits = self.base.logits(&self.pool, &base_states.select(tokens.clone()));
                let base_predictions = self.pool.map(base_logits.rows(), Prediction::new);
                for ((model, states), total) in models.iter().zip(&states).zip(&mut totals) {
                    let logits = model.logits(&self.pool, &states.select(tokens.clone()));
                    let divergences = self.pool.map(logits.rows().zip(&base_predictions), |(logits, base)| {
                        Prediction::new(logits).kl_divergence_from(base)
                    });
                    *total += divergences.iter().sum::<f64>();
                }
            }
            progress.step(1)?;
        }
        progress.end();
        let mean = |total: f64| total.is_finite().then(|| total / self.scored_tokens() as f64);
        Ok(totals.into_iter().map(mean).collect())
    }
}
