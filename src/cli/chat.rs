//! `ggmill chat`

use std::io::IsTerminal;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::reply::Settings;
use super::{Outcome, terminal};
use crate::chat::Message;
use crate::common::error::{Error, InFile, Result};
use crate::common::text;

const KEYS: &str =
    "Ctrl-C ends a reply, /clear starts over, and /exit or Ctrl-D leaves. A line that ends in \\ goes on in the next.";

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

fn next_turn(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let Some(mut turn) = next_line(editor)? else {
        return Ok(None);
    };
    while turn.ends_with('\\') {
        turn.pop();
        let Some(line) = next_line(editor)? else { break };
        turn = format!("{turn}\n{line}");
    }
    Ok(Some(turn))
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
        let is_typed = std::io::stdin().is_terminal();
        if is_typed {
            terminal::remark(KEYS);
        }

        let mut messages = self.settings.opening();
        let mut dropped = 0;
        while let Some(line) = self
            .prompt
            .take()
            .map_or_else(|| next_turn(&mut editor), |first| Ok(Some(first)))?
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
                        dropped += 1;
                        terminal::note(&format!(
                            "the context is full ({needed} tokens, of {context}); /clear starts over, and -c makes it larger"
                        ));
                        messages.pop();
                        continue;
                    }
                    let reply = self.settings.stream(&mut conversation, &prompt)?;
                    messages.push(Message::reply(&conversation.engine.tokenizer, &prompt, &reply.text));
                }
            }
        }
        // A person has read the notes, but a script has not.
        if dropped > 0 && !is_typed {
            let turns = text::count(dropped, "turn");
            return Err(Error::Request(format!(
                "{turns} got no reply, since the context was full; raise it with -c"
            )));
        }
        Ok(Outcome::Done)
    }
}
