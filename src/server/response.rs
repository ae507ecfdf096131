//! Responses, with the headers that all of them have.

use std::convert::Infallible;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use serde_json::Value as Json;

use super::refusal::Refusal;

pub(super) type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

pub(super) fn with_body(content_type: &'static str, body: UnsyncBoxBody<Bytes, Infallible>) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) fn with_json(json: &Json) -> Response {
    with_body(
        "application/json; charset=utf-8",
        Full::from(json.to_string()).boxed_unsync(),
    )
}

pub(super) fn refused(refusal: Refusal) -> Response {
    let mut response = with_json(&refusal.json());
    *response.status_mut() = StatusCode::from_u16(refusal.status).expect("a refusal has a real status");
    response
}
