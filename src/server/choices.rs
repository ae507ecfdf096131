//! Gathers what the jobs of a request write, with each reply's thought and tool calls taken apart.

use std::sync::Arc;

use super::forms::{Form, Usage};
use super::lazy_json::LazyJson;
use super::refusal::Refusal;
use crate::chat::calls::{Call, CallParser};
use crate::chat::thought::{Parts, Splitter};
use crate::engine::Logprobs;
use crate::engine::scheduler::{Event, Summary};
use crate::tokenizer::Token;

/// What a reply has that the client has not been told yet. For one that is not streamed, that is all.
#[derive(Default)]
pub(super) struct Delta {
    pub thought: String,
    pub text: String,
    pub calls: Vec<Call>,
    pub tokens: Vec<Token>,
    /// Those of a scored prompt come first.
    pub odds: Vec<Logprobs>,
}

#[derive(Default)]
pub(super) struct Choice {
    pub index: usize,
    pub prompt: Arc<[Token]>,
    /// Without it, nothing is told apart from the answer.
    pub thoughts: Option<Splitter>,
    pub calls: Option<CallParser>,
    pub news: Delta,
    /// Whether any chunk has been sent.
    pub has_begun: bool,
    pub calls_told: usize,
    /// Of the tokens whose odds have been told.
    pub characters_told: usize,
    pub summary: Option<Summary>,
}

impl Choice {
    pub fn new(prompt: &Arc<[Token]>) -> Self {
        Self {
            prompt: Arc::clone(prompt),
            ..Self::default()
        }
    }

    pub fn add_text(&mut self, piece: &str, is_last: bool) {
        let Parts { thought, answer } = match &mut self.thoughts {
            Some(thoughts) if is_last => thoughts.finish(piece),
            Some(thoughts) => thoughts.push(piece),
            None => Parts {
                answer: piece.into(),
                ..Parts::default()
            },
        };
        self.news.thought += &thought;
        let (text, calls) = match &mut self.calls {
            Some(finder) => finder.push(&answer, is_last),
            None => (answer, Vec::new()),
        };
        self.news.text += &text;
        self.news.calls.extend(calls);
    }
}

pub(super) struct Choices {
    all: Vec<Choice>,
    /// So many in a row have the same prompt.
    for_each_prompt: usize,
    form: Box<dyn Form>,
}

impl Choices {
    pub fn new(mut all: Vec<Choice>, for_each_prompt: usize, form: Box<dyn Form>) -> Self {
        all.iter_mut().zip(0..).for_each(|(choice, index)| choice.index = index);
        Self {
            all,
            for_each_prompt,
            form,
        }
    }

    pub fn take(&mut self, index: usize, event: Event) -> Result<(), Refusal> {
        let choice = &mut self.all[index];
        match event {
            Event::Started => {}
            Event::Scored(odds) => choice.news.odds.extend(odds),
            Event::Decoded(written) => {
                choice.add_text(&written.text, false);
                choice.news.tokens.push(written.token);
                choice.news.odds.extend(written.logprobs);
            }
            Event::Ended(summary) => {
                choice.add_text("", true);
                choice.summary = Some(summary);
            }
            Event::Failed(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// `None` until all have ended.
    fn usage(&self) -> Option<Usage> {
        let mut usage = Usage::default();
        for choice in &self.all {
            usage.add(choice, choice.index.is_multiple_of(self.for_each_prompt))?;
        }
        Some(usage)
    }

    /// Tells the news of one choice.
    pub fn chunks(&mut self, index: usize) -> Vec<LazyJson> {
        let usage = self.all[index].summary.as_ref().and_then(|_| self.usage());
        let choice = &mut self.all[index];
        let chunks = self.form.chunks(choice, usage.as_ref());
        choice.has_begun |= !chunks.is_empty();
        chunks
    }

    /// The last chunks of a stream, and the text that ends it.
    pub fn closing(&self) -> Result<(Vec<LazyJson>, &'static str), Refusal> {
        Ok(self.form.closing(&self.usage().ok_or_else(Refusal::bug)?))
    }

    pub fn whole(self) -> Result<LazyJson, Refusal> {
        let usage = self.usage().ok_or_else(Refusal::bug)?;
        Ok(self.form.whole(self.all, &usage))
    }
}
