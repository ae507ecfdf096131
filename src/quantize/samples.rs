//! Generates text by sampling from the model itself, so that calibration and importance matrices need no data set.
//!
//! Each sample starts from a short prompt, and the model continues it with no filtering of its distribution. Many
//! samples are decoded together in one batch. The result depends only on the model, the number of samples and the seed.
//!
//! A session holds one sequence's tokens and its states, which are each layer's KV cache or recurrent state.

use crate::arch::Hyperparameters;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::engine::{BATCH, Sampler, Sampling, SequenceInput, Session, StreamedModel};
use crate::ops::Pool;
use crate::source::Source;
use crate::tokenizer::{Controls, Kind, Token, Tokenizer};

/// The number of tokens in a sample, including its prompt. Many short samples are more varied than a few long ones.
pub(super) const SAMPLE_LEN: usize = BATCH / 2;
/// The memory, in bytes, that the KV caches and recurrent states of one batch of samples may take together.
pub(super) const CACHE_BUDGET: u64 = 512 << 20;
/// The bytes of the model's layers that calibration, at the least, keeps in memory from one decode step to the next.
/// Layers beyond such a budget are read again for each step.
pub(super) const RESIDENT_BYTES: u64 = 1 << 30;

/// The smallest batch size that [`batch_len`] gives, even if the batch then exceeds [`CACHE_BUDGET`].
const MIN_BATCH_LEN: u64 = 8;
/// The most draws that are made to find a token of ordinary text.
const MAX_TOKEN_DRAWS: usize = 100;

