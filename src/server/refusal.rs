//! An error in OpenAI's form.

use std::fmt::Display;
use std::time::Duration;

use serde_json::{Value as Json, json};

use crate::common::error::Error;

/// A message may quote the request, which may be long.
const MAX_CHARACTERS: usize = 1000;

pub(super) struct Refusal {
    pub status: u16,
    error: Box<Json>,
}

impl Refusal {
    pub fn new(status: u16, kind: &str, message: impl Display) -> Self {
        let message = format!("{:.MAX_CHARACTERS$}", message.to_string());
        let error = Box::new(json!({"code": status, "message": message, "type": kind, "param": null}));
        Self { status, error }
    }

    pub fn invalid(status: u16, message: impl Display) -> Self {
        Self::new(status, "invalid_request_error", message)
    }

    pub fn field(name: &str, problem: impl Display) -> Self {
        let name = format!("{name:.200}");
        Self::invalid(400, format!("{name}: {problem}")).with("param", name)
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(403, "permission_error", message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(503, "unavailable_error", message)
    }

    /// `lack` is what the request waited for in vain, such as "no slot".
    pub fn waited(lack: &str, time: Duration) -> Self {
        Self::unavailable(format!("{lack} came free within {} s; see --max-wait", time.as_secs()))
    }

    pub fn bug() -> Self {
        Self::new(500, "server_error", "the request met a bug in ggmill")
    }

    pub fn with(mut self, member: &str, value: impl Into<Json>) -> Self {
        self.error[member] = value.into();
        self
    }

    pub fn json(&self) -> Json {
        json!({"error": self.error})
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Request(problem) => Self::invalid(400, problem),
            of_the_model => Self::new(500, "server_error", of_the_model),
        }
    }
}
