//! Which path does what, and the routes that generate nothing.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request};
use serde_json::{Value as Json, json};

use super::fields::Fields;
use super::generation::{self, GenerationRequest};
use super::json_limits::{MAX_VALUES, MAX_VALUES_WITH_TOKENS};
use super::lazy_json::LazyJson;
use super::refusal::Refusal;
use super::response::{Response, refused, with_json};
use super::{Service, chat, completion, forms};
use crate::common::text;
use crate::tokenizer::{Controls, Token};

/// Bytes to tokenize, or tokens to spell. The reply can be hundreds of times as large.
const MAX_TOKENIZED: usize = 1 << 20;
const MAX_DETOKENIZED_BYTES: usize = 16 << 20;

type Work<T> = fn(&Service, Fields) -> Result<T, Refusal>;

/// A route with a body also has the most JSON values that the body may have.
enum Route {
    Health,
    Get(fn(&Service) -> Json),
    Model(String),
    Post(Work<LazyJson>, usize),
    Generate(Work<GenerationRequest>, usize),
}

impl Route {
    /// With whether it needs a key.
    fn at(path: &str) -> Option<(Self, bool)> {
        Some(match path {
            "/health" | "/v1/health" => (Self::Health, false),
            "/models" | "/v1/models" => (Self::Get(models), false),
            "/props" => (Self::Get(props), true),
            "/chat/completions" | "/v1/chat/completions" => (Self::Generate(chat::order, MAX_VALUES), true),
            "/v1/completions" => (Self::Generate(completion::order, MAX_VALUES_WITH_TOKENS), true),
            "/completion" | "/completions" => (Self::Generate(completion::native_order, MAX_VALUES_WITH_TOKENS), true),
            "/tokenize" => (Self::Post(tokenize, MAX_VALUES), true),
            "/detokenize" => (Self::Post(detokenize, MAX_VALUES_WITH_TOKENS), true),
            "/apply-template" => (Self::Post(chat::apply_template, MAX_VALUES), true),
            _ => (Self::Model(path.strip_prefix("/v1/models/")?.into()), false),
        })
    }

    fn method(&self) -> Method {
        match self {
            Self::Health | Self::Get(_) | Self::Model(_) => Method::GET,
            Self::Post(..) | Self::Generate(..) => Method::POST,
        }
    }
}

pub(super) async fn answer(service: Arc<Service>, request: Request<Incoming>) -> Response {
    let origin = match service.config.access.check_caller(request.headers()) {
        Ok(origin) => origin,
        Err(refusal) => return refused(refusal),
    };
    let mut response = match *request.method() {
        Method::OPTIONS => preflight(&request),
        _ => follow(service, request).await.unwrap_or_else(refused),
    };
    let headers = response.headers_mut();
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response
}

fn preflight(request: &Request<Incoming>) -> Response {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.insert(
        header::ACCESS_CONTROL_ALLOW_METHODS,
        HeaderValue::from_static("GET, POST"),
    );
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    headers.extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
    response
}

async fn follow(service: Arc<Service>, request: Request<Incoming>) -> Result<Response, Refusal> {
    let path = request.uri().path();
    let not_found = || Refusal::new(404, "not_found_error", format!("there is nothing at {path}"));
    let (route, needs_key) = Route::at(path).ok_or_else(not_found)?;
    if route.method() != request.method() {
        return Err(Refusal::invalid(405, format!("{path} takes {}", route.method())));
    }
    let tenant = if needs_key {
        service.config.access.check_key(request.headers())?
    } else {
        0
    };
    Ok(match route {
        Route::Health => {
            service.health.probe().await?;
            with_json(&json!({"status": "ok"}))
        }
        Route::Get(describe) => with_json(&describe(&service)),
        Route::Model(name) if service.config.names.contains(&name) => with_json(&model(&service)),
        Route::Model(_) => return Err(not_found()),
        Route::Post(work, max_values) => {
            let json = prepared(&service, request, work, max_values).await?;
            service.serializer.json(json).await?
        }
        Route::Generate(read, max_values) => {
            let order = prepared(&service, request, read, max_values).await?;
            generation::respond(&service, order, tenant).await?
        }
    })
}

