//! The variables that huggingface_hub reads, read as it reads them.

use std::env;
use std::path::PathBuf;

use regex::{Captures, Regex};

/// The first of `names` that is set and not empty.
pub(super) fn variable(names: &[&str]) -> Option<String> {
    names
        .iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(name: &str) -> bool {
    variable(&[name]).is_some_and(|flag| ["1", "on", "true", "yes"].contains(&flag.to_lowercase().as_str()))
}

/// With a leading `~`, and any `$NAME` that is set, filled in: no shell has done so if it came from a settings file.
fn path(names: &[&str]) -> Option<PathBuf> {
    let text = variable(names)?;
    let reference = Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("the pattern is valid");
    let text = reference.replace_all(&text, |found: &Captures| {
        env::var(found.extract::<1>().1[0]).unwrap_or_else(|_| found[0].into())
    });
    let path = PathBuf::from(&*text);
    Some(
        path.strip_prefix("~")
            .map_or(path.clone(), |rest| env::home_dir().unwrap_or_default().join(rest)),
    )
}

fn home() -> PathBuf {
    let user_cache = || path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    path(&["HF_HOME"]).unwrap_or_else(|| user_cache().join("huggingface"))
}

pub(super) fn cache() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

/// The variable that forbids the network, if one does.
pub(super) fn offline_by() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| is_on(name))
}

#[cfg(feature = "hub")]
pub(super) fn token() -> Option<String> {
    let in_file = || std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"))).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(in_file)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// How long the Hub may stay silent.
#[cfg(feature = "hub")]
pub(super) fn timeout(name: &str) -> std::time::Duration {
    let seconds = variable(&[name]).and_then(|seconds| seconds.trim().parse::<u32>().ok());
    std::time::Duration::from_secs(seconds.unwrap_or(10).max(1).into())
}

/// Whether the cache is to hold plain files even where it could hold links.
#[cfg(feature = "hub")]
pub(super) fn forbids_links() -> bool {
    is_on("HF_HUB_DISABLE_SYMLINKS")
}
