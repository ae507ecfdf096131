//! Continues a text, token by token.

mod bench;
mod sampler;

use std::time::{Duration, Instant};

use crate::error::{Error, InFile, Result};
use crate::model::{Cache, Model};
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::tokenizer::{Token, Tokenizer};
pub(crate) use bench::BenchTest;
pub(crate) use sampler::{Sampler, Sampling};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    EndToken,
    Limit,
    ContextFull,
    Interrupted,
}

/// Tokens, and the time that they took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    pub tokens: usize,
    pub time: Duration,
}

pub(crate) struct Reply {
    pub text: String,
    pub ending: Ending,
    /// Of the part of the prompt that the cache did not hold yet.
    pub reading: Pace,
    /// Of the passes after the first token, which comes with the prompt's.
    pub writing: Pace,
    pub tokens: usize,
}

/// A model with a cache that lasts from one reply to the next.
pub(crate) struct Generator {
    model: Model,
    pub tokenizer: Tokenizer,
    pool: Pool,
    cache: Cache,
    /// The tokens that the cache holds.
    history: Vec<Token>,
    sampler: Sampler,
}

impl Generator {
    pub fn new(source: &Source, context: Option<usize>, sampler: Sampler) -> Result<Self> {
        let model = Model::load(source)?;
        let cache = Cache::new(&model.blueprint, model.blueprint.context_for(context))?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        Ok(Self { model, tokenizer, pool: Pool::like_rayon(), cache, history: Vec::new(), sampler })
    }

    pub fn context(&self) -> usize {
        self.cache.context()
    }

    fn feed(&mut self, tokens: &[Token], pace: &mut Pace) -> Rows {
        let start = Instant::now();
        self.history.extend(tokens);
        let logits = self.model.logits(&self.pool, &self.model.read(&self.pool, &mut self.cache, tokens, 1));
        *pace = Pace { tokens: pace.tokens + tokens.len(), time: pace.time + start.elapsed() };
        logits
    }

    /// Continues `prompt` by at most `limit` tokens. `emit` gets valid UTF-8, and ends the reply by returning false.
    pub fn reply(
        &mut self,
        prompt: &[Token],
        limit: usize,
        mut emit: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Reply> {
        if prompt.is_empty() {
            return Err(Error::Request("the prompt is empty".into()));
        }
        if prompt.len() > self.context() {
            let (needed, context) = (prompt.len(), self.context());
            return Err(Error::Request(format!(
                "the context is full: the prompt has {needed} tokens, and the context holds {context}; raise it with -c"
            )));
        }
        // The last token is always read again, for its logits.
        self.cache.truncate(
            self.history.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(held, new)| held == new).count(),
        );
        self.history.truncate(self.cache.len());

        let (mut reading, mut writing) = (Pace::default(), Pace::default());
        let mut logits = self.feed(&prompt[self.cache.len()..], &mut reading);
        let (mut text, mut unfinished, mut ending) = (String::new(), Vec::new(), Ending::Limit);
        let mut tokens = 0;
        while tokens < limit {
            let token = self.sampler.pick(&mut logits, &self.history);
            let token = token.ok_or_else(|| Error::not_finite(&self.model.path))?;
            if self.tokenizer.vocabulary.ends_generation(token) {
                ending = Ending::EndToken;
                break;
            }
            tokens += 1;
            unfinished.extend(self.tokenizer.piece(token));
            let piece = take_whole_characters(&mut unfinished);
            text.push_str(&piece);
            match (emit(&piece)?, tokens == limit, self.cache.len() == self.context()) {
                (false, ..) => ending = Ending::Interrupted,
                (_, true, _) => {}
                (_, _, true) => ending = Ending::ContextFull,
                _ => {
                    logits = self.feed(&[token], &mut writing);
                    continue;
                }
            }
            break;
        }
        Ok(Reply { text, ending, reading, writing, tokens })
    }
}

/// Leaves in `bytes` only a last character that the next token may complete.
fn take_whole_characters(bytes: &mut Vec<u8>) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let held_back = if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 };
    let rest = bytes.split_off(bytes.len() - held_back);
    String::from_utf8_lossy(&std::mem::replace(bytes, rest)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::take_whole_characters;

    #[test]
    fn a_character_split_over_tokens_comes_out_whole() {
        let mut held = Vec::new();
        let pieces = [&b"a\xf0\x9f"[..], b"\x99", b"\x82\xffb\xc3"].map(|piece| {
            held.extend(piece);
            take_whole_characters(&mut held)
        });
        assert_eq!(pieces, ["a", "", "🙂\u{fffd}b"]);
        assert_eq!(held, b"\xc3");
    }
}
