//! The options of a server, and what they come to once the model is loaded.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value as Json;

use super::access::Access;
use crate::chat::ChatTemplate;
use crate::common::error::{Error, InFile, Result};
use crate::common::text;
use crate::engine::{Engine, Sampling};
use crate::generate;
use crate::source::Source;

const DEFAULT_SLOTS: usize = 4;
const MAX_SLOTS: usize = 256;

/// The options of [`serve`](super::serve).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The address to listen on. By default 127.0.0.1, which lets no other machine in.
    pub host: String,
    /// The port to listen on; 0 takes any free one. By default 8080.
    pub port: u16,
    /// How many replies are generated at once, from 1 to 256. If the context is given too, they divide it among them.
    /// By default there are four, and each has the whole context.
    pub parallel: Option<usize>,
    /// Names for the model. By default, the name of its file.
    pub aliases: Vec<String>,
    /// A request must give one of these keys, unless there are none.
    pub api_keys: Vec<String>,
    /// A file with further keys, one on each line. A line that starts with `#` is a comment.
    pub api_key_file: Option<PathBuf>,
    /// The origins of the web pages that may call the server; `*` is any.
    pub cors_origins: Vec<String>,
    /// How many requests may wait for a slot. By default 128.
    pub max_queue: u16,
    /// How long they may wait. By default ten minutes.
    pub max_wait: Duration,
    /// How long a client may take to send a request, or leave a response unread. By default 30 seconds.
    pub timeout: Duration,
    /// Puts a thought in `reasoning_content`, and not in `content`. This is the default.
    pub split_reasoning: bool,
    /// How the model is loaded, and the values of whatever a request leaves out.
    pub generation: generate::Options,
    /// Gets a line about each fault that outlasts one request. By default, nothing is logged.
    pub log: fn(&str),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8080,
            parallel: None,
            aliases: Vec::new(),
            api_keys: Vec::new(),
            api_key_file: None,
            cors_origins: Vec::new(),
            max_queue: 128,
            max_wait: Duration::from_secs(600),
            timeout: Duration::from_secs(30),
            split_reasoning: true,
            generation: generate::Options::default(),
            log: |_| {},
        }
    }
}

/// [`Options`] with every default filled in from the model.
pub(super) struct Config {
    /// The model's names. The first one names it in replies.
    pub names: Vec<String>,
    pub slots: usize,
    /// The tokens that each slot holds.
    pub context: usize,
    pub access: Access,
    /// How many requests may wait, beyond one for each slot.
    pub max_queue: usize,
    pub max_wait: Duration,
    /// The limit for a request's head, again for its body, and again for a response that is not being read.
    pub timeout: Duration,
    pub template: Option<ChatTemplate>,
    /// The template for a request that has tools.
    pub tool_template: Option<ChatTemplate>,
    pub defaults: Defaults,
}

/// The values of whatever a request leaves out.
pub(super) struct Defaults {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub limit: Option<usize>,
    pub thought_budget: Option<usize>,
    /// Whether a thought goes to `reasoning_content`, or stays in `content`.
    pub splits_thoughts: bool,
}

fn read_keys(path: &Path) -> Result<Vec<String>> {
    let text = text::read(path)?;
    let lines = text.split(['\r', '\n']).map(str::trim);
    let keys = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let keys: Vec<String> = keys.map(String::from).collect();
    if keys.is_empty() {
        return Err(Error::file(path, "it has no key"));
    }
    Ok(keys)
}

impl Options {
    /// Refuses options that make no sense, and returns all the API keys.
    pub(super) fn checked_keys(&self) -> Result<Vec<String>> {
        if self.parallel.is_some_and(|slots| !(1..=MAX_SLOTS).contains(&slots)) {
            return Err(Error::Request(format!("a server has from 1 to {MAX_SLOTS} slots")));
        }
        if self.api_keys.iter().any(String::is_empty) {
            return Err(Error::Request("an API key is empty".into()));
        }
        let mut keys = match &self.api_key_file {
            Some(path) => read_keys(path)?,
            None => Vec::new(),
        };
        keys.extend(self.api_keys.clone());
        Ok(keys)
    }

    /// The aliases, sorted, since llama-server takes the first in that order; or else the name of the model's file.
    fn names(&self, model: &Path) -> Vec<String> {
        let mut names = self.aliases.clone();
        names.sort();
        if names.is_empty() {
            names.push(model.file_name().unwrap_or(model.as_os_str()).display().to_string());
        }
        names
    }

    pub(super) fn config(&self, source: &Source, engine: &Engine, access: Access) -> Result<Config> {
        let mut generation = self.generation.clone();
        generation.reasoning.get_or_insert(true);
        let template = generation.template(&source.metadata).in_file(&source.path)?;
        // The mere presence of `tools` picks a model's other template. Each request then fills in its own.
        let variables = &mut generation.template_variables;
        variables.insert("tools".into(), Json::Array(Vec::new()));
        let tool_template = generation.template(&source.metadata).in_file(&source.path)?;

        let mut context = engine.model.hyperparameters.context_for(generation.context);
        if let (Some(slots), Some(_)) = (self.parallel, generation.context) {
            context = (context / slots).max(1);
        }
        Ok(Config {
            names: self.names(&source.path),
            slots: self.parallel.unwrap_or(DEFAULT_SLOTS),
            context,
            access,
            max_queue: self.max_queue.into(),
            max_wait: self.max_wait,
            timeout: self.timeout,
            template,
            tool_template,
            defaults: Defaults {
                sampling: generation.sampling(&source.metadata)?,
                seed: generation.seed,
                limit: generation.max_tokens,
                thought_budget: generation.reasoning_budget,
                splits_thoughts: self.split_reasoning,
            },
        })
    }
}
