//! Measures models on a text, by llama-perplexity's protocol, so that figures compare with published ones.

mod score;
mod statistics;

use std::ops::Range;
use std::path::PathBuf;

use crate::arch::CacheType;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::setting::Setting;
use crate::engine::{Model, Session};
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::sys::mapped;
use crate::tokenizer::{Controls, Token, Tokenizer};
pub(crate) use score::{Prediction, Score};
pub use statistics::{Comparison, Estimate, Report};

/// Prose, dialogue, code and several languages, written for ggmill by a language model.
const BUILT_IN_TEXT: &str = include_str!("built_in.txt");
/// Logits are made for this many tokens at a time, since each token's take up to a megabyte.
const LOGIT_ROWS: usize = 64;

/// What to measure on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// By default, a built-in text of a few thousand tokens.
    pub text: Option<String>,
    /// Tokens in a chunk. The second half of each is scored. By default 512.
    pub context: usize,
    /// The most chunks to score. By default all.
    pub chunks: Option<usize>,
    /// Where the text is from, for errors.
    pub(crate) text_file: Option<PathBuf>,
    pub(crate) cache_types: [CacheType; 2],
}

impl Default for Options {
    fn default() -> Self {
        Self {
            text: None,
            context: 512,
            chunks: None,
            text_file: None,
            cache_types: Default::default(),
        }
    }
}

/// Runs `base` and each of `models` over the text, chunk by chunk, and compares their predictions. With no models,
/// this measures the perplexity of `base`. It uses as many threads as the current rayon pool has.
pub fn validate(base: &Source, models: &[&Source], options: &Options, progress: &dyn Progress) -> Result<Report> {
    Ok(validate_on_each(base, models, &[options], progress)?.0)
}

/// The report on all of `texts` together, and one on each. They have the same context.
pub(crate) fn validate_on_each(
    base: &Source,
    models: &[&Source],
    texts: &[&Options],
    progress: &dyn Progress,
) -> Result<(Report, Vec<Report>)> {
    let context = texts[0].context;
    let mut all = [base]
        .iter()
        .chain(models)
        .map(|source| Model::load(source))
        .collect::<Result<Vec<_>>>()?;
    all.iter_mut()
        .for_each(|model| model.hyperparameters.cache_types = texts[0].cache_types);
    models.iter().try_for_each(|model| check_same_vocabulary(base, model))?;
    let tokenizer = Tokenizer::new(&base.metadata).in_file(&base.path)?;
    let texts = texts.iter().map(|options| chunks(&tokenizer, options));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let chunks = Vec::from_iter(texts.iter().flatten());
    if context > all[0].hyperparameters.context {
        progress.note(&format!(
            "the model was trained on {} tokens of context, fewer than a chunk has",
            all[0].hyperparameters.context
        ));
    }
    if base.bits_per_weight() < 16.0
        && models
            .iter()
            .all(|model| model.bits_per_weight() > base.bits_per_weight())
        && !models.is_empty()
    {
        progress.note("the base has fewer bits than what is compared with it; it is meant to be the original");
    }
    let mut sessions = all
        .iter()
        .map(|model| Session::new(&model.hyperparameters, context))
        .collect::<Result<Vec<_>>>()?;

    let pool = Pool::like_rayon();
    let mut scores = vec![Vec::new(); all.len()];
    progress.begin("Scoring", chunks.len() as u64, Unit::Steps);
    for chunk in &chunks {
        // The last token is only a target.
        let inputs = &chunk[..chunk.len() - 1];
        let targets = &chunk[chunk.len() / 2 + 1..];
        let states = all.iter().zip(&mut sessions).map(|(model, session)| {
            session.truncate(0);
            (model, model.read(&pool, session, inputs, targets.len()))
        });
        score_states(&pool, &Vec::from_iter(states), targets, &mut scores)?;
        progress.step(1)?;
    }
    progress.end();
    [base]
        .iter()
        .chain(models)
        .try_for_each(|source| mapped::check_unchanged(&source.files))?;

    let for_a_chunk = scores[0].len() / chunks.len();
    let report = |chunks: Range<usize>| {
        let own = |scores: &Vec<Score>| scores[chunks.start * for_a_chunk..chunks.end * for_a_chunk].to_vec();
        Report::new(&Vec::from_iter(scores.iter().map(own)), chunks.len())
    };
    let mut end = 0;
    let on_each = texts.iter().map(|text| {
        end += text.len();
        report(end - text.len()..end)
    });
    Ok((report(0..chunks.len()), on_each.collect()))
}

