//! llama-server's HTTP interface. This module reads requests and writes replies; the scheduler does the computing.

mod access;
mod chat;
mod choices;
mod completion;
mod connections;
mod fields;
mod forms;
mod generation;
mod guide;
mod prompts;
mod queue;
mod refusal;
mod response;
mod routes;
mod settings;
mod tools;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use serde_json::{Value as Json, json};
use tokio::sync::Notify;

use crate::chat::ChatTemplate;
use crate::common::error::{Error, Result};
use crate::engine::scheduler::Scheduler;
use crate::engine::{Engine, Sampling};
use crate::source::Source;
pub(crate) use access::Access;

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
    /// Made when it is first needed, since that takes a moment.
    grammars: OnceLock<Result<guide::Grammars, String>>,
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
    let (jobs, incoming) = mpsc::channel();
    let hyperparameters = &engine.model.hyperparameters;
    let vocabulary = &engine.tokenizer.vocabulary;
    let service = Service {
        queue: queue::Queue::new(jobs, &options),
        grammars: OnceLock::new(),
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
    let address = connections::accept_in_background(listener, service, stopper)
        .map_err(|error| Error::Request(format!("cannot start the server: {error}")))?;
    ready(address);
    // It returns when the service is gone, with the last connection.
    scheduler.run(&incoming);
    Ok(())
}
