//! The HTTP client for the Hugging Face Hub, which `repository` and `download` make their requests through.
//!
//! The Hub redirects a request for a large file to a signed URL on a storage host. This client follows redirects
//! itself, so that the access token goes only to the Hub and the Hub's digest of the file is kept. It turns each error
//! status into a [`Failure`], and leaves retrying to the caller.

use std::cell::Cell;
use std::time::Duration;

use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::retry::{Failure, Retry, rate_limit_reset, retry_after};
use super::{environment, proxy};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The header in which the Hub gives the digest of a file that is stored on another host.
pub(super) const LINKED_ETAG: &str = "x-linked-etag";
/// The header in which the Hub gives the size of a file that is stored on another host.
pub(super) const LINKED_SIZE: &str = "x-linked-size";

/// A pool of connections to the Hub, or to the mirror that `HF_ENDPOINT` names.
pub(super) struct Client {
    agent: Agent,
    /// The base URL, such as `https://huggingface.co`, without a trailing slash.
    pub endpoint: String,
    /// Whether a request for a file has succeeded. If it has, a later 401 means that the token has expired.
    had_access: Cell<bool>,
}

impl Client {
    /// Configures a client from the environment. It makes no connection yet.
    pub fn new() -> Result<Self, String> {
        let endpoint = environment::variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let origin = Origin::of(&endpoint).ok_or("HF_ENDPOINT is not an address such as https://example.org")?;
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in a tenth of AWS-LC's time"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy::from_environment(origin.scheme == "https")?)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("ggmill/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            had_access: Cell::new(false),
        })
    }

    /// Requests `path`, which is relative to the endpoint, and follows redirects. `range` is the value of a `Range`
    /// header.
    ///
    /// A HEAD request stops at a redirect that already gives the file's digest and size.
    pub fn request(&self, method: Method, path: &str, range: Option<&str>) -> Result<Response<Body>, Failure> {
        let mut url = format!("{}/{path}", self.endpoint);
        let mut linked_etag = None;
        // The token is read for each request, since a login may renew it during a long download.
        let token = environment::token();
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send(&method, &url, range, token.as_deref())?;

            // The Hub's digest is carried along the redirects, because the storage host's own ETag is something else.
            if linked_etag.is_none() {
                linked_etag = response.headers().get(LINKED_ETAG).cloned();
            }
            if let Some(etag) = &linked_etag {
                response.headers_mut().append(LINKED_ETAG, etag.clone());
            }

            let status = response.status();
            let describes_file = method == Method::HEAD
                && header(&response, LINKED_ETAG).is_some()
                && header(&response, LINKED_SIZE).is_some();
            if status.is_success() || (status.is_redirection() && describes_file) {
                if !path.starts_with("api/") {
                    self.had_access.set(true);
                }
                return Ok(response);
            }
            match header(&response, "location") {
                Some(location) if status.is_redirection() => {
                    url = resolve_redirect(&url, location).unwrap_or_default();
                }
                _ => return Err(self.classify_error(&url, &response, token)),
            }
        }
        Err(Failure::new(
            Retry::Never,
            format!("the Hub redirects more than {MAX_REDIRECTS} times"),
        ))
    }

    /// Whether `url` is on the Hub itself, as opposed to a host that it redirects to.
    fn is_hub(&self, url: &str) -> bool {
        Origin::of(url) == Origin::of(&self.endpoint)
    }

    /// Sends one request, and returns the response whatever its status. The token is sent only to the Hub itself.
    fn send(
        &self,
        method: &Method,
        url: &str,
        range: Option<&str>,
        token: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder()
            .method(method)
            .uri(url)
            .header("Accept-Encoding", "identity");
        if let Some(token) = token
            && self.is_hub(url)
        {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", range);
        }
        let request = request.body(()).map_err(ureq::Error::from)?;
        let timeout_variable = if url.contains("/api/") || method == Method::HEAD {
            "HF_HUB_ETAG_TIMEOUT"
        } else {
            "HF_HUB_DOWNLOAD_TIMEOUT"
        };
        let request = self
            .agent
            .configure_request(request)
            .timeout_per_read(Some(environment::read_timeout(timeout_variable)))
            .build();
        Ok(self.agent.run(request)?)
    }

    /// Explains an error status, and decides whether to retry. `token` is the one that the request was made with.
    fn classify_error(&self, url: &str, response: &Response<Body>, token: Option<String>) -> Failure {
        let status = response.status().as_u16();
        let error_code = header(response, "x-error-code");
        // The Hub redirects a download to a URL whose query is a signature that expires. A retry gets a new one.
        let is_signed_url = error_code.is_none() && (url.contains('?') || !self.is_hub(url));
        let token_problem = if token.is_some() {
            "the token in HF_TOKEN or its file gives no access"
        } else {
            "it needs HF_TOKEN"
        };
        let (retry, reason) = match (status, error_code) {
            (429, _) => (
                Retry::Transient(rate_limit_reset(response).or(retry_after(response))),
                "the Hub has had too many requests".into(),
            ),
            (408 | 500 | 502..=504, _) => (Retry::Transient(retry_after(response)), "the Hub is not working".into()),
            (400 | 401 | 403 | 410, _) if is_signed_url => (
                Retry::Transient(None),
                "the address that the Hub gave for the file has expired or is refused".into(),
            ),
            (401 | 403, _) if token != environment::token() => {
                (Retry::Transient(None), "the token has been replaced".into())
            }
            (401, _) if token.is_some() && self.had_access.get() => (
                Retry::Never,
                "the token has expired or was revoked; renew it, and run the command again to go on from there".into(),
            ),
            (_, Some("GatedRepo")) => (
                Retry::Never,
                format!("the model is gated, and {token_problem}; accept its terms on its page"),
            ),
            (_, Some("RevisionNotFound")) => (Retry::Never, "the model has no such revision".into()),
            (_, Some("EntryNotFound")) => (Retry::Never, "the model has no such file".into()),
            (401 | 403 | 404, _) => (
                Retry::Never,
                format!("the Hub has no such model, or it is private or gated and {token_problem}"),
            ),
            _ => (Retry::Never, "the Hub refuses the request".into()),
        };
        Failure::new(retry, format!("{reason} (status {status})"))
    }
}

/// Returns the value of a response header, if it is there and is text.
pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The parts of a URL that identify a server.
#[derive(PartialEq)]
struct Origin {
    scheme: String,
    host: String,
    port: u16,
}

impl Origin {
    /// Returns the origin of `url`, or `None` if it is not an absolute URL.
    fn of(url: &str) -> Option<Self> {
        let url: Uri = url.parse().ok()?;
        let scheme = url.scheme_str()?;
        let default_port = if scheme == "https" { 443 } else { 80 };
        Some(Self {
            scheme: scheme.into(),
            host: url.host()?.to_lowercase(),
            port: url.port_u16().unwrap_or(default_port),
        })
    }
}

/// Returns the URL that a `Location` header leads to. It may be relative to the `url` that was requested.
fn resolve_redirect(url: &str, location: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    let scheme = url.scheme_str()?;
    let authority = url.authority()?.as_str();
    if Origin::of(location).is_some() {
        Some(location.into())
    } else if location.starts_with("//") {
        Some(format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        Some(format!("{scheme}://{authority}{location}"))
    } else {
        let (folder, _file) = url.path().rsplit_once('/')?;
        Some(format!("{scheme}://{authority}{folder}/{location}"))
    }
}
