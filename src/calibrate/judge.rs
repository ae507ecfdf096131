//! Compares models with the original on samples that calibration does not use.

use super::paged::Paged;
use super::samples::SAMPLE_LEN;
use crate::error::Result;
use crate::evaluate::{self, Estimate, Report};
use crate::model::{Cache, Sequence};
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::tokenizer::Token;

pub(super) struct Judge<'a> {
    pool: &'a Pool,
    original: &'a Paged<'a>,
    samples: &'a [Vec<Token>],
    expected: Rows,
}

impl<'a> Judge<'a> {
    fn states(pool: &Pool, paged: &Paged, samples: &[Vec<Token>]) -> Result<Rows> {
        let mut caches =
            samples.iter().map(|_| Cache::unchecked(&paged.model.blueprint, SAMPLE_LEN)).collect::<Result<Vec<_>>>()?;
        let sequences = caches.iter_mut().zip(samples).map(|(cache, tokens)| Sequence {
            cache,
            tokens: &tokens[..SAMPLE_LEN - 1],
            wanted: SAMPLE_LEN - 1,
        });
        let states = paged.forward(pool, sequences.collect());
        (0..paged.model.blueprint.layers.len()).for_each(|layer| paged.source.release(Some(layer)));
        Ok(states)
    }

    pub fn new(pool: &'a Pool, original: &'a Paged, samples: &'a [Vec<Token>]) -> Result<Self> {
        Ok(Self { pool, original, samples, expected: Self::states(pool, original, samples)? })
    }

    pub fn tokens(&self) -> usize {
        self.expected.count()
    }

    /// The mean KL divergence of `source` from the original.
    pub fn divergence(&self, source: &Source) -> Result<Estimate> {
        let (paged, mut scores) = (Paged::new(source)?, [Vec::new(), Vec::new()]);
        let models = [
            (&self.original.model, self.expected.clone()),
            (&paged.model, Self::states(self.pool, &paged, self.samples)?),
        ];
        let targets = Vec::from_iter(self.samples.iter().flat_map(|tokens| &tokens[1..SAMPLE_LEN]).copied());
        evaluate::score_states(self.pool, &models, &targets, &mut scores)?;
        [self.original.source, source].iter().for_each(|source| source.release(None));
        Ok(Report::new(&scores, self.samples.len()).models[0].kld_mean)
    }
}
