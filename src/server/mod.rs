//! Serves a model over HTTP, with the routes of llama-server and OpenAI. This module reads requests and writes
//! responses; the engine's scheduler does the computing.

mod access;
mod body;
mod chat;
mod choices;
mod completion;
mod connections;
mod constraint;
mod fields;
mod forms;
mod generation;
mod health;
mod json_limits;
mod lazy_json;
mod matcher;
mod memory;
mod options;
mod prompts;
mod queue;
mod refusal;
mod response;
mod routes;
mod settings;
mod tools;
mod workers;
mod write_timeout;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use serde_json::{Value as Json, json};
use tokio::sync::Notify;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::engine::Engine;
use crate::engine::scheduler::Scheduler;
use crate::source::Source;
pub use crate::sys::threads::share_malloc_arenas;
use access::Access;
use health::Health;
use options::Config;
pub use options::Options;
use workers::Workers;

/// A request with a body of up to this size is parsed, templated and tokenized within milliseconds.
const LIGHT_BODY_BYTES: usize = 16 << 10;

/// What a server serves, and where.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of the model in replies.
    pub model: String,
    /// The address that it listens on.
    pub address: SocketAddr,
    /// How many replies it generates at once.
    pub slots: usize,
    /// The tokens that each slot holds.
    pub context: usize,
}

/// What all requests share.
struct Service {
    engine: Arc<Engine>,
    config: Config,
    queue: queue::Queue,
    bodies: body::BodyReader,
    /// These parse, template and tokenize.
    preparers: Workers,
    grammars: constraint::Grammars,
    serializer: response::Serializer,
    memory: memory::Budget,
    health: Arc<Health>,
    /// The bytes of the longest token.
    longest_token: usize,
    /// The `meta` of `/v1/models`.
    facts: Json,
    started: i64,
}

/// Makes the server take no more requests, and end once those under way have their replies.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Notify>);

impl Stopper {
    /// Asks for the end, from any thread, and returns at once.
    pub fn stop(&self) {
        self.0.notify_one();
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Opens the port, and works out who may use it.
fn listen(options: &Options, progress: &dyn Progress) -> Result<(TcpListener, Access)> {
    let keys = options.checked_keys()?;
    let Options { host, port, .. } = options;
    let cannot_listen = |source| Error::CannotListen {
        host: host.clone(),
        port: *port,
        source,
    };
    let listener = TcpListener::bind((host.as_str(), *port)).map_err(cannot_listen)?;
    let is_on_loopback = listener.local_addr().map_err(cannot_listen)?.ip().is_loopback();
    if !is_on_loopback && keys.is_empty() {
        progress.advise(&diagnostic![
            "anyone who can reach this machine can use the server; ",
            Setting::ApiKey,
            " prevents that"
        ]);
    }
    let origins = options.cors_origins.iter();
    let access = Access {
        keys,
        origins: origins.map(|origin| origin.trim_end_matches('/').into()).collect(),
        is_on_loopback,
    };
    Ok((listener, access))
}

/// Serves `source`, and computes on the calling thread until it is stopped. Once requests are being taken, `ready` gets
/// the address and the means to stop the server.
pub fn serve(
    source: &Source,
    options: &Options,
    progress: &dyn Progress,
    ready: &mut dyn FnMut(&Report, Stopper),
) -> Result<Report> {
    // A port that is taken must not cost a download.
    let (listener, access) = listen(options, progress)?;
    let (source, mut engine) = options.generation.load(source, progress)?;
    let config = options.config(&source, &engine, access)?;
    let (model, slots, context) = (config.names[0].clone(), config.slots, config.context);
    engine.pool.is_batch_invariant = true;
    let engine = Arc::new(engine);
    let scheduler = Scheduler::new(&engine, slots, context)?;
    engine.remember_files();
    let health = Arc::new(Health::new(Arc::clone(&engine), options.log));
    let cannot_start = |error| Error::Request(format!("cannot start the server: {error}"));
    let (jobs, incoming) = mpsc::channel();
    let hyperparameters = &engine.model.hyperparameters;
    let vocabulary = &engine.tokenizer.vocabulary;
    let service = Service {
        queue: queue::Queue::new(jobs, &config),
        bodies: body::BodyReader::new(&config),
        preparers: Workers::start("prepare", 1, LIGHT_BODY_BYTES).map_err(cannot_start)?,
        grammars: constraint::Grammars::start(slots).map_err(cannot_start)?,
        serializer: response::Serializer::start().map_err(cannot_start)?,
        memory: memory::Budget::default(),
        health: Arc::clone(&health),
        longest_token: vocabulary.longest(),
        facts: json!({
            "n_vocab": vocabulary.len(),
            "n_ctx": context,
            "n_ctx_train": hyperparameters.context,
            "n_embd": hyperparameters.width,
            "n_params": source.weight_count(),
            "size": source.tensor_bytes(),
        }),
        started: now(),
        engine: Arc::clone(&engine),
        config,
    };
    let stopper = Stopper(Arc::default());
    let address = connections::accept_in_background(listener, service, stopper.clone()).map_err(cannot_start)?;
    let report = Report {
        model,
        address,
        slots,
        context,
    };
    ready(&report, stopper);
    // It returns when the service is gone, with the last connection.
    scheduler.run(&incoming, &|| health.check());
    Ok(report)
}
