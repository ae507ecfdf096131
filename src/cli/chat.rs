//! `ggmill chat`

use std::io::IsTerminal;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::reply::Settings;
use super::{Outcome, terminal};
use crate::chat::Message;
use crate::common::error::{Error, InFile, Result};

const KEYS: &str = "Ctrl-C ends a reply, /clear starts over, and /exit or Ctrl-D leaves.";

/// Talk with a model
#[derive(clap::Args)]
#[command(after_help = format!("{KEYS}\n\nExample:\n  ggmill chat -m smol.gguf --system \"Answer briefly.\""))]
pub(super) struct Args {
    /// The first turn
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

fn input_error(error: ReadlineError) -> Error {
    Error::Request(format!("cannot read standard input: {error}"))
}

/// `None` at the end of the input.
fn next_line(editor: &mut DefaultEditor) -> Result<Option<String>> {
    match editor.readline(if std::io::stdin().is_terminal() { "> " } else { "" }) {
        Ok(line) => editor.add_history_entry(&line).map(|_| Some(line)).map_err(input_error),
        Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
        Err(error) => Err(input_error(error)),
    }
}

impl Args {
    pub fn run(mut self) -> Result<Outcome> {
        let (source, mut conversation) = self.settings.open()?;
        let no_template = || {
            Error::file(
                &source.path,
                "it has no chat template; `ggmill run --raw` continues a text without one",
            )
        };
        let template = self.settings.template(&source)?.ok_or_else(no_template)?;
        let mut editor = DefaultEditor::new().map_err(input_error)?;
        if std::io::stdin().is_terminal() {
            terminal::tell(KEYS);
        }

        let mut messages = self.settings.opening();
        while let Some(line) = self
            .prompt
            .take()
            .map_or_else(|| next_line(&mut editor), |first| Ok(Some(first)))?
        {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" => terminal::tell(KEYS),
                "/clear" => messages = self.settings.opening(),
                _ => {
                    messages.push(Message::new("user", line));
                    let prompt = template
                        .prompt(&conversation.engine.tokenizer, &messages)
                        .in_file(&source.path)?;
                    if prompt.len() > conversation.session.context() {
                        let needed = prompt.len();
                        let context = conversation.session.context();
                        terminal::tell(&format!(
                            "note: the context is full ({needed} tokens, of {context}); /clear starts over, and -c makes it larger"
                        ));
                        messages.pop();
                        continue;
                    }
                    let reply = self.settings.stream(&mut conversation, &prompt)?;
                    messages.push(Message::reply(&conversation.engine.tokenizer, &prompt, &reply.text));
                }
            }
        }
        Ok(Outcome::Done)
    }
}
