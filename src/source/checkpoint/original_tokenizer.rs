//! Chooses which of a checkpoint's tokenizer files to convert, and writes its tokens, scores and merges as GGUF keys.
//!
//! A checkpoint may have SentencePiece's tokenizer.model, the tokenizer.json of Hugging Face's `tokenizers` library, or
//! vocab.json with merges.txt, and often has several. The files decide which of llama.cpp's tokenizer models the result
//! uses. `vocabulary` calls this as the first step of converting a tokenizer.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::added_tokens::{self, AddedToken};
use super::sentencepiece::SentencePiece;
use super::special_tokens::AddsBosEos;
use super::token_table::{DEFAULT_SCORE, TokenTable};
use super::tokenizer_files::{SENTENCEPIECE_MODEL, TOKENIZER_JSON, VOCAB_JSON};
use super::tokenizer_json::{self, TokenizerJson};
use crate::arch::Family;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::folder::Folder;
use crate::source::{PreTokenizer, SourceOptions};
use crate::tokenizer::{Kind, Token};

/// The score of a token that no merge produces, when scores are derived from merges. It is below that of any merge.
const NO_MERGE_SCORE: f32 = -1e9;

/// The text of a tokenizer.json, which the parsed form borrows from.
pub(super) struct JsonFile {
    /// The file that messages name. It is vocab.json if the text was built from that.
    path: PathBuf,
    text: String,
}

impl JsonFile {
    /// Reads tokenizer.json. If the folder has neither that nor tokenizer.model, this builds the tokenizer.json that
    /// the tokenizer `class` of transformers would make from vocab.json and merges.txt.
    pub fn read(folder: &Folder, class: Option<&str>) -> Result<Option<Self>> {
        if let Some(text) = folder.read_text(TOKENIZER_JSON)? {
            let path = folder.path(TOKENIZER_JSON);
            return Ok(Some(Self { path, text }));
        }
        let Some(vocab) = folder.read_text(VOCAB_JSON)? else {
            return Ok(None);
        };
        if folder.has(SENTENCEPIECE_MODEL) {
            return Ok(None);
        }
        let Some(merges) = folder.read_text("merges.txt")? else {
            return Err(Error::file(&folder.given_path, "it has vocab.json, but no merges.txt"));
        };
        let text = tokenizer_json::from_vocab_and_merges(&vocab, &merges, class).in_file(&folder.path("merges.txt"))?;
        let path = folder.path(VOCAB_JSON);
        Ok(Some(Self { path, text }))
    }

    fn parse(&self) -> Result<ParsedJson<'_>> {
        Ok(ParsedJson {
            path: &self.path,
            tokenizer: TokenizerJson::parse(&self.text).in_file(&self.path)?,
        })
    }
}

/// A parsed tokenizer.json, with the file that messages name.
pub(super) struct ParsedJson<'a> {
    pub path: &'a Path,
    pub tokenizer: TokenizerJson<'a>,
}

/// The tokenizer models of llama.cpp that a tokenizer.json can become. Each is a value of `tokenizer.ggml.model`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GgufModel {
    /// "gpt2" is byte-level BPE, with a list of merges and a named pre-tokenizer.
    Gpt2,
    /// "llama" is SentencePiece's BPE, on characters with byte fallback. It has a score for each token, and no merges.
    Llama,
    /// "gemma4" is BPE on characters with byte fallback too, but has a list of merges.
    Gemma4,
}

impl GgufModel {
    /// Picks the model for a tokenizer.json. The family only chooses between the last two, where both would fit.
    fn for_json(json: &TokenizerJson, family: &Family) -> Self {
        if !json.is_sentencepiece_style() {
            Self::Gpt2
        } else if family.uses_character_bpe && !json.adds_prefix_space() {
            Self::Gemma4
        } else {
            Self::Llama
        }
    }
}

/// A checkpoint's tokenizer, parsed from the file that its tokens are taken from.
pub(super) enum OriginalTokenizer<'a> {
    /// The tokens and their scores come from tokenizer.model.
    SentencePiece {
        path: PathBuf,
        model: SentencePiece,
        /// A tokenizer.json with the same tokens, if there is one. It supplies the added tokens.
        json: Option<ParsedJson<'a>>,
    },
    /// The tokens and merges come from tokenizer.json.
    Json {
        json: ParsedJson<'a>,
        gguf_model: GgufModel,
    },
}

