//! The flags that `run`, `chat` and `serve` share: the model, its template, thinking and sampling.

use std::path::PathBuf;

use clap::ValueEnum;
use serde_json::{Map, Value as Json};

use super::loading::Loading;
use super::options::{Cache, Compute, Template, within};
use crate::chat::ChatTemplate;
use crate::common::error::{InFile, Result};
use crate::engine::{Engine, Sampling};
use crate::source::Source;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Reasoning {
    Auto,
    On,
    Off,
}

#[derive(clap::Args)]
pub(super) struct Generating {
    /// A GGUF file, a checkpoint folder or a Hub name
    #[arg(short, long, value_name = "SOURCE")]
    pub model: PathBuf,
    /// The most tokens in a reply; -1 is no limit
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
    /// Tokens that the context holds; 0 is the model's own [default: that, up to 8192]
    #[arg(short, long = "ctx-size", value_name = "N")]
    pub context: Option<usize>,
    #[command(flatten)]
    cache: Cache,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    loading: Loading,

    #[command(flatten, next_help_heading = "Template")]
    template: Template,
    /// Variables for the chat template, such as '{"enable_thinking":false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Json>>(text), help_heading = "Template")]
    chat_template_kwargs: Option<Map<String, Json>>,
    /// Sets enable_thinking; auto is on in serve, and elsewhere as the template has it
    #[arg(long, value_name = "SWITCH", default_value = "auto", help_heading = "Template")]
    pub reasoning: Reasoning,
    /// Close a thought for the model after this many tokens; -1 is never
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..), help_heading = "Template")]
    reasoning_budget: i64,
    /// Accepted for llama.cpp's sake; templates are always Jinja
    #[arg(long, help_heading = "Template")]
    jinja: bool,

    #[command(flatten, next_help_heading = "Sampling")]
    sampling: SamplingFlags,
}

#[derive(clap::Args)]
struct SamplingFlags {
    /// Higher is more varied; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, alias = "temperature", value_name = "X", allow_negative_numbers = true, value_parser = within(Sampling::TEMPERATURES))]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    top_k: Option<i64>,
    /// Keep the likeliest tokens that together have this probability [default: the model's, or 0.95]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Sampling::SHARES))]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest [default: the model's, or 0.05]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Sampling::SHARES))]
    min_p: Option<f32>,
    /// Above 1, makes recent tokens less likely [default: the model's, or 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = within(Sampling::REPEAT_PENALTIES))]
    repeat_penalty: Option<f32>,
    /// Taken from the logit of each recent token
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true, value_parser = within(Sampling::PENALTIES))]
    presence_penalty: f32,
    /// Taken from it for each time that it came
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true, value_parser = within(Sampling::PENALTIES))]
    frequency_penalty: f32,
    /// How many tokens count as recent; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    repeat_last_n: Option<i64>,
    /// The same seed gives the same text; -1 is random
    #[arg(short, long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    seed: i64,
}

impl Generating {
    pub fn open(&self) -> Result<(Source, Engine)> {
        self.compute.apply()?;
        let template = self.template.read()?;
        let mut source = self.loading.open(&self.model)?;
        if let Some(template) = template {
            ChatTemplate::replace_all(&mut source.metadata, template);
        }
        let mut engine = Engine::new(&source)?;
        engine.model.hyperparameters.cache_types = self.cache.types();
        Ok((source, engine))
    }

    /// `has_tools` is for tools that are not among the variables yet.
    pub fn template(&self, source: &Source, has_tools: bool) -> Result<Option<ChatTemplate>> {
        let thinks = (self.reasoning != Reasoning::Auto).then_some(self.reasoning == Reasoning::On);
        let mut variables = Map::from_iter(thinks.map(|thinks| ("enable_thinking".into(), thinks.into())));
        variables.extend(self.chat_template_kwargs.clone().unwrap_or_default());
        if has_tools {
            variables.insert("tools".into(), Json::Array(Vec::new()));
        }
        ChatTemplate::for_variables(&source.metadata, variables).in_file(&source.path)
    }

    pub fn sampling(&self, source: &Source) -> Sampling {
        let flags = &self.sampling;
        let recommended = Sampling::recommended(&source.metadata);
        let count = |flag: Option<i64>, for_all: usize| flag.map(|count| usize::try_from(count).unwrap_or(for_all));
        Sampling {
            temperature: flags.temp.unwrap_or(recommended.temperature),
            top_k: count(flags.top_k, 0).unwrap_or(recommended.top_k),
            top_p: flags.top_p.unwrap_or(recommended.top_p),
            min_p: flags.min_p.unwrap_or(recommended.min_p),
            repeat_penalty: flags.repeat_penalty.unwrap_or(recommended.repeat_penalty),
            presence_penalty: flags.presence_penalty,
            frequency_penalty: flags.frequency_penalty,
            repeat_last_n: count(flags.repeat_last_n, usize::MAX).unwrap_or(recommended.repeat_last_n),
        }
    }

    /// `None` is a random one.
    pub fn seed(&self) -> Option<u64> {
        self.sampling.seed.try_into().ok()
    }

    pub fn limit(&self) -> Option<usize> {
        self.predict.try_into().ok()
    }

    pub fn thought_budget(&self) -> Option<usize> {
        self.reasoning_budget.try_into().ok()
    }
}
