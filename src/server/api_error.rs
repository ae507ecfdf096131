//! The error that a request handler returns, which becomes an HTTP error response in the format of OpenAI's API:
//! `{"error": {"code": 400, "message": "...", "type": "...", "param": null}}`.

use std::fmt::Display;
use std::time::Duration;

use serde_json::{Value as Json, json};

use crate::common::error::Error;

/// Messages are truncated to this many characters, because they may quote a request of any length.
const MAX_MESSAGE_CHARS: usize = 1000;
/// The name of a field comes from the request too, and is truncated to this many characters.
const MAX_PARAM_CHARS: usize = 200;

/// An HTTP status with the JSON that explains it to the client.
pub(super) struct ApiError {
    pub status: u16,
    /// The value of the response's `error` member. It is boxed to keep every `Result` small.
    details: Box<Json>,
}

impl ApiError {
    /// Makes an error with any status. `error_type` is OpenAI's `type`, such as `not_found_error`.
    pub fn new(status: u16, error_type: &str, message: impl Display) -> Self {
        let message = format!("{:.MAX_MESSAGE_CHARS$}", message.to_string());
        let details = Box::new(json!({"code": status, "message": message, "type": error_type, "param": null}));
        Self { status, details }
    }

    /// Makes an error for a request that is wrong as a whole, such as one that is too large.
    pub fn invalid_request(status: u16, message: impl Display) -> Self {
        Self::new(status, "invalid_request_error", message)
    }

    /// Makes a 400 that blames one field of the request, and names it in `param`.
    pub fn invalid_field(name: &str, problem: impl Display) -> Self {
        let name = format!("{name:.MAX_PARAM_CHARS$}");
        Self::invalid_request(400, format!("{name}: {problem}")).with_member("param", name)
    }

    /// Makes a 403, for a caller that is not allowed to use the server.
    pub fn forbidden(message: &str) -> Self {
        Self::new(403, "permission_error", message)
    }

    /// Makes a 503, for a request that may succeed if it is retried later.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(503, "unavailable_error", message)
    }

    /// Makes a 503 for a request that waited in vain for a resource. `subject` starts the message, as in "no slot".
    pub fn wait_timed_out(subject: &str, waited: Duration) -> Self {
        Self::unavailable(format!(
            "{subject} came free within {} s; see --max-wait",
            waited.as_secs()
        ))
    }

    /// Makes a 500 for something that only a bug can cause, such as a panic on a worker thread.
    pub fn internal() -> Self {
        Self::new(500, "server_error", "the request met a bug in ggmill")
    }

    /// Adds a member to the `error` object, or replaces the one of that name.
    pub fn with_member(mut self, name: &str, value: impl Into<Json>) -> Self {
        self.details[name] = value.into();
        self
    }

    /// Returns the body of the error response.
    pub fn to_json(&self) -> Json {
        json!({"error": self.details})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Request(problem) => Self::invalid_request(400, problem),
            // Any other error is about the model or its files, so it is not the client's fault.
            other => Self::new(500, "server_error", other),
        }
    }
}
