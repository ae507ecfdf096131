//! Which tokens begin and end a text, and the chat template. A checkpoint spreads these over up to five files.

use serde_json::Value as Json;

use super::{Folder, OneOrMany};
use crate::arch::Config;
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::Metadata;
use crate::tokenizer::{END_TEXTS, Token, Tokenizer};

/// Each role's name in a checkpoint, and in GGUF (which has the misspelling).
const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("pad", "padding"),
    ("mask", "mask"),
    ("sep", "seperator"),
];

fn chat_template(folder: Folder, settings: &Json) -> Result<Option<String>> {
    if let Some(path) = folder.find("chat_template.jinja")? {
        return text::read(&path).map(Some);
    }
    let own_file: Option<Json> = folder.json("chat_template.json")?;
    let template = &own_file.as_ref().unwrap_or(settings)["chat_template"];
    let named_default = || template.as_array()?.iter().find(|named| named["name"] == "default")?["template"].as_str();
    Ok(template.as_str().or_else(named_default).map(str::to_owned))
}

/// Writes what goes around a text. `framing` is what tokenizer.json's post-processor does, which has the last word.
pub(super) fn write_framing(
    folder: Folder,
    settings: &Json,
    framing: Option<(bool, bool)>,
    metadata: &mut Metadata,
) -> Result<()> {
    for (key, by_processor) in [
        ("add_bos_token", framing.map(|both| both.0)),
        ("add_eos_token", framing.map(|both| both.1)),
    ] {
        if let Some(adds) = by_processor.or(settings[key].as_bool()) {
            metadata.set(format!("tokenizer.ggml.{key}"), adds);
        }
    }
    if let Some(template) = chat_template(folder, settings)? {
        metadata.set(ChatTemplate::KEY, template);
    }
    Ok(())
}

pub(super) fn write_ids(
    folder: Folder,
    config: &Config,
    settings: &Json,
    mut tokenizer: Tokenizer,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<()> {
    let generation: Config = folder.json("generation_config.json")?.unwrap_or_default();
    let vocabulary = &mut tokenizer.vocabulary;
    let mut ends = Vec::new();
    for (role, key) in ROLES {
        let named = &settings[format!("{role}_token")];
        let mut ids = Vec::from_iter(
            named
                .as_str()
                .or(named["content"].as_str())
                .and_then(|text| vocabulary.id(text)),
        );
        for (settings, file) in [(config, "config.json"), (&generation, "generation_config.json")] {
            let listed: Vec<i64> = OneOrMany::list(
                settings
                    .optional(&format!("{role}_token_id"))
                    .in_file(&folder.path(file))?,
            );
            ids.extend(
                listed
                    .into_iter()
                    .filter(|id| (0..vocabulary.len() as i64).contains(id))
                    .map(|id| id as Token),
            );
        }
        if let Some(&id) = ids.first() {
            metadata.set(format!("tokenizer.ggml.{key}_token_id"), id);
        }
        match role {
            "bos" => vocabulary.bos = ids.first().copied(),
            "eos" => (vocabulary.eos, ends) = (ids.first().copied(), ids),
            _ => {}
        }
    }
    match ChatTemplate::of(metadata) {
        Ok(template) => ends.extend(template.and_then(|template| template.end_of_turn(&tokenizer))),
        Err(problem) => progress.note(&problem),
    }
    write_ends(&tokenizer, ends, metadata, progress);
    Ok(())
}

/// GGUF has keys for three tokens that end generation. Some more end it by their text alone.
fn write_ends(tokenizer: &Tokenizer, ends: Vec<Token>, metadata: &mut Metadata, progress: &dyn Progress) {
    let ends = indexmap::IndexSet::<Token>::from_iter(ends);
    let known_by_text = |id: Token| END_TEXTS.contains(&tokenizer.vocabulary.text(id));
    let describe = |id: Token| format!("{id} ({})", tokenizer.vocabulary.text(id));
    let mut keys = ["eos", "eot", "eom"].into_iter();
    let mut kept = Vec::new();
    let mut lost = Vec::new();
    // Those that need a key take theirs first; the end-of-sequence token stays in front.
    let mut in_need_order: Vec<_> = ends.iter().copied().enumerate().collect();
    in_need_order.sort_by_key(|&(index, id)| index > 0 && known_by_text(id));
    for (_, id) in in_need_order {
        match keys.next() {
            Some(key) => metadata.set(format!("tokenizer.ggml.{key}_token_id"), id),
            None if known_by_text(id) => {}
            None => {
                lost.push(describe(id));
                continue;
            }
        }
        kept.push(describe(id));
    }
    if kept.len() > 1 {
        progress.note(&format!("generation ends at the tokens {}", kept.join(", ")));
    }
    if !lost.is_empty() {
        progress.note(&format!(
            "GGUF has no key left for the end tokens {}; generation will not stop at them",
            lost.join(", ")
        ));
    }
}
