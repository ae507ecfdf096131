//! The JSON of replies, whole and streamed: a file for each route's form, and here what they share.

mod chat;
mod native;
mod text;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value as Json, json};

use super::Service;
use super::choices::Choice;
use super::lazy_json::LazyJson;
use super::settings::Settings;
use crate::engine::decoder::Ending;
use crate::engine::{Engine, Logprobs, Sampling};
use crate::tokenizer::Token;
pub(super) use chat::Chat;
pub(super) use native::Native;
pub(super) use text::Text;

pub(super) const BUILD: &str = concat!("ggmill-", env!("CARGO_PKG_VERSION"));

pub(super) trait Form: Send {
    fn whole(self: Box<Self>, choices: Vec<Choice>, usage: &Usage) -> LazyJson;
    /// Takes the news of `choice`, if they are worth a chunk. `usage` is there if this is the last to end.
    fn chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<LazyJson>;
    /// What follows once all have ended, and the text after that.
    fn closing(&self, usage: &Usage) -> (Vec<LazyJson>, &'static str);
}

#[derive(Default)]
pub(super) struct Usage {
    prompt: usize,
    cached: usize,
    written: usize,
    /// Without each reply's first, which comes with its prompt.
    timed: usize,
    prefill: Duration,
    decode: Duration,
}

impl Usage {
    /// `None` if `choice` has not ended.
    pub fn add(&mut self, choice: &Choice, with_prompt: bool) -> Option<()> {
        let summary = choice.summary.as_ref()?;
        if with_prompt {
            self.prompt += choice.prompt.len();
            self.cached += summary.cached;
            self.prefill += summary.prefill;
        }
        self.written += summary.written;
        self.timed += summary.written.saturating_sub(1);
        self.decode += summary.decode;
        Some(())
    }

    fn counts(&self) -> Json {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.written,
            "total_tokens": self.prompt + self.written,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        })
    }

    fn timings(&self) -> Json {
        let read = self.prompt - self.cached;
        let mut timings = json!({"cache_n": self.cached});
        for (name, count, timed, time) in [
            ("prompt", read, read, self.prefill),
            ("predicted", self.written, self.timed, self.decode),
        ] {
            let milliseconds = 1e3 * time.as_secs_f64();
            timings[format!("{name}_n")] = json!(count);
            timings[format!("{name}_ms")] = json!(milliseconds);
            timings[format!("{name}_per_token_ms")] = json!(milliseconds / timed.max(1) as f64);
            timings[format!("{name}_per_second")] = json!(1e3 * timed as f64 / milliseconds.max(1e-6));
        }
        timings
    }
}

/// What every chunk and every whole reply of a request has.
#[derive(Clone)]
pub(super) struct Envelope {
    id: String,
    created: i64,
    model: String,
    engine: Arc<Engine>,
    has_logprobs: bool,
    streams_usage: bool,
}

fn random_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(32).collect()
}

impl Envelope {
    pub fn new(service: &Service, settings: &Settings) -> Self {
        Self {
            id: format!("chatcmpl-{}", random_id()),
            created: super::now(),
            model: service.config.names[0].clone(),
            engine: Arc::clone(&service.engine),
            has_logprobs: settings.alternatives.is_some(),
            streams_usage: settings.streams_usage,
        }
    }

    /// The members of a reply other than its choices.
    fn head(&self, object: &str, usage: Option<&Usage>) -> Json {
        let mut reply = json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": BUILD,
        });
        if let Some(usage) = usage {
            reply["usage"] = usage.counts();
            reply["timings"] = usage.timings();
        }
        reply
    }

    /// How OpenAI's streams end.
    fn closing(&self, object: &str, usage: &Usage) -> (Vec<LazyJson>, &'static str) {
        let chunk = self
            .streams_usage
            .then(|| with_choices(self.head(object, Some(usage)), std::iter::empty()));
        (Vec::from_iter(chunk), "data: [DONE]\n\n")
    }

    /// A token that is only part of a character is written out, so that no two look the same.
    fn token_text(&self, token: Token) -> String {
        String::from_utf8(self.engine.tokenizer.spelling(token))
            .unwrap_or_else(|bytes| format!("bytes:{}", bytes.as_bytes().escape_ascii()))
    }

    fn entry(&self, (logprob, token): (f32, Token)) -> Json {
        let bytes = self.engine.tokenizer.spelling(token);
        json!({"id": token, "token": self.token_text(token), "bytes": bytes, "logprob": logprob})
    }

    /// An array with what `item` makes of each index below `len`.
    fn array<T: Into<LazyJson>>(&self, len: usize, item: impl Fn(&Self, usize) -> T + Send + 'static) -> LazyJson {
        let envelope = self.clone();
        LazyJson::array((0..len).map(move |index| item(&envelope, index).into()))
    }

    fn entries(&self, odds: Arc<Vec<Logprobs>>) -> LazyJson {
        self.array(odds.len(), move |envelope, index| {
            let mut chosen = envelope.entry(odds[index].chosen);
            chosen["top_logprobs"] = odds[index]
                .likeliest
                .iter()
                .map(|&other| envelope.entry(other))
                .collect();
            chosen
        })
    }
}

fn with_choices(head: Json, choices: impl Iterator<Item = LazyJson> + Send + 'static) -> LazyJson {
    LazyJson::object(head, vec![("choices", LazyJson::array(choices))])
}

fn finish_reason(choice: &Choice) -> Option<&'static str> {
    Some(match choice.summary.as_ref()?.ending {
        Ending::Limit | Ending::ContextFull => "length",
        _ if choice.calls_told > 0 => "tool_calls",
        _ => "stop",
    })
}

/// In llama-server's names.
pub(super) fn settings(sampling: Sampling, seed: Option<u64>, limit: Option<usize>) -> Json {
    let or_none = |number: Option<u64>| number.map_or(json!(-1), Json::from);
    json!({
        "seed": or_none(seed),
        "n_predict": or_none(limit.map(|limit| limit as u64)),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_last_n": i32::try_from(sampling.repeat_last_n).unwrap_or(-1),
        "repeat_penalty": sampling.repeat_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    })
}
