//! Works out a checkpoint's special tokens (BOS, EOS, padding and so on), and whether BOS and EOS are added to a text.
//!
//! A checkpoint names these tokens in up to three files, and may list any number of tokens that end generation. GGUF
//! has one key for each role, and only three for end tokens. `generation_settings` calls this to write those keys.

use indexmap::IndexSet;
use serde_json::{Map, Value as Json};

use super::tokenizer_files::{GENERATION_CONFIG, token_text};
use super::{MODEL_CONFIG, OneOrMany};
use crate::arch::Config;
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::Metadata;
use crate::source::folder::Folder;
use crate::tokenizer::{END_TEXTS, Token, Tokenizer, token_key};

/// The roles of special tokens. Each has its name in a checkpoint, as in `unk_token` and `unk_token_id`, and its name
/// in GGUF, as in `tokenizer.ggml.unknown_token_id`. The misspelling of "separator" is GGUF's.
const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("pad", "padding"),
    ("mask", "mask"),
    ("sep", "seperator"),
];
/// GGUF's two other roles for tokens that end generation: the end of a turn, and the end of a message within a turn.
const EXTRA_END_ROLES: [&str; 2] = ["eot", "eom"];

/// Whether a tokenizer puts a special token before each text (BOS), and one after it (EOS).
#[derive(Clone, Copy)]
pub(super) struct AddsBosEos {
    pub bos: bool,
    pub eos: bool,
    /// The token that is put after a text, if the tokenizer names it. In Qwen3-Embedding it is not the settings' EOS.
    pub eos_id: Option<Token>,
}

impl AddsBosEos {
    /// Reads what a GGUF vocabulary does. It returns `None` if the metadata does not say whether BOS is added.
    pub fn from_gguf(metadata: &Metadata) -> Option<Self> {
        let flag = |key: &str| metadata.optional::<bool>(key).ok().flatten();
        Some(Self {
            bos: flag("tokenizer.ggml.add_bos_token")?,
            eos: flag("tokenizer.ggml.add_eos_token").unwrap_or(false),
            eos_id: None,
        })
    }
}

/// Returns the special token ids of a GGUF model as a config.json would give them. It stands in for that file when an
/// adapter's tokenizer settings are applied to a GGUF base.
pub(in crate::source) fn config_from_gguf(metadata: &Metadata) -> Config {
    let id_of = |gguf_role: &str| metadata.optional::<Token>(&token_key(gguf_role)).ok().flatten();
    let mut config = Map::new();
    for (role, gguf_role) in ROLES {
        let mut gguf_roles = vec![gguf_role];
        if role == "eos" {
            gguf_roles.extend(EXTRA_END_ROLES);
        }
        let ids: Vec<Token> = gguf_roles.into_iter().filter_map(id_of).collect();
        config.insert(format!("{role}_token_id"), ids.into());
    }
    config.into()
}

/// Removes every key that [`write_ids`] may set.
pub(super) fn remove_ids(metadata: &mut Metadata) {
    for (_, gguf_role) in ROLES {
        metadata.remove(&token_key(gguf_role));
    }
    for gguf_role in EXTRA_END_ROLES {
        metadata.remove(&token_key(gguf_role));
    }
}

/// Writes `add_bos_token` and `add_eos_token`. `post_processor` is what tokenizer.json does, and `settings` is the
/// content of tokenizer_config.json.
///
/// If the two disagree, the post-processor wins. The exception is that up to transformers 4, the tokenizer classes of
/// Llama and Gemma rebuilt it from the settings. A model gets the ids that it had in the version of transformers that
/// saved it.
pub(super) fn write_add_bos_eos(
    model_config: &Config,
    settings: &Json,
    post_processor: Option<AddsBosEos>,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) {
    let settings_win = rebuilds_post_processor(model_config, settings, metadata);
    for (setting, in_post_processor) in [
        ("add_bos_token", post_processor.map(|adds| adds.bos)),
        ("add_eos_token", post_processor.map(|adds| adds.eos)),
    ] {
        let adds_token = match (in_post_processor, settings[setting].as_bool()) {
            (Some(in_post_processor), Some(in_settings)) if settings_win && in_post_processor != in_settings => {
                progress.note(&format!(
                    "{setting} is {in_settings}, as tokenizer_config.json and transformers 4 have it; tokenizer.json and \
                     transformers 5 have it {in_post_processor}"
                ));
                in_settings
            }
            (Some(in_post_processor), _) => in_post_processor,
            (None, Some(in_settings)) => in_settings,
            (None, None) => continue,
        };
        metadata.set(format!("tokenizer.ggml.{setting}"), adds_token);
    }
}

