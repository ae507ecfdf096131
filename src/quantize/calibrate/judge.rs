//! Compares models with the original on samples that calibration does not use.

use crate::common::error::Result;
use crate::engine::Paged;
use crate::engine::Sequence;
use crate::evaluate::{self, Estimate, Report};
use crate::ops::{Pool, Rows};
use crate::quantize::samples::SAMPLE_LEN;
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
        let mut sessions = paged.sessions(samples)?;
        let sequences = sessions.iter_mut().zip(samples).map(|(session, tokens)| Sequence {
            session,
            tokens: &tokens[..SAMPLE_LEN - 1],
            wanted: SAMPLE_LEN - 1,
        });
        let states = paged.forward(pool, sequences.collect());
        (0..paged.layer_count()).for_each(|layer| paged.source.release(Some(layer)));
        Ok(states)
    }

    pub fn new(pool: &'a Pool, original: &'a Paged, samples: &'a [Vec<Token>]) -> Result<Self> {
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

    /// The mean KL divergence of `source` from the original.
    pub fn divergence(&self, source: &Source) -> Result<Estimate> {
        let paged = Paged::new(source)?;
        let mut scores = [Vec::new(), Vec::new()];
        let models = [
            (&self.original.model, self.expected.clone()),
            (&paged.model, Self::states(self.pool, &paged, self.samples)?),
        ];
        let targets = Vec::from_iter(self.samples.iter().flat_map(|tokens| &tokens[1..SAMPLE_LEN]).copied());
        evaluate::score_states(self.pool, &models, &targets, &mut scores)?;
        [self.original.source, source]
            .iter()
            .for_each(|source| source.release(None));
        Ok(Report::new(&scores, self.samples.len()).models[0].kld_mean)
    }
}
