//! Which path does what, and the routes that generate nothing.

use std::sync::Arc;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request};
use serde_json::{Value as Json, json};

use super::connections::READ_TIME;
use super::fields::Fields;
use super::generation::{self, Order};
use super::refusal::Refusal;
use super::response::{Response, refused, with_json};
use super::{Service, chat, completion, forms};
use crate::common::text;
use crate::tokenizer::{Controls, Token};

const MAX_BODY_BYTES: usize = 8 << 20;
/// Bytes to tokenize, or tokens to spell. The reply can be hundreds of times as large.
const MAX_TOKENIZED: usize = 1 << 20;

enum Route {
    Get(fn(&Service) -> Json),
    Model(String),
    Post(fn(&Service, Fields) -> Result<Json, Refusal>),
    Generate(fn(&Service, Fields) -> Result<Order, Refusal>),
}

impl Route {
    /// With whether it needs a key.
    fn at(path: &str) -> Option<(Self, bool)> {
        Some(match path {
            "/health" | "/v1/health" => (Self::Get(|_| json!({"status": "ok"})), false),
            "/models" | "/v1/models" => (Self::Get(models), false),
            "/props" => (Self::Get(props), true),
            "/chat/completions" | "/v1/chat/completions" => (Self::Generate(chat::order), true),
            "/v1/completions" => (Self::Generate(completion::order), true),
            "/completion" | "/completions" => (Self::Generate(completion::native_order), true),
            "/tokenize" => (Self::Post(tokenize), true),
            "/detokenize" => (Self::Post(detokenize), true),
            "/apply-template" => (Self::Post(chat::apply_template), true),
            _ => (Self::Model(path.strip_prefix("/v1/models/")?.into()), false),
        })
    }

    fn method(&self) -> Method {
        match self {
            Self::Get(_) | Self::Model(_) => Method::GET,
            Self::Post(_) | Self::Generate(_) => Method::POST,
        }
    }
}

pub(super) async fn answer(service: Arc<Service>, request: Request<Incoming>) -> Response {
    let origin = match service.options.access.check_caller(request.headers()) {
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
    if needs_key {
        service.options.access.check_key(request.headers())?;
    }
    Ok(match route {
        Route::Get(describe) => with_json(&describe(&service)),
        Route::Model(name) if service.options.names.contains(&name) => with_json(&model(&service)),
        Route::Model(_) => return Err(not_found()),
        Route::Post(work) => with_json(&prepared(&service, request, work).await?),
        Route::Generate(read) => generation::respond(&service, prepared(&service, request, read).await?).await?,
    })
}

/// Reads the body, and has `work` done where it keeps no other request waiting.
async fn prepared<T: Send + 'static>(
    service: &Arc<Service>,
    request: Request<Incoming>,
    work: fn(&Service, Fields) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let body = read_body(request.into_body()).await?;
    let service = Arc::clone(service);
    let result = tokio::task::spawn_blocking(move || work(&service, Fields::parse(&body)?));
    result.await.unwrap_or_else(|_| Err(Refusal::bug()))
}

async fn read_body(body: Incoming) -> Result<Bytes, Refusal> {
    let too_large = || Refusal::invalid(413, format!("the body is over {}", text::size(MAX_BODY_BYTES as u64)));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(READ_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Refusal::invalid(400, format!("cannot read the body: {error}"))),
        Err(_) => Err(Refusal::invalid(
            408,
            format!("the body took over {} s", READ_TIME.as_secs()),
        )),
    }
}

fn model(service: &Service) -> Json {
    json!({
        "id": service.options.names[0],
        "aliases": service.options.names,
        "object": "model",
        "created": service.started,
        "owned_by": "ggmill",
        "meta": service.facts,
    })
}

fn models(service: &Service) -> Json {
    let name = &service.options.names[0];
    json!({"object": "list", "data": [model(service)], "models": [{"name": name, "model": name}]})
}

fn props(service: &Service) -> Json {
    let options = &service.options;
    let vocabulary = &service.engine.tokenizer.vocabulary;
    let text_of = |wanted: &str| {
        let found = vocabulary.roles.iter().find(|(role, _)| *role == wanted);
        found.map_or("", |&(_, token)| vocabulary.text(token))
    };
    let defaults = &options.defaults;
    json!({
        "default_generation_settings": {
            "params": forms::settings(defaults.sampling, defaults.seed, defaults.limit),
            "n_ctx": options.context,
        },
        "total_slots": options.slots,
        "model_alias": options.names[0],
        "model_path": service.engine.model.path.display().to_string(),
        "chat_template": options.template.as_ref().map_or("", |template| &template.source),
        "bos_token": text_of("bos"),
        "eos_token": text_of("eos"),
        "modalities": {"vision": false, "audio": false},
        "build_info": forms::BUILD,
    })
}

fn tokenize(service: &Service, mut fields: Fields) -> Result<Json, Refusal> {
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

    let tokens = match adds_special {
        true => tokenizer.encode_from_start(&content, controls),
        false => tokenizer.encode(&content, controls),
    };
    let with_piece = |&id: &Token| {
        let piece = String::from_utf8(tokenizer.spelling(id)).map_or_else(|bytes| json!(bytes.as_bytes()), Json::from);
        json!({"id": id, "piece": piece})
    };
    Ok(match with_pieces {
        true => json!({"tokens": Vec::from_iter(tokens.iter().map(with_piece))}),
        false => json!({"tokens": tokens}),
    })
}

fn detokenize(service: &Service, mut fields: Fields) -> Result<Json, Refusal> {
    let tokens: Vec<Token> = fields.required("tokens")?;
    if tokens.len() > MAX_TOKENIZED {
        return Err(fields.refuse("tokens", format!("there are over {MAX_TOKENIZED}")));
    }
    service.check_tokens("tokens", &tokens)?;
    fields.finish()?;
    Ok(json!({"content": service.engine.tokenizer.spell(&tokens)}))
}
