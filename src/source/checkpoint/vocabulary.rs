//! Converts a checkpoint's tokenizer to GGUF's `tokenizer.*` metadata. This file has the two entry points that `open`
//! calls.
//!
//! [`convert`] writes the tokens (`original_tokenizer`), then the special tokens, chat templates and sampling defaults
//! (`generation_settings`), and then checks that the result tokenizes as the original does (`tokenizer_check`).
//! [`update_settings`] is for an adapter on a GGUF base that keeps its own vocabulary, and does only the second step.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::added_tokens;
use super::encoder_vocabulary;
use super::generation_settings;
use super::original_tokenizer::{JsonFile, OriginalTokenizer};
use super::special_tokens::AddsBosEos;
use super::tokenizer_check::{self, Differences, Reference};
use super::tokenizer_files::{GENERATION_CONFIG, TOKENIZER_CONFIG, TokenizerFiles, read_chat_templates};
use crate::arch::{Bert, Family};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::Metadata;
use crate::source::{Needs, SourceOptions};
use crate::tokenizer::{Token, Tokenizer};

/// The keys that make up a vocabulary in GGUF.
const VOCABULARY_KEYS: [&str; 7] = [
    "tokenizer.ggml.model",
    "tokenizer.ggml.pre",
    "tokenizer.ggml.tokens",
    "tokenizer.ggml.scores",
    "tokenizer.ggml.token_type",
    "tokenizer.ggml.merges",
    "tokenizer.ggml.add_space_prefix",
];

/// What a checkpoint's tokenizer does and GGUF cannot express.
#[derive(Clone, Debug, Default)]
pub(crate) struct TokenizerLosses {
    /// The kinds of text that get other token ids than from the original tokenizer, each as a short phrase.
    pub differing_texts: Vec<String>,
    /// The end tokens that will not end generation, because GGUF has keys for only three.
    pub end_tokens: Vec<Token>,
}

