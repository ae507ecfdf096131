//! The router: maps a request's path to its handler, and applies the access checks and CORS headers around it.
//!
//! Every request enters through [`handle`], which runs on the HTTP thread. A POST handler is a plain function from the
//! parsed body to a result, and runs on a preprocessing thread.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request};
use serde_json::json;

use super::access::DEFAULT_TENANT;
use super::api_error::ApiError;
use super::fields::Fields;
use super::generation::{self, GenerationRequest};
use super::json_limits::{MAX_VALUES, MAX_VALUES_WITH_TOKENS};
use super::lazy_json::LazyJson;
use super::response::{Response, error_response, json_response};
use super::{Service, chat, completion, model_info, tokenize};

/// Validates the fields of a POST request, and makes a `T` of them.
type Handler<T> = fn(&Service, Fields) -> Result<T, ApiError>;

/// How to process the body of a POST route.
struct PostRoute<T> {
    handler: Handler<T>,
    /// The most JSON values that the body may have.
    max_values: usize,
}

/// What the server does for a path.
enum Route {
    /// Reports whether the model's files are intact.
    Health,
    /// Lists the one model that is served.
    Models,
    /// Describes the model, if it has this name.
    Model(String),
    /// Reports the server's settings.
    Props,
    /// Answers a POST request without running the model. The handler returns the response's JSON.
    Utility(PostRoute<LazyJson>),
    /// Generates text. The handler returns the jobs for the scheduler.
    Generate(PostRoute<GenerationRequest>),
}

impl Route {
    /// Looks up `path` in the table of routes.
    fn for_path(path: &str) -> Option<Self> {
        let utility = |handler: Handler<LazyJson>, max_values| Self::Utility(PostRoute { handler, max_values });
        let generate =
            |handler: Handler<GenerationRequest>, max_values| Self::Generate(PostRoute { handler, max_values });
        Some(match path {
            "/health" | "/v1/health" => Self::Health,
            "/models" | "/v1/models" => Self::Models,
            "/props" => Self::Props,
            "/chat/completions" | "/v1/chat/completions" => generate(chat::parse_request, MAX_VALUES),
            "/v1/completions" => generate(completion::parse_openai_request, MAX_VALUES_WITH_TOKENS),
            "/completion" | "/completions" => generate(completion::parse_native_request, MAX_VALUES_WITH_TOKENS),
            "/tokenize" => utility(tokenize::tokenize, MAX_VALUES),
            "/detokenize" => utility(tokenize::detokenize, MAX_VALUES_WITH_TOKENS),
            "/apply-template" => utility(chat::apply_template, MAX_VALUES),
            _ => Self::Model(path.strip_prefix("/v1/models/")?.into()),
        })
    }

    fn method(&self) -> Method {
        match self {
            Self::Health | Self::Models | Self::Model(_) | Self::Props => Method::GET,
            Self::Utility(_) | Self::Generate(_) => Method::POST,
        }
    }

    fn needs_api_key(&self) -> bool {
        match self {
            Self::Health | Self::Models | Self::Model(_) => false,
            Self::Props | Self::Utility(_) | Self::Generate(_) => true,
        }
    }
}

/// Answers one HTTP request. Any failure becomes an error response.
pub(super) async fn handle(service: Arc<Service>, request: Request<Incoming>) -> Response {
    let origin = match service.config.access.check_host_and_origin(request.headers()) {
        Ok(origin) => origin,
        Err(error) => return error_response(error),
    };
    let mut response = if request.method() == Method::OPTIONS {
        cors_preflight(&request)
    } else {
        dispatch(service, request).await.unwrap_or_else(error_response)
    };
    if let Some(origin) = origin {
        response
            .headers_mut()
            .insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    }
    response
}

/// Answers a browser's CORS preflight request, and allows whichever headers it asks for.
fn cors_preflight(request: &Request<Incoming>) -> Response {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.insert(
        header::ACCESS_CONTROL_ALLOW_METHODS,
        HeaderValue::from_static("GET, POST"),
    );
    if let Some(names) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

/// Finds the request's route, checks its method and API key, and runs the route's handler.
async fn dispatch(service: Arc<Service>, request: Request<Incoming>) -> Result<Response, ApiError> {
    let path = request.uri().path();
    let not_found = || ApiError::new(404, "not_found_error", format!("there is nothing at {path}"));
    let route = Route::for_path(path).ok_or_else(not_found)?;
    if route.method() != request.method() {
        return Err(ApiError::invalid_request(
            405,
            format!("{path} takes {}", route.method()),
        ));
    }
    let tenant = if route.needs_api_key() {
        service.config.access.authenticate(request.headers())?
    } else {
        DEFAULT_TENANT
    };
    match route {
        Route::Health => {
            service.health.probe().await?;
            Ok(json_response(&json!({"status": "ok"})))
        }
        Route::Models => Ok(json_response(&model_info::models(&service))),
        Route::Model(name) if service.config.model_names.contains(&name) => {
            Ok(json_response(&model_info::model(&service)))
        }
        Route::Model(_) => Err(not_found()),
        Route::Props => Ok(json_response(&model_info::props(&service))),
        Route::Utility(route) => {
            let json = run_post_handler(&service, request, route).await?;
            service.serializer.json_response(json).await
        }
        Route::Generate(route) => {
            let request = run_post_handler(&service, request, route).await?;
            generation::respond(&service, request, tenant).await
        }
    }
}

/// Reads the body, and then parses it and runs the route's handler on a preprocessing thread. The body's size is the
/// task's cost, so that a large request keeps no small one waiting.
async fn run_post_handler<T: Send + 'static>(
    service: &Arc<Service>,
    request: Request<Incoming>,
    route: PostRoute<T>,
) -> Result<T, ApiError> {
    let body = service.body_reader.read(request.into_body()).await?;
    let cost = body.bytes.len();
    let task_service = Arc::clone(service);
    let task = move || {
        let fields = Fields::parse(&body.bytes, route.max_values);
        // The handler may take a while, and other bodies may be waiting for this one's memory.
        drop(body);
        (route.handler)(&task_service, fields?)
    };
    service.preprocessing.run(cost, task).await
}
