//! The interface between the server and the scheduler: a [`Job`] goes in, and [`Event`]s come back through a
//! [`Listener`].

use std::sync::Arc;
use std::time::Duration;

use crate::common::error::Error;
use crate::engine::decoder::{DecodeOptions, DecodedToken, Ending};
use crate::engine::{Logprobs, Sampler};
use crate::tokenizer::Token;

/// A request to generate one reply to one prompt.
pub(crate) struct Job {
    /// The prompt, which must not be empty, and must fit in a slot's context.
    pub prompt: Arc<[Token]>,
    pub sampler: Sampler,
    /// The reply's limits, stop strings, logit biases and grammar.
    pub options: DecodeOptions,
    /// Whether prefill may skip a prefix of the prompt that a slot already has in its KV cache.
    pub may_use_cache: bool,
    /// The tenant that the job belongs to. A job never reuses what another tenant's job left in a slot.
    pub tenant: usize,
    /// Whether the prompt's own tokens get logprobs too, if the decode options ask for logprobs.
    pub scores_prompt: bool,
}

/// A job, with the listener that receives its events.
pub(crate) type Submission = (Job, Box<dyn Listener>);

/// The receiver of one job's events. The scheduler calls it from its own threads, so it must not block.
pub(crate) trait Listener: Send {
    /// Delivers an event.
    fn send(&self, event: Event);
    /// Tells whether nobody waits for the reply any more, in which case the job is dropped.
    fn is_gone(&self) -> bool;
    /// Tells whether so many events are unread that the job should pause.
    fn is_behind(&self) -> bool;
}

/// What the scheduler reports about a job. The last event is `Ended` or `Failed`.
pub(crate) enum Event {
    /// The job has been given a slot.
    Started,
    /// The logprobs of some more of the prompt's tokens. They start at its second token, since nothing predicts the
    /// first.
    PromptLogprobs(Vec<Logprobs>),
    /// The reply has one more token.
    Decoded(DecodedToken),
    Ended(Summary),
    Failed(Error),
}

/// The counts and timings of a finished job.
#[derive(Clone)]
pub(crate) struct Summary {
    pub ending: Ending,
    /// The id of the slot that ran the job.
    pub slot: usize,
    /// The number of prompt tokens that were already in the slot's cache.
    pub cached: usize,
    /// The number of tokens that were decoded, including any end-of-generation token.
    pub decoded: usize,
    /// The time from when the job got its slot until the logits of its first token.
    pub prefill: Duration,
    /// The time from then until the job ended.
    pub decode: Duration,
}
