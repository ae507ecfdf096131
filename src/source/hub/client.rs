//! Requests to the Hub: redirects, the token, proxies, and trying again.

use std::time::Duration;

use ureq::http::{HeaderName, Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::environment::{self, variable};
use crate::common::progress::Progress;

const MAX_REDIRECTS: usize = 10;
/// In a row, with nothing gained.
const MAX_ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The Hub counts requests in windows of five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(310);

pub(super) struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

/// Why a request failed.
pub(super) struct Failure {
    pub reason: String,
    pub outlook: Outlook,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outlook {
    Final,
    /// No connection could be made.
    Unreachable,
    /// It may work later: after this long, if the server has said.
    Passing(Option<Duration>),
    /// It broke off, but got further than before.
    Advancing,
}

impl Failure {
    pub fn new(outlook: Outlook, reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            outlook,
        }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::new(Outlook::Final, error.to_string())
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use std::io::ErrorKind::*;
        match error {
            ureq::Error::Timeout(_) => Self::new(Outlook::Passing(None), "the connection stalled and timed out"),
            ureq::Error::Io(error)
                if matches!(
                    error.kind(),
                    UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe
                ) =>
            {
                Self::new(Outlook::Passing(None), "the connection broke off")
            }
            ureq::Error::Io(_) | ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => {
                Self::new(Outlook::Unreachable, format!("there is no connection: {error}"))
            }
            other => Self::new(Outlook::Final, format!("the request failed: {other}")),
        }
    }
}

/// Calls `attempt` until it works, with longer and longer pauses, for as long as `is_worth` another try.
pub(super) fn retrying<T>(
    progress: &dyn Progress,
    is_worth: impl Fn(Outlook) -> bool,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, String> {
    let mut failures = 0;
    loop {
        let Failure { reason, outlook } = match attempt() {
            Ok(result) => return Ok(result),
            Err(failure) => failure,
        };
        failures = if outlook == Outlook::Advancing { 1 } else { failures + 1 };
        let backoff = FIRST_PAUSE * 2u32.pow(failures - 1);
        let pause = if let Outlook::Passing(Some(asked)) = outlook {
            asked
        } else {
            backoff
        };
        if outlook == Outlook::Final || !is_worth(outlook) {
            return Err(reason);
        } else if failures == MAX_ATTEMPTS {
            return Err(format!(
                "{reason}, {MAX_ATTEMPTS} times in a row; run the command again to go on from there"
            ));
        } else if pause > MAX_PAUSE {
            return Err(format!(
                "{reason}, and asks to wait for {} seconds; try again then",
                pause.as_secs()
            ));
        }
        progress.note(&format!("{reason}; trying again in {:.1} s", pause.as_secs_f32()));
        std::thread::sleep(pause);
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `Retry-After` is a number of seconds, or a date.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let text = header(response, "retry-after")?.trim();
    let until_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(
            jiff::Timestamp::now()
                .duration_until(date)
                .try_into()
                .unwrap_or_default(),
        )
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// As in curl and Python, the variable for the scheme wins over the one for all.
fn proxy(is_secure: bool) -> Result<Option<Proxy>, String> {
    let own = if is_secure {
        ["https_proxy", "HTTPS_PROXY"]
    } else {
        ["http_proxy", "HTTP_PROXY"]
    };
    let Some((name, address)) = own
        .into_iter()
        .chain(["all_proxy", "ALL_PROXY"])
        .find_map(|name| Some((name, variable(&[name])?)))
    else {
        return Ok(None);
    };
    // The address may hold a password, so it is not shown.
    let unusable =
        |_| format!("the proxy in {name} cannot be used; ggmill knows http://, https://, socks4:// and socks5://");
    let parsed = Proxy::new(&address).map_err(unusable)?;
    let mut proxy = Proxy::builder(parsed.protocol())
        .host(parsed.host())
        .port(parsed.port())
        .resolve_target(parsed.resolve_target());
    proxy = parsed
        .username()
        .into_iter()
        .fold(proxy, |proxy, name| proxy.username(name));
    proxy = parsed
        .password()
        .into_iter()
        .fold(proxy, |proxy, password| proxy.password(password));
    for host in variable(&["no_proxy", "NO_PROXY"])
        .unwrap_or_default()
        .split_terminator(',')
        .map(str::trim)
    {
        // A name covers those below it too.
        proxy = proxy
            .no_proxy(host)
            .no_proxy(&format!(".{}", host.trim_start_matches('.')));
    }
    proxy.build().map(Some).map_err(unusable)
}

/// Scheme, host and port.
fn origin(url: &str) -> Option<(String, String, u16)> {
    let url: Uri = url.parse().ok()?;
    let usual_port = if url.scheme_str()? == "https" { 443 } else { 80 };
    Some((
        url.scheme_str()?.into(),
        url.host()?.to_lowercase(),
        url.port_u16().unwrap_or(usual_port),
    ))
}

/// Where `location` leads from `url`.
fn follow(url: &str, location: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    let [scheme, host] = [url.scheme_str()?, url.authority()?.as_str()];
    Some(match location {
        _ if origin(location).is_some() => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", url.path().rsplit_once('/')?.0),
    })
}

impl Client {
    pub fn new() -> Result<Self, String> {
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let (scheme, ..) = origin(&endpoint).ok_or("HF_ENDPOINT is not an address such as https://example.org")?;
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
            .proxy(proxy(scheme == "https")?)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .user_agent(concat!("ggmill/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: environment::token(),
        })
    }

    fn send(&self, method: &Method, url: &str, range: Option<&str>) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder()
            .method(method)
            .uri(url)
            .header("Accept-Encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", range);
        }
        let request = request.body(()).map_err(ureq::Error::from)?;
        let variable = if url.contains("/api/") || method == Method::HEAD {
            "HF_HUB_ETAG_TIMEOUT"
        } else {
            "HF_HUB_DOWNLOAD_TIMEOUT"
        };
        let request = self
            .agent
            .configure_request(request)
            .timeout_per_read(Some(environment::timeout(variable)))
            .build();
        Ok(self.agent.run(request)?)
    }

    /// `path` is within the Hub. A HEAD stops at the redirect that describes a large file; all else goes on to the end.
    pub fn request(&self, method: Method, path: &str, range: Option<&str>) -> Result<Response<Body>, Failure> {
        let mut url = format!("{}/{path}", self.endpoint);
        let mut digest = None;
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send(&method, &url, range)?;
            // Only the Hub's own word counts. The tag of the host that stores the file is something else.
            digest = digest.or(response.headers().get("x-linked-etag").cloned());
            response.headers_mut().extend(
                digest
                    .clone()
                    .map(|digest| (HeaderName::from_static("x-linked-etag"), digest)),
            );
            let describes_file = method == Method::HEAD
                && ["x-linked-etag", "x-linked-size"]
                    .iter()
                    .all(|name| header(&response, name).is_some());
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(_) if describes_file => return Ok(response),
                Some(location) => url = follow(&url, location).unwrap_or_default(),
                None if response.status().is_success() => return Ok(response),
                None => return Err(self.explain(&response)),
            }
        }
        Err(Failure::new(
            Outlook::Final,
            format!("the Hub redirects more than {MAX_REDIRECTS} times"),
        ))
    }

    fn explain(&self, response: &Response<Body>) -> Failure {
        let status = response.status().as_u16();
        let token = if self.token.is_some() {
            "the token in HF_TOKEN or its file gives no access"
        } else {
            "it needs HF_TOKEN"
        };
        let reason = match (status, header(response, "x-error-code")) {
            (408 | 429 | 500 | 502..=504, _) => {
                let state = if status == 429 {
                    "has had too many requests"
                } else {
                    "is not working"
                };
                return Failure::new(
                    Outlook::Passing(asked_pause(response)),
                    format!("the Hub {state} (status {status})"),
                );
            }
            (_, Some("GatedRepo")) => format!("the model is gated, and {token}; accept its terms on its page"),
            (_, Some("RevisionNotFound")) => "the model has no such revision".into(),
            (_, Some("EntryNotFound")) => "the model has no such file".into(),
            (401 | 403 | 404, _) => format!("the Hub has no such model, or it is private or gated and {token}"),
            _ => "the Hub refuses the request".into(),
        };
        Failure::new(Outlook::Final, format!("{reason} (status {status})"))
    }
}
