//! Converts the tokenizer of a BERT model, which is WordPiece or Unigram, to GGUF's `tokenizer.*` metadata.
//!
//! GGUF has one fixed pipeline for each of the two. A tokenizer.json with any other steps would give other token ids, and
//! is refused unless the options allow that.

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::added_tokens::{self, AddedToken};
use super::embedding_head::TRANSFORMER_CONFIG;
use super::token_table::{DEFAULT_SCORE, TokenTable};
use super::tokenizer_check::Differences;
use super::tokenizer_files::{TOKENIZER_JSON, TokenizerFiles, token_text};
use super::tokenizer_json::flatten_steps;
use super::vocabulary::TokenizerLosses;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::SourceOptions;
use crate::source::folder::Folder;
use crate::tokenizer::{Kind, Token, Tokenizer, token_key};

/// The file in which older checkpoints list a WordPiece vocabulary, with a token on each line.
const VOCAB_TXT: &str = "vocab.txt";
/// The start of a WordPiece token that continues a word.
const CONTINUATION: &str = "##";

/// The roles of special tokens. Each has its name in GGUF, its setting in tokenizer_config.json, and its usual text in
/// WordPiece and in Unigram.
const ROLES: [(&str, &str, [&str; 2]); 6] = [
    ("bos", "cls_token", ["[CLS]", "<s>"]),
    ("eos", "sep_token", ["[SEP]", "</s>"]),
    ("seperator", "sep_token", ["[SEP]", "</s>"]),
    ("unknown", "unk_token", ["[UNK]", "<unk>"]),
    ("padding", "pad_token", ["[PAD]", "<pad>"]),
    ("mask", "mask_token", ["[MASK]", "<mask>"]),
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "the vocabulary of a WordPiece or Unigram model")]
enum Vocab {
    /// The id of each token.
    WordPiece(FxHashMap<String, Token>),
    /// Each token with its score, in the order of the ids.
    Unigram(Vec<(String, f32)>),
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocab,
    continuing_subword_prefix: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    /// Only BPE has these, and its `vocab` looks like WordPiece's.
    merges: Option<serde::de::IgnoredAny>,
}

/// A parsed tokenizer.json.
#[derive(Deserialize)]
struct Original {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<Json>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
}

