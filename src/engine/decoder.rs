//! One reply under way: takes each row of logits, and decides the token, its text, and whether the reply ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::sampler::is_any_left;
use super::stops::Stops;
use super::{Engine, Logprobs, Sampler, Session};
use crate::chat::{self, thought::Splitter};
use crate::common::error::{Error, Result};
use crate::tokenizer::{Controls, Token, Tokenizer};

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    EndToken,
    StopString(String),
    Limit,
    ContextFull,
    Interrupted,
}

/// Holds a reply to a grammar.
pub(crate) trait Constraint: Send {
    /// Waits until [`Self::restrict`] would not block, or until `deadline`. Returns whether it would not.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    fn wait(&mut self, deadline: Instant) -> bool;
    /// Sets the logit of each token that cannot come next to [`super::BANNED`].
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String>;
    fn accept(&mut self, token: Token) -> Result<(), String>;
}

/// What a reply must keep to, beside its sampling.
#[derive(Default)]
pub(crate) struct DecodeOptions {
    /// In tokens.
    pub limit: Option<usize>,
    /// No stop string may be empty.
    pub stops: Arc<[String]>,
    /// Added to these tokens' logits.
    pub biases: Arc<[(Token, f32)]>,
    /// After so many tokens of thought, the thought is closed for the model.
    pub thought_budget: Option<usize>,
    /// For a reply that the prompt has begun: whether it is in a thought by then.
    pub thoughts: Option<Splitter>,
    /// If given, each token comes with its logprobs, and with this many of the likeliest.
    pub alternatives: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
}

#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub(crate) struct DecodedToken {
    pub token: Token,
    /// What has become certain with this token.
    pub text: String,
    pub logprobs: Option<Logprobs>,
    pub ending: Option<Ending>,
}

pub(super) struct Decoder {
    rules: DecodeOptions,
    stops: Stops,
    thoughts: Splitter,
    /// With any end token.
    pub tokens: usize,
    thought_tokens: usize,
    /// What is left of the closing of a thought that is over its budget.
    forced: VecDeque<Token>,
}

impl Decoder {
    pub fn new(tokenizer: &Tokenizer, prompt: &[Token], mut rules: DecodeOptions) -> Self {
        Self {
            stops: Stops::new(std::mem::take(&mut rules.stops)),
            thoughts: (rules.thoughts.take()).unwrap_or_else(|| Splitter::after(tokenizer, prompt)),
            rules,
            tokens: 0,
            thought_tokens: 0,
            forced: VecDeque::new(),
        }
    }

    /// Uses up `logits`, which follow the tokens of `session`. `None` if the limit allows no token at all.
    pub fn write(
        &mut self,
        engine: &Engine,
        session: &Session,
        sampler: &mut Sampler,
        logits: &mut [f32],
    ) -> Result<Option<DecodedToken>> {
        if self.rules.limit == Some(0) {
            return Ok(None);
        }
        let tokenizer = &engine.tokenizer;
        engine.check_finite(logits)?;
        let original = self.rules.alternatives.map(|count| (logits.to_vec(), count));
        self.watch_budget(tokenizer);
        let token = match self.forced.pop_front() {
            Some(token) => token,
            None => self.pick(sampler, logits, session.tokens(), &engine.model.suppressed)?,
        };
        self.tokens += 1;

        let ending = if tokenizer.vocabulary.ends_generation(token) {
            Some(Ending::EndToken)
        } else {
            self.take(tokenizer, token)?;
            let is_full = session.len() == session.context();
            (Some(self.tokens) == self.rules.limit)
                .then_some(Ending::Limit)
                .or(is_full.then_some(Ending::ContextFull))
        };
        let (text, stop) = self.stops.release(ending.is_some());
        Ok(Some(DecodedToken {
            token,
            text,
            logprobs: original.map(|(logits, count)| Logprobs::of(&logits, token, count)),
            ending: stop.map(Ending::StopString).or(ending),
        }))
    }

    /// Waits for the grammar's next mask, if there is a grammar. Returns false if `deadline` came first.
    #[cfg(feature = "server")]
    pub fn wait_for_mask(&mut self, deadline: Instant) -> bool {
        self.rules
            .constraint
            .as_mut()
            .is_none_or(|constraint| constraint.wait(deadline))
    }

    fn watch_budget(&mut self, tokenizer: &Tokenizer) {
        let Some(markers) = self.thoughts.open_thought() else {
            return;
        };
        let is_spent = self
            .rules
            .thought_budget
            .is_some_and(|most| self.thought_tokens >= most);
        if is_spent && self.forced.is_empty() && !self.stops.is_in_mid_character() {
            self.forced = tokenizer.encode(markers.full_closing, Controls::AsTokens).into();
            self.rules.thought_budget = None;
        }
        self.thought_tokens += 1;
    }

    fn pick(
        &mut self,
        sampler: &mut Sampler,
        logits: &mut [f32],
        history: &[Token],
        suppressed: &[Token],
    ) -> Result<Token> {
        for &(token, bias) in &*self.rules.biases {
            logits[token as usize] += bias;
        }
        if let Some(constraint) = &mut self.rules.constraint {
            constraint.restrict(logits).map_err(Error::Request)?;
        }
        let is_restricted = self.rules.constraint.is_some() || !self.rules.biases.is_empty();
        let all_banned = || Error::Request("every token that could come next is banned".into());
        if is_restricted && !is_any_left(logits) {
            return Err(all_banned());
        }
        sampler.pick(logits, history, suppressed).ok_or_else(all_banned)
    }

    fn take(&mut self, tokenizer: &Tokenizer, token: Token) -> Result<()> {
        if let Some(constraint) = &mut self.rules.constraint {
            constraint.accept(token).map_err(Error::Request)?;
        }
        let text = self.stops.push(&chat::piece_of_reply(tokenizer, token));
        self.thoughts.push(&text);
        Ok(())
    }
}
