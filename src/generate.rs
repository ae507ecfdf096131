//! Runs a model: replies in a conversation, or the continuation of a text.

use std::ops::ControlFlow;

use crate::chat::{self, ChatTemplate};
use crate::common::error::{Error, InFile, Result};
use crate::engine::writer::Rules;
use crate::engine::{Conversation, Engine, Sampler, Sampling};
use crate::source::Source;
use crate::tokenizer::{Controls, Token};

/// How to generate. What is `None` is as the model recommends, or else as in llama.cpp.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Tokens that the context holds. By default the model's own number, up to 8,192.
    pub context: Option<usize>,
    /// The most tokens in a reply.
    pub max_tokens: Option<usize>,
    /// 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// The same seed gives the same text. By default a random one.
    pub seed: Option<u64>,
}

/// One turn of a conversation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Message<'a> {
    /// Instructions, which come first.
    System(&'a str),
    /// What the person said.
    User(&'a str),
    /// An earlier reply.
    Assistant(&'a str),
}

/// A loaded model with one context. It reads only the part of each prompt that the last one did not have.
pub struct Generator {
    conversation: Conversation,
    /// Or why there is none.
    template: Result<ChatTemplate, String>,
    max_tokens: Option<usize>,
}

impl Generator {
    /// It will use as many threads as the current rayon pool has.
    pub fn new(source: &Source, options: &Options) -> Result<Self> {
        let mut sampling = Sampling::recommended(&source.metadata);
        sampling.temperature = options.temperature.unwrap_or(sampling.temperature);
        if !Sampling::TEMPERATURES.contains(&sampling.temperature) {
            return Err(Error::Request("the temperature must be a number, 0 or more".into()));
        }
        let sampler = Sampler::new(sampling, options.seed);
        let template = ChatTemplate::of(&source.metadata);
        let engine = Engine::new(source)?;
        engine.remember_files();
        Ok(Self {
            conversation: Conversation::new(engine, options.context, sampler)?,
            template: template.and_then(|template| template.ok_or_else(|| "it has no chat template".into())),
            max_tokens: options.max_tokens,
        })
    }

    /// The reply to `messages`. `on_text` gets each piece as it is written, and can end the reply there.
    pub fn chat(&mut self, messages: &[Message], mut on_text: impl FnMut(&str) -> ControlFlow<()>) -> Result<String> {
        let Engine { model, tokenizer, .. } = &self.conversation.engine;
        let messages = Vec::from_iter(messages.iter().map(|message| match *message {
            Message::System(text) => chat::Message::new("system", text),
            Message::User(text) => chat::Message::new("user", text),
            Message::Assistant(text) => chat::Message::reply(tokenizer, &[], text),
        }));
        let template = self.template.as_ref().map_err(String::clone);
        let prompt = template.and_then(|template| template.prompt(tokenizer, &messages));
        let prompt = prompt.in_file(&model.path)?;
        self.write(&prompt, &mut on_text)
    }

    /// The same for a text that is continued as it is, with no chat template.
    pub fn complete(&mut self, text: &str, mut on_text: impl FnMut(&str) -> ControlFlow<()>) -> Result<String> {
        let tokenizer = &self.conversation.engine.tokenizer;
        self.write(&tokenizer.encode_from_start(text, Controls::AsTokens), &mut on_text)
    }

    fn write(&mut self, prompt: &[Token], on_text: &mut dyn FnMut(&str) -> ControlFlow<()>) -> Result<String> {
        let rules = Rules {
            limit: self.max_tokens,
            ..Rules::default()
        };
        let emit = |piece: &str| Ok(on_text(piece).is_continue());
        Ok(self.conversation.reply(prompt, rules, emit)?.text)
    }
}
