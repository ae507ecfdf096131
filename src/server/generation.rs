//! What the routes that generate share: the fields that steer sampling, and turning jobs into a response.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use serde_json::Value as Json;

use super::Service;
use super::choices::{Choice, Choices};
use super::fields::Fields;
use super::forms::Form;
use super::guide::{Follower, Grammars};
use super::queue::Events;
use super::refusal::Refusal;
use super::routes::{self, Response};
use crate::engine::scheduler::Job;
use crate::engine::writer::Rules;
use crate::engine::{BANNED, Sampler, Sampling};
use crate::tokenizer::{Controls, Token};

/// Prompts times `n`, in one request.
const MAX_CHOICES: usize = 256;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// For each token.
pub(super) const MAX_ALTERNATIVES: usize = 100;
/// In all of a request's `logprobs`. As JSON in memory, each takes several hundred bytes.
const MAX_ODDS: usize = 1 << 20;
/// A silent stream gets a comment this often, so that no proxy takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A request that has been read and found good.
pub(super) struct Order {
    jobs: Vec<Job>,
    choices: Choices,
    streams: bool,
}

/// How the replies to a request are written.
pub(super) struct Settings {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub limit: Option<usize>,
    stops: Vec<String>,
    biases: Arc<[(Token, f32)]>,
    /// Of replies to each prompt.
    count: usize,
    may_use_cache: bool,
    pub streams: bool,
    pub streams_usage: bool,
    // The routes fill in the rest.
    pub thought_budget: Option<usize>,
    pub alternatives: Option<usize>,
    pub scores_prompt: bool,
    pub guide: Option<Follower>,
}

impl Service {
    pub(super) fn check_tokens(&self, field: &str, tokens: &[Token]) -> Result<(), Refusal> {
        let count = self.engine.tokenizer.vocabulary.len();
        match tokens.iter().find(|&&token| token as usize >= count) {
            Some(token) => Err(Refusal::field(
                field,
                format!("there is no token {token} among {count}"),
            )),
            None => Ok(()),
        }
    }

    fn too_long(&self, field: &str, amount: &str, tokens: usize) -> Refusal {
        let context = self.options.context;
        let problem = format!("the prompt has {amount}{tokens} tokens, and a slot's context holds {context}");
        Refusal::field(field, problem)
            .with("type", "exceed_context_size_error")
            .with("n_prompt_tokens", tokens)
            .with("n_ctx", context)
    }

    pub(super) fn checked_prompt(&self, field: &str, tokens: Vec<Token>) -> Result<Arc<[Token]>, Refusal> {
        self.check_tokens(field, &tokens)?;
        match tokens.len() {
            0 => Err(Refusal::field(field, "the prompt is empty")),
            len if len > self.options.context => Err(self.too_long(field, "", len)),
            _ => Ok(tokens.into()),
        }
    }

    pub(super) fn encoded_prompt(&self, field: &str, text: &str) -> Result<Arc<[Token]>, Refusal> {
        let least = text.len() / self.longest_token;
        if least > self.options.context {
            return Err(self.too_long(field, "at least ", least));
        }
        self.checked_prompt(field, self.engine.tokenizer.encode_from_start(text, Controls::AsTokens))
    }

    /// `field` is the one to blame.
    pub(super) fn guide(&self, field: &str, grammar: Result<String, String>) -> Result<Follower, Refusal> {
        let grammars = self.grammars.get_or_init(|| Grammars::new(&self.engine.tokenizer));
        let follower = grammar.and_then(|lark| grammars.as_ref().map_err(String::clone)?.compile(lark));
        follower.map_err(|problem| Refusal::field(field, problem))
    }
}

