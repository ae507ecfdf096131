//! Which tokens begin and end a text, the chat templates, and the settings to sample with.

use indexmap::IndexSet;
use serde_json::{Map, Value as Json};

use super::OneOrMany;
use super::tokenizer_files::{Files, token_text};
use crate::arch::Config;
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Metadata, Value, ValueType};
use crate::tokenizer::{END_TEXTS, Token, Tokenizer, phi3, token_key};

pub(super) const GENERATION: &str = "generation_config.json";
const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
/// The roles that GGUF has for end tokens beside `eos`.
const OTHER_ENDS: [&str; 2] = ["eot", "eom"];
/// Each role's name in a checkpoint, and in GGUF (which has the misspelling).
const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("pad", "padding"),
    ("mask", "mask"),
    ("sep", "seperator"),
];

/// The roles of a GGUF's tokens as a config.json would give them, for an adapter's files to build on.
pub(in crate::source) fn as_config(metadata: &Metadata) -> Config {
    let id = |key: &str| metadata.optional::<Token>(&token_key(key)).ok().flatten();
    let mut config = Map::new();
    for (role, key) in ROLES {
        let mut ids: Vec<Token> = id(key).into_iter().collect();
        if role == "eos" {
            ids.extend(OTHER_ENDS.into_iter().filter_map(id));
        }
        config.insert(format!("{role}_token_id"), ids.into());
    }
    config.into()
}

fn remove_keys(metadata: &mut Metadata, prefix: &str) {
    let keys = metadata.iter().map(|(key, _)| key.to_owned());
    for key in keys.filter(|key| key.starts_with(prefix)).collect::<Vec<_>>() {
        metadata.remove(&key);
    }
}

