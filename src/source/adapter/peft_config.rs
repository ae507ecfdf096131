//! Reads PEFT's adapter_config.json, which is a serialized `LoraConfig`.
//!
//! `peft` uses the result for the scale of each module's update. A setting that would make a plain merge give the wrong
//! model is refused here, with its name in the message. `targets` reads the settings that choose the modules.

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value as Json};

use super::targets::{MAX_COMPILED_PATTERN_BYTES, Targets, check_pattern_length, path_ends_with};
use crate::arch::Config;

/// The values of `init_lora_weights` that leave the base model as it is.
const INITS_THAT_KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The values of `init_lora_weights` that subtract the adapter's initial value from the base model, so that the adapter
/// fits only what remains. They are matched as prefixes, since PiSSA's may go on with a number of iterations.
const INITS_THAT_CHANGE_THE_BASE: [&str; 5] = ["pissa", "olora", "corda", "astra", "lora_ga"];

/// The limit on the keys of `rank_pattern` or `alpha_pattern` that are regular expressions, each of which takes memory
/// to compile. Most keys are plain names, which do not count.
const MAX_REGEX_PATTERNS: usize = 256;

/// Settings that turn on a variant of LoRA that cannot be merged. All other variants are turned on by a setting called
/// `use_…` or `…_config`, so any such setting is refused too unless it is in [`ACCEPTED_SETTINGS`].
const UNMERGEABLE_SETTINGS: [&str; 2] = ["layer_replication", "alora_invocation_tokens"];
/// The settings called `use_…` or `…_config` that are supported or harmless. Those that configure an initialization
/// have an effect only if `init_lora_weights` names it, and that is checked separately.
const ACCEPTED_SETTINGS: [&str; 10] = [
    "use_cache",
    "use_rslora",
    "use_dora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
];

/// PEFT's default for both `r` and `lora_alpha`.
const DEFAULT_RANK_AND_ALPHA: f32 = 8.0;

/// The settings of a LoRA adapter. A field without a comment is PEFT's setting of the same name.
pub(super) struct PeftConfig {
    /// The model that the adapter was trained on, if the config names one.
    pub base_model: Option<BaseModel>,
    /// The version of PEFT that saved the adapter, such as `[0, 19, 1]`. It is empty for old adapters, which do not
    /// say.
    peft_version: Vec<u32>,
    /// The setting `r`, which is the rank of every module that `rank_pattern` does not match.
    rank: f32,
    lora_alpha: f32,
    rank_pattern: Vec<ModuleOverride>,
    alpha_pattern: Vec<ModuleOverride>,
    /// Whether the scale is `alpha / sqrt(rank)`, as in rank-stabilized LoRA (Kalajdzievski, arXiv 2312.03732).
    use_rslora: bool,
    pub use_dora: bool,
    /// Whether `lora_B` has a bias.
    pub lora_bias: bool,
    /// The settings that choose which modules have an adapter.
    pub targets: Targets,
    /// Whether tied embeddings stay tied when the adapter changes the embedding or the output matrix.
    pub ensure_weight_tying: bool,
    modules_to_save: Vec<String>,
    /// The ids of the tokens whose embeddings were trained: null, one list, or an object with a list for each module.
    trainable_token_indices: Json,
}

/// Where an adapter says that its base model is.
pub(super) struct BaseModel {
    /// A local path or a repository on the Hub.
    pub name_or_path: String,
    /// The revision, for a repository on the Hub.
    pub revision: Option<String>,
}

/// One entry of `rank_pattern` or `alpha_pattern`, which gives some modules their own rank or alpha.
struct ModuleOverride {
    pattern: ModulePattern,
    value: f32,
}

/// A key of `rank_pattern` or `alpha_pattern`, which matches the end of a module's path.
enum ModulePattern {
    Name(String),
    Regex(Regex),
}

impl ModulePattern {
    fn is_match(&self, path: &str) -> bool {
        match self {
            Self::Name(name) => path_ends_with(path, name),
            Self::Regex(regex) => regex.is_match(path),
        }
    }
}

