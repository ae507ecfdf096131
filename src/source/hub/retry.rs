//! Decides whether a failed request to the Hub is tried again, and retries it with exponential backoff.
//!
//! Code that makes a request classifies each error as a [`Failure`], and runs inside [`with_retries`].

use std::io::ErrorKind;
use std::time::Duration;

use ureq::Body;
use ureq::http::Response;

use super::client::header;
use crate::common::progress::Progress;

/// How many attempts in a row may fail without receiving any data.
const MAX_ATTEMPTS: u32 = 5;
/// The delay after the first failure. It doubles after each further one.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// The longest delay that the server may ask for. The Hub's rate limits have a window of five minutes.
const MAX_DELAY: Duration = Duration::from_secs(310);

/// Why a request failed, and whether to try it again.
pub(super) struct Failure {
    /// The cause, in words for the user.
    pub reason: String,
    pub retry: Retry,
}

/// What trying a failed request again can be expected to achieve.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retry {
    /// The error is permanent, as for a missing file, so the request is not tried again.
    Never,
    /// No connection could be made. The network may come back, or this machine may have none.
    Unreachable,
    /// The error may go away, as a timeout or a rate limit does. The duration is how long the server asked us to wait.
    Transient(Option<Duration>),
    /// The transfer broke off after some data had arrived, so the count of failed attempts starts again.
    MadeProgress,
}

impl Failure {
    pub fn new(retry: Retry, reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            retry,
        }
    }
}

/// A local error, such as a full disk, is not cured by another request.
impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::new(Retry::Never, error.to_string())
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::new(Retry::Transient(None), "the connection stalled and timed out"),
            ureq::Error::Io(error) if is_dropped_connection(error.kind()) => {
                Self::new(Retry::Transient(None), "the connection broke off")
            }
            ureq::Error::Io(_) | ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => {
                Self::new(Retry::Unreachable, format!("there is no connection: {error}"))
            }
            other => Self::new(Retry::Never, format!("the request failed: {other}")),
        }
    }
}

fn is_dropped_connection(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted | ErrorKind::BrokenPipe
    )
}

/// Calls `attempt` until it succeeds, with a longer delay after each failure. The error is the reason for giving up.
///
/// It gives up on a permanent failure, on one that `should_retry` declines, after [`MAX_ATTEMPTS`] failures in a row,
/// or if the server asks for more than [`MAX_DELAY`].
pub(super) fn with_retries<T>(
    progress: &dyn Progress,
    should_retry: impl Fn(Retry) -> bool,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, String> {
    let mut failures = 0;
    loop {
        let Failure { reason, retry } = match attempt() {
            Ok(result) => return Ok(result),
            Err(failure) => failure,
        };
        if retry == Retry::Never || !should_retry(retry) {
            return Err(reason);
        }
        if retry == Retry::MadeProgress {
            failures = 0;
        }
        failures += 1;
        if failures == MAX_ATTEMPTS {
            return Err(format!(
                "{reason}, {MAX_ATTEMPTS} times in a row; run the command again to go on from there"
            ));
        }
        let delay = match retry {
            Retry::Transient(Some(requested_delay)) => requested_delay,
            _ => FIRST_DELAY * 2u32.pow(failures - 1),
        };
        if delay > MAX_DELAY {
            return Err(format!(
                "{reason}, and asks to wait for {} seconds; try again then",
                delay.as_secs()
            ));
        }
        progress.note(&format!("{reason}; trying again in {:.1} s", delay.as_secs_f32()));
        std::thread::sleep(delay);
    }
}

/// Reads from the `RateLimit` headers how long it is until every exhausted quota is reset.
///
/// A header lists quotas such as `"api";r=0;t=55`, where `r` is the number of requests that remain and `t` is the
/// number of seconds until the reset.
pub(super) fn rate_limit_reset(response: &Response<Body>) -> Option<Duration> {
    let mut longest_wait = None;
    for value in response.headers().get_all("ratelimit") {
        for quota in value.to_str().unwrap_or_default().split(',') {
            if quota_parameter(quota, "r") == Some(0) {
                longest_wait = longest_wait.max(quota_parameter(quota, "t"));
            }
        }
    }
    // The seconds are rounded, so one more is sure to be past the reset.
    longest_wait.map(|seconds| Duration::from_secs(seconds.saturating_add(1)))
}

/// Returns the number after `name=` in one quota of a `RateLimit` header.
fn quota_parameter(quota: &str, name: &str) -> Option<u64> {
    let mut parameters = quota.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, value) = parameters.find(|(key, _)| key.trim() == name)?;
    value.trim().parse().ok()
}

/// Reads the delay from the `Retry-After` header, which holds a number of seconds or a date. A past date means no
/// delay.
pub(super) fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let value = header(response, "retry-after")?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
    let until_date = jiff::Timestamp::now().duration_until(date);
    Some(until_date.try_into().unwrap_or_default())
}
