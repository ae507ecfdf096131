//! Which modules PEFT gives an adapter, going by adapter_config.json. It ignores the tensors of all others.

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value as Json;

use crate::arch::Config;
use crate::source::checkpoint::OneOrMany;

/// The bytes that a regular expression may take, as text and once it is compiled.
const MAX_PATTERN: usize = 16 << 10;
pub(super) const MAX_COMPILED_PATTERN: usize = 1 << 20;
/// What PEFT targets in these families if the config names nothing.
const USUAL_TARGETS: [&str; 2] = ["q_proj", "v_proj"];
/// The two modules that may share one matrix.
const TIED: [&str; 2] = ["embed_tokens", "lm_head"];
/// Each parameter of stacked experts, and the modules that it replaced when each expert had its own.
const STACKED: [(&str, &[&str]); 2] = [
    ("gate_up_proj", &["gate_proj", "up_proj", "w1", "w3"]),
    ("down_proj", &["down_proj", "w2"]),
];

/// The value of `target_modules` or `exclude_modules`.
enum Modules {
    Names(Vec<String>),
    /// A Python regular expression for the whole path. Real ones look ahead, which the `regex` crate cannot.
    Pattern(Regex),
    AllLinear,
}

pub(super) struct Targets {
    modules: Modules,
    excluded: Modules,
    saved: Vec<String>,
    parameters: Vec<String>,
    /// `layers_to_transform`. An empty list stands for all layers.
    layers: Vec<i64>,
    /// `layers_pattern`: what stands before a layer's number in a path. `None` stands for any name.
    layer_list: Option<Regex>,
    keeps_tie: bool,
}

/// Whether `name` is the whole of `path`, or its last parts.
pub(super) fn is_named_by(path: &str, name: &str) -> bool {
    path.strip_suffix(name)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

pub(super) fn check_length(key: &str, pattern: &str) -> Result<(), String> {
    if pattern.len() > MAX_PATTERN {
        return Err(format!(
            "{key} has a pattern of more than the limit of {MAX_PATTERN} bytes"
        ));
    }
    Ok(())
}

fn compile(key: &str, pattern: &str) -> Result<Regex, String> {
    check_length(key, pattern)?;
    RegexBuilder::new(pattern)
        .delegate_size_limit(MAX_COMPILED_PATTERN)
        .build()
        .map_err(|error| format!("{key} is not a regular expression that ggmill can read: {error}"))
}

fn cannot_match(error: fancy_regex::Error) -> String {
    format!("a pattern in adapter_config.json cannot be matched against its module: {error}")
}

impl Modules {
    fn read(config: &Config, key: &str) -> Result<Option<Self>, String> {
        Ok(match config.optional(key)? {
            None => None,
            Some(Json::String(all)) if all.eq_ignore_ascii_case("all-linear") => Some(Self::AllLinear),
            Some(Json::String(pattern)) => Some(Self::Pattern(compile(key, &format!("^(?:{pattern})$"))?)),
            Some(_) => Some(Self::Names(config.required(key)?)),
        })
    }

    fn contains(&self, path: &str) -> Result<bool, String> {
        match self {
            Self::Names(names) => Ok(names.iter().any(|name| is_named_by(path, name))),
            Self::Pattern(pattern) => pattern.is_match(path).map_err(cannot_match),
            Self::AllLinear => Ok(!is_named_by(path, "lm_head") && !path.contains("embed_tokens")),
        }
    }
}

impl Targets {
    pub fn read(config: &Config) -> Result<Self, String> {
        let parameters: Vec<String> = config.optional("target_parameters")?.unwrap_or_default();
        let usual = if parameters.is_empty() {
            USUAL_TARGETS.map(String::from).into()
        } else {
            Vec::new()
        };
        let lists = OneOrMany::<String>::list(config.optional("layers_pattern")?).join("|");
        let layer_list = if lists.is_empty() {
            None
        } else {
            Some(compile("layers_pattern", &format!(r"(?:^|\.)(?:{lists})$"))?)
        };
        Ok(Self {
            modules: Modules::read(config, "target_modules")?.unwrap_or(Modules::Names(usual)),
            excluded: Modules::read(config, "exclude_modules")?.unwrap_or(Modules::Names(Vec::new())),
            saved: config.optional("modules_to_save")?.unwrap_or_default(),
            parameters,
            layers: OneOrMany::list(config.optional("layers_to_transform")?),
            layer_list,
            keeps_tie: config.optional("ensure_weight_tying")?.unwrap_or(false),
        })
    }

    /// `target_parameters` is subject to neither `exclude_modules` nor `layers_to_transform`.
    fn has_parameter(&self, path: &str) -> bool {
        self.parameters.iter().any(|name| is_named_by(path, name))
    }

    /// Whether PEFT adapts this parameter of stacked experts. It also turns the names of single experts' modules into it.
    pub fn has_stacked_experts(&self, path: &str) -> bool {
        let Modules::Names(names) = &self.modules else {
            return true;
        };
        let mut replaced = STACKED
            .iter()
            .filter(|(stacked, _)| is_named_by(path, stacked))
            .flat_map(|(_, modules)| *modules);
        self.has_parameter(path) || replaced.any(|module| names.iter().any(|name| is_named_by(name, module)))
    }

    pub fn has_module(&self, path: &str) -> Result<bool, String> {
        if self.has_parameter(&format!("{path}.weight")) || self.is_expert_of_a_parameter(path) {
            return Ok(true);
        }
        // PEFT then adapts both if the config names either.
        if self.keeps_tie && TIED.iter().any(|name| is_named_by(path, name)) {
            for tied in ["model.embed_tokens", "lm_head"] {
                if self.modules.contains(tied)? {
                    return Ok(true);
                }
            }
        }
        let dotted = format!(".{path}.");
        let is_saved = self.saved.iter().any(|name| dotted.contains(&format!(".{name}.")));
        if is_saved || self.excluded.contains(path)? || !self.modules.contains(path)? {
            return Ok(false);
        }
        match &self.modules {
            // The layers narrow down only the names that are not whole paths.
            Modules::Names(names) if !self.layers.is_empty() && !names.iter().any(|name| name == path) => {
                Ok(self.layer_of(path)?.is_some_and(|layer| self.layers.contains(&layer)))
            }
            _ => Ok(true),
        }
    }

    /// Whether `path` is a single expert's module, whose stack is among the parameters.
    fn is_expert_of_a_parameter(&self, path: &str) -> bool {
        let Some((block, _)) = path.split_once(".experts.") else {
            return false;
        };
        STACKED.iter().any(|(stacked, modules)| {
            modules.iter().any(|module| is_named_by(path, module))
                && self.has_parameter(&format!("{block}.experts.{stacked}"))
        })
    }

    /// The first number in `path` that follows the name of a list of layers.
    fn layer_of(&self, path: &str) -> Result<Option<i64>, String> {
        for (at, _) in path.match_indices('.') {
            let (before, after) = (&path[..at], &path[at + 1..]);
            let Some(number) = after.split_once('.').and_then(|(part, _)| part.parse().ok()) else {
                continue;
            };
            let is_layer = match &self.layer_list {
                Some(list) => list.is_match(before).map_err(cannot_match)?,
                None => before.contains('.'),
            };
            if is_layer {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }
}
