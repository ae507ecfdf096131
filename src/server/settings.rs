//! The fields that steer sampling, which all routes that generate share, and the jobs that they make.

use std::sync::Arc;

use serde_json::Value as Json;

use super::Service;
use super::choices::{Choice, Choices};
use super::constraint::GrammarRequest;
use super::fields::Fields;
use super::forms::Form;
use super::generation::GenerationRequest;
use super::refusal::Refusal;
use crate::chat::thought::Splitter;
use crate::engine::decoder::DecodeOptions;
use crate::engine::scheduler::Job;
use crate::engine::{BANNED, Logprobs, Sampler, Sampling};
use crate::tokenizer::Token;

/// Prompts times `n`, in one request.
const MAX_CHOICES: usize = 256;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// For each token.
pub(super) const MAX_ALTERNATIVES: usize = 100;
/// In all of a request's `logprobs`.
const MAX_LOGPROBS: usize = 1 << 20;

/// How the replies to a request are written.
pub(super) struct Settings {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub limit: Option<usize>,
    stops: Arc<[String]>,
    biases: Arc<[(Token, f32)]>,
    /// Of replies to each prompt.
    count: usize,
    may_use_cache: bool,
    pub streams: bool,
    pub streams_usage: bool,
    // The routes fill in the rest.
    pub thought_budget: Option<usize>,
    pub thoughts: Option<Splitter>,
    pub alternatives: Option<usize>,
    pub scores_prompt: bool,
    pub grammar: Option<GrammarRequest>,
    /// The bytes that the route keeps for the request, such as its tools.
    pub held_bytes: usize,
    /// The bytes of text that each choice of a prompt starts with, over all prompts.
    pub opening_bytes: usize,
}

fn read_sampling(fields: &mut Fields, defaults: Sampling) -> Result<Sampling, Refusal> {
    let top_k = fields.limit("top_k")?.map(Option::unwrap_or_default);
    let repeat_last_n = fields.limit("repeat_last_n")?.map(|count| count.unwrap_or(usize::MAX));
    let mut number = |name, range, default| Ok::<_, Refusal>(fields.within(name, range)?.unwrap_or(default));
    // vLLM's name for it.
    let repeat_penalty = number(
        "repetition_penalty",
        Sampling::REPEAT_PENALTIES,
        defaults.repeat_penalty,
    )?;
    Ok(Sampling {
        temperature: number("temperature", 0.0..=100.0, defaults.temperature)?,
        top_k: top_k.unwrap_or(defaults.top_k),
        top_p: number("top_p", Sampling::SHARES, defaults.top_p)?,
        min_p: number("min_p", Sampling::SHARES, defaults.min_p)?,
        repeat_penalty: number("repeat_penalty", Sampling::REPEAT_PENALTIES, repeat_penalty)?,
        presence_penalty: number("presence_penalty", Sampling::PENALTIES, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", Sampling::PENALTIES, defaults.frequency_penalty)?,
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
        let defaults = &service.config.defaults;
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
            stops: read_stops(fields)?.into(),
            biases: read_biases(service, fields)?.into(),
            count: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            may_use_cache: fields.flag("cache_prompt", true)?,
            streams: fields.flag("stream", false)?,
            streams_usage: streams_usage.transpose()?.unwrap_or(false),
            thought_budget: None,
            thoughts: None,
            alternatives: None,
            scores_prompt: false,
            grammar: None,
            held_bytes: 0,
            opening_bytes: 0,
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

    /// Returns the most memory that the odds of all replies could take.
    fn check_odds(&self, service: &Service, prompts: &[Arc<[Token]>]) -> Result<usize, Refusal> {
        let tokens = |prompt: &Arc<[Token]>| {
            let room = service.config.context + 1 - prompt.len();
            room.min(self.limit.unwrap_or(room)) + if self.scores_prompt { prompt.len() } else { 0 }
        };
        let for_a_token = self.alternatives.map_or(0, |alternatives| alternatives + 1);
        let tokens = prompts.iter().map(tokens).sum::<usize>() * self.count;
        match tokens * for_a_token {
            0 => Ok(0),
            most @ ..=MAX_LOGPROBS => Ok(most * size_of::<(f32, Token)>() + 2 * tokens * size_of::<Logprobs>()),
            most => Err(Refusal::field(
                "logprobs",
                format!(
                    "the reply could have {most} of them, and the limit is {MAX_LOGPROBS}; lower them, or max_tokens"
                ),
            )),
        }
    }

    fn job(&self, prompt: &Arc<[Token]>, which: usize) -> Job {
        let seed = self.seed.map(|seed| seed.wrapping_add(which as u64));
        Job {
            prompt: Arc::clone(prompt),
            sampler: Sampler::new(self.sampling, seed),
            rules: DecodeOptions {
                limit: self.limit,
                stops: self.stops.clone(),
                biases: self.biases.clone(),
                thought_budget: self.thought_budget,
                thoughts: self.thoughts.clone(),
                alternatives: self.alternatives,
                constraint: None,
            },
            may_use_cache: self.may_use_cache,
            scores_prompt: self.scores_prompt,
            tenant: 0,
        }
    }

    /// `choice` makes one that is still empty, for the prompt with that index.
    pub fn order(
        self,
        service: &Service,
        prompts: &[Arc<[Token]>],
        form: Box<dyn Form>,
        choice: impl Fn(usize) -> Choice,
    ) -> Result<GenerationRequest, Refusal> {
        let bytes = self.check_odds(service, prompts)?
            + self.held_bytes
            + self.grammar.as_ref().map_or(0, GrammarRequest::bytes)
            + size_of_val(&*self.biases)
            + self.stops.iter().map(String::len).sum::<usize>()
            + prompts.iter().map(|prompt| size_of_val(&**prompt)).sum::<usize>()
            + self.count * (self.opening_bytes + prompts.len() * (size_of::<Job>() + size_of::<Choice>()));
        let lease = service.memory.lease(bytes)?;
        let all = (0..prompts.len()).flat_map(|prompt| (0..self.count).map(move |which| (prompt, which)));
        let (jobs, choices) = all
            .map(|(prompt, which)| (self.job(&prompts[prompt], which), choice(prompt)))
            .unzip();
        Ok(GenerationRequest {
            jobs,
            choices: Choices::new(choices, self.count, form),
            streams: self.streams,
            grammar: self.grammar,
            lease,
        })
    }
}
