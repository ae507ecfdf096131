//! `ggmill chat` holds a conversation with a model, on a terminal or from a pipe.

use std::io::IsTerminal;

use ggmill::Error;
use ggmill::generate::Chat;
use ggmill::text::count;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::Outcome;
use crate::failure::{Failure, Result};
use crate::reply::{Printer, ReplyFlags};
use crate::terminal::{self, TerminalProgress};

/// How a chat is steered. The help, the greeting and `/help` all show it.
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
    flags: ReplyFlags,
}

/// Turns an error of the line editor into a failure of the command.
fn input_error(error: ReadlineError) -> Failure {
    Failure(format!("cannot read standard input: {error}"))
}

/// Reads one line. Returns `None` at the end of the input.
fn next_line(editor: &mut DefaultEditor) -> Result<Option<String>> {
    match editor.readline(if std::io::stdin().is_terminal() { "> " } else { "" }) {
        Ok(line) => editor.add_history_entry(&line).map(|_| Some(line)).map_err(input_error),
        Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
        Err(error) => Err(input_error(error)),
    }
}

/// Reads one turn, which goes on in the next line while a line ends in a backslash.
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
    pub fn run(self) -> Result<Outcome> {
        let generating = &self.flags.generating;
        let nodes = generating.compute.apply()?;
        let source = generating.open()?;
        let system = self.flags.system.as_deref();
        let mut chat =
            nodes.install(|| Chat::new(&source, system, &generating.options(), &TerminalProgress::default()))?;
        let mut editor = DefaultEditor::new().map_err(input_error)?;
        let is_typed = std::io::stdin().is_terminal();
        if is_typed {
            terminal::print_status(KEYS);
        }

        let mut first_turn = self.prompt.clone();
        let mut unanswered = 0;
        loop {
            let turn = match first_turn.take() {
                Some(turn) => Some(turn),
                None => next_turn(&mut editor)?,
            };
            let Some(turn) = turn else { break };
            match turn.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" => terminal::print_stderr(KEYS),
                "/clear" => chat.clear(),
                _ => {
                    let mut printer = Printer::new(&self.flags);
                    match chat.say(&turn, &mut printer) {
                        Err(Error::ContextFull { needed, context, .. }) => {
                            unanswered += 1;
                            terminal::note(&format!(
                                "the context is full ({needed} tokens, of {context}); /clear starts over, and -c makes it larger"
                            ));
                        }
                        reply => printer.finish(&reply?)?,
                    }
                }
            }
        }
        // A person has read the notes, but a script has not.
        if unanswered > 0 && !is_typed {
            let turns = count(unanswered, "turn");
            return Err(Failure(format!(
                "{turns} got no reply, since the context was full; raise it with -c"
            )));
        }
        Ok(Outcome::Done)
    }
}
