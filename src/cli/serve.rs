//! `ggmill serve`

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use super::format::printable;
use super::generating::{Generating, Reasoning};
use super::{Outcome, signals, terminal};
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::server::{self, Access, Defaults, Options, Stopper};
use crate::sys::threads;

const DEFAULT_SLOTS: usize = 4;

/// Serve a model over HTTP, with the routes of llama-server and OpenAI
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill serve -m smol.gguf --port 8080")]
pub(super) struct Args {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// Replies that are written at once, also as -np. They divide -c among them [default: 4, each with all of -c]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: Option<u16>,
    /// Names for the model, with commas between them [default: the file's]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    alias: Vec<String>,
    /// Ask for one of these keys, with commas between them
    #[arg(long, value_name = "KEY", env = "LLAMA_API_KEY", hide_env_values = true, value_delimiter = ',', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// The same, from a file with a key on each line; a line that starts with # is a comment
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Web pages that may call the server, such as http://localhost:3000; * is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Requests that may wait for a slot
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_queue: u16,
    /// How long they may wait
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    max_wait: u32,
    /// How long a client may take to send a request, or leave a response unread
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// With none, a thought stays in the content, and does not go to reasoning_content
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = ["auto", "deepseek", "none"])]
    reasoning_format: String,
    #[command(flatten)]
    generating: Generating,
}

impl Args {
    fn keys(&self) -> Result<Vec<String>> {
        let Some(path) = &self.api_key_file else {
            return Ok(self.api_key.clone());
        };
        let text = text::read(path)?;
        let lines = text.split(['\r', '\n']).map(str::trim);
        let keys = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let keys: Vec<String> = keys.map(String::from).collect();
        if keys.is_empty() {
            return Err(Error::file(path, "it has no key"));
        }
        Ok([keys, self.api_key.clone()].concat())
    }

    /// In the order in which llama-server takes the first.
    fn names(&self) -> Vec<String> {
        let model = &self.generating.model;
        let mut names = self.alias.clone();
        names.sort();
        if names.is_empty() {
            names.push(model.file_name().unwrap_or(model.as_os_str()).display().to_string());
        }
        names
    }

    pub fn run(mut self) -> Result<Outcome> {
        threads::share_malloc_arenas();
        let keys = self.keys()?;
        let cannot_listen = |error| {
            let Self { host, port, .. } = &self;
            Error::Request(format!("cannot listen on {host}, port {port}: {error}"))
        };
        let listener = TcpListener::bind((&*self.host, self.port)).map_err(cannot_listen)?;
        let is_on_loopback = listener.local_addr().map_err(cannot_listen)?.ip().is_loopback();
        if !is_on_loopback && keys.is_empty() {
            terminal::note("anyone who can reach this machine can use the server; --api-key prevents that");
        }

        if self.generating.reasoning == Reasoning::Auto {
            self.generating.reasoning = Reasoning::On;
        }
        let flags = &self.generating;
        let (source, engine) = flags.open()?;
        let slots = self.parallel.map_or(DEFAULT_SLOTS, usize::from);
        let sharing = self.parallel.filter(|_| flags.context.is_some()).map_or(1, usize::from);
        let context = (engine.model.hyperparameters.context_for(flags.context) / sharing).max(1);
        let options = Options {
            names: self.names(),
            slots,
            context,
            access: Access {
                keys,
                origins: Vec::from_iter(
                    self.cors_origins
                        .iter()
                        .map(|origin| origin.trim_end_matches('/').into()),
                ),
                is_on_loopback,
            },
            max_queue: self.max_queue.into(),
            max_wait: Duration::from_secs(self.max_wait.into()),
            timeout: Duration::from_secs(self.timeout.into()),
            log: |line| terminal::tell(&printable(line)),
            template: flags.template(&source, false)?,
            tool_template: flags.template(&source, true)?,
            defaults: Defaults {
                sampling: flags.sampling(&source),
                seed: flags.seed(),
                limit: flags.limit(),
                thought_budget: flags.thought_budget(),
                splits_thoughts: self.reasoning_format != "none",
            },
        };
        let name = printable(&options.names[0]);
        let stopper = Stopper::default();
        server::serve(&source, engine, listener, options, stopper.clone(), |address| {
            signals::on_first_stop(move || {
                terminal::remark("stopping once the replies under way are done; a second signal stops at once");
                stopper.stop();
            });
            let slots = text::count(slots, "slot");
            terminal::tell(&format!(
                "serving {name} at http://{address} with {slots} of {context} tokens"
            ));
        })?;
        Ok(Outcome::Done)
    }
}