/// `framing` is whether tokenizer.json's post-processor puts a token before a text, and one after it. Where the base is a
/// GGUF, `metadata` has its templates and sampling settings, which stay unless the files have their own.
/// Returns the tokenizer that `metadata` then describes.
pub(super) fn write(
    files: &Files,
    settings: &Json,
    framing: Option<(bool, bool)>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<Tokenizer> {
    let folder = files.with_any(&[GENERATION]).or(files.vocabulary_folder().ok());
    let folder = folder.unwrap_or(files.folders[0]);
    let generation: Option<Config> = files.json(GENERATION)?;
    if generation.is_some() {
        remove_keys(metadata, "general.sampling.");
        metadata.remove(SUPPRESSED);
    }
    // transformers looks in config.json only if there is no generation_config.json.
    let suppressed = match &generation {
        Some(generation) => generation.optional("suppress_tokens").in_file(&folder.path(GENERATION)),
        None => files
            .config
            .optional("suppress_tokens")
            .in_file(&folder.path("config.json")),
    };
    write_suppressed(suppressed?.unwrap_or_default(), metadata);
    let generation = generation.unwrap_or_default();
    for key in ROLES.into_iter().map(|(_, key)| key).chain(OTHER_ENDS) {
        metadata.remove(&token_key(key));
    }
    write_framing(files.config, settings, framing, metadata, progress);
    write_templates(files.chat_templates()?, metadata);
    write_sampling(&generation, metadata).in_file(&folder.path(GENERATION))?;

    let mut tokenizer = Tokenizer::new(metadata).in_file(&folder.given)?;
    let vocabulary = &mut tokenizer.vocabulary;
    if let Some(name) = phi3::avoid_name(metadata, vocabulary) {
        progress.note(&format!(
            "the model is named {name:?}, since llama.cpp would otherwise look for Phi-3's tokens, and fail"
        ));
    }
    let mut ends = Vec::new();
    for (role, key) in ROLES {
        let mut ids =
            Vec::from_iter(token_text(&settings[format!("{role}_token")]).and_then(|text| vocabulary.id(text)));
        for (settings, file) in [(files.config, "config.json"), (&generation, GENERATION)] {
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
            metadata.set(token_key(key), id);
            vocabulary.roles.push((key, id));
        }
        match role {
            "bos" => vocabulary.bos = ids.first().copied().or(vocabulary.bos),
            "eos" => ends = ids,
            _ => {}
        }
    }
    let end_of_turn = match ChatTemplate::of(metadata) {
        Ok(template) => template.and_then(|template| template.end_of_turn(&tokenizer)),
        Err(problem) => {
            progress.note(&problem);
            None
        }
    };
    write_ends(
        &tokenizer,
        ends.into_iter().chain(end_of_turn).collect(),
        end_of_turn,
        metadata,
        progress,
    );
    Ok(tokenizer)
}

/// The post-processor has the last word, except that up to transformers 4 the classes of Llama and Gemma rebuilt it from
/// the settings. A model is given the ids that it had in the version that saved it.
fn write_framing(
    config: &Config,
    settings: &Json,
    framing: Option<(bool, bool)>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) {
    let version = config.optional::<String>("transformers_version").ok().flatten();
    let major = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    // Without a class, transformers takes the family's.
    let family = metadata.architecture().unwrap_or_default();
    let class = settings["tokenizer_class"].as_str().unwrap_or(&family).to_lowercase();
    let rebuilds = major < Some(5) && ["llama", "codellama", "gemma"].iter().any(|own| class.starts_with(own));
    for (key, by_processor) in [
        ("add_bos_token", framing.map(|both| both.0)),
        ("add_eos_token", framing.map(|both| both.1)),
    ] {
        let adds = match (by_processor, settings[key].as_bool()) {
            (Some(by_processor), Some(by_settings)) if rebuilds && by_processor != by_settings => {
                progress.note(&format!(
                    "{key} is {by_settings}, as tokenizer_config.json and transformers 4 have it; tokenizer.json and \
                     transformers 5 have it {by_processor}"
                ));
                Some(by_settings)
            }
            (by_processor, by_settings) => by_processor.or(by_settings),
        };
        if let Some(adds) = adds {
            metadata.set(format!("tokenizer.ggml.{key}"), adds);
        }
    }
}

fn write_templates(templates: Vec<(String, String)>, metadata: &mut Metadata) {
    if !templates.is_empty() {
        remove_keys(metadata, ChatTemplate::KEY);
    }
    let mut names = Vec::new();
    for (name, template) in templates {
        if name == "default" {
            metadata.set(ChatTemplate::KEY, template);
        } else {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            metadata.set(format!("{}.{name}", ChatTemplate::KEY), template);
            names.push(name);
        }
    }
    if !names.is_empty() {
        metadata.set("tokenizer.chat_templates", Value::array(ValueType::String, names));
    }
}

/// The tokens that are never sampled. llama.cpp takes them only as I32, and ids beyond the vocabulary mean nothing.
fn write_suppressed(mut ids: Vec<i32>, metadata: &mut Metadata) {
    let count = metadata.tokens().map_or(0, |tokens| tokens.len());
    ids.retain(|&id| usize::try_from(id).is_ok_and(|id| id < count));
    if !ids.is_empty() {
        metadata.set(SUPPRESSED, Value::array(ValueType::I32, ids));
    }
}

fn write_sampling(generation: &Config, metadata: &mut Metadata) -> Result<(), String> {
    // Some files write it as 50.0.
    if let Some(top_k) = generation.optional::<f64>("top_k")? {
        metadata.set("general.sampling.top_k", top_k as i32);
    }
    for (setting, key) in [
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("temperature", "temp"),
        ("repetition_penalty", "penalty_repeat"),
    ] {
        if let Some(value) = generation.optional::<f32>(setting)? {
            metadata.set(format!("general.sampling.{key}"), value);
        }
    }
    Ok(())
}

/// GGUF has keys for three tokens that end generation: a text, a turn, and a message within a turn. Some more end it by
/// their text alone.
fn write_ends(
    tokenizer: &Tokenizer,
    ends: IndexSet<Token>,
    end_of_turn: Option<Token>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) {
    let text = |id: Token| tokenizer.vocabulary.text(id);
    let is_known_by_text = |id: Token| END_TEXTS.contains(&text(id));
    let describe = |id: &Token| format!("{id} ({})", text(*id));
    let eos = ends.first().copied();

    // Those that would not end generation without a key come first. Any key that is left goes to the token that it is
    // meant for, and to no other: llama.cpp ends its own turns with `eot`.
    let mut in_need = Vec::from_iter(ends.iter().skip(1).copied().filter(|&id| !is_known_by_text(id)));
    in_need.sort_by_key(|&id| Some(id) != end_of_turn);
    let with_text = |wanted: &str| ends.iter().copied().find(|&id| text(id) == wanted);
    let turn = end_of_turn
        .or_else(|| with_text("<|eot_id|>"))
        .filter(|&id| Some(id) != eos);
    let keeps_turn = turn.is_some_and(|turn| in_need.len() < 2 || in_need.contains(&turn));
    let eot = if keeps_turn { turn } else { in_need.first().copied() };
    in_need.retain(|&id| Some(id) != eot);
    let eom = if in_need.is_empty() {
        with_text("<|eom_id|>").filter(|&id| Some(id) != eos)
    } else {
        Some(in_need.remove(0))
    };
    for (key, id) in [("eos", eos), ("eot", eot), ("eom", eom)] {
        id.into_iter().for_each(|id| metadata.set(token_key(key), id));
    }

    let kept = Vec::from_iter(ends.iter().filter(|id| !in_need.contains(id)).map(describe));
    if kept.len() > 1 {
        progress.note(&format!("generation ends at the tokens {}", kept.join(", ")));
    }
    if !in_need.is_empty() {
        let lost = Vec::from_iter(in_need.iter().map(describe)).join(", ");
        progress.note(&format!(
            "GGUF has no key left for the end tokens {lost}; generation will not stop at them"
        ));
    }
}
