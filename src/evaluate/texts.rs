//! Reads the texts that models are measured on, and cuts them into chunks of tokens as llama-perplexity does.
//! Validation, perplexity and the collection of an importance matrix all get their input from here.

use std::path::{Path, PathBuf};

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::setting::Setting;
use crate::common::text;
use crate::tokenizer::{Controls, Token, Tokenizer};

/// The text that is used if the caller gives none. It has prose, dialogue, code and several languages, and was written
/// for ggmill by a language model.
pub(super) const BUILT_IN_TEXT: &str = include_str!("built_in.txt");

/// The fewest tokens that a chunk may have, so that its second half has a token to score.
const MIN_CONTEXT: usize = 4;

/// A text to run a model on, with the name that reports give it.
pub(crate) struct Text {
    pub name: String,
    pub contents: String,
    /// The file that the text came from, if any, for error messages.
    file: Option<PathBuf>,
}

impl Text {
    /// Returns [`BUILT_IN_TEXT`] as a text.
    pub(super) fn built_in() -> Self {
        Self {
            name: "ggmill's built-in text".into(),
            contents: BUILT_IN_TEXT.into(),
            file: None,
        }
    }

    /// Returns the text that the caller has `given` directly, if any, followed by the text of each of `files`.
    pub fn read_all(given: Option<&str>, files: &[PathBuf]) -> Result<Vec<Self>> {
        let mut texts = Vec::new();
        if let Some(contents) = given {
            texts.push(Self {
                name: "the given text".into(),
                contents: contents.into(),
                file: None,
            });
        }
        for path in files {
            texts.push(Self {
                name: display_name(path, files),
                contents: read_prompt(path)?,
                file: Some(path.clone()),
            });
        }
        Ok(texts)
    }

    /// Tokenizes the text, and cuts it into at most `max_chunks` chunks of exactly `context` tokens. If the model uses
    /// a BOS token, that replaces the first token of each chunk. As in llama-perplexity, the text must fill at least
    /// two chunks.
    ///
    /// This also truncates `contents`, so that no time is spent on tokenizing text that will not be used.
    pub fn cut_into_chunks(
        &mut self,
        tokenizer: &Tokenizer,
        context: usize,
        max_chunks: Option<usize>,
    ) -> Result<Vec<Vec<Token>>> {
        if context < MIN_CONTEXT || max_chunks == Some(0) {
            return Err(Error::Request(
                "there must be at least one chunk, of at least 4 tokens".into(),
            ));
        }
        let max_chunks = max_chunks.unwrap_or(usize::MAX);
        // This keeps one chunk more than is needed, since the tokens near the cut may differ from those of the whole
        // text.
        let tokens_needed = max_chunks.max(2).saturating_add(1).saturating_mul(context);
        let bytes_needed = tokens_needed.saturating_mul(tokenizer.vocabulary.longest());
        self.contents.truncate(self.contents.floor_char_boundary(bytes_needed));

        let tokens = tokenizer.encode_with_bos(&self.contents, Controls::AsText);
        if tokens.len() / 2 < context {
            return Err(Error::Refused {
                reason: Refusal::TextTooShort,
                path: self.file.clone(),
                message: diagnostic![
                    format!(
                        "the text has {}, but a context of {context} needs at least {}; give a longer text, or a smaller \
                         context with ",
                        text::count(tokens.len(), "token"),
                        context.saturating_mul(2)
                    ),
                    Setting::Context
                ],
            });
        }
        let mut chunks: Vec<Vec<Token>> = tokens.chunks_exact(context).take(max_chunks).map(Vec::from).collect();
        if let Some(bos) = tokenizer.bos_to_add() {
            for chunk in &mut chunks {
                chunk[0] = bos;
            }
        }
        Ok(chunks)
    }
}

/// Returns the name for the text at `path` in reports. It is the file name alone, unless another of `files` has the
/// same one.
fn display_name(path: &Path, files: &[PathBuf]) -> String {
    if path == "-" {
        return "standard input".into();
    }
    let is_ambiguous = files
        .iter()
        .any(|other| other != path && other.file_name() == path.file_name());
    match path.file_name() {
        Some(name) if !is_ambiguous => name.display().to_string(),
        _ => path.display().to_string(),
    }
}

/// Reads a UTF-8 file, or standard input for `-`. A byte-order mark is dropped, and CRLF becomes a plain line end.
pub fn read_text(path: &Path) -> Result<String> {
    if path == "-" {
        text::read_from(std::io::stdin(), Path::new("standard input"))
    } else {
        text::read(path)
    }
}

/// Reads a file as [`read_text`] does, but without its last line end, as llama.cpp reads a prompt.
pub fn read_prompt(path: &Path) -> Result<String> {
    let mut text = read_text(path)?;
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}