impl<'a> OriginalTokenizer<'a> {
    /// Chooses between the folder's tokenizer.model and `json_file`. If one of them is damaged, the other is used.
    ///
    /// tokenizer.model is preferred, because it has the scores that tokenizer.json lacks. But transformers reads
    /// tokenizer.json, so that wins if a fine-tune has changed its tokens and left tokenizer.model as it was.
    pub fn choose(folder: &Folder, json_file: Option<&'a JsonFile>, family: &Family) -> Result<Self> {
        let parsed = match json_file {
            Some(file) => file.parse(),
            None => Err(Error::file(&folder.given_path, "it has no tokenizer.json")),
        };
        let json = match parsed {
            Ok(json) => json,
            Err(json_error) => {
                let Some(path) = folder.small_file(SENTENCEPIECE_MODEL)? else {
                    return Err(json_error);
                };
                return Ok(Self::SentencePiece {
                    model: SentencePiece::read(&path)?,
                    path,
                    json: None,
                });
            }
        };
        let gguf_model = GgufModel::for_json(&json.tokenizer, family);
        if gguf_model != GgufModel::Gemma4
            && let Some(path) = folder.small_file(SENTENCEPIECE_MODEL)?
            && let Ok(model) = SentencePiece::read(&path)
            && json.tokenizer.has_same_tokens_as(&model)
        {
            return Ok(Self::SentencePiece {
                path,
                model,
                json: Some(json),
            });
        }
        Ok(Self::Json { json, gguf_model })
    }

    /// Returns whether tokenizer.json adds BOS and EOS to a text, if there is such a file and it says.
    pub fn adds_bos_eos(&self) -> Option<AddsBosEos> {
        match self {
            Self::SentencePiece { json, .. } => json.as_ref()?.tokenizer.adds_bos_eos(),
            Self::Json { json, .. } => json.tokenizer.adds_bos_eos(),
        }
    }

    /// Writes a vocabulary with one token for each of the `embedding_rows`, and returns the added tokens that are in
    /// it. `settings` is the content of tokenizer_config.json.
    pub fn write_vocabulary(
        &self,
        settings: &Json,
        embedding_rows: usize,
        family: &Family,
        options: &SourceOptions,
        metadata: &mut Metadata,
        progress: &dyn Progress,
    ) -> Result<Vec<AddedToken>> {
        let mut table = TokenTable::new(embedding_rows);
        let (path, added) = match self {
            Self::SentencePiece { path, model, json } => {
                insert_sentencepiece_tokens(model, &mut table);
                let json = json.as_ref().map(|json| &json.tokenizer);
                (path.as_path(), sentencepiece_added_tokens(model, json, settings))
            }
            Self::Json { json, gguf_model } => {
                insert_json_tokens(&json.tokenizer, *gguf_model, &mut table);
                (json.path, json_added_tokens(&json.tokenizer, settings))
            }
        };
        let mut added = added.in_file(path)?;
        let notes = table
            .insert_added_tokens(&mut added, options.drop_extra_tokens)
            .in_file(path)?;
        for note in notes {
            progress.note(&format!("{}: {note}", path.display()));
        }

        match self {
            Self::SentencePiece { model, json, .. } => {
                let default = match json {
                    Some(json) => json.tokenizer.adds_prefix_space(),
                    None => model.adds_prefix_space(),
                };
                let adds_prefix_space = settings["add_prefix_space"].as_bool().unwrap_or(default);
                write_llama_keys(table, adds_prefix_space, metadata);
            }
            Self::Json { json, gguf_model } => {
                let json = &json.tokenizer;
                match gguf_model {
                    GgufModel::Llama => write_llama_keys(table, json.adds_prefix_space(), metadata),
                    GgufModel::Gemma4 => write_gemma4_keys(table, json, metadata),
                    GgufModel::Gpt2 => {
                        let pre_tokenizer = match options.pre_tokenizer {
                            Some(PreTokenizer(name)) => name,
                            None => json.recognize_pre_tokenizer(family.pre_tokenizers).in_file(path)?.names[0],
                        };
                        write_gpt2_keys(table, json, pre_tokenizer, metadata);
                    }
                }
            }
        }
        Ok(added)
    }
}

