//! A checkpoint's tokens, as GGUF's `tokenizer.ggml.*` keys.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::sentencepiece::SentencePiece;
use super::tokenizer_json::TokenizerJson;
use super::{Folder, probe, roles};
use crate::arch::Config;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::pre_tokenizer::Rule;
use crate::tokenizer::{Kind, Token, Tokenizer};

const ADDED_SCORE: f32 = -1000.0;
const FILLER_SCORE: f32 = -10000.0;
/// Special tokens of Gemma 4 that its chat format needs to see in the text.
const GEMMA4_VISIBLE: &[&str] = &[
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

struct Entry<'a> {
    text: Cow<'a, str>,
    kind: Kind,
    score: f32,
}

/// One slot for each row of the embedding.
struct Table<'a> {
    entries: Vec<Option<Entry<'a>>>,
    surplus: BTreeMap<Token, String>,
}

impl<'a> Table<'a> {
    fn put(&mut self, id: Token, text: impl Into<Cow<'a, str>>, kind: Kind, score: f32) {
        let text = text.into();
        match self.entries.get_mut(id as usize) {
            Some(slot) => *slot = Some(Entry { text, kind, score }),
            None => drop(self.surplus.insert(id, format!("{text:?} ({id})"))),
        }
    }

    fn put_added(&mut self, id: Token, text: &str, special: bool) {
        let wrapped = |open, close| text.starts_with(open) && text.ends_with(close);
        let looks_special = wrapped("<|", "|>") || wrapped("<｜", "｜>") || wrapped("<unused", ">");
        let is_control = special || looks_special || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text);
        if is_control && !GEMMA4_VISIBLE.contains(&text) {
            self.put(id, text.to_owned(), Kind::Control, ADDED_SCORE);
        } else {
            self.put(id, text.replace('▁', " "), Kind::UserDefined, ADDED_SCORE);
        }
    }

    fn write(self, with_scores: bool, metadata: &mut Metadata) -> Result<(), String> {
        if !self.surplus.is_empty() {
            let rows = self.entries.len();
            let tokens = text::some_of(&Vec::from_iter(self.surplus.values()));
            return Err(format!(
                "the embedding has {rows} rows, which leaves none for the tokens {tokens}"
            ));
        }
        let filler = |id| Entry {
            text: format!("[PAD{id}]").into(),
            kind: Kind::Unused,
            score: FILLER_SCORE,
        };
        let entries: Vec<_> = self
            .entries
            .into_iter()
            .enumerate()
            .map(|(id, entry)| entry.unwrap_or_else(|| filler(id)))
            .collect();
        metadata.set(
            "tokenizer.ggml.tokens",
            Value::array(ValueType::String, entries.iter().map(|entry| &*entry.text)),
        );
        if with_scores {
            metadata.set(
                "tokenizer.ggml.scores",
                Value::array(ValueType::F32, entries.iter().map(|entry| entry.score)),
            );
        }
        metadata.set(
            "tokenizer.ggml.token_type",
            Value::array(ValueType::I32, entries.iter().map(|entry| entry.kind as i32)),
        );
        Ok(())
    }
}

