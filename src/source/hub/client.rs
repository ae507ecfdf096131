//! Requests to the Hub: redirects, the token, proxies, and trying again.

use std::cell::Cell;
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
    /// Whether a file has been given out, so that a later refusal means that the token has run out.
    had_access: Cell<bool>,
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

/// How long it is until every quota that is used up starts anew. `RateLimit` lists quotas such as `"api";r=0;t=55`,
/// where `r` counts the requests that remain and `t` the seconds until the reset.
fn quota_reset(response: &Response<Body>) -> Option<Duration> {
    let mut longest = None;
    for line in response.headers().get_all("ratelimit") {
        for quota in line.to_str().unwrap_or_default().split(',') {
            let parameter = |name: &str| {
                let mut parameters = quota.split(';').filter_map(|parameter| parameter.split_once('='));
                let (_, value) = parameters.find(|(key, _)| key.trim() == name)?;
                value.trim().parse::<u64>().ok()
            };
            if parameter("r") == Some(0) {
                longest = longest.max(parameter("t"));
            }
        }
    }
    // The seconds are rounded, so one more is sure to be past the reset.
    longest.map(|seconds| Duration::from_secs(seconds.saturating_add(1)))
}

/// `Retry-After` is a number of seconds, or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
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
            had_access: Cell::new(false),
        })
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.endpoint)
    }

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
        // The token is read for each request, since a login may renew it during a long download.
        let token = environment::token();
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send(&method, &url, range, token.as_deref())?;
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
            let status = response.status();
            if status.is_success() || (status.is_redirection() && describes_file) {
                if !path.starts_with("api/") {
                    self.had_access.set(true);
                }
                return Ok(response);
            }
            match header(&response, "location") {
                Some(location) if status.is_redirection() => url = follow(&url, location).unwrap_or_default(),
                _ => return Err(self.explain(&url, &response, token)),
            }
        }
        Err(Failure::new(
            Outlook::Final,
            format!("the Hub redirects more than {MAX_REDIRECTS} times"),
        ))
    }

    /// `token` is the one that the request was made with.
    fn explain(&self, url: &str, response: &Response<Body>, token: Option<String>) -> Failure {
        let status = response.status().as_u16();
        let code = header(response, "x-error-code");
        // The Hub hands a download on to an address whose query is a signature, and that holds only for a while.
        let is_signed_address = code.is_none() && (url.contains('?') || !self.is_hub(url));
        let access = if token.is_some() {
            "the token in HF_TOKEN or its file gives no access"
        } else {
            "it needs HF_TOKEN"
        };
        let (outlook, reason) = match (status, code) {
            (429, _) => (
                Outlook::Passing(quota_reset(response).or(retry_after(response))),
                "the Hub has had too many requests".into(),
            ),
            (408 | 500 | 502..=504, _) => (Outlook::Passing(retry_after(response)), "the Hub is not working".into()),
            (400 | 401 | 403 | 410, _) if is_signed_address => (
                Outlook::Passing(None),
                "the address that the Hub gave for the file has expired or is refused".into(),
            ),
            (401 | 403, _) if token != environment::token() => {
                (Outlook::Passing(None), "the token has been replaced".into())
            }
            (401, _) if token.is_some() && self.had_access.get() => (
                Outlook::Final,
                "the token has expired or was revoked; renew it, and run the command again to go on from there".into(),
            ),
            (_, Some("GatedRepo")) => (
                Outlook::Final,
                format!("the model is gated, and {access}; accept its terms on its page"),
            ),
            (_, Some("RevisionNotFound")) => (Outlook::Final, "the model has no such revision".into()),
            (_, Some("EntryNotFound")) => (Outlook::Final, "the model has no such file".into()),
            (401 | 403 | 404, _) => (
                Outlook::Final,
                format!("the Hub has no such model, or it is private or gated and {access}"),
            ),
            _ => (Outlook::Final, "the Hub refuses the request".into()),
        };
        Failure::new(outlook, format!("{reason} (status {status})"))
    }
}
