//! Who may use the server.

use std::net::IpAddr;

use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use sha2::{Digest, Sha256};

use super::refusal::Refusal;

pub(super) struct Access {
    /// With none, no key is asked for.
    pub keys: Vec<String>,
    /// Web pages that may call the server. `*` is any.
    pub origins: Vec<String>,
    pub is_on_loopback: bool,
}

fn is_local(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}

impl Access {
    /// Keeps out web pages: those that say where they are from, and those whose own name was pointed at this machine.
    /// Returns the origin, if there is one.
    pub(super) fn check_caller(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, Refusal> {
        if self.is_on_loopback && !headers.get_all(header::HOST).iter().all(is_local) {
            let problem = "the Host header names another machine; to serve other names, listen on another address";
            return Err(Refusal::forbidden(problem));
        }
        let origin = headers.get(header::ORIGIN);
        let is_named = |origin: &HeaderValue| self.origins.iter().any(|named| named == "*" || origin == named);
        if !origin.is_none_or(is_named) {
            let problem = "the Origin header is not among --cors-origins";
            return Err(Refusal::forbidden(problem));
        }
        Ok(origin.cloned())
    }

    /// Returns the caller's tenant, which is the index of its key. Without keys, all callers are one tenant.
    pub(super) fn check_key(&self, headers: &HeaderMap) -> Result<usize, Refusal> {
        if self.keys.is_empty() {
            return Ok(0);
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
        });
        let mut given = bearer
            .into_iter()
            .chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        // How long two digests take to compare says nothing about the key.
        let index_of = |given: &[u8]| {
            self.keys
                .iter()
                .position(|key| Sha256::digest(key) == Sha256::digest(given))
        };
        given
            .find_map(index_of)
            .ok_or_else(|| Refusal::new(401, "authentication_error", "Invalid API Key"))
    }
}