fn read_sampling(fields: &mut Fields, defaults: Sampling) -> Result<Sampling, Refusal> {
    let top_k = fields.limit("top_k")?.map(Option::unwrap_or_default);
    let repeat_last_n = fields.limit("repeat_last_n")?.map(|count| count.unwrap_or(usize::MAX));
    let mut number = |name, range, default| Ok::<_, Refusal>(fields.within(name, range)?.unwrap_or(default));
    // vLLM's name for it.
    let repeat_penalty = number("repetition_penalty", 0.01..=100.0, defaults.repeat_penalty)?;
    Ok(Sampling {
        temperature: number("temperature", 0.0..=100.0, defaults.temperature)?,
        top_k: top_k.unwrap_or(defaults.top_k),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        repeat_penalty: number("repeat_penalty", 0.01..=100.0, repeat_penalty)?,
        presence_penalty: number("presence_penalty", -100.0..=100.0, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -100.0..=100.0, defaults.frequency_penalty)?,
        repeat_last_n: repeat_last_n.unwrap_or(defaults.repeat_last_n),
    })
}

fn read_stops(fields: &mut Fields) -> Result<Vec<String>, Refusal> {
    let stops = match fields.any("stop") {
        Some(Json::String(stop)) => Ok(vec![stop]),
        list => list.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<String>>),
    };
    let is_within = |stops: &Vec<String>| stops.len() <= MAX_STOPS && stops.iter().all(|s| s.len() <= MAX_STOP_BYTES);
    let mut stops = stops.ok().filter(is_within).ok_or_else(|| {
        let problem = format!("expected up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
        fields.refuse("stop", problem)
    })?;
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

fn read_biases(service: &Service, fields: &mut Fields) -> Result<Vec<(Token, f32)>, Refusal> {
    let pairs: Option<Vec<(Token, Json)>> = match fields.any("logit_bias") {
        Some(Json::Object(map)) => map
            .into_iter()
            .map(|(id, bias)| Some((id.parse().ok()?, bias)))
            .collect(),
        list => list.map_or(Some(Vec::new()), |list| serde_json::from_value(list).ok()),
    };
    let bias = |(token, bias): (Token, Json)| match bias {
        Json::Bool(false) => Some((token, BANNED)),
        bias => Some((token, bias.as_f64().filter(|bias| bias.abs() <= 1e6)? as f32)),
    };
    let biases: Option<Vec<_>> = pairs.and_then(|pairs| pairs.into_iter().map(bias).collect());
    let mut biases = biases.ok_or_else(|| {
        let problem = "expected token ids, each with false or a number of up to a million";
        fields.refuse("logit_bias", problem)
    })?;
    service.check_tokens("logit_bias", &Vec::from_iter(biases.iter().map(|&(token, _)| token)))?;
    if fields.flag("ignore_eos", false)? {
        biases.extend(
            service
                .engine
                .tokenizer
                .vocabulary
                .ends
                .iter()
                .map(|&end| (end, BANNED)),
        );
    }
    Ok(biases)
}

impl Settings {
    pub fn read(service: &Service, fields: &mut Fields) -> Result<Self, Refusal> {
        let defaults = &service.options.defaults;
        let mut limit = defaults.limit;
        // The last of these that is there wins.
        for name in ["max_tokens", "max_completion_tokens", "n_predict"] {
            limit = fields.limit(name)?.unwrap_or(limit);
        }
        let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        let options = fields.object("stream_options")?;
        let streams_usage = options.map(|mut options| options.flag("include_usage", false));
        Ok(Self {
            sampling: read_sampling(fields, defaults.sampling)?,
            seed: seed.map_or(defaults.seed, |seed| (seed != -1).then_some(seed as u64)),
            limit,
            stops: read_stops(fields)?,
            biases: read_biases(service, fields)?.into(),
            count: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            may_use_cache: fields.flag("cache_prompt", true)?,
            streams: fields.flag("stream", false)?,
            streams_usage: streams_usage.transpose()?.unwrap_or(false),
            thought_budget: None,
            alternatives: None,
            scores_prompt: false,
            guide: None,
        })
    }

    pub fn check_prompt_count(&self, prompts: usize) -> Result<(), Refusal> {
        match prompts * self.count {
            ..=MAX_CHOICES => Ok(()),
            _ => Err(Refusal::field(
                "prompt",
                format!("a request has at most {MAX_CHOICES} choices"),
            )),
        }
    }

    /// Once it is known whether the prompts are scored.
    pub fn check_odds(&self, service: &Service, prompts: &[Arc<[Token]>]) -> Result<(), Refusal> {
        let tokens = |prompt: &Arc<[Token]>| {
            let room = service.options.context + 1 - prompt.len();
            room.min(self.limit.unwrap_or(room)) + if self.scores_prompt { prompt.len() } else { 0 }
        };
        let for_a_token = self.alternatives.map_or(0, |alternatives| alternatives + 1);
        match prompts.iter().map(tokens).sum::<usize>() * self.count * for_a_token {
            ..=MAX_ODDS => Ok(()),
            most => Err(Refusal::field(
                "logprobs",
                format!("the reply could have {most} of them, and the limit is {MAX_ODDS}; lower them, or max_tokens"),
            )),
        }
    }

    fn job(&self, prompt: &Arc<[Token]>, which: usize) -> Job {
        let seed = self
            .seed
            .map_or_else(|| fastrand::u64(..), |seed| seed.wrapping_add(which as u64));
        Job {
            prompt: Arc::clone(prompt),
            sampler: Sampler::new(self.sampling, seed),
            rules: Rules {
                limit: self.limit,
                stops: self.stops.clone(),
                biases: self.biases.clone(),
                thought_budget: self.thought_budget,
                alternatives: self.alternatives,
                guide: self.guide.clone().map(|guide| Box::new(guide) as _),
            },
            may_use_cache: self.may_use_cache,
            scores_prompt: self.scores_prompt,
        }
    }

    /// `choice` makes one that is still empty, for the prompt with that index.
    pub fn order(self, prompts: &[Arc<[Token]>], form: Box<dyn Form>, choice: impl Fn(usize) -> Choice) -> Order {
        let all = (0..prompts.len()).flat_map(|prompt| (0..self.count).map(move |which| (prompt, which)));
        let (jobs, choices) = all
            .map(|(prompt, which)| (self.job(&prompts[prompt], which), choice(prompt)))
            .unzip();
        Order {
            jobs,
            choices: Choices::new(choices, self.count, form),
            streams: self.streams,
        }
    }
}

pub(super) async fn respond(service: &Service, order: Order) -> Result<Response, Refusal> {
    let mut choices = order.choices;
    let mut events = service.queue.submit(order.jobs).await?;
    if order.streams {
        return Ok(stream(choices, events));
    }
    while let Some((index, event)) = events.receiver.recv().await {
        choices.take(index, event)?;
    }
    Ok(routes::with_json(&choices.whole()?))
}

/// Server-sent events. When the client hangs up, the body is dropped, and `events` with it.
fn stream(choices: Choices, events: Events) -> Response {
    let data = |chunks: Vec<Json>| String::from_iter(chunks.iter().map(|chunk| format!("data: {chunk}\n\n")));
    let next = move |state: Option<(Choices, Events)>| async move {
        let (mut choices, mut events) = state?;
        let (text, goes_on) = match tokio::time::timeout(KEEP_ALIVE, events.receiver.recv()).await {
            Err(_) => (Ok(":\n\n".into()), true),
            Ok(Some((index, event))) => (choices.take(index, event).map(|()| data(choices.chunks(index))), true),
            Ok(None) => (choices.closing().map(|(chunks, end)| data(chunks) + end), false),
        };
        let state = (goes_on && text.is_ok()).then_some((choices, events));
        let text = text.unwrap_or_else(|refusal| data(vec![refusal.json()]));
        Some((Ok::<_, Infallible>(Frame::data(Bytes::from(text))), state))
    };
    let body = StreamBody::new(futures_util::stream::unfold(Some((choices, events)), next));
    routes::with_body("text/event-stream", body.boxed_unsync())
}