impl PeftConfig {
    /// Reads the settings, and refuses an adapter that cannot be merged into its base model.
    pub fn read(config: &Config) -> Result<Self, String> {
        let peft_type = config.optional("peft_type")?.unwrap_or_else(|| "LORA".to_owned());
        if peft_type != "LORA" {
            return Err(format!(
                "peft_type is {peft_type:?}, but ggmill merges only LORA; merge it with PEFT, and give the result"
            ));
        }
        check_initialization(config)?;
        check_variants(config)?;

        let name_or_path: String = config.optional("base_model_name_or_path")?.unwrap_or_default();
        let revision = config.optional("revision")?;
        let base_model = if name_or_path.is_empty() {
            None
        } else {
            Some(BaseModel { name_or_path, revision })
        };
        let version: String = config.optional("peft_version")?.unwrap_or_default();
        Ok(Self {
            base_model,
            peft_version: version.split('.').map_while(|number| number.parse().ok()).collect(),
            rank: config.optional("r")?.unwrap_or(DEFAULT_RANK_AND_ALPHA),
            lora_alpha: config.optional("lora_alpha")?.unwrap_or(DEFAULT_RANK_AND_ALPHA),
            rank_pattern: read_overrides(config, "rank_pattern")?,
            alpha_pattern: read_overrides(config, "alpha_pattern")?,
            use_rslora: config.optional("use_rslora")?.unwrap_or(false),
            use_dora: config.optional("use_dora")?.unwrap_or(false),
            lora_bias: config.optional("lora_bias")?.unwrap_or(false),
            targets: Targets::read(config)?,
            ensure_weight_tying: config.optional("ensure_weight_tying")?.unwrap_or(false),
            modules_to_save: config.optional("modules_to_save")?.unwrap_or_default(),
            trainable_token_indices: config.optional("trainable_token_indices")?.unwrap_or_default(),
        })
    }

    /// Returns the factor that multiplies `lora_B · lora_A` for a module. `rank` is the rank that those tensors have,
    /// and it is an error if the config gives the module another.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32, String> {
        let configured_rank = find_override(&self.rank_pattern, module).unwrap_or(self.rank);
        if configured_rank != rank as f32 {
            return Err(format!(
                "its rank is {rank}, but adapter_config.json gives it {configured_rank}"
            ));
        }
        let alpha = find_override(&self.alpha_pattern, module).unwrap_or(self.lora_alpha);
        if self.use_rslora {
            Ok(alpha / configured_rank.sqrt())
        } else {
            Ok(alpha / configured_rank)
        }
    }

    /// Returns [`Self::scale`] for a parameter of stacked experts.
    ///
    /// It refuses an adapter from before PEFT 0.19.1. Those versions swapped the experts' rows and columns or did not,
    /// depending on the version of transformers.
    pub fn stacked_experts_scale(&self, parameter: &str, rank: usize) -> Result<f32, String> {
        if self.peft_version[..] < [0, 19, 1][..] {
            let problem = "target_parameters from a peft_version before 0.19.1 is ambiguous; merge it with that PEFT, \
                           and give the result";
            return Err(problem.into());
        }
        self.scale(parameter, rank)
    }

    /// Whether PEFT trained a full copy of the module. Such a copy is not tied to any other module.
    pub fn is_in_modules_to_save(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|saved| module.ends_with(saved))
    }

    pub fn has_trainable_tokens(&self) -> bool {
        !self.trainable_token_indices.is_null()
    }

    /// Returns the ids of the tokens whose rows were trained in `module`, or `None` if the config has no valid list.
    pub fn trainable_token_ids(&self, module: &str) -> Option<Vec<usize>> {
        let ids = match &self.trainable_token_indices {
            Json::Object(lists) => match lists.iter().find(|(name, _)| module.ends_with(*name)) {
                Some((_, ids)) => ids,
                // A tied output matrix has no list of its own, and uses the embedding's.
                None => lists.values().next()?,
            },
            ids => ids,
        };
        serde_json::from_value(ids.clone()).ok()
    }
}