/// Prompts that steer the model to code, to other languages and to other styles. With no prompt, a model mostly writes
/// one kind of English.
const TEXT_PROMPTS: &[&str] = &[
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

/// The kinds of prompt repeat in a cycle of this many samples.
const CYCLE_LEN: usize = 8;
/// The position in that cycle of the sample that starts as a chat.
const CHAT_POSITION: usize = 0;
/// The positions in that cycle of the samples that start with the next of the [`TEXT_PROMPTS`].
const TEXT_PROMPT_POSITIONS: [usize; 3] = [1, 4, 6];

/// Returns the prompt of sample number `index`. It is one of the [`TEXT_PROMPTS`], or `chat_prefix` followed by a
/// random token, or just a random token.
fn prompt(
    index: usize,
    tokenizer: &Tokenizer,
    chat_prefix: Option<&[Token]>,
    random: &mut fastrand::Rng,
) -> Vec<Token> {
    let (cycle, position) = (index / CYCLE_LEN, index % CYCLE_LEN);
    let mut tokens = Vec::new();
    if let Some(bos) = tokenizer.bos_to_add() {
        tokens.push(bos);
    }

    if let Some(nth_in_cycle) = TEXT_PROMPT_POSITIONS.iter().position(|&other| other == position) {
        let nth = cycle * TEXT_PROMPT_POSITIONS.len() + nth_in_cycle;
        tokens.extend(tokenizer.encode(TEXT_PROMPTS[nth % TEXT_PROMPTS.len()], Controls::AsText));
        // A vocabulary may have no token for the text, and a prompt must not be empty.
        if !tokens.is_empty() {
            return tokens;
        }
    } else if position == CHAT_POSITION
        && let Some(chat_prefix) = chat_prefix
    {
        tokens = chat_prefix.into();
    }
    tokens.push(random_text_token(tokenizer, random));
    tokens
}

/// Draws a token of ordinary text, as opposed to a control, byte or unused token. Returns token 0 if it finds none.
fn random_text_token(tokenizer: &Tokenizer, random: &mut fastrand::Rng) -> Token {
    let vocabulary = &tokenizer.vocabulary;
    for _ in 0..MAX_TOKEN_DRAWS {
        let token = random.u32(..vocabulary.len() as Token);
        if vocabulary.kind(token) == Kind::Normal {
            return token;
        }
    }
    0
}

/// Returns the tokens that the chat template puts before the user's first message, or `None` if the model has no usable
/// template. From there, the model generates both sides of the conversation.
fn chat_prefix(source: &Source, tokenizer: &Tokenizer) -> Option<Vec<Token>> {
    /// A message that no template contains, so that it can be found in the rendered text.
    const PLACEHOLDER: &str = "Zebra";
    let rendered = ChatTemplate::with_fixed_date(&source.metadata)?
        .render(
            tokenizer,
            &[Message::new("user", PLACEHOLDER)],
            /* add_generation_prompt */ true,
        )
        .ok()?;
    let (prefix, _) = rendered.split_once(PLACEHOLDER)?;
    // A long prefix loses its start, so that about half of the sample is left to generate.
    let tokens = tokenizer.encode_with_bos(prefix, Controls::AsTokens);
    Some(tokens[tokens.len().saturating_sub(SAMPLE_LEN / 2)..].into())
}

/// Returns the most samples that are decoded in one batch. That is as many as fit in [`CACHE_BUDGET`], up to the number
/// of tokens that one tile of a quantized matrix product takes.
pub(super) fn batch_len(hyperparameters: &Hyperparameters) -> usize {
    let within_budget = CACHE_BUDGET / Session::bytes(hyperparameters, SAMPLE_LEN);
    within_budget.clamp(MIN_BATCH_LEN, ggmill_kernels::TOKEN_TILE as u64) as usize
}

/// Generates `count` samples of [`SAMPLE_LEN`] tokens each. Up to `resident_bytes` of the model's layers stay in memory
/// between decode steps.
pub(super) fn generate(
    pool: &Pool,
    streamed: &StreamedModel,
    count: usize,
    seed: u64,
    resident_bytes: u64,
    progress: &dyn Progress,
) -> Result<Vec<Vec<Token>>> {
    let (source, model) = (streamed.source, &streamed.model);
    let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
    let chat_prefix = chat_prefix(source, &tokenizer);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut samples = Vec::new();
    for index in 0..count {
        samples.push(prompt(index, &tokenizer, chat_prefix.as_deref(), &mut random));
    }

    // The samples are spread evenly over as few batches as possible.
    let batch_count = count.div_ceil(batch_len(&model.hyperparameters));
    let layers = streamed.cache_layers(resident_bytes);
    progress.begin("Sampling text", (count * (SAMPLE_LEN - 1)) as u64, Unit::Steps);
    for batch in samples.chunks_mut(count.div_ceil(batch_count)) {
        let mut sessions = Vec::new();
        let mut samplers = Vec::new();
        for _ in 0..batch.len() {
            sessions.push(Session::for_text(&model.hyperparameters, SAMPLE_LEN)?);
            samplers.push(Sampler::new(Sampling::UNFILTERED, Some(random.u64(..))));
        }
        // There is no separate prefill. Each step feeds one token of every sample, whether it is of the prompt or not.
        for position in 0..SAMPLE_LEN - 1 {
            let inputs = sessions.iter_mut().zip(&*batch).map(|(session, tokens)| SequenceInput {
                session,
                tokens: &tokens[position..=position],
                output_count: 1,
            });
            let mut logits = model.logits(pool, &layers.forward_batch(pool, inputs.collect()));
            let next_tokens = pool.map(samplers.iter_mut().zip(logits.rows_mut()), |(sampler, logits)| {
                sampler.sample(logits, &[], &model.suppressed)
            });
            for (tokens, next_token) in batch.iter_mut().zip(next_tokens) {
                let is_past_prompt = tokens.len() == position + 1;
                if is_past_prompt {
                    tokens.push(next_token.ok_or_else(|| Error::not_finite(&source.path))?);
                }
            }
            progress.step(batch.len() as u64)?;
        }
    }
    progress.end();
    Ok(samples)
}

/// Concatenates consecutive samples into sequences of `len` tokens, rounded up to whole samples, so that the model is
/// also observed at positions beyond [`SAMPLE_LEN`].
pub(super) fn join(samples: &[Vec<Token>], len: usize) -> Vec<Vec<Token>> {
    let samples_per_sequence = len.div_ceil(SAMPLE_LEN);
    samples
        .chunks(samples_per_sequence)
        .map(|group| group.concat())
        .collect()
}
