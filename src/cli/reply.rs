//! What `run` and `chat` share: their flags, and streaming one reply.

use super::format::printable;
use super::generating::Generating;
use super::signals::Interruptible;
use super::terminal;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::Result;
use crate::common::text;
use crate::engine::writer::{Ending, Rules};
use crate::engine::{Engine, Reply, Sampler, Session, Timing};
use crate::source::Source;
use crate::tokenizer::Token;

/// A model, and one conversation with it.
pub(super) struct Conversation {
    pub engine: Engine,
    pub session: Session,
    sampler: Sampler,
}

#[derive(clap::Args)]
pub(super) struct Settings {
    /// The system message
    #[arg(long, alias = "system-prompt", value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    generating: Generating,
}

impl Settings {
    pub fn open(&self) -> Result<(Source, Conversation)> {
        let (source, engine) = self.generating.open()?;
        let seed = self.generating.seed().unwrap_or_else(|| fastrand::u64(..));
        let conversation = Conversation {
            session: engine.session(self.generating.context)?,
            sampler: Sampler::new(self.generating.sampling(&source), seed),
            engine,
        };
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
        let Conversation {
            engine,
            session,
            sampler,
        } = conversation;
        let rules = Rules {
            limit: self.generating.limit(),
            thought_budget: self.generating.thought_budget(),
            ..Rules::default()
        };
        let interruptible = Interruptible::begin();
        let reply = engine.reply(session, sampler, prompt, rules, |piece| {
            Ok(terminal::emit(harmless(piece))? && interruptible.may_go_on())
        })?;
        if terminal::emit("\n")? {
            if reply.ending == Ending::ContextFull {
                terminal::tell(&format!(
                    "note: the reply stops here because the context of {} tokens is full; raise it with -c",
                    session.context()
                ));
            }
            let speed = |tokens: usize, timing: Timing| match timing.tokens {
                0 => text::count(tokens, "token"),
                timed => format!(
                    "{}, {:.1} per second",
                    text::count(tokens, "token"),
                    timed as f64 / timing.time.as_secs_f64()
                ),
            };
            let reading = speed(reply.reading.tokens, reply.reading);
            let writing = speed(reply.tokens, reply.writing);
            terminal::tell(&format!("[prompt: {reading}; generation: {writing}]"));
        }
        Ok(reply)
    }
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
