//! PEFT's adapter_config.json. What merging cannot express is refused by name.

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value as Json};

use super::targets::{MAX_COMPILED_PATTERN, Targets, check_length, is_named_by};
use crate::arch::Config;

/// The ways to start an adapter that leave the base as it is.
const HARMLESS_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The ways that take the adapter's first value out of the base, so that the adapter fits only what remains. PiSSA's name may
/// go on with a number of iterations.
const SUBTRACTING_STARTS: [&str; 5] = ["pissa", "olora", "corda", "astra", "lora_ga"];
/// Most keys of `rank_pattern` and `alpha_pattern` are plain names. Each of the others takes memory to compile.
const MAX_EXPRESSIONS: usize = 256;
/// Beside these, every variant of LoRA is turned on by a `use_…` or a `…_config`.
const UNMERGEABLE: [&str; 2] = ["layer_replication", "alora_invocation_tokens"];
/// The settings of a start count only if `init_lora_weights` names that start.
const UNDERSTOOD: [&str; 10] = [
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

/// A key of `rank_pattern` or `alpha_pattern`, which matches the end of a module's path.
enum Pattern {
    Name(String),
    Expression(Regex),
}

impl Pattern {
    fn is_match(&self, module: &str) -> bool {
        match self {
            Self::Name(name) => is_named_by(module, name),
            Self::Expression(regex) => regex.is_match(module),
        }
    }
}

pub(in crate::source) struct PeftConfig {
    /// A path or a Hub name, and its revision.
    pub base: Option<(String, Option<String>)>,
    /// Of the PEFT that saved it. Empty for old ones, which do not say.
    version: Vec<u32>,
    rank: f32,
    alpha: f32,
    rank_patterns: Vec<(Pattern, f32)>,
    alpha_patterns: Vec<(Pattern, f32)>,
    is_rank_stabilised: bool,
    pub is_dora: bool,
    pub has_lora_bias: bool,
    pub(super) targets: Targets,
    pub keeps_tie: bool,
    saved_modules: Vec<String>,
    /// A list of rows of the embedding, or a list for each of some modules.
    pub trainable_tokens: Json,
}

fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(members) => !members.is_empty(),
        _ => true,
    }
}

fn patterns(config: &Config, key: &str) -> Result<Vec<(Pattern, f32)>, String> {
    let entries: Map<String, Json> = config.optional(key)?.unwrap_or_default();
    let is_name = |pattern: &str| {
        pattern
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.')
            && !pattern.starts_with('.')
    };
    if entries.keys().filter(|pattern| !is_name(pattern)).count() > MAX_EXPRESSIONS {
        return Err(format!(
            "{key} has more than the limit of {MAX_EXPRESSIONS} regular expressions"
        ));
    }
    let mut patterns = Vec::new();
    for (pattern, value) in entries {
        let unreadable = || {
            format!(
                "{key} has {:.200}, which ggmill cannot read",
                format!("{pattern:?}: {value}")
            )
        };
        let number = value.as_f64().ok_or_else(unreadable)? as f32;
        if is_name(&pattern) {
            patterns.push((Pattern::Name(pattern), number));
        } else {
            check_length(key, &pattern)?;
            let regex = RegexBuilder::new(&format!(r"^(?:.*\.)?(?:{pattern})$"))
                .size_limit(MAX_COMPILED_PATTERN)
                .build();
            patterns.push((Pattern::Expression(regex.map_err(|_| unreadable())?), number));
        }
    }
    Ok(patterns)
}

/// Refuses an adapter that was trained on other weights than its base's, because its start changed them.
fn check_start(config: &Config) -> Result<(), String> {
    let Some(Json::String(given)) = config.optional("init_lora_weights")? else {
        return Ok(());
    };
    let start = given.to_lowercase();
    let reason = if HARMLESS_STARTS.contains(&start.as_str()) {
        return Ok(());
    } else if SUBTRACTING_STARTS.iter().any(|name| start.starts_with(name)) {
        "which changed the base before training; save the adapter with PEFT's path_initial_model_for_weight_conversion, \
         or give the merged model"
    } else if start == "loftq" {
        "which quantized the base before training; merge it with PEFT, and give the result"
    } else {
        "which ggmill does not know, and which may have changed the base; merge it with PEFT, and give the result"
    };
    Err(format!("init_lora_weights is {:.80}, {reason}", format!("{given:?}")))
}

