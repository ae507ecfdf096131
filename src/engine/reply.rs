//! Continues a text, token by token.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ggmill_kernels::Isa;

use super::writer::{Ending, Rules, Writer};
use super::{Model, Sampler, Session};
use crate::common::error::{Error, InFile, Result};
use crate::common::setting::Setting;
use crate::ops::{Pool, Rows};
use crate::source::Source;
use crate::sys::mapped;
use crate::tokenizer::{Token, Tokenizer};

/// A template may write the opening of the last turn otherwise once it is past, as when it drops a thought. So recurrent
/// states are bookmarked this many tokens before the end of a prompt.
pub(super) const UNSETTLED_TOKENS: usize = 16;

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
    pub reading: Timing,
    /// Of the passes after the first token, which comes with the prompt's.
    pub writing: Timing,
    pub tokens: usize,
}

/// All that conversations with one model share.
pub(crate) struct Engine {
    pub model: Model,
    pub tokenizer: Tokenizer,
    pub pool: Pool,
    files: Vec<PathBuf>,
}

impl Engine {
    pub fn new(source: &Source) -> Result<Self> {
        let model = Model::load(source)?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&source.path)?;
        Ok(Self {
            model,
            tokenizer,
            pool: Pool::like_rayon(),
            files: source.files.clone(),
        })
    }

    /// A new conversation. As in llama.cpp, a context of 0 is the model's own.
    pub fn session(&self, context: Option<usize>) -> Result<Session> {
        let hyperparameters = &self.model.hyperparameters;
        Session::new(hyperparameters, hyperparameters.context_for(context))
    }

    /// A reply counts only if no other program has written into the model's files.
    pub(super) fn check_files(&self) -> Result<()> {
        mapped::check_unchanged(&self.files)
    }

    pub(super) fn check_finite(&self, logits: &[f32]) -> Result<()> {
        match Isa::best().largest_magnitude(logits).is_finite() {
            true => Ok(()),
            false => Err(Error::not_finite(&self.model.path)),
        }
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
        if prompt.is_empty() {
            return Err(Error::Request("the prompt is empty".into()));
        }
        if prompt.len() > session.context() {
            return Err(Error::Request(format!(
                "the context is full: the prompt has {} tokens, and the context holds {}; raise it with {}",
                prompt.len(),
                session.context(),
                Setting::Context
            )));
        }
        session.truncate(session.shared_with(prompt));
        if session.is_recurrent() {
            let settled = prompt.len().saturating_sub(UNSETTLED_TOKENS).max(session.len());
            self.feed(session, &prompt[session.len()..settled], 0, timing);
            session.set_bookmark();
        }
        Ok(self.feed(session, &prompt[session.len()..], 1, timing))
    }

    /// Continues `prompt`. `emit` gets valid UTF-8, and ends the reply by returning false.
    pub fn reply(
        &self,
        session: &mut Session,
        sampler: &mut Sampler,
        prompt: &[Token],
        rules: Rules,
        mut emit: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Reply> {
        let mut reading = Timing::default();
        let mut logits = self.catch_up(session, prompt, &mut reading)?;
        let mut writing = Timing::default();
        let mut writer = Writer::new(&self.tokenizer, prompt, rules);
        let mut text = String::new();
        let mut last_token = None;
        let ending = loop {
            if writer.rules.limit == Some(0) {
                break Ending::Limit;
            }
            let written = writer.write(self, session, sampler, &mut logits)?;
            last_token = Some(written.token);
            text.push_str(&written.text);
            let is_wanted = emit(&written.text)?;
            if let Some(ending) = written.ending.or((!is_wanted).then_some(Ending::Interrupted)) {
                break ending;
            }
            logits = self.feed(session, &[written.token], 1, &mut writing);
        };
        self.check_files()?;
        Ok(Reply {
            text,
            tokens: writer.tokens - usize::from(ending == Ending::EndToken),
            ending,
            last_token,
            reading,
            writing,
        })
    }
}
