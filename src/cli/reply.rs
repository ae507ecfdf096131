//! What `run` and `chat` share: their flags, and streaming one reply.

use super::format::printable;
use super::generating::Generating;
use super::signals::Interruptible;
use super::terminal::{self, Form};
use super::tokenize;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::Result;
use crate::common::text;
use crate::engine::writer::{Ending, Rules};
use crate::engine::{Conversation, Reply, Sampler, Session, Timing};
use crate::source::Source;
use crate::tokenizer::{Token, Tokenizer};

#[derive(clap::Args)]
pub(super) struct Settings {
    /// The system message
    #[arg(long, alias = "system-prompt", value_name = "TEXT")]
    system: Option<String>,
    /// Show the tokens that the model is given
    #[arg(long)]
    verbose_prompt: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    generating: Generating,
}

impl Settings {
    pub fn open(&self) -> Result<(Source, Conversation)> {
        let (source, engine) = self.generating.open()?;
        let sampler = Sampler::new(self.generating.sampling(&source), self.generating.seed());
        let conversation = Conversation::new(engine, self.generating.context, sampler)?;
        Ok((source, conversation))
    }

    pub fn template(&self, source: &Source) -> Result<Option<ChatTemplate>> {
        self.generating.template(source, false)
    }

    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).collect()
    }

    /// Prints a reply as it is written, and then its speeds. Ctrl-C ends it.
    pub fn stream(&self, conversation: &mut Conversation, prompt: &[Token]) -> Result<Reply> {
        let rules = Rules {
            limit: self.generating.limit(),
            thought_budget: self.generating.thought_budget(),
            ..Rules::default()
        };
        if self.verbose_prompt {
            let tokens = tokenize::listing(&conversation.engine.tokenizer, prompt);
            terminal::tell(&format!(
                "The model is given {}:\n{tokens}",
                text::count(prompt.len(), "token")
            ));
        }
        let interruptible = Interruptible::begin();
        let reply = conversation.reply(prompt, rules, |piece| {
            Ok((self.form.json || terminal::emit(harmless(piece))?) && interruptible.may_go_on())
        })?;
        let Conversation { engine, session, .. } = conversation;
        let last_line = match self.form.json {
            true => json_of(&engine.tokenizer, prompt, &reply).to_string(),
            false => String::new(),
        };
        if terminal::emit(last_line + "\n")? {
            explain(&engine.tokenizer, session, &reply);
        }
        Ok(reply)
    }
}

fn json_of(tokenizer: &Tokenizer, prompt: &[Token], reply: &Reply) -> serde_json::Value {
    let message = Message::reply(tokenizer, prompt, &reply.text);
    let ending = match reply.ending {
        Ending::EndToken | Ending::StopString(_) => "end_token",
        Ending::Limit => "limit",
        Ending::ContextFull => "context_full",
        Ending::Interrupted => "interrupted",
    };
    serde_json::json!({
        "text": reply.text,
        "content": message.content,
        "reasoning_content": message.reasoning_content,
        "ending": ending,
        "prompt_tokens": prompt.len(),
        "tokens": reply.tokens,
        "prompt_per_second": reply.reading.per_second(),
        "tokens_per_second": reply.writing.per_second(),
    })
}

/// Says how fast a reply was, and why it ended.
fn explain(tokenizer: &Tokenizer, session: &Session, reply: &Reply) {
    let cause = match (&reply.ending, reply.last_token) {
        (Ending::EndToken, Some(end)) => format!("the end token {end}, {:?}", tokenizer.spell(&[end])),
        (Ending::ContextFull, _) => "the full context".into(),
        (Ending::Interrupted, _) => "Ctrl-C".into(),
        _ => "-n".into(),
    };
    if reply.ending == Ending::ContextFull {
        let context = session.context();
        terminal::note(&format!(
            "the reply stops here because the context of {context} tokens is full; raise it with -c"
        ));
    } else if reply.ending == Ending::EndToken && reply.text.trim().is_empty() {
        terminal::note("the reply is empty; `ggmill check` tests the chat template and the end tokens");
    }
    let speed = |tokens: usize, timing: Timing| {
        let rate = timing.per_second().map(|rate| format!(", {rate:.1} per second"));
        text::count(tokens, "token") + &rate.unwrap_or_default()
    };
    let reading = speed(reply.reading.tokens, reply.reading);
    let writing = speed(reply.tokens, reply.writing);
    terminal::remark(&format!("[prompt: {reading}; generation: {writing}; ended by {cause}]"));
}

/// A model's words must not steer the terminal. A file or a pipe gets them as they are.
fn harmless(piece: &str) -> String {
    use std::io::IsTerminal;
    let on_terminal = std::io::stdout().is_terminal();
    piece
        .chars()
        .map(|c| {
            if on_terminal && !c.is_whitespace() {
                printable(&c.to_string())
            } else {
                c.into()
            }
        })
        .collect()
}