/// Reads the body, and has `work` done where it keeps no lighter request waiting.
async fn prepared<T: Send + 'static>(
    service: &Arc<Service>,
    request: Request<Incoming>,
    work: Work<T>,
    max_values: usize,
) -> Result<T, Refusal> {
    let body = service.bodies.read(request.into_body()).await?;
    let cost = body.bytes.len();
    let shared = Arc::clone(service);
    let task = move || {
        let fields = Fields::parse(&body.bytes, max_values);
        drop(body);
        work(&shared, fields?)
    };
    service.preparers.run(cost, task).await
}

impl Service {
    /// An object whose only member is `text`, which counts against the memory for requests until it is sent.
    pub(super) fn text_reply(&self, name: &'static str, text: String) -> Result<LazyJson, Refusal> {
        let lease = self.memory.lease(text.capacity())?;
        Ok(LazyJson::object(json!({}), vec![(name, LazyJson::string(text))]).holding(lease))
    }
}

fn model(service: &Service) -> Json {
    json!({
        "id": service.config.names[0],
        "aliases": service.config.names,
        "object": "model",
        "created": service.started,
        "owned_by": "ggmill",
        "meta": service.facts,
    })
}

fn models(service: &Service) -> Json {
    let name = &service.config.names[0];
    json!({"object": "list", "data": [model(service)], "models": [{"name": name, "model": name}]})
}

fn props(service: &Service) -> Json {
    let config = &service.config;
    let vocabulary = &service.engine.tokenizer.vocabulary;
    let text_of = |wanted: &str| {
        let found = vocabulary.roles.iter().find(|(role, _)| *role == wanted);
        found.map_or("", |&(_, token)| vocabulary.text(token))
    };
    let defaults = &config.defaults;
    json!({
        "default_generation_settings": {
            "params": forms::settings(defaults.sampling, defaults.seed, defaults.limit),
            "n_ctx": config.context,
        },
        "total_slots": config.slots,
        "model_alias": config.names[0],
        "model_path": service.engine.model.path.display().to_string(),
        "chat_template": config.template.as_ref().map_or("", |template| &template.source),
        "bos_token": text_of("bos"),
        "eos_token": text_of("eos"),
        "modalities": {"vision": false, "audio": false},
        "build_info": forms::BUILD,
    })
}

fn tokenize(service: &Service, mut fields: Fields) -> Result<LazyJson, Refusal> {
    let tokenizer = &service.engine.tokenizer;
    let content: String = fields.required("content")?;
    if content.len() > MAX_TOKENIZED {
        return Err(fields.refuse("content", format!("it has over {MAX_TOKENIZED} bytes")));
    }
    let adds_special = fields.flag("add_special", false)?;
    let controls = match fields.flag("parse_special", true)? {
        true => Controls::AsTokens,
        false => Controls::AsText,
    };
    let with_pieces = fields.flag("with_pieces", false)?;
    fields.finish()?;

    let mut tokens = match adds_special {
        true => tokenizer.encode_from_start(&content, controls),
        false => tokenizer.encode(&content, controls),
    };
    tokens.shrink_to_fit();
    let lease = service.memory.lease(size_of_val(&*tokens))?;
    let engine = Arc::clone(&service.engine);
    let entries = tokens.into_iter().map(move |id| {
        if !with_pieces {
            return json!(id);
        }
        let piece = String::from_utf8(engine.tokenizer.spelling(id));
        json!({"id": id, "piece": piece.map_or_else(|bytes| json!(bytes.as_bytes()), Json::from)})
    });
    Ok(LazyJson::object(json!({}), vec![("tokens", LazyJson::array(entries))]).holding(lease))
}

fn detokenize(service: &Service, mut fields: Fields) -> Result<LazyJson, Refusal> {
    let tokens: Vec<Token> = fields.required("tokens")?;
    if tokens.len() > MAX_TOKENIZED {
        return Err(fields.refuse("tokens", format!("there are over {MAX_TOKENIZED}")));
    }
    service.check_tokens("tokens", &tokens)?;
    if service.most_bytes_of(&tokens) > MAX_DETOKENIZED_BYTES {
        let limit = text::size(MAX_DETOKENIZED_BYTES as u64);
        return Err(fields.refuse("tokens", format!("their text is over the limit of {limit}")));
    }
    fields.finish()?;
    service.text_reply("content", service.engine.tokenizer.spell(&tokens))
}