impl PeftConfig {
    pub fn read(config: &Config) -> Result<Self, String> {
        let kind = config.optional("peft_type")?.unwrap_or_else(|| "LORA".to_owned());
        if kind != "LORA" {
            return Err(format!(
                "peft_type is {kind:?}, but ggmill merges only LORA; merge it with PEFT, and give the result"
            ));
        }
        check_start(config)?;
        for (key, value) in config
            .entries()
            .filter(|(key, value)| is_set(value) && !UNDERSTOOD.contains(&key.as_str()))
        {
            if UNMERGEABLE.contains(&key.as_str()) || key.starts_with("use_") || key.ends_with("_config") {
                return Err(format!(
                    "{key} is {:.80}, which ggmill cannot merge; merge it with PEFT, and give the result",
                    value.to_string()
                ));
            }
        }
        let base = config
            .optional::<String>("base_model_name_or_path")?
            .filter(|name| !name.is_empty());
        let revision = config.optional("revision")?;
        let version: String = config.optional("peft_version")?.unwrap_or_default();
        Ok(Self {
            version: version.split('.').map_while(|number| number.parse().ok()).collect(),
            base: base.map(|name| (name, revision)),
            rank: config.optional("r")?.unwrap_or(8.0),
            alpha: config.optional("lora_alpha")?.unwrap_or(8.0),
            rank_patterns: patterns(config, "rank_pattern")?,
            alpha_patterns: patterns(config, "alpha_pattern")?,
            is_rank_stabilised: config.optional("use_rslora")?.unwrap_or(false),
            is_dora: config.optional("use_dora")?.unwrap_or(false),
            has_lora_bias: config.optional("lora_bias")?.unwrap_or(false),
            targets: Targets::read(config)?,
            keeps_tie: config.optional("ensure_weight_tying")?.unwrap_or(false),
            saved_modules: config.optional("modules_to_save")?.unwrap_or_default(),
            trainable_tokens: config.optional("trainable_token_indices")?.unwrap_or_default(),
        })
    }

    /// The factor on the product of a module's two matrices, which have this `rank`.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32, String> {
        // PEFT reaches a router as a parameter, not as a module.
        let is_router = module.ends_with(".gate");
        let own = |patterns: &[(Pattern, f32)]| {
            patterns
                .iter()
                .find(|(pattern, _)| {
                    pattern.is_match(module) || (is_router && pattern.is_match(&format!("{module}.weight")))
                })
                .map(|&(_, value)| value)
        };
        let stated = own(&self.rank_patterns).unwrap_or(self.rank);
        if stated != rank as f32 {
            return Err(format!("its rank is {rank}, but adapter_config.json gives it {stated}"));
        }
        let alpha = own(&self.alpha_patterns).unwrap_or(self.alpha);
        Ok(alpha / if self.is_rank_stabilised { stated.sqrt() } else { stated })
    }

    /// Earlier versions took the experts' rows for their columns, or not, depending on the version of transformers.
    pub fn scale_of_experts(&self, parameter: &str, rank: usize) -> Result<f32, String> {
        if self.version[..] < [0, 19, 1][..] {
            return Err("target_parameters from a peft_version before 0.19.1 is ambiguous; merge it with that PEFT, and give the result".into());
        }
        self.scale(parameter, rank)
    }

    /// Whether PEFT trained a copy of the module, which is then no longer tied to another.
    pub fn trains_copy_of(&self, module: &str) -> bool {
        self.saved_modules.iter().any(|saved| module.ends_with(saved))
    }

    pub fn trainable_tokens(&self, module: &str) -> Option<Vec<usize>> {
        let rows = match &self.trainable_tokens {
            // A tied output follows the embedding, under whose name its rows are listed.
            Json::Object(lists) => {
                lists
                    .iter()
                    .find(|(own, _)| module.ends_with(*own))
                    .or(lists.iter().next())?
                    .1
            }
            list => list,
        };
        serde_json::from_value(rows.clone()).ok()
    }
}
