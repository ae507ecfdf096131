//! A checkpoint's tokens, as GGUF's `tokenizer.*` keys.

use std::path::PathBuf;

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::added_tokens::{self, AddedToken};
use super::sentencepiece::SentencePiece;
use super::token_table::{ADDED_SCORE, TokenTable};
pub(in crate::source) use super::tokenizer_files::Files;
use super::tokenizer_json::{self, TokenizerJson};
use super::{probe, roles};
use crate::arch::Family;
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::Options;
use crate::source::folder::Folder;
use crate::tokenizer::pre_tokenizer::Rule;
use crate::tokenizer::{Kind, Token};

/// tokenizer.json's path and text; or else those of the one that transformers would make of vocab.json and merges.txt.
fn json_text(folder: &Folder, settings: &Json, architecture: &str) -> Result<Option<(PathBuf, String)>> {
    if let Some(text) = folder.text("tokenizer.json")? {
        return Ok(Some((folder.path("tokenizer.json"), text)));
    }
    let Some(vocabulary) = folder.text("vocab.json")?.filter(|_| !folder.has("tokenizer.model")) else {
        return Ok(None);
    };
    let merges = folder
        .text("merges.txt")?
        .ok_or_else(|| Error::file(&folder.given, "it has vocab.json, but no merges.txt"))?;
    let class = if architecture.starts_with("qwen") {
        Some("Qwen2Tokenizer")
    } else {
        settings["tokenizer_class"].as_str()
    };
    Ok(Some((
        folder.path("vocab.json"),
        tokenizer_json::assemble(&vocabulary, &merges, class),
    )))
}

/// Replaces any vocabulary that `metadata` has by one of `rows` tokens.
pub(in crate::source) fn write(
    files: &Files,
    rows: usize,
    options: &Options,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<()> {
    let old_keys = Vec::from_iter(
        metadata
            .iter()
            .map(|(key, _)| key.to_owned())
            .filter(|key| key.starts_with("tokenizer.")),
    );
    old_keys.iter().for_each(|key| drop(metadata.remove(key)));
    let folder = files.vocabulary_folder()?;
    let settings = files.settings()?;
    let architecture = metadata.architecture().in_file(&folder.given)?;
    let is_gemma4 = architecture == "gemma4";

    let text = json_text(folder, &settings, &architecture)?;
    let json = text
        .as_ref()
        .map(|(path, text)| TokenizerJson::parse(text).in_file(path))
        .transpose();
    let model_path = folder.find("tokenizer.model")?.filter(|_| !is_gemma4);
    // tokenizer.model has the scores, which tokenizer.json lacks. But transformers reads tokenizer.json, so that wins if
    // a fine-tune has changed only it.
    let pieces = match (model_path.as_deref().map(SentencePiece::read), &json) {
        (Some(pieces), Ok(Some(json))) => pieces.ok().filter(|pieces| json.is_made_from(pieces)),
        (pieces, _) => pieces.transpose()?,
    };
    let json = if pieces.is_some() {
        json.unwrap_or_default()
    } else {
        json?
    };
    let path = model_path
        .filter(|_| pieces.is_some())
        .or(text.as_ref().map(|(path, _)| path.clone()));
    let path = path.ok_or_else(|| Error::file(&folder.given, "it has no tokenizer.json"))?;

    let mut table = TokenTable::new(rows);
    let in_json = json.as_ref().map_or(&[][..], |json| &json.added_tokens);
    let mut added = match (&pieces, &json) {
        (Some(pieces), _) => put_pieces(pieces, in_json, &settings, &mut table),
        (None, Some(json)) => put_json(json, is_gemma4, &settings, &mut table),
        (None, None) => unreachable!("there is a path"),
    }
    .in_file(&path)?;
    for note in table.put_added(&mut added, options.drops_extra_tokens).in_file(&path)? {
        progress.note(&format!("{}: {note}", path.display()));
    }
    match (&pieces, &json) {
        (None, Some(json)) => write_json(json, is_gemma4, options.pre_tokenizer, table, metadata).in_file(&path)?,
        _ => {
            let prefixes_space = settings["add_prefix_space"]
                .as_bool()
                .or(json.as_ref().map(TokenizerJson::prefixes_space))
                .or(pieces.as_ref().map(SentencePiece::prefixes_space));
            write_by_score(table, prefixes_space.unwrap_or(true), metadata);
        }
    }

    let is_byte_level = metadata.optional("tokenizer.ggml.model") == Ok(Some("gpt2".to_owned()));
    for (key, is_lost) in [("add_prefix_space", is_byte_level), ("split_special_tokens", true)] {
        if is_lost && settings[key] == true {
            progress.note(&format!(
                "GGUF cannot express {key} for this tokenizer, so some texts get other ids than in transformers"
            ));
        }
    }
    let framing = json.as_ref().and_then(TokenizerJson::frames_text);
    let reference = json.map(|json| probe::reference_ids(&json, &added));
    let json_path = text.map(|(path, _)| path);
    roles::write(files, &settings, framing, metadata, progress)?;
    if let Some((path, warning)) = json_path.zip(reference.and_then(|reference| probe::compare(reference, metadata))) {
        progress.note(&format!("{}: {warning}", path.display()));
    }
    Ok(())
}

/// Returns the tokens that are still to be added.
fn put_pieces<'a>(
    model: &'a SentencePiece,
    in_json: &[Json],
    settings: &Json,
    table: &mut TokenTable<'a>,
) -> Result<Vec<AddedToken>, String> {
    let mut ids = FxHashMap::default();
    for (piece, id) in model.pieces.iter().zip(0..) {
        table.put(
            id,
            &piece.text,
            piece.kind.map_or(Kind::Normal, Kind::from_id),
            piece.score,
        );
        ids.insert(&*piece.text, id);
    }
    // A fine-tune may have renamed a spare piece in tokenizer.json, which lists such a token under the piece's id.
    let count = model.pieces.len() as Token;
    let renamed = in_json
        .iter()
        .filter_map(|token| token["content"].as_str().zip(token["id"].as_u64()));
    let renamed = FxHashMap::from_iter(
        renamed
            .filter(|&(_, id)| id < count.into())
            .map(|(text, id)| (text, id as Token)),
    );
    added_tokens::collect(
        in_json,
        settings,
        |text| renamed.get(text).or(ids.get(text)).copied(),
        count,
    )
}

