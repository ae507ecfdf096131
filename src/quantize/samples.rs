//! Calibration text, written by the model itself, so that no data set is needed.

use crate::arch::Hyperparameters;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::{Error, InFile, Result};
use crate::engine::StreamedModel;
use crate::engine::{Sampler, Sampling};

use crate::common::progress::{Progress, Unit};
use crate::engine::{BATCH, SequenceInput, Session};
use crate::ops::Pool;
use crate::source::Source;
use crate::tokenizer::{Controls, Kind, Token, Tokenizer};

/// Tokens in a sample. Many short ones are more varied than a few long ones.
pub(super) const SAMPLE_LEN: usize = BATCH / 2;
/// The most memory that the sessions of the samples in progress take.
pub(super) const CACHE_BUDGET: u64 = 512 << 20;

/// Of the writer's layers, at least this much stays in memory from token to token.
pub(super) const RESIDENT_BYTES: u64 = 1 << 30;

/// Left alone, a model mostly writes one kind of English. These lead it elsewhere.
const OPENINGS: &[&str] = &[
    "def ",
    "Die Geschichte der",
    "#include <",
    "La ville de",
    "import ",
    "En el año",
    "In 19",
    "function ",
    "Il primo",
    "\"I",
    "class ",
    "В этом",
    "Let $",
    "Nach dem",
    "    for ",
    "He was born in",
    "我们",
    "Dans un",
    "public static ",
    "The album",
    "A cidade de",
    "Abstract: We",
    "    if ",
    "Los resultados",
];

/// What sample number `index` starts with: a chat turn, one of the openings, or any token.
fn opening(index: usize, tokenizer: &Tokenizer, chat: Option<&[Token]>, random: &mut fastrand::Rng) -> Vec<Token> {
    let vocabulary = &tokenizer.vocabulary;
    let mut tokens = Vec::from_iter(tokenizer.leading_token());
    // Of every eight samples, three take the next of the openings, and one is a chat.
    let nth_opening = [1, 4, 6]
        .iter()
        .position(|&slot| slot == index % 8)
        .map(|rank| index / 8 * 3 + rank);
    if let Some(nth) = nth_opening {
        tokens.extend(tokenizer.encode(OPENINGS[nth % OPENINGS.len()], Controls::AsText));
    } else if let Some(chat) = chat.filter(|_| index.is_multiple_of(8)) {
        tokens = chat.into();
    }
    if nth_opening.is_none() || tokens.is_empty() {
        let mut draws = (0..100).map(|_| random.u32(..vocabulary.len() as Token));
        tokens.push(draws.find(|&id| vocabulary.kind(id) == Kind::Normal).unwrap_or(0));
    }
    tokens
}

/// The template's text up to where the user speaks. The model then writes both sides.
fn chat_opening(source: &Source, tokenizer: &Tokenizer) -> Option<Vec<Token>> {
    const MARK: &str = "Zebra";
    let text = ChatTemplate::of(&source.metadata)
        .ok()??
        .render(tokenizer, &[Message::new("user", MARK)], true)
        .ok()?;
    // A template that gives the date would make the samples differ from day to day.
    let steady = !source
        .metadata
        .required::<String>(ChatTemplate::KEY)
        .ok()?
        .contains("strftime_now");
    let start = text.split_once(MARK)?.0;
    let tokens = tokenizer.encode_from_start(
        if steady { start } else { &start[start.rfind("user")?..] },
        Controls::AsTokens,
    );
    Some(tokens[tokens.len().saturating_sub(SAMPLE_LEN / 2)..].into())
}

/// The most samples that are written side by side.
pub(super) fn batch_len(hyperparameters: &Hyperparameters) -> usize {
    (CACHE_BUDGET / Session::bytes(hyperparameters, SAMPLE_LEN)).clamp(8, ggmill_kernels::TOKEN_TILE as u64) as usize
}

/// `count` samples of [`SAMPLE_LEN`] tokens. Up to `resident_bytes` of the writer's layers stay in memory meanwhile.
pub(super) fn write(
    pool: &Pool,
    writer: &StreamedModel,
    count: usize,
    seed: u64,
    resident_bytes: u64,
    progress: &dyn Progress,
) -> Result<Vec<Vec<Token>>> {
    let source = writer.source;
    let hyperparameters = &writer.model.hyperparameters;
    let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
    let chat = chat_opening(source, &tokenizer);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut samples = Vec::from_iter((0..count).map(|index| opening(index, &tokenizer, chat.as_deref(), &mut random)));

    let most = batch_len(hyperparameters);
    let layers = writer.hold(resident_bytes);
    progress.begin("Sampling text", (count * (SAMPLE_LEN - 1)) as u64, Unit::Steps);
    for batch in samples.chunks_mut(count.div_ceil(count.div_ceil(most))) {
        let mut sessions = batch
            .iter()
            .map(|_| Session::for_text(hyperparameters, SAMPLE_LEN))
            .collect::<Result<Vec<_>>>()?;
        let mut samplers = Vec::from_iter(
            batch
                .iter()
                .map(|_| Sampler::new(Sampling::UNFILTERED, Some(random.u64(..)))),
        );
        for position in 0..SAMPLE_LEN - 1 {
            let sequences = sessions.iter_mut().zip(&*batch).map(|(session, tokens)| SequenceInput {
                session,
                tokens: &tokens[position..=position],
                wanted: 1,
            });
            let mut logits = writer
                .model
                .logits(pool, &layers.forward_batch(pool, sequences.collect()));
            let picks = pool.map(samplers.iter_mut().zip(logits.rows_mut()), |(sampler, logits)| {
                sampler.pick(logits, &[], &writer.model.suppressed)
            });
            for (tokens, pick) in batch
                .iter_mut()
                .zip(picks)
                .filter(|(tokens, _)| tokens.len() == position + 1)
            {
                tokens.push(pick.ok_or_else(|| Error::not_finite(&source.path))?);
            }
            progress.step(batch.len() as u64)?;
        }
    }
    progress.end();
    Ok(samples)
}

/// Joins samples into sequences of `len` tokens, so that far positions are seen too.
pub(super) fn join(samples: &[Vec<Token>], len: usize) -> Vec<Vec<Token>> {
    samples.chunks(len.div_ceil(SAMPLE_LEN)).map(<[_]>::concat).collect()
}