fn insert_sentencepiece_tokens<'a>(model: &'a SentencePiece, table: &mut TokenTable<'a>) {
    for (id, piece) in (0..).zip(&model.pieces) {
        let kind = piece.kind.map_or(Kind::Normal, Kind::from_id);
        table.insert(id, &piece.text, kind, piece.score);
    }
}

/// Collects the tokens that `json` and `settings` add to a SentencePiece model.
fn sentencepiece_added_tokens(
    model: &SentencePiece,
    json: Option<&TokenizerJson>,
    settings: &Json,
) -> Result<Vec<AddedToken>, String> {
    let listed_in_json: &[Json] = match json {
        Some(json) => &json.added_tokens,
        None => &[],
    };
    let piece_count = model.pieces.len() as Token;
    let mut ids = FxHashMap::default();
    for (id, piece) in (0..).zip(&model.pieces) {
        ids.insert(piece.text.as_str(), id);
    }
    // A fine-tune may have renamed an unused piece, which tokenizer.json then lists under the id of that piece.
    for token in listed_in_json {
        if let Some(text) = token["content"].as_str()
            && let Some(id) = token["id"].as_u64()
            && id < u64::from(piece_count)
        {
            ids.insert(text, id as Token);
        }
    }
    added_tokens::collect(listed_in_json, settings, |text| ids.get(text).copied(), piece_count)
}

fn insert_json_tokens<'a>(json: &'a TokenizerJson, gguf_model: GgufModel, table: &mut TokenTable<'a>) {
    for (token, &id) in &json.model.vocab {
        let text = token.as_str();
        let (kind, score) = match gguf_model {
            GgufModel::Gpt2 => (Kind::Normal, DEFAULT_SCORE),
            GgufModel::Llama => (Kind::of_plain(text), NO_MERGE_SCORE),
            GgufModel::Gemma4 => (Kind::of_plain(text), DEFAULT_SCORE),
        };
        table.insert(id, text, kind, score);
    }
    if gguf_model == GgufModel::Llama {
        // This model has no merges, so each token's score is minus the rank of the merge that produces it. The loop
        // runs backwards so that the earliest merge counts, if there are several.
        for (rank, merge) in json.model.merges.iter().enumerate().rev() {
            let (left, right) = merge.pair();
            if let Some(id) = json.vocab_id(&[left, right].concat()) {
                table.set_score(id, -(rank as f32));
            }
        }
    }
}

/// Collects the tokens that `json` and `settings` add to the BPE model in `json`.
fn json_added_tokens(json: &TokenizerJson, settings: &Json) -> Result<Vec<AddedToken>, String> {
    let first_free_id = json.model.vocab.values().max().map_or(0, |last| last.saturating_add(1));
    added_tokens::collect(&json.added_tokens, settings, |text| json.vocab_id(text), first_free_id)
}

fn write_llama_keys(table: TokenTable, adds_prefix_space: bool, metadata: &mut Metadata) {
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.pre", "default");
    table.write_with_scores(metadata);
    metadata.set("tokenizer.ggml.add_space_prefix", adds_prefix_space);
}

fn write_gemma4_keys(table: TokenTable, json: &TokenizerJson, metadata: &mut Metadata) {
    metadata.set("tokenizer.ggml.model", "gemma4");
    table.write_with_scores(metadata);
    write_merges(json, metadata);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
}

fn write_gpt2_keys(table: TokenTable, json: &TokenizerJson, pre_tokenizer: &str, metadata: &mut Metadata) {
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", pre_tokenizer);
    table.write_without_scores(metadata);
    write_merges(json, metadata);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
}

/// Writes each merge as its two tokens with a space between them. A space inside a token becomes `Ġ`, which is how
/// byte-level BPE spells it.
fn write_merges(json: &TokenizerJson, metadata: &mut Metadata) {
    let merges = json.model.merges.iter().map(|merge| {
        let (left, right) = merge.pair();
        format!("{} {}", left.replace(' ', "Ġ"), right.replace(' ', "Ġ"))
    });
    metadata.set("tokenizer.ggml.merges", Value::array(ValueType::String, merges));
}
