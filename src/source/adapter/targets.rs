//! Decides which modules of a model PEFT gives an adapter, from the settings in adapter_config.json.
//!
//! An adapter's file may hold tensors for other modules too, and PEFT silently ignores those. `peft` asks [`Targets`]
//! about each module so that it ignores the same ones. A module is given by its dotted path in the PyTorch model, such
//! as `model.layers.0.self_attn.q_proj`.

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value as Json;

use crate::arch::Config;
use crate::source::checkpoint::OneOrMany;

/// The limit on the text of a regular expression in the config.
const MAX_PATTERN_BYTES: usize = 16 << 10;
/// The limit on the memory that such an expression takes once it is compiled.
pub(super) const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 20;

/// The modules that PEFT targets in the supported families if the config names none.
const DEFAULT_TARGET_MODULES: [&str; 2] = ["q_proj", "v_proj"];

/// A parameter in which transformers stacks one matrix of all experts of a layer.
struct StackedParameter {
    name: &'static str,
    /// The names that the same matrices have in models where each expert is a module of its own.
    per_expert_modules: &'static [&'static str],
}

const STACKED_PARAMETERS: [StackedParameter; 2] = [
    StackedParameter {
        name: "gate_up_proj",
        per_expert_modules: &["gate_proj", "up_proj", "w1", "w3"],
    },
    StackedParameter {
        name: "down_proj",
        per_expert_modules: &["down_proj", "w2"],
    },
];

/// The value of `target_modules` or `exclude_modules`.
enum ModuleSet {
    /// A list of names, each of which matches the end of a path.
    Names(Vec<String>),
    /// A Python regular expression for the whole path. Real ones use lookahead, which the `regex` crate lacks.
    Pattern(Regex),
    /// The special value "all-linear", which is every module but the embedding and the output matrix.
    AllLinear,
}

impl ModuleSet {
    fn read(config: &Config, key: &str) -> Result<Option<Self>, String> {
        let set = match config.optional(key)? {
            None => return Ok(None),
            Some(Json::String(text)) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(Json::String(pattern)) => Self::Pattern(compile_pattern(key, &format!("^(?:{pattern})$"))?),
            Some(_) => Self::Names(config.required(key)?),
        };
        Ok(Some(set))
    }

    fn contains(&self, path: &str) -> Result<bool, String> {
        match self {
            Self::Names(names) => Ok(names.iter().any(|name| path_ends_with(path, name))),
            Self::Pattern(pattern) => pattern.is_match(path).map_err(describe_match_error),
            Self::AllLinear => Ok(!path_ends_with(path, "lm_head") && !path.contains("embed_tokens")),
        }
    }
}

/// The settings of PEFT's `LoraConfig` that choose modules, under their own names.
pub(super) struct Targets {
    target_modules: ModuleSet,
    exclude_modules: ModuleSet,
    /// The modules that are trained in full, and so get no LoRA.
    modules_to_save: Vec<String>,
    /// The bare parameters that get LoRA, such as stacked experts.
    target_parameters: Vec<String>,
    /// The indices of the layers that get LoRA. An empty list stands for all layers.
    layers_to_transform: Vec<i64>,
    /// Matches the part of a path before a layer's index, such as `model.layers`. `None` stands for any name.
    layers_pattern: Option<Regex>,
    ensure_weight_tying: bool,
}

impl Targets {
    pub fn read(config: &Config) -> Result<Self, String> {
        let target_parameters: Vec<String> = config.optional("target_parameters")?.unwrap_or_default();
        let default_modules = if target_parameters.is_empty() {
            DEFAULT_TARGET_MODULES.map(String::from).into()
        } else {
            Vec::new()
        };
        let alternatives = OneOrMany::<String>::into_vec(config.optional("layers_pattern")?).join("|");
        let layers_pattern = if alternatives.is_empty() {
            None
        } else {
            let pattern = format!(r"(?:^|\.)(?:{alternatives})$");
            Some(compile_pattern("layers_pattern", &pattern)?)
        };
        Ok(Self {
            target_modules: ModuleSet::read(config, "target_modules")?.unwrap_or(ModuleSet::Names(default_modules)),
            exclude_modules: ModuleSet::read(config, "exclude_modules")?.unwrap_or(ModuleSet::Names(Vec::new())),
            modules_to_save: config.optional("modules_to_save")?.unwrap_or_default(),
            target_parameters,
            layers_to_transform: OneOrMany::into_vec(config.optional("layers_to_transform")?),
            layers_pattern,
            ensure_weight_tying: config.optional("ensure_weight_tying")?.unwrap_or(false),
        })
    }

