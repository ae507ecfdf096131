//! `ggmill tokenize` shows the tokens of a text.

use std::path::PathBuf;

use ggmill::text::{printable, read_text};
use ggmill::tokenize::{Options, Tokens, tokenize};

use crate::Outcome;
use crate::failure::Result;
use crate::loading::Loading;
use crate::options::Text;
use crate::terminal::{self, JsonFlag};

/// Show the tokens of a text
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill tokenize -m smol.gguf -p \"Hello, world\" --ids", mut_group("text", |group| group.required(true)))]
pub(super) struct Args {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    model: PathBuf,
    #[command(flatten)]
    text: Text,
    /// Print only the ids, as a JSON array
    #[arg(long, conflicts_with = "json")]
    ids: bool,
    #[command(flatten)]
    json_flag: JsonFlag,
    /// Do not begin with BOS, even if the vocabulary asks for it
    #[arg(long)]
    no_bos: bool,
    /// Treat the spelling of a control token as plain text
    #[arg(long)]
    no_parse_special: bool,
    #[command(flatten)]
    loading: Loading,
}

/// Formats a line for each token, in llama-tokenize's form.
pub(super) fn format_lines(tokens: &Tokens) -> impl Iterator<Item = String> {
    tokens.pieces().map(|(id, piece)| {
        let shown = match str::from_utf8(piece) {
            Ok("") => printable(tokens.name_of_empty(id).unwrap_or_default()),
            Ok(text) => printable(text),
            Err(_) => piece.escape_ascii().to_string(),
        };
        format!("{id:6} -> '{shown}'\n")
    })
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        // Unlike the other commands, and like llama-tokenize, this keeps a file's last line end.
        let text = match self.text.file.first() {
            Some(path) => read_text(path)?,
            None => self.text.prompt.unwrap_or_default(),
        };
        let mut options = Options::default();
        options.add_bos = !self.no_bos;
        options.parse_special = !self.no_parse_special;
        let tokens = tokenize(&self.loading.open(&self.model)?, &text, &options)?;

        // A long text has millions of tokens, so the output is written as it is made.
        if self.json_flag.json {
            terminal::show_json(&tokens)?;
        } else if self.ids {
            terminal::stream(|out| writeln!(out, "{:?}", tokens.ids()))?;
        } else {
            terminal::stream(|out| format_lines(&tokens).try_for_each(|line| out.write_all(line.as_bytes())))?;
        }
        Ok(Outcome::Done)
    }
}