/// Writes the vocabulary in `folder` to `metadata`, with one token for each of the `embedding_rows`.
pub(super) fn convert(
    files: &TokenizerFiles,
    embedding_rows: usize,
    options: &SourceOptions,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<TokenizerLosses> {
    let folder = files.folders[0];
    let (original, file_name) = read_original(folder)?;
    let path = folder.path(file_name);
    if original.model.merges.is_some() {
        return Err(Error::file(
            &path,
            "it is a BPE tokenizer, and this family's are WordPiece or Unigram",
        ));
    }
    let settings = files.read_settings()?;
    let transformer_settings: Json = folder.read_json(TRANSFORMER_CONFIG)?.unwrap_or_default();
    let is_lowercased_first = transformer_settings["do_lower_case"] == true;

    let ids: FxHashMap<&str, Token> = match &original.model.vocab {
        Vocab::WordPiece(ids) => ids.iter().map(|(text, &id)| (&**text, id)).collect(),
        Vocab::Unigram(pieces) => pieces.iter().map(|(text, _)| &**text).zip(0..).collect(),
    };
    let first_free_id = ids.values().max().map_or(0, |last| last.saturating_add(1));
    let vocab_id = |text: &str| ids.get(text).copied();
    let mut added = added_tokens::collect(&original.added_tokens, &settings, vocab_id, first_free_id).in_file(&path)?;
    let role_ids = find_roles(&original, &settings, &ids, &mut added).in_file(&path)?;

    let mut table = original.token_table(embedding_rows);
    for note in table
        .insert_added_tokens(&mut added, options.drop_extra_tokens)
        .in_file(&path)?
    {
        progress.note(&format!("{}: {note}", path.display()));
    }
    let mut differences = Differences::default();
    if let Vocab::WordPiece(_) = original.model.vocab {
        metadata.set("tokenizer.ggml.model", "bert");
        table.write_without_scores(metadata);
        original.write_wordpiece_settings(&settings, is_lowercased_first, metadata, &mut differences);
    } else {
        metadata.set("tokenizer.ggml.model", "t5");
        table.write_with_scores(metadata);
        original
            .write_unigram_settings(metadata, &mut differences)
            .in_file(&path)?;
        if is_lowercased_first {
            differences.set_english_mismatch(format!("{TRANSFORMER_CONFIG} has the text put in lower case"));
        }
    }
    metadata.set("tokenizer.ggml.pre", "default");
    metadata.set("tokenizer.ggml.add_bos_token", true);
    metadata.set("tokenizer.ggml.add_eos_token", true);
    for (role, id) in role_ids {
        if (id as usize) < embedding_rows {
            metadata.set(token_key(role), id);
        }
    }
    // This finds what is wrong with the result, such as a damaged table of the normalizer.
    Tokenizer::new(metadata).in_file(&path)?;
    Ok(TokenizerLosses {
        differing_texts: differences.report(&path, options.allow_tokenizer_mismatch, progress)?,
        end_tokens: Vec::new(),
    })
}

/// Reads tokenizer.json, or else builds the one that transformers would make of vocab.txt. It also returns the file's name.
fn read_original(folder: &Folder) -> Result<(Original, &'static str)> {
    if let Some(original) = folder.read_json(TOKENIZER_JSON)? {
        return Ok((original, TOKENIZER_JSON));
    }
    let Some(lines) = folder.read_text(VOCAB_TXT)? else {
        return Err(Error::file(
            &folder.given_path,
            "it has neither tokenizer.json nor vocab.txt",
        ));
    };
    let original = Original {
        model: Model {
            vocab: Vocab::WordPiece(lines.lines().map(String::from).zip(0..).collect()),
            continuing_subword_prefix: None,
            byte_fallback: false,
            merges: None,
        },
        added_tokens: Vec::new(),
        normalizer: json!({"type": "BertNormalizer"}),
        pre_tokenizer: json!({"type": "BertPreTokenizer"}),
    };
    Ok((original, VOCAB_TXT))
}

/// Finds the token for each of [`ROLES`], and adds any that is not yet among the `added` tokens to those.
fn find_roles(
    original: &Original,
    settings: &Json,
    ids: &FxHashMap<&str, Token>,
    added: &mut Vec<AddedToken>,
) -> Result<Vec<(&'static str, Token)>, String> {
    let is_unigram = matches!(original.model.vocab, Vocab::Unigram(_));
    let mut role_ids = Vec::new();
    for (role, setting, usual_texts) in ROLES {
        let text = token_text(&settings[setting]).unwrap_or(usual_texts[usize::from(is_unigram)]);
        if let Some(token) = added.iter().find(|token| token.text == text) {
            role_ids.push((role, token.id));
        } else if let Some(&id) = ids.get(text) {
            added.push(AddedToken {
                text: text.into(),
                id,
                is_special: true,
                listed_id: None,
            });
            role_ids.push((role, id));
        } else if !matches!(role, "padding" | "mask") {
            return Err(format!("it lacks its {setting}, {text:.60?}"));
        }
    }
    Ok(role_ids)
}

impl Original {
    fn token_table(&self, embedding_rows: usize) -> TokenTable<'_> {
        let mut table = TokenTable::new(embedding_rows);
        match &self.model.vocab {
            Vocab::Unigram(pieces) => {
                for (id, (text, score)) in (0..).zip(pieces) {
                    table.insert(id, text, Kind::Normal, *score);
                }
            }
            // GGUF marks the tokens that start a word, where WordPiece marks those that continue one.
            Vocab::WordPiece(ids) => {
                for (text, &id) in ids {
                    let marked = match text.strip_prefix(CONTINUATION) {
                        Some(rest) if !rest.is_empty() => rest.to_owned(),
                        _ => format!("▁{text}"),
                    };
                    table.insert(id, marked, Kind::Normal, DEFAULT_SCORE);
                }
            }
        }
        table
    }

    /// Returns the steps of the normalizer, and then those of the pre-tokenizer.
    fn steps(&self) -> Vec<&Json> {
        [
            flatten_steps(&self.normalizer, "normalizers"),
            flatten_steps(&self.pre_tokenizer, "pretokenizers"),
        ]
        .concat()
    }

    /// Writes whether text is put in lower case, and whether it loses its accents.
    fn write_wordpiece_settings(
        &self,
        settings: &Json,
        is_lowercased_first: bool,
        metadata: &mut Metadata,
        differences: &mut Differences,
    ) {
        let steps = self.steps();
        let has_usual_steps = matches!(steps[..], [first, second] if first["type"] == "BertNormalizer" && second["type"] == "BertPreTokenizer");
        if !has_usual_steps || self.model.continuing_subword_prefix.as_deref().unwrap_or(CONTINUATION) != CONTINUATION {
            differences.set_english_mismatch("the original does not normalize and cut a text as BERT does".into());
        }
        // BERT's own class in transformers builds its normalizer from the settings, whatever tokenizer.json says.
        let is_rebuilt = settings["tokenizer_class"]
            .as_str()
            .is_none_or(|class| class.contains("Bert"));
        let normalizer = steps.first().copied().unwrap_or(&Json::Null);
        let setting = |in_settings: &str, in_normalizer: &str| {
            if is_rebuilt {
                settings[in_settings].as_bool()
            } else {
                normalizer[in_normalizer].as_bool()
            }
        };
        let lowercases = setting("do_lower_case", "lowercase").unwrap_or(true);
        let strips_accents = setting("strip_accents", "strip_accents").unwrap_or(lowercases);
        if setting("tokenize_chinese_chars", "handle_chinese_chars") == Some(false) {
            differences.add_kind("Chinese and Japanese text, which the original does not cut into characters".into());
        }
        metadata.set("tokenizer.ggml.normalizer.lowercase", lowercases || is_lowercased_first);
        metadata.set("tokenizer.ggml.normalizer.strip_accents", strips_accents);
        metadata.set("tokenizer.ggml.add_sep_token", false);
    }

    /// Writes SentencePiece's table for normalizing text, and how spaces are treated.
    fn write_unigram_settings(&self, metadata: &mut Metadata, differences: &mut Differences) -> Result<(), String> {
        let mut adds_space_prefix = false;
        let mut removes_extra_whitespace = false;
        for step in self.steps() {
            match step["type"].as_str().unwrap_or_default() {
                "Precompiled" => {
                    let table = base64::decode(step["precompiled_charsmap"].as_str().unwrap_or_default())
                        .map_err(|error| format!("its precompiled_charsmap is damaged: {error}"))?;
                    metadata.set(
                        "tokenizer.ggml.precompiled_charsmap",
                        Value::array(ValueType::U8, table),
                    );
                }
                "Metaspace" => {
                    adds_space_prefix = step["add_prefix_space"] != false && step["prepend_scheme"] != "never";
                }
                "WhitespaceSplit" | "Strip" => removes_extra_whitespace = true,
                "Replace" if step["pattern"]["Regex"] == " {2,}" => removes_extra_whitespace = true,
                other => differences.set_english_mismatch(format!("the original has the step {other:.40}")),
            }
        }
        if self.model.byte_fallback {
            differences.add_kind("characters outside the vocabulary, which the original spells in bytes".into());
        }
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space_prefix);
        metadata.set("tokenizer.ggml.remove_extra_whitespaces", removes_extra_whitespace);
        metadata.set("tokenizer.ggml.add_sep_token", true);
        Ok(())
    }
}
