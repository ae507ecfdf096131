//! `ggmill tokenize`

use std::path::PathBuf;

use super::Outcome;
use super::format::printable;
use super::loading::Loading;
use super::options::Text;
use super::terminal::{self, Form};
use crate::common::error::{InFile, Result};

use crate::source::Needs;
use crate::tokenizer::{Controls, Token, Tokenizer};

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
    form: Form,
    /// Do not begin with BOS, even if the vocabulary asks for it
    #[arg(long)]
    no_bos: bool,
    /// Treat the spelling of a control token as plain text
    #[arg(long)]
    no_parse_special: bool,
    #[command(flatten)]
    loading: Loading,
}

#[derive(serde::Serialize)]
struct Listing<'a> {
    tokens: &'a [Token],
    pieces: Pieces<'a>,
}

struct Pieces<'a>(&'a Tokenizer, &'a [Token]);

impl serde::Serialize for Pieces<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.1.iter().map(|&id| self.0.spell(&[id])))
    }
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        // Unlike the other commands, and like llama-tokenize, this keeps a file's last line end.
        let file = self.text.file.first().map(|path| crate::read_text(path)).transpose()?;
        let text = file.or(self.text.prompt).unwrap_or_default();
        let source = self.loading.open_for(Needs::Headers, &self.model)?;
        let tokenizer = Tokenizer::new(&source.metadata).in_file(&self.model)?;
        let mut tokens = Vec::from_iter(tokenizer.leading_token().filter(|_| !self.no_bos));
        tokens.extend(tokenizer.encode(
            &text,
            if self.no_parse_special {
                Controls::AsText
            } else {
                Controls::AsTokens
            },
        ));

        // A long text has millions of tokens, so the output is written as it is made.
        if self.form.json {
            terminal::show_json(&Listing {
                tokens: &tokens,
                pieces: Pieces(&tokenizer, &tokens),
            })?;
        } else if self.ids {
            terminal::stream(|out| writeln!(out, "{tokens:?}"))?;
        } else {
            terminal::stream(|out| {
                for part in tokens.chunks(4096) {
                    out.write_all(listing(&tokenizer, part).as_bytes())?;
                }
                Ok(())
            })?;
        }
        Ok(Outcome::Done)
    }
}

/// A line for each token.
pub(super) fn listing(tokenizer: &Tokenizer, tokens: &[Token]) -> String {
    let line = |&id: &Token| {
        let piece = Some(tokenizer.piece(id))
            .filter(|piece| !piece.is_empty())
            .unwrap_or_else(|| tokenizer.vocabulary.text(id).into());
        let shown = str::from_utf8(&piece).map_or_else(|_| piece.escape_ascii().to_string(), printable);
        format!("{id:6} -> '{shown}'\n")
    };
    tokens.iter().map(line).collect()
}
