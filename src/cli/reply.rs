//! What `run` and `chat` share: their flags, and streaming one reply.

use std::path::PathBuf;

use serde_json::{Map, Value as Json};

use super::format::printable;
use super::loading::Loading;
use super::options::{Compute, non_negative};
use super::signals::Interruptible;
use super::terminal;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::{InFile, Result};
use crate::common::text;
use crate::engine::{Ending, Engine, Reply, Sampler, Sampling, Session, Timing};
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
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    pub model: PathBuf,
    /// The most tokens in a reply; -1 is no limit
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
    /// Tokens that the context holds; 0 is the model's own [default: that, up to 8192]
    #[arg(short, long = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// The system message
    #[arg(long, alias = "system-prompt", value_name = "TEXT")]
    system: Option<String>,
    /// Variables for the chat template, such as '{"enable_thinking":false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Json>>(text))]
    chat_template_kwargs: Option<Map<String, Json>>,
    /// Accepted for llama.cpp's sake; templates are always Jinja
    #[arg(long)]
    jinja: bool,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,

    /// Higher is more varied; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, alias = "temperature", value_name = "X", value_parser = non_negative::<f32>, help_heading = "Sampling")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens that together have this probability [default: the model's, or 0.95]
    #[arg(long, value_name = "X", value_parser = non_negative::<f32>, help_heading = "Sampling")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest [default: the model's, or 0.05]
    #[arg(long, value_name = "X", value_parser = non_negative::<f32>, help_heading = "Sampling")]
    min_p: Option<f32>,
    /// Above 1, makes recent tokens less likely [default: the model's, or 1]
    #[arg(long, value_name = "X", value_parser = penalty, help_heading = "Sampling")]
    repeat_penalty: Option<f32>,
    /// How many tokens count as recent [default: the model's, or 64]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    repeat_last_n: Option<usize>,
    /// The same seed gives the same text; -1 is random
    #[arg(short, long, value_name = "N", default_value_t = -1, allow_negative_numbers = true, help_heading = "Sampling")]
    seed: i64,
}

fn penalty(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|penalty| (0.01..=100.0).contains(penalty))
        .ok_or("expected a number from 0.01 to 100")
}

impl Settings {
    pub fn open(&self) -> Result<(Source, Conversation)> {
        self.compute.apply()?;
        let source = self.loading.open(&self.model)?;
        let recommended = Sampling::recommended(&source.metadata);
        let sampling = Sampling {
            temperature: self.temp.unwrap_or(recommended.temperature),
            top_k: self.top_k.unwrap_or(recommended.top_k),
            top_p: self.top_p.unwrap_or(recommended.top_p),
            min_p: self.min_p.unwrap_or(recommended.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(recommended.repeat_penalty),
            repeat_last_n: self.repeat_last_n.unwrap_or(recommended.repeat_last_n),
        };
        let seed = u64::try_from(self.seed).unwrap_or_else(|_| fastrand::u64(..));
        let engine = Engine::new(&source)?;
        let session = engine.session(self.context)?;
        Ok((
            source,
            Conversation {
                engine,
                session,
                sampler: Sampler::new(sampling, seed),
            },
        ))
    }

    pub fn template(&self, source: &Source) -> Result<Option<ChatTemplate>> {
        let variables = self.chat_template_kwargs.clone().unwrap_or_default();
        ChatTemplate::for_variables(&source.metadata, variables).in_file(&source.path)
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
        let limit = usize::try_from(self.predict).unwrap_or(usize::MAX);
        let interruptible = Interruptible::begin();
        let reply = engine.reply(session, sampler, prompt, limit, |piece| {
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