pub(super) fn write(
    folder: Folder,
    config: &Config,
    rows: usize,
    pre_tokenizer: Option<&str>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<()> {
    let settings: Json = folder.json("tokenizer_config.json")?.unwrap_or_default();
    let json_path = folder.path("tokenizer.json");
    let json_text = folder
        .find("tokenizer.json")?
        .map(|path| text::read(&path))
        .transpose()?;
    let json = json_text.as_deref().map(TokenizerJson::parse).transpose();
    let is_gemma4 = metadata.architecture().is_ok_and(|name| name == "gemma4");
    let table = Table {
        entries: (0..rows).map(|_| None).collect(),
        surplus: BTreeMap::new(),
    };

    let json = if let Some(path) = folder.find("tokenizer.model")?.filter(|_| !is_gemma4) {
        let added = folder.json("added_tokens.json")?.unwrap_or_default();
        from_sentencepiece(&SentencePiece::read(&path)?, &added, &settings, table, metadata).in_file(&path)?;
        json.ok().flatten()
    } else {
        let json = json
            .in_file(&json_path)?
            .ok_or_else(|| Error::file(folder.0, "it has neither tokenizer.json nor tokenizer.model"))?;
        from_json(&json, is_gemma4, pre_tokenizer, table, metadata).in_file(&json_path)?;
        Some(json)
    };

    let framing = json.as_ref().and_then(TokenizerJson::frames_text);
    let reference = json.map(|json| probe::reference_ids(&json));
    drop(json_text);
    roles::write_framing(folder, &settings, framing, metadata)?;
    let tokenizer = Tokenizer::new(metadata).in_file(folder.0)?;
    roles::write_ids(folder, config, &settings, tokenizer, metadata, progress)?;
    if let Some(warning) = reference.and_then(|reference| probe::compare(reference, metadata)) {
        progress.note(&format!("{}: {warning}", json_path.display()));
    }
    Ok(())
}

fn from_sentencepiece<'a>(
    model: &'a SentencePiece,
    added: &BTreeMap<String, Token>,
    settings: &Json,
    mut table: Table<'a>,
    metadata: &mut Metadata,
) -> Result<(), String> {
    for (piece, id) in model.pieces.iter().zip(0..) {
        table.put(
            id,
            &piece.text,
            piece.kind.map_or(Kind::Normal, Kind::from_id),
            piece.score,
        );
    }
    for (text, &id) in added {
        table.put_added(id, text, false);
    }
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let (Ok(id), Some(text)) = (id.parse(), token["content"].as_str()) {
            table.put_added(id, text, token["special"] == true);
        }
    }
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.pre", "default");
    table.write(true, metadata)?;
    metadata.set(
        "tokenizer.ggml.add_space_prefix",
        settings["add_prefix_space"].as_bool().unwrap_or(model.prefixes_space()),
    );
    Ok(())
}

fn from_json<'a>(
    json: &'a TokenizerJson,
    is_gemma4: bool,
    pre_tokenizer: Option<&str>,
    mut table: Table<'a>,
    metadata: &mut Metadata,
) -> Result<(), String> {
    let has_byte_tokens = is_gemma4 || json.model.byte_fallback;
    for (text, &id) in &json.model.vocab {
        table.put(
            id,
            &*text.0,
            if has_byte_tokens {
                Kind::of_plain(&text.0)
            } else {
                Kind::Normal
            },
            ADDED_SCORE,
        );
    }
    let merges = json.model.merges.iter().map(|merge| merge.parts());
    let by_score = has_byte_tokens && !is_gemma4;
    if by_score {
        // This scheme has no merges, so their order must live on in the scores. The earliest merge to a token counts.
        table.entries.iter_mut().flatten().for_each(|entry| entry.score = -1e9);
        for (rank, (left, right)) in merges.clone().enumerate().rev() {
            let id = json
                .model
                .vocab
                .get(&super::tokenizer_json::Text([left, right].concat().into()));
            if let Some(Some(entry)) = id.and_then(|&id| table.entries.get_mut(id as usize)) {
                entry.score = -(rank as f32);
            }
        }
    }
    for token in &json.added_tokens {
        let id = token["id"].as_u64().and_then(|id| Token::try_from(id).ok());
        let (id, text) = id
            .zip(token["content"].as_str())
            .ok_or_else(|| format!("the added token {token} lacks an id or a text"))?;
        table.put_added(id, text, token["special"] == true);
    }

    metadata.set(
        "tokenizer.ggml.model",
        if is_gemma4 {
            "gemma4"
        } else if by_score {
            "llama"
        } else {
            "gpt2"
        },
    );
    if by_score {
        metadata.set("tokenizer.ggml.pre", "default");
    } else if !is_gemma4 {
        metadata.set(
            "tokenizer.ggml.pre",
            pre_tokenizer.map_or_else(|| json.pre_tokenizer(), Rule::named)?.names[0],
        );
    }
    table.write(has_byte_tokens, metadata)?;
    if !by_score {
        let joined = merges.map(|(left, right)| format!("{} {}", left.replace(' ', "Ġ"), right.replace(' ', "Ġ")));
        metadata.set("tokenizer.ggml.merges", Value::array(ValueType::String, joined));
    }
    metadata.set("tokenizer.ggml.add_space_prefix", by_score && json.prefixes_space());
    Ok(())
}
