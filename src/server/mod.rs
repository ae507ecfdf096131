//! llama-server's HTTP interface. This module reads requests and writes replies; the scheduler does the computing.

mod access;
mod body;
mod chat;
mod choices;
mod completion;
mod connections;
mod fields;
mod forms;
mod generation;
mod guide;
mod health;
mod json_limits;
mod lazy_json;
mod matcher;
mod memory;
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
use std::time::Duration;

use serde_json::{Value as Json, json};
use tokio::sync::Notify;

use crate::chat::ChatTemplate;
use crate::common::error::{Error, Result};
use crate::engine::scheduler::Scheduler;
use crate::engine::{Engine, Sampling};
use crate::source::Source;
pub(crate) use access::Access;
use health::Health;
use workers::Workers;

/// A request with a body of up to this size is parsed, templated and tokenized within milliseconds.
const LIGHT_BODY_BYTES: usize = 16 << 10;

pub(crate) struct Options {
    /// The first names the model in replies.
    pub names: Vec<String>,
    pub slots: usize,
    /// Of each slot.
    pub context: usize,
    pub access: Access,
    /// Requests that may wait, beyond one for each slot.
    pub max_queue: usize,
    pub max_wait: Duration,
    /// For a request's head, again for its body, and for a response that is not being read.
    pub timeout: Duration,
    /// Tells the operator of a fault that outlasts one request.
    pub log: fn(&str),
    pub template: Option<ChatTemplate>,
    /// For a request that has tools.
    pub tool_template: Option<ChatTemplate>,
    pub defaults: Defaults,
}

/// For what a request leaves out.
pub(crate) struct Defaults {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub limit: Option<usize>,
    pub thought_budget: Option<usize>,
    /// Whether a thought goes to `reasoning_content`, or stays in `content`.
    pub splits_thoughts: bool,
}

/// What all requests share.
struct Service {
    engine: Arc<Engine>,
    options: Options,
    queue: queue::Queue,
    bodies: body::BodyReader,
    /// These parse, template and tokenize.
    preparers: Workers,
    grammars: guide::Grammars,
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
#[derive(Clone, Default)]
pub(crate) struct Stopper(Arc<Notify>);

impl Stopper {
    pub fn stop(&self) {
        self.0.notify_one();
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Computes on the calling thread until it is stopped. `ready` is called once nothing can fail any more.
pub(crate) fn serve(
    source: &Source,
    mut engine: Engine,
    listener: TcpListener,
    options: Options,
    stopper: Stopper,
    ready: impl FnOnce(SocketAddr),
) -> Result<()> {
    engine.pool.is_batch_invariant = true;
    let engine = Arc::new(engine);
    let scheduler = Scheduler::new(&engine, options.slots, options.context)?;
    engine.remember_files();
    let health = Arc::new(Health::new(Arc::clone(&engine), options.log));
    let cannot_start = |error| Error::Request(format!("cannot start the server: {error}"));
    let (jobs, incoming) = mpsc::channel();
    let hyperparameters = &engine.model.hyperparameters;
    let vocabulary = &engine.tokenizer.vocabulary;
    let service = Service {
        queue: queue::Queue::new(jobs, &options),
        bodies: body::BodyReader::new(&options),
        preparers: Workers::start("prepare", 1, LIGHT_BODY_BYTES).map_err(cannot_start)?,
        grammars: guide::Grammars::start(options.slots).map_err(cannot_start)?,
        serializer: response::Serializer::start().map_err(cannot_start)?,
        memory: memory::Budget::default(),
        health: Arc::clone(&health),
        longest_token: vocabulary.longest(),
        facts: json!({
            "n_vocab": vocabulary.len(),
            "n_ctx": options.context,
            "n_ctx_train": hyperparameters.context,
            "n_embd": hyperparameters.width,
            "n_params": source.weight_count(),
            "size": source.tensor_bytes(),
        }),
        started: now(),
        engine: Arc::clone(&engine),
        options,
    };
    let address = connections::accept_in_background(listener, service, stopper).map_err(cannot_start)?;
    ready(address);
    // It returns when the service is gone, with the last connection.
    scheduler.run(&incoming, &|| health.check());
    Ok(())
}