/// Adds each model's scores for `targets`, given its final states. The first model is the base.
pub(crate) fn score_states(
    pool: &Pool,
    models: &[(&Model, Rows)],
    targets: &[Token],
    scores: &mut [Vec<Score>],
) -> Result<()> {
    for (part, targets) in targets.chunks(LOGIT_ROWS).enumerate() {
        let logits = |(model, states): &(&Model, Rows)| {
            model.logits(
                pool,
                &states.select(part * LOGIT_ROWS..part * LOGIT_ROWS + targets.len()),
            )
        };
        let logits: Vec<Rows> = models.iter().map(logits).collect();
        let scored = pool.map(targets.iter().enumerate(), |(row, &target)| {
            let predictions: Vec<_> = logits.iter().map(|logits| Prediction::new(logits.row(row))).collect();
            Vec::from_iter(
                predictions
                    .iter()
                    .map(|prediction| prediction.score(target, &predictions[0])),
            )
        });
        for (index, (model, _)) in models.iter().enumerate() {
            if scored.iter().any(|token| !token[index].is_finite()) {
                return Err(Error::not_finite(&model.path));
            }
            scores[index].extend(scored.iter().map(|token| token[index]));
        }
    }
    Ok(())
}

fn check_same_vocabulary(base: &Source, model: &Source) -> Result<()> {
    let tokens = |source: &Source| {
        source
            .metadata
            .required::<Vec<String>>("tokenizer.ggml.tokens")
            .in_file(&source.path)
    };
    let expected = tokens(base)?;
    let found = tokens(model)?;
    let difference = match expected
        .iter()
        .zip(&found)
        .position(|(expected, found)| expected != found)
    {
        Some(id) => format!("token {id} is {:?} here and {:?} there", found[id], expected[id]),
        None if expected.len() != found.len() => format!("{} tokens here and {} there", found.len(), expected.len()),
        None => return Ok(()),
    };
    Err(Error::file(
        &model.path,
        format!(
            "its vocabulary differs from that of {}, so they cannot be compared: {difference}",
            base.path.display()
        ),
    ))
}

/// The text in whole chunks, each of which starts as a text does.
pub(crate) fn chunks(tokenizer: &Tokenizer, options: &Options) -> Result<Vec<Vec<Token>>> {
    let Options {
        text,
        context,
        chunks,
        text_file,
        ..
    } = options;
    if *context < 4 || *chunks == Some(0) {
        return Err(Error::Request(
            "there must be at least one chunk, of at least 4 tokens".into(),
        ));
    }
    let text = text.as_deref().unwrap_or(BUILT_IN_TEXT);
    // A chunk more than is needed, since tokens may differ where the text is cut.
    let needed = chunks.map_or(usize::MAX, |chunks| {
        chunks.max(2).saturating_add(1).saturating_mul(*context)
    });
    let enough = text.floor_char_boundary(needed.saturating_mul(tokenizer.vocabulary.longest()));
    let tokens = tokenizer.encode_from_start(&text[..enough], Controls::AsText);
    if tokens.len() / 2 < *context {
        let problem = format!(
            "the text has {}, but a context of {context} needs at least {}; give a longer text, or a smaller context with {}",
            crate::common::text::count(tokens.len(), "token"),
            context.saturating_mul(2),
            Setting::Context
        );
        return Err(match text_file {
            Some(path) => Error::file(path, problem),
            None => Error::Request(problem),
        });
    }
    let from_start = |chunk: &[Token]| [&[tokenizer.leading_token().unwrap_or(chunk[0])], &chunk[1..]].concat();
    Ok(tokens
        .chunks_exact(*context)
        .take(chunks.unwrap_or(usize::MAX))
        .map(from_start)
        .collect())
}
