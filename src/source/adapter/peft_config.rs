//! PEFT's adapter_config.json. What merging cannot express is refused by name.

use regex::Regex;
use serde_json::{Map, Value as Json};

use crate::arch::Config;

/// The ways to start an adapter that leave the base as it is.
const HARMLESS_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// Beside these, every variant of LoRA is turned on by a `use_…` or a `…_config`.
const UNMERGEABLE: [&str; 2] = ["layer_replication", "alora_invocation_tokens"];
const UNDERSTOOD: [&str; 6] = [
    "use_cache",
    "use_rslora",
    "use_dora",
    "eva_config",
    "megatron_config",
    "runtime_config",
];

pub(in crate::source) struct PeftConfig {
    /// A path or a Hub name, and its revision.
    pub base: Option<(String, Option<String>)>,
    /// Of the PEFT that saved it. Empty for old ones, which do not say.
    version: Vec<u32>,
    rank: f32,
    alpha: f32,
    rank_patterns: Vec<(Regex, f32)>,
    alpha_patterns: Vec<(Regex, f32)>,
    is_rank_stabilised: bool,
    pub is_dora: bool,
    pub keeps_tie: bool,
    saved_modules: Vec<String>,
    /// A list of rows of the embedding, or a list for each of some modules.
    trainable_tokens: Json,
}

fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(members) => !members.is_empty(),
        _ => true,
    }
}

fn patterns(config: &Config, key: &str) -> Result<Vec<(Regex, f32)>, String> {
    let entries: Map<String, Json> = config.optional(key)?.unwrap_or_default();
    let entry = |(pattern, value): (&String, &Json)| {
        let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).ok();
        regex
            .zip(value.as_f64().map(|value| value as f32))
            .ok_or_else(|| format!("{key} has {pattern:?}: {value}, which ggmill cannot read"))
    };
    entries.iter().map(entry).collect()
}

impl PeftConfig {
    pub fn read(config: &Config) -> Result<Self, String> {
        let kind = config.optional("peft_type")?.unwrap_or_else(|| "LORA".to_owned());
        if kind != "LORA" {
            return Err(format!(
                "peft_type is {kind:?}, but ggmill merges only LORA; merge it with PEFT, and give the result"
            ));
        }
        for (key, value) in config
            .entries()
            .filter(|(key, value)| is_set(value) && !UNDERSTOOD.contains(&key.as_str()))
        {
            let alters_base = key == "init_lora_weights"
                && value
                    .as_str()
                    .is_some_and(|start| !HARMLESS_STARTS.contains(&&*start.to_lowercase()));
            if alters_base || UNMERGEABLE.contains(&key.as_str()) || key.starts_with("use_") || key.ends_with("_config")
            {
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
            keeps_tie: config.optional("ensure_weight_tying")?.unwrap_or(false),
            saved_modules: config.optional("modules_to_save")?.unwrap_or_default(),
            trainable_tokens: config.optional("trainable_token_indices")?.unwrap_or_default(),
        })
    }

    /// The factor on the product of a module's two matrices, which have this `rank`.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32, String> {
        // PEFT reaches a router as a parameter, not as a module.
        let is_router = module.ends_with(".gate");
        let own = |patterns: &[(Regex, f32)]| {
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