/// Whether the version of transformers that saved the model would rebuild this tokenizer's post-processor from its
/// settings. A model that does not give its version is taken to be from before version 5.
fn rebuilds_post_processor(model_config: &Config, settings: &Json, metadata: &Metadata) -> bool {
    if let Ok(Some(version)) = model_config.optional::<String>("transformers_version")
        && let Some(major) = version.split('.').next()
        && major.parse::<u32>().is_ok_and(|major| major >= 5)
    {
        return false;
    }
    // If the settings name no class, transformers takes the model family's.
    let architecture = metadata.architecture().unwrap_or_default();
    let class = settings["tokenizer_class"].as_str().unwrap_or(&architecture);
    let class = class.to_lowercase();
    ["llama", "codellama", "gemma"]
        .iter()
        .any(|prefix| class.starts_with(prefix))
}

/// The files that name special tokens, in order of precedence.
pub(super) struct TokenIdSources<'a> {
    /// This is the token that tokenizer.json puts after every text, if it puts one there.
    pub appended_token: Option<Token>,
    /// This names a token by its text, as in `eos_token`.
    pub tokenizer_config: &'a Json,
    /// This and `generation_config` give an id or a list of ids, as in `eos_token_id`.
    pub model_config: &'a Config,
    pub generation_config: &'a Config,
    /// The folder that error messages name.
    pub folder: &'a Folder<'a>,
}

impl TokenIdSources<'_> {
    /// Returns every token that any of the files gives this `role`, in order. Ids outside the vocabulary are skipped.
    fn ids_for(&self, role: &str, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
        let vocabulary = &tokenizer.vocabulary;
        let mut ids = Vec::new();
        if role == "eos" {
            ids.extend(self.appended_token.filter(|&id| (id as usize) < vocabulary.len()));
        }
        if let Some(text) = token_text(&self.tokenizer_config[format!("{role}_token")])
            && let Some(id) = vocabulary.id(text)
        {
            ids.push(id);
        }
        for (config, file_name) in [
            (self.model_config, MODEL_CONFIG),
            (self.generation_config, GENERATION_CONFIG),
        ] {
            let setting = config
                .optional(&format!("{role}_token_id"))
                .in_file(&self.folder.path(file_name))?;
            for id in OneOrMany::<i64>::into_vec(setting) {
                if (0..vocabulary.len() as i64).contains(&id) {
                    ids.push(id as Token);
                }
            }
        }
        Ok(ids)
    }
}

