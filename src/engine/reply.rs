//! Continues a text, token by token.

use std::time::{Duration, Instant};

use super::{model::Model, sampler::Sampler, session::Session};
use crate::common::error::{Error, InFile, Result};
use crate::common::setting::Setting;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::tokenizer::{Token, Tokenizer};

/// A template may write the opening of the last turn otherwise once it is past, as when it drops a thought. So recurrent
/// states are bookmarked this many tokens before the end of a prompt.
const UNSETTLED_TOKENS: usize = 16;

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
pub(crate) struct Timing {
    pub tokens: usize,
    pub time: Duration,
}

pub(crate) struct Reply {
    pub text: String,
    pub ending: Ending,
    /// Of the part of the prompt that the session did not hold yet.
    pub reading: Timing,
    /// Of the passes after the first token, which comes with the prompt's.
    pub writing: Timing,
    pub tokens: usize,
}

/// All that conversations with one model share.
pub(crate) struct Engine {
    model: Model,
    pub tokenizer: Tokenizer,
    pool: Pool,
}

impl Engine {
    pub fn new(source: &Source) -> Result<Self> {
        let model = Model::load(source)?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        Ok(Self {
            model,
            tokenizer,
            pool: Pool::like_rayon(),
        })
    }

    /// A new conversation. As in llama.cpp, a context of 0 is the model's own.
    pub fn session(&self, context: Option<usize>) -> Result<Session> {
        let hyperparameters = &self.model.hyperparameters;
        Session::new(hyperparameters, hyperparameters.context_for(context))
    }

    /// Returns the logits of the last `wanted` of `tokens`.
    fn feed(&self, session: &mut Session, tokens: &[Token], wanted: usize, timing: &mut Timing) -> Rows {
        let start = Instant::now();
        let state = self.model.read(&self.pool, session, tokens, wanted);
        let logits = self.model.logits(&self.pool, &state);
        timing.tokens += tokens.len();
        timing.time += start.elapsed();
        logits
    }

    /// Makes `session` hold `prompt`, reading only what it does not hold yet. Returns the logits of the last token.
    fn catch_up(&self, session: &mut Session, prompt: &[Token], timing: &mut Timing) -> Result<Rows> {
        let Some((_, before_last)) = prompt.split_last() else {
            return Err(Error::Request("the prompt is empty".into()));
        };
        if prompt.len() > session.context() {
            return Err(Error::Request(format!(
                "the context is full: the prompt has {} tokens, and the context holds {}; raise it with {}",
                prompt.len(),
                session.context(),
                Setting::Context
            )));
        }
        // The last token is always read again, for its logits.
        let shared = session
            .tokens()
            .iter()
            .zip(before_last)
            .take_while(|(held, new)| held == new)
            .count();
        session.truncate(shared);
        if session.is_recurrent() {
            let settled = prompt.len().saturating_sub(UNSETTLED_TOKENS).max(session.len());
            self.feed(session, &prompt[session.len()..settled], 0, timing);
            session.set_bookmark();
        }
        Ok(self.feed(session, &prompt[session.len()..], 1, timing))
    }

    /// Continues `prompt` by at most `limit` tokens. `emit` gets valid UTF-8, and ends the reply by returning false.
    pub fn reply(
        &self,
        session: &mut Session,
        sampler: &mut Sampler,
        prompt: &[Token],
        limit: usize,
        mut emit: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Reply> {
        let mut reading = Timing::default();
        let mut logits = self.catch_up(session, prompt, &mut reading)?;
        let mut writing = Timing::default();
        let mut text = String::new();
        let mut unfinished = Vec::new();
        let mut tokens = 0;
        let ending = loop {
            if limit == 0 {
                break Ending::Limit;
            }
            let token = sampler
                .pick(&mut logits, session.tokens())
                .ok_or_else(|| Error::not_finite(&self.model.path))?;
            if self.tokenizer.vocabulary.ends_generation(token) {
                break Ending::EndToken;
            }
            tokens += 1;
            unfinished.extend(self.tokenizer.piece(token));
            let piece = take_whole_characters(&mut unfinished);
            text.push_str(&piece);
            if !emit(&piece)? {
                break Ending::Interrupted;
            } else if tokens == limit {
                break Ending::Limit;
            } else if session.len() == session.context() {
                break Ending::ContextFull;
            }
            logits = self.feed(session, &[token], 1, &mut writing);
        };
        Ok(Reply {
            text,
            ending,
            reading,
            writing,
            tokens,
        })
    }
}

/// Leaves in `bytes` only a last character that the next token may complete.
fn take_whole_characters(bytes: &mut Vec<u8>) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let held_back = if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
        tail.len()
    } else {
        0
    };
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