/// Replaces any vocabulary in `metadata` by the one in `files`, with one token for each of the `embedding_rows`.
///
/// If plain English gets other token ids than from the original tokenizer, it fails unless the options allow that.
pub(in crate::source) fn convert(
    files: &TokenizerFiles,
    embedding_rows: usize,
    options: &SourceOptions,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<TokenizerLosses> {
    if Bert::is_described_by(metadata) {
        return encoder_vocabulary::convert(files, embedding_rows, options, metadata, progress);
    }
    for key in VOCABULARY_KEYS {
        metadata.remove(key);
    }
    let folder = files.vocabulary_folder()?;
    let settings = files.read_settings()?;
    let architecture = metadata.architecture().in_file(&folder.given_path)?;
    let family = Family::named(&architecture).in_file(&folder.given_path)?;
    let class = tokenizer_class(&settings, &architecture);

    // The original is dropped at the end of this block, so that two large vocabularies are never in memory together.
    let (adds_bos_eos, baseline) = {
        let json_file = JsonFile::read(folder, class)?;
        let original = OriginalTokenizer::choose(folder, json_file.as_ref(), family)?;
        let added = original.write_vocabulary(&settings, embedding_rows, family, options, metadata, progress)?;
        (original.adds_bos_eos(), Baseline::record(&original, &added))
    };
    let (converted, end_tokens) = generation_settings::write(files, &settings, adds_bos_eos, metadata, progress)?;

    let (path, mut differences) = baseline.compare(&converted);
    add_differences_in_settings(&settings, class, &mut differences);
    // An adapter that is written by itself has no vocabulary, so the differences do not matter.
    if options.needs == Needs::Adapter {
        return Ok(TokenizerLosses::default());
    }
    Ok(TokenizerLosses {
        differing_texts: differences.report(&path, options.allow_tokenizer_mismatch, progress)?,
        end_tokens,
    })
}

/// Keeps the vocabulary of a GGUF model, but gives it the special tokens, chat templates and sampling defaults that its
/// adapters' folders have.
pub(in crate::source) fn update_settings(
    files: &TokenizerFiles,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<TokenizerLosses> {
    let has_config = files
        .first_folder_with(&[TOKENIZER_CONFIG, GENERATION_CONFIG])
        .is_some();
    if !has_config && read_chat_templates(files.folders)?.is_empty() {
        return Ok(TokenizerLosses::default());
    }
    let settings = files.read_settings()?;
    if let Some(folder) = files.first_folder_with(&[TOKENIZER_CONFIG]) {
        check_base_has_added_tokens(&settings, &folder.path(TOKENIZER_CONFIG), metadata)?;
    }
    let adds_bos_eos = AddsBosEos::from_gguf(metadata);
    let (_, end_tokens) = generation_settings::write(files, &settings, adds_bos_eos, metadata, progress)?;
    Ok(TokenizerLosses {
        end_tokens,
        ..TokenizerLosses::default()
    })
}

/// What is kept of the original tokenizer, to compare the converted one with. The path is the file that messages name.
enum Baseline {
    /// There is a tokenizer.json, and it has been run on sample texts.
    Json(PathBuf, Reference),
    /// There is only a tokenizer.model, which cannot be run here. Its settings show these differences.
    SentencePiece(PathBuf, Differences),
}

impl Baseline {
    fn record(original: &OriginalTokenizer, added: &[added_tokens::AddedToken]) -> Self {
        match original {
            OriginalTokenizer::Json { json, .. } | OriginalTokenizer::SentencePiece { json: Some(json), .. } => {
                Self::Json(json.path.into(), Reference::new(&json.tokenizer, added))
            }
            OriginalTokenizer::SentencePiece {
                path,
                model,
                json: None,
            } => Self::SentencePiece(path.clone(), model.differences_from_gguf()),
        }
    }

    /// Returns the original's file, and how the `converted` tokenizer differs from it.
    fn compare(self, converted: &Tokenizer) -> (PathBuf, Differences) {
        match self {
            Self::Json(path, reference) => (path, reference.compare(converted)),
            Self::SentencePiece(path, differences) => (path, differences),
        }
    }
}

/// Returns the name of the tokenizer's class in transformers, without any `Fast` at its end.
fn tokenizer_class<'a>(settings: &'a Json, architecture: &str) -> Option<&'a str> {
    match settings["tokenizer_class"].as_str() {
        Some(class) => Some(class.trim_end_matches("Fast")),
        // If the settings name no class, transformers takes the model family's.
        None if architecture.starts_with("qwen") => Some("Qwen2Tokenizer"),
        None => None,
    }
}

/// Adds the differences that come from tokenizer_config.json, which running tokenizer.json does not show.
fn add_differences_in_settings(settings: &Json, class: Option<&str>, differences: &mut Differences) {
    // These classes build their pre-tokenizer from the settings, whatever tokenizer.json says.
    if settings["add_prefix_space"] == true && matches!(class, Some("GPT2Tokenizer" | "Qwen2Tokenizer")) {
        differences.set_english_mismatch("the original puts a space before a text (add_prefix_space)".into());
    }
    if settings["split_special_tokens"] == true {
        let kind = "text that spells a special token, which the original splits (split_special_tokens)";
        differences.add_kind(kind.into());
    }
}

/// Fails if an adapter's tokenizer `settings`, which come from the file `path`, add tokens that the vocabulary in
/// `metadata` lacks.
fn check_base_has_added_tokens(settings: &Json, path: &Path, metadata: &Metadata) -> Result<()> {
    let vocabulary = Tokenizer::new(metadata).in_file(path)?.vocabulary;
    // Only the tokens' texts are needed, so it does not matter which ids the new ones get.
    let added = added_tokens::collect(&[], settings, |text| vocabulary.id(text), 0).in_file(path)?;
    let mut missing = Vec::new();
    for token in added {
        // GGUF stores a user-defined token with spaces in place of SentencePiece's `▁`.
        if vocabulary.id(&token.text).is_none() && vocabulary.id(&token.text.replace('▁', " ")).is_none() {
            missing.push(tokenizer_check::quoted(&token.text));
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let problem = format!(
        "the base lacks its tokens {}; put the adapter's tokenizer.json beside it, or use the base's checkpoint",
        text::abbreviated_list(&missing)
    );
    Err(Error::file(path, problem))
}