/// Returns the tokens that are still to be added.
fn put_json<'a>(
    json: &'a TokenizerJson,
    is_gemma4: bool,
    settings: &Json,
    table: &mut TokenTable<'a>,
) -> Result<Vec<AddedToken>, String> {
    let has_byte_tokens = is_gemma4 || json.model.byte_fallback;
    let by_score = has_byte_tokens && !is_gemma4;
    for (text, &id) in &json.model.vocab {
        let kind = if has_byte_tokens {
            Kind::of_plain(&text.0)
        } else {
            Kind::Normal
        };
        table.put(id, &*text.0, kind, if by_score { -1e9 } else { ADDED_SCORE });
    }
    if by_score {
        // This scheme has no merges, so their order must live on in the scores. The earliest merge to a token counts.
        for (rank, (left, right)) in json.model.merges.iter().map(|merge| merge.parts()).enumerate().rev() {
            json.id(&[left, right].concat())
                .into_iter()
                .for_each(|id| table.set_score(id, -(rank as f32)));
        }
    }
    let first_free = json.model.vocab.values().max().map_or(0, |last| last.saturating_add(1));
    added_tokens::collect(&json.added_tokens, settings, |text| json.id(text), first_free)
}

fn write_by_score(table: TokenTable, prefixes_space: bool, metadata: &mut Metadata) {
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.pre", "default");
    table.write(true, metadata);
    metadata.set("tokenizer.ggml.add_space_prefix", prefixes_space);
}

fn write_json(
    json: &TokenizerJson,
    is_gemma4: bool,
    pre_tokenizer: Option<&str>,
    table: TokenTable,
    metadata: &mut Metadata,
) -> Result<(), String> {
    if is_gemma4 {
        metadata.set("tokenizer.ggml.model", "gemma4");
    } else if json.model.byte_fallback {
        write_by_score(table, json.prefixes_space(), metadata);
        return Ok(());
    } else {
        let preferred = Family::named(&metadata.architecture()?)?.pre_tokenizers;
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set(
            "tokenizer.ggml.pre",
            pre_tokenizer
                .map_or_else(|| json.pre_tokenizer(preferred), Rule::named)?
                .names[0],
        );
    }
    table.write(is_gemma4, metadata);
    let merges = json.model.merges.iter().map(|merge| merge.parts());
    let joined = merges.map(|(left, right)| format!("{} {}", left.replace(' ', "Ġ"), right.replace(' ', "Ġ")));
    metadata.set("tokenizer.ggml.merges", Value::array(ValueType::String, joined));
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    Ok(())
}
