//! Reads the texts that models are measured on, and cuts them into chunks of tokens as llama-perplexity does.

use std::path::{Path, PathBuf};

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::setting::Setting;
use crate::common::text;
use crate::tokenizer::{Controls, Token, Tokenizer};

/// Prose, dialogue, code and several languages, written for ggmill by a language model.
pub(super) const BUILT_IN_TEXT: &str = include_str!("built_in.txt");

/// A text, with the name that reports give it.
pub(crate) struct Text {
    pub name: String,
    pub contents: String,
    /// The file that it came from, which an error names.
    file: Option<PathBuf>,
}

impl Text {
    pub(super) fn built_in() -> Self {
        Self {
            name: "ggmill's built-in text".into(),
            contents: BUILT_IN_TEXT.into(),
            file: None,
        }
    }

    /// The text that a caller gave directly, if any, and then that of each file.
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
                name: name_among(path, files),
                contents: read_prompt(path)?,
                file: Some(path.clone()),
            });
        }
        Ok(texts)
    }

    /// Cuts the text into at most `most` whole chunks of `context` tokens, each of which starts as a text does. Drops the
    /// part of the text that is not needed for those.
    pub fn cut_into_chunks(
        &mut self,
        tokenizer: &Tokenizer,
        context: usize,
        most: Option<usize>,
    ) -> Result<Vec<Vec<Token>>> {
        if context < 4 || most == Some(0) {
            return Err(Error::Request(
                "there must be at least one chunk, of at least 4 tokens".into(),
            ));
        }
        let most = most.unwrap_or(usize::MAX);
        // This keeps a chunk more than is needed, since tokens may differ where the text is cut.
        let tokens_needed = most.max(2).saturating_add(1).saturating_mul(context);
        let bytes_needed = tokens_needed.saturating_mul(tokenizer.vocabulary.longest());
        self.contents.truncate(self.contents.floor_char_boundary(bytes_needed));

        let tokens = tokenizer.encode_from_start(&self.contents, Controls::AsText);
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
        let mut chunks: Vec<Vec<Token>> = tokens.chunks_exact(context).take(most).map(Vec::from).collect();
        if let Some(bos) = tokenizer.leading_token() {
            for chunk in &mut chunks {
                chunk[0] = bos;
            }
        }
        Ok(chunks)
    }
}

/// A file goes by its bare name, unless another of `files` has the same one.
fn name_among(path: &Path, files: &[PathBuf]) -> String {
    let has_namesake = files
        .iter()
        .any(|other| other != path && other.file_name() == path.file_name());
    match path.file_name() {
        _ if path == "-" => "standard input".into(),
        Some(name) if !has_namesake => name.display().to_string(),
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