/// Writes the id of each special token to `metadata`, and tells `tokenizer` of them, since it was built without them.
///
/// Each role goes to the first token that is named for it. Every token that is named as EOS ends generation, and so
/// does the one that the chat template ends the assistant's turn with. It returns those for which no key is left.
pub(super) fn write_ids(
    sources: &TokenIdSources,
    tokenizer: &mut Tokenizer,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Result<Vec<Token>> {
    let mut end_tokens = IndexSet::new();
    for (role, gguf_role) in ROLES {
        let ids = sources.ids_for(role, tokenizer)?;
        if let Some(&id) = ids.first() {
            metadata.set(token_key(gguf_role), id);
            tokenizer.vocabulary.roles.push((gguf_role, id));
            if role == "bos" {
                tokenizer.vocabulary.bos = Some(id);
            }
        }
        if role == "eos" {
            end_tokens.extend(ids);
        }
    }
    let end_of_turn = match ChatTemplate::of(metadata) {
        Ok(Some(template)) => template.end_of_turn(tokenizer),
        Ok(None) => None,
        Err(problem) => {
            progress.note(&problem);
            None
        }
    };
    if let Some(id) = end_of_turn {
        end_tokens.insert(id);
    }
    Ok(write_end_tokens(
        &end_tokens,
        end_of_turn,
        tokenizer,
        metadata,
        progress,
    ))
}

/// Writes the keys for the tokens that end generation, and tells the user which of them will do so. It returns
/// the others.
fn write_end_tokens(
    end_tokens: &IndexSet<Token>,
    end_of_turn: Option<Token>,
    tokenizer: &Tokenizer,
    metadata: &mut Metadata,
    progress: &dyn Progress,
) -> Vec<Token> {
    let keys = EndTokenKeys::assign(end_tokens, end_of_turn, tokenizer);
    for (gguf_role, id) in [("eos", keys.eos), ("eot", keys.eot), ("eom", keys.eom)] {
        if let Some(id) = id {
            metadata.set(token_key(gguf_role), id);
        }
    }

    let describe = |&id: &Token| format!("{id} ({})", tokenizer.vocabulary.text(id));
    let kept: Vec<String> = end_tokens
        .iter()
        .filter(|id| !keys.lost.contains(id))
        .map(describe)
        .collect();
    if kept.len() > 1 {
        progress.note(&format!("generation ends at the tokens {}", kept.join(", ")));
    }
    if !keys.lost.is_empty() {
        let lost: Vec<String> = keys.lost.iter().map(describe).collect();
        progress.note(&format!(
            "GGUF has no key left for the end tokens {}; generation will not stop at them",
            lost.join(", ")
        ));
    }
    keys.lost
}

/// Which end tokens get GGUF's three keys, for the end of a sequence, of a turn and of a message.
struct EndTokenKeys {
    eos: Option<Token>,
    eot: Option<Token>,
    eom: Option<Token>,
    /// The end tokens that will not end generation, because they need a key and none is left.
    lost: Vec<Token>,
}

impl EndTokenKeys {
    /// Gives `eos` to the first of `end_tokens`, and shares out `eot` and `eom` among the others. `end_of_turn` is the
    /// token that the chat template ends a turn with.
    ///
    /// llama.cpp stops at some tokens by their text alone, so the keys go first to those that it would not stop at. A
    /// key that is then left goes only to the token that it is meant for, because llama.cpp ends its own turns with
    /// `eot`.
    fn assign(end_tokens: &IndexSet<Token>, end_of_turn: Option<Token>, tokenizer: &Tokenizer) -> Self {
        let text_of = |id: Token| tokenizer.vocabulary.text(id);
        let find_by_text = |text: &str| end_tokens.iter().copied().find(|&id| text_of(id) == text);
        let eos = end_tokens.first().copied();

        let mut needing_key: Vec<Token> = end_tokens.iter().skip(1).copied().collect();
        needing_key.retain(|&id| !END_TEXTS.contains(&text_of(id)));
        // This stable sort moves the end of a turn to the front.
        needing_key.sort_by_key(|&id| Some(id) != end_of_turn);

        // The end of a turn gets `eot`, unless it needs no key and two other tokens do.
        let eot = match end_of_turn.or_else(|| find_by_text("<|eot_id|>")) {
            Some(id) if Some(id) != eos && (needing_key.len() < 2 || needing_key.contains(&id)) => Some(id),
            _ => needing_key.first().copied(),
        };
        needing_key.retain(|&id| Some(id) != eot);

        let eom = if needing_key.is_empty() {
            find_by_text("<|eom_id|>").filter(|&id| Some(id) != eos)
        } else {
            Some(needing_key.remove(0))
        };
        Self {
            eos,
            eot,
            eom,
            lost: needing_key,
        }
    }
}
