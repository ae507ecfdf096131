//! Chooses the proxy for requests to the Hub from the usual environment variables, as curl and Python do.

use ureq::Proxy;

use super::environment::variable;

/// Returns the proxy that the environment names for an `https` or an `http` endpoint, if it names one. The variable for
/// the scheme takes precedence over `all_proxy`, and the hosts in `no_proxy` are reached directly.
pub(super) fn from_environment(is_https: bool) -> Result<Option<Proxy>, String> {
    let names = if is_https {
        ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]
    } else {
        ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]
    };
    for name in names {
        let Some(url) = variable(&[name]) else {
            continue;
        };
        // The URL may hold a password, so the message does not show it.
        let proxy = build_proxy(&url).map_err(|_| {
            format!("the proxy in {name} cannot be used; ggmill knows http://, https://, socks4:// and socks5://")
        })?;
        return Ok(Some(proxy));
    }
    Ok(None)
}

/// Parses `url`, and copies it into a builder, through which the exceptions in `no_proxy` can be added.
fn build_proxy(url: &str) -> Result<Proxy, ureq::Error> {
    let parsed = Proxy::new(url)?;
    let mut builder = Proxy::builder(parsed.protocol())
        .host(parsed.host())
        .port(parsed.port())
        .resolve_target(parsed.resolve_target());
    if let Some(username) = parsed.username() {
        builder = builder.username(username);
    }
    if let Some(password) = parsed.password() {
        builder = builder.password(password);
    }
    let exceptions = variable(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    for host in exceptions.split_terminator(',').map(str::trim) {
        // An entry covers the host and all its subdomains.
        let subdomains = format!(".{}", host.trim_start_matches('.'));
        builder = builder.no_proxy(host).no_proxy(&subdomains);
    }
    builder.build()
}
