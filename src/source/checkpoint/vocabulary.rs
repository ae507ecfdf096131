//! A checkpoint's tokens, as GGUF's `tokenizer.*` keys.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::added_tokens::{self, AddedToken};
use super::probe::{self, Differences, Reference};
use super::roles;
use super::sentencepiece::SentencePiece;
use super::token_table::{ADDED_SCORE, TokenTable};
pub(in crate::source) use super::tokenizer_files::Files;
use super::tokenizer_files::SETTINGS;
use super::tokenizer_json::{self, TokenizerJson};
use crate::arch::Family;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, InFile, Problem, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::{Metadata, Value, ValueType};
use crate::source::folder::Folder;
use crate::source::{Needs, PreTokenizer, SourceOptions};
use crate::tokenizer::{Kind, Token, Tokenizer};

/// The keys that make up a vocabulary, after `tokenizer.ggml.`.
const VOCABULARY_KEYS: [&str; 7] = [
    "model",
    "pre",
    "tokens",
    "scores",
    "token_type",
    "merges",
    "add_space_prefix",
];

/// tokenizer.json's path and text; or else those of the one that transformers would make of vocab.json and merges.txt.
fn json_text(folder: &Folder, class: Option<&str>) -> Result<Option<(PathBuf, String)>> {
    if let Some(text) = folder.text("tokenizer.json")? {
        return Ok(Some((folder.path("tokenizer.json"), text)));
    }
    let Some(vocabulary) = folder.text("vocab.json")?.filter(|_| !folder.has("tokenizer.model")) else {
        return Ok(None);
    };
    let merges = folder
        .text("merges.txt")?
        .ok_or_else(|| Error::file(&folder.given, "it has vocab.json, but no merges.txt"))?;
    let text = tokenizer_json::assemble(&vocabulary, &merges, class).in_file(&folder.path("merges.txt"))?;
    Ok(Some((folder.path("vocab.json"), text)))
}

/// Keeps a GGUF's vocabulary, but gives it the templates, roles and sampling settings of its adapters' folders.
pub(in crate::source) fn amend(files: &Files, metadata: &mut Metadata, progress: &dyn Progress) -> Result<()> {
    let with_settings = files.with_any(&[SETTINGS, roles::GENERATION]);
    if with_settings.is_none() && files.chat_templates()?.is_empty() {
        return Ok(());
    }
    let settings = files.settings()?;
    if let Some(folder) = files.with_any(&[SETTINGS]) {
        let path = folder.path(SETTINGS);
        let vocabulary = Tokenizer::new(metadata).in_file(&path)?.vocabulary;
        let mut new = added_tokens::collect(&[], &settings, |text| vocabulary.id(text), 0).in_file(&path)?;
        new.retain(|token| {
            vocabulary.id(&token.text).is_none() && vocabulary.id(&token.text.replace('▁', " ")).is_none()
        });
        if !new.is_empty() {
            let names: Vec<_> = new.iter().map(|token| probe::quoted(&token.text)).collect();
            let problem = format!(
                "the base lacks its tokens {}; put the adapter's tokenizer.json beside it, or use the base's checkpoint",
                text::some_of(&names)
            );
            return Err(Error::file(&path, problem));
        }
    }
    let adds = |key: &str| {
        metadata
            .optional::<bool>(&format!("tokenizer.ggml.{key}"))
            .ok()
            .flatten()
    };
    let framing = adds("add_bos_token").map(|adds_bos| (adds_bos, adds("add_eos_token") == Some(true)));
    roles::write(files, &settings, framing, metadata, progress)?;
    Ok(())
}

