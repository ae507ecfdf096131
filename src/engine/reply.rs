//! Continues a text, token by token.

use std::time::{Duration, Instant};

use super::decoder::{DecodeOptions, Decoder, Ending};
use super::session::UNSETTLED_TOKENS;
use super::{Engine, Sampler, Session};
use crate::common::error::{Error, Result};
use crate::ops::Rows;
use crate::tokenizer::Token;

/// Tokens, and the time that they took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub tokens: usize,
    pub time: Duration,
}

impl Timing {
    pub fn per_second(self) -> Option<f64> {
        (self.tokens > 0).then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

pub(crate) struct Reply {
    pub text: String,
    pub ending: Ending,
    /// The last that was picked.
    pub last_token: Option<Token>,
    /// Of the part of the prompt that the session did not hold yet.
    pub prefill: Timing,
    /// Of the passes after the first token, which comes with the prompt's.
    pub decode: Timing,
    pub tokens: usize,
}

/// A model, and one conversation with it.
pub(crate) struct Conversation {
    pub engine: Engine,
    pub session: Session,
    sampler: Sampler,
}

impl Conversation {
    pub fn new(engine: Engine, context: Option<usize>, sampler: Sampler) -> Result<Self> {
        Ok(Self {
            session: engine.session(context)?,
            engine,
            sampler,
        })
    }

    /// Returns the logits of the last `wanted` of `tokens`.
    fn feed(&mut self, tokens: &[Token], wanted: usize, timing: &mut Timing) -> Rows {
        let Engine { model, pool, .. } = &self.engine;
        let start = Instant::now();
        let state = model.forward(pool, &mut self.session, tokens, wanted);
        let logits = model.logits(pool, &state);
        timing.tokens += tokens.len();
        timing.time += start.elapsed();
        logits
    }

    /// Makes the session hold `prompt`, reading only what it does not hold yet. Returns the logits of the last token.
    fn catch_up(&mut self, prompt: &[Token], timing: &mut Timing) -> Result<Rows> {
        let session = &mut self.session;
        if prompt.is_empty() {
            return Err(Error::Request("the prompt is empty".into()));
        }
        if prompt.len() > session.context() {
            return Err(Error::ContextFull {
                needed: prompt.len(),
                context: session.context(),
            });
        }
        session.truncate(session.shared_with(prompt));
        if session.is_recurrent() {
            let settled = prompt.len().saturating_sub(UNSETTLED_TOKENS).max(session.len());
            let unread = &prompt[session.len()..settled];
            self.feed(unread, 0, timing);
            self.session.set_bookmark();
        }
        Ok(self.feed(&prompt[self.session.len()..], 1, timing))
    }

    /// Continues `prompt`. `emit` gets valid UTF-8, and ends the reply by returning false.
    pub fn reply(
        &mut self,
        prompt: &[Token],
        rules: DecodeOptions,
        mut emit: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Reply> {
        let mut prefill = Timing::default();
        let mut logits = self.catch_up(prompt, &mut prefill)?;
        let mut decode = Timing::default();
        let mut writer = Decoder::new(&self.engine.tokenizer, prompt, rules);
        let mut text = String::new();
        let mut last_token = None;
        let ending = loop {
            let Some(written) = writer.write(&self.engine, &self.session, &mut self.sampler, &mut logits)? else {
                break Ending::Limit;
            };
            last_token = Some(written.token);
            text.push_str(&written.text);
            let is_wanted = emit(&written.text)?;
            if let Some(ending) = written.ending.or((!is_wanted).then_some(Ending::Interrupted)) {
                break ending;
            }
            logits = self.feed(&[written.token], 1, &mut decode);
        };
        self.engine.check_files()?;
        Ok(Reply {
            text,
            tokens: writer.tokens - usize::from(ending == Ending::EndToken),
            ending,
            last_token,
            prefill,
            decode,
        })
    }
}