/// Refuses an adapter whose initialization changed the base model, since it was then trained on other weights.
fn check_initialization(config: &Config) -> Result<(), String> {
    let Some(Json::String(given)) = config.optional("init_lora_weights")? else {
        return Ok(());
    };
    let method = given.to_lowercase();
    if INITS_THAT_KEEP_THE_BASE.contains(&method.as_str()) {
        return Ok(());
    }
    let reason = if INITS_THAT_CHANGE_THE_BASE.iter().any(|name| method.starts_with(name)) {
        "which changed the base before training; save the adapter with PEFT's path_initial_model_for_weight_conversion, \
         or give the merged model"
    } else if method == "loftq" {
        "which quantized the base before training; merge it with PEFT, and give the result"
    } else {
        "which ggmill does not know, and which may have changed the base; merge it with PEFT, and give the result"
    };
    Err(format!("init_lora_weights is {:.80}, {reason}", format!("{given:?}")))
}

/// Refuses an adapter that turns on a variant of LoRA that ggmill does not implement.
fn check_variants(config: &Config) -> Result<(), String> {
    for (key, value) in config.entries() {
        if !is_turned_on(value) || ACCEPTED_SETTINGS.contains(&key.as_str()) {
            continue;
        }
        if UNMERGEABLE_SETTINGS.contains(&key.as_str()) || key.starts_with("use_") || key.ends_with("_config") {
            return Err(format!(
                "{key} is {:.80}, which ggmill cannot merge; merge it with PEFT, and give the result",
                value.to_string()
            ));
        }
    }
    Ok(())
}

/// Whether a setting has a value other than null, false, or an empty list or object.
fn is_turned_on(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(members) => !members.is_empty(),
        _ => true,
    }
}

/// Reads the setting `key`, which is `rank_pattern` or `alpha_pattern`.
fn read_overrides(config: &Config, key: &str) -> Result<Vec<ModuleOverride>, String> {
    let entries: Map<String, Json> = config.optional(key)?.unwrap_or_default();
    if entries.keys().filter(|pattern| !is_plain_name(pattern)).count() > MAX_REGEX_PATTERNS {
        return Err(format!(
            "{key} has more than the limit of {MAX_REGEX_PATTERNS} regular expressions"
        ));
    }
    let mut overrides = Vec::new();
    for (text, json_value) in entries {
        let unreadable = || {
            let entry = format!("{text:?}: {json_value}");
            format!("{key} has {entry:.200}, which ggmill cannot read")
        };
        let value = json_value.as_f64().ok_or_else(unreadable)? as f32;
        let pattern = if is_plain_name(&text) {
            ModulePattern::Name(text)
        } else {
            check_pattern_length(key, &text)?;
            let regex = RegexBuilder::new(&format!(r"^(?:.*\.)?(?:{text})$"))
                .size_limit(MAX_COMPILED_PATTERN_BYTES)
                .build();
            ModulePattern::Regex(regex.map_err(|_| unreadable())?)
        };
        overrides.push(ModuleOverride { pattern, value });
    }
    Ok(overrides)
}

/// Whether a pattern is only a dotted name, which can be matched without compiling it.
fn is_plain_name(pattern: &str) -> bool {
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
    pattern.chars().all(is_name_character) && !pattern.starts_with('.')
}

/// Returns the value of the first override that matches `module`.
fn find_override(overrides: &[ModuleOverride], module: &str) -> Option<f32> {
    // PEFT reaches the router of a mixture of experts as a parameter, so a pattern for it may end in `.weight`.
    let is_router = module.ends_with(".gate");
    for ModuleOverride { pattern, value } in overrides {
        if pattern.is_match(module) || (is_router && pattern.is_match(&format!("{module}.weight"))) {
            return Some(*value);
        }
    }
    None
}