/// Replaces any vocabulary that `metadata` has by one of `rows` tokens. Returns the kinds of text that then get other ids
/// than from the original tokenizer.
pub(in crate::source) fn write(
    files: &Files,
    rows: usize,
    options: &SourceOptions,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<Vec<String>> {
    for key in VOCABULARY_KEYS {
        metadata.remove(&format!("tokenizer.ggml.{key}"));
    }
    let folder = files.vocabulary_folder()?;
    let settings = files.settings()?;
    let architecture = metadata.architecture().in_file(&folder.given)?;
    let family = Family::named(&architecture).in_file(&folder.given)?;

    // Without a class, transformers takes the family's.
    let usual_class = architecture.starts_with("qwen").then_some("Qwen2Tokenizer");
    let class = settings["tokenizer_class"].as_str().or(usual_class);
    let class = class.map(|class| class.trim_end_matches("Fast"));

    let text = json_text(folder, class)?;
    let json = text
        .as_ref()
        .map(|(path, text)| TokenizerJson::parse(text).in_file(path))
        .transpose();
    // The files decide the scheme. The family only chooses between two that fit them.
    let merges_characters =
        family.merges_characters && matches!(&json, Ok(Some(json)) if json.has_byte_tokens() && !json.prefixes_space());
    let model_path = if merges_characters {
        None
    } else {
        folder.find("tokenizer.model")?
    };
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
        (None, Some(json)) => put_json(json, merges_characters, &settings, &mut table),
        (None, None) => unreachable!("there is a path"),
    }
    .in_file(&path)?;
    for note in table.put_added(&mut added, options.drop_extra_tokens).in_file(&path)? {
        progress.note(&format!("{}: {note}", path.display()));
    }
    match (&pieces, &json) {
        (None, Some(json)) => {
            write_json(json, merges_characters, options.pre_tokenizer, table, metadata).in_file(&path)?
        }
        _ => {
            let prefixes_space = settings["add_prefix_space"]
                .as_bool()
                .or(json.as_ref().map(TokenizerJson::prefixes_space))
                .or(pieces.as_ref().map(SentencePiece::prefixes_space));
            write_by_score(table, prefixes_space.unwrap_or(true), metadata);
        }
    }

    let framing = json.as_ref().and_then(TokenizerJson::frames_text);
    let reference = json.map(|json| Reference::new(&json, &added));
    let json_path = text.map(|(path, _)| path);
    let tokenizer = roles::write(files, &settings, framing, metadata, progress)?;
    let (path, mut differences) = match json_path.zip(reference) {
        Some((json_path, reference)) => (json_path, reference.compare(&tokenizer)),
        None => (
            path,
            pieces.as_ref().map(SentencePiece::differences).unwrap_or_default(),
        ),
    };
    // These classes build their pre-tokenizer from the settings, whatever tokenizer.json says.
    if settings["add_prefix_space"] == true && matches!(class, Some("GPT2Tokenizer" | "Qwen2Tokenizer")) {
        differences.set_mismatch("the original puts a space before a text (add_prefix_space)".into());
    }
    if settings["split_special_tokens"] == true {
        let kind = "text that spells a special token, which the original splits (split_special_tokens)";
        differences.kinds.push(kind.into());
    }
    judge(differences, &path, options, progress)
}

/// Refuses a mismatch on plain English, and tells of any other difference.
fn judge(
    differences: Differences,
    path: &Path,
    options: &SourceOptions,
    progress: &dyn Progress,
) -> Result<Vec<String>> {
    // An adapter that is written by itself has no vocabulary.
    if options.needs == Needs::Adapter {
        return Ok(Vec::new());
    }
    let note = |message: &str| progress.note(&format!("{}: {message}", path.display()));
    let mut kinds = differences.kinds;
    if let Some(cause) = differences.mismatch {
        let problem = format!("GGUF gives other token ids than this tokenizer for plain English: {cause}");
        if !options.allow_tokenizer_mismatch {
            let message = diagnostic![
                problem,
                "; to take a model that does worse, give ",
                Setting::AllowTokenizerMismatch
            ];
            return Err(Error::refused(Refusal::TokenizerMismatch, path, message));
        }
        note(&problem);
        kinds.insert(0, probe::PLAIN_ENGLISH.into());
    } else if !kinds.is_empty() {
        note(&format!(
            "GGUF gives other token ids than this tokenizer for {}",
            kinds.join("; ")
        ));
    }
    if let Some(example) = differences.beside_special {
        if kinds.is_empty() {
            note(&format!(
                "GGUF cuts the text right beside a special token otherwise than this tokenizer: {example}. Plain text gets \
                 the same ids. A chat differs by about one space at each turn's edge, as in every GGUF of this model; that \
                 rarely matters, and needs no action"
            ));
        }
        kinds.push(probe::BESIDE_SPECIAL.into());
    }
    Ok(kinds)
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
    merges_characters: bool,
    settings: &Json,
    table: &mut TokenTable<'a>,
) -> Result<Vec<AddedToken>, String> {
    let has_byte_tokens = json.has_byte_tokens();
    let by_score = has_byte_tokens && !merges_characters;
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
    merges_characters: bool,
    pre_tokenizer: Option<PreTokenizer>,
    table: TokenTable,
    metadata: &mut Metadata,
) -> Result<(), Problem> {
    if merges_characters {
        metadata.set("tokenizer.ggml.model", "gemma4");
    } else if json.has_byte_tokens() {
        write_by_score(table, json.prefixes_space(), metadata);
        return Ok(());
    } else {
        let preferred = Family::named(&metadata.architecture()?)?.pre_tokenizers;
        metadata.set("tokenizer.ggml.model", "gpt2");
        let name = match pre_tokenizer {
            Some(PreTokenizer(name)) => name,
            None => json.pre_tokenizer(preferred)?.names[0],
        };
        metadata.set("tokenizer.ggml.pre", name);
    }
    table.write(merges_characters, metadata);
    let merges = json.model.merges.iter().map(|merge| merge.parts());
    let joined = merges.map(|(left, right)| format!("{} {}", left.replace(' ', "Ġ"), right.replace(' ', "Ġ")));
    metadata.set("tokenizer.ggml.merges", Value::array(ValueType::String, joined));
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    Ok(())
}