    /// Whether PEFT puts LoRA on the module at `path`.
    pub fn includes_module(&self, path: &str) -> Result<bool, String> {
        // `target_parameters` is subject to neither `exclude_modules` nor `layers_to_transform`.
        if self.is_target_parameter(&format!("{path}.weight")) || self.is_expert_of_target_parameter(path) {
            return Ok(true);
        }
        // With `ensure_weight_tying`, PEFT adapts both the embedding and the output matrix if the config names either.
        let is_tied_module = path_ends_with(path, "embed_tokens") || path_ends_with(path, "lm_head");
        if self.ensure_weight_tying
            && is_tied_module
            && (self.target_modules.contains("model.embed_tokens")? || self.target_modules.contains("lm_head")?)
        {
            return Ok(true);
        }
        if self.is_in_saved_module(path)
            || self.exclude_modules.contains(path)?
            || !self.target_modules.contains(path)?
        {
            return Ok(false);
        }
        // `layers_to_transform` restricts only a list of names, and not a name in it that is the module's whole path.
        if let ModuleSet::Names(names) = &self.target_modules
            && !self.layers_to_transform.is_empty()
            && !names.iter().any(|name| name == path)
        {
            let layer = self.layer_index(path)?;
            return Ok(layer.is_some_and(|layer| self.layers_to_transform.contains(&layer)));
        }
        Ok(true)
    }

    /// Whether PEFT puts LoRA on the parameter of stacked experts at `path`. It also does so if `target_modules` lists
    /// the module that each expert would have by itself. If that setting is not a list, the parameter is taken to be
    /// included.
    pub fn includes_stacked_experts(&self, path: &str) -> bool {
        let ModuleSet::Names(names) = &self.target_modules else {
            return true;
        };
        if self.is_target_parameter(path) {
            return true;
        }
        let is_listed = |module: &&str| names.iter().any(|name| path_ends_with(name, module));
        STACKED_PARAMETERS
            .iter()
            .any(|stacked| path_ends_with(path, stacked.name) && stacked.per_expert_modules.iter().any(is_listed))
    }

    fn is_target_parameter(&self, path: &str) -> bool {
        self.target_parameters.iter().any(|name| path_ends_with(path, name))
    }

    /// Whether `path` is a module of a single expert, and the stacked form of that module is in `target_parameters`.
    fn is_expert_of_target_parameter(&self, path: &str) -> bool {
        let Some((parent, _)) = path.split_once(".experts.") else {
            return false;
        };
        STACKED_PARAMETERS.iter().any(|stacked| {
            let is_in_stack = stacked.per_expert_modules.iter().any(|name| path_ends_with(path, name));
            is_in_stack && self.is_target_parameter(&format!("{parent}.experts.{}", stacked.name))
        })
    }

    /// Whether `path` is one of `modules_to_save`, or lies inside one.
    fn is_in_saved_module(&self, path: &str) -> bool {
        let dotted_path = format!(".{path}.");
        self.modules_to_save
            .iter()
            .any(|name| dotted_path.contains(&format!(".{name}.")))
    }

    /// Returns the index of the layer that `path` is in, which is the first number that follows `layers_pattern`.
    fn layer_index(&self, path: &str) -> Result<Option<i64>, String> {
        for (dot, _) in path.match_indices('.') {
            let (before, after) = (&path[..dot], &path[dot + 1..]);
            let Some((component, _)) = after.split_once('.') else {
                continue;
            };
            let Ok(index) = component.parse() else {
                continue;
            };
            let follows_layer_list = match &self.layers_pattern {
                Some(pattern) => pattern.is_match(before).map_err(describe_match_error)?,
                None => before.contains('.'),
            };
            if follows_layer_list {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }
}

/// Whether `name` is the whole of the dotted `path`, or some of its last components. So `a.q_proj` ends with `q_proj`,
/// but not with `proj`.
pub(super) fn path_ends_with(path: &str, name: &str) -> bool {
    path.strip_suffix(name)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Refuses a regular expression that is too long to compile. `key` is the setting that has it.
pub(super) fn check_pattern_length(key: &str, pattern: &str) -> Result<(), String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!(
            "{key} has a pattern of more than the limit of {MAX_PATTERN_BYTES} bytes"
        ));
    }
    Ok(())
}

/// Compiles a regular expression from the setting `key`, within the limits on its size.
fn compile_pattern(key: &str, pattern: &str) -> Result<Regex, String> {
    check_pattern_length(key, pattern)?;
    RegexBuilder::new(pattern)
        .delegate_size_limit(MAX_COMPILED_PATTERN_BYTES)
        .build()
        .map_err(|error| format!("{key} is not a regular expression that ggmill can read: {error}"))
}

/// Builds the message for a match that failed at run time, as when it backtracks too often.
fn describe_match_error(error: fancy_regex::Error) -> String {
    format!("a pattern in adapter_config.json cannot be matched against its module: {error}")
}
