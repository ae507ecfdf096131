//! Compares models with the original on samples that calibration does not use.

use crate::common::error::Result;
use crate::engine::SequenceInput;
use crate::engine::StreamedModel;
use crate::evaluate::{self, Estimate, Score};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::SAMPLE_LEN;

use crate::tokenizer::Token;

pub(super) struct Judge<'a> {
    pool: &'a Pool,
    original: &'a StreamedModel<'a>,
    samples: &'a [Vec<Token>],
    expected: Rows,
}

impl<'a> Judge<'a> {
    fn states(pool: &Pool, paged: &StreamedModel, samples: &[Vec<Token>]) -> Result<Rows> {
        let mut sessions = paged.sessions(samples)?;
        let sequences = sessions.iter_mut().zip(samples).map(|(session, tokens)| SequenceInput {
            session,
            tokens: &tokens[..SAMPLE_LEN - 1],
            wanted: SAMPLE_LEN - 1,
        });
        Ok(paged.hold(0).forward_batch(pool, sequences.collect()))
    }

    pub fn new(pool: &'a Pool, original: &'a StreamedModel, samples: &'a [Vec<Token>]) -> Result<Self> {
        Ok(Self {
            pool,
            original,
            samples,
            expected: Self::states(pool, original, samples)?,
        })
    }

    pub fn tokens(&self) -> usize {
        self.expected.count()
    }

    /// The mean KL divergence of each of `models` from the original.
    pub fn divergences(&self, models: &[StreamedModel]) -> Result<Vec<Estimate>> {
        let mut states = vec![(&self.original.model, self.expected.clone())];
        for paged in models {
            states.push((&paged.model, Self::states(self.pool, paged, self.samples)?));
        }
        let mut scores = vec![Vec::new(); states.len()];
        let targets = Vec::from_iter(self.samples.iter().flat_map(|tokens| &tokens[1..SAMPLE_LEN]).copied());
        evaluate::score_states(self.pool, &states, &targets, &mut scores)?;
        models
            .iter()
            .chain([self.original])
            .for_each(|paged| paged.source.release(None));
        let mean_divergence = |scores: &Vec<Score>| Estimate::mean_of(scores.iter().map(|score| score.divergence));
        Ok(scores[1..].iter().map(mean_divergence).collect())
    }
}
