//! The environment variables that configure the Hub's cache, token and timeouts.
//!
//! They have the same names, meanings and precedence as in the `huggingface_hub` library, so that ggmill finds the same
//! cache and login. docs/hub.md lists them.

use std::env;
use std::path::PathBuf;

use regex::{Captures, Regex};

/// Returns the value of the first of the variables `names` that is set and not empty.
pub(super) fn variable(names: &[&str]) -> Option<String> {
    names
        .iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

/// Whether the variable `name` is set to one of the spellings of true.
fn is_enabled(name: &str) -> bool {
    variable(&[name]).is_some_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()))
}

/// Reads the first of the variables `names` that is set as a path, expanding a leading `~` and any `$NAME` or `${NAME}`
/// that is set. No shell has expanded them if the value came from a settings file.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let value = variable(names)?;
    let reference = Regex::new(r"\$(?:(\w+)|\{(\w+)\})").expect("the pattern is valid");
    let expanded = reference.replace_all(&value, |captures: &Captures| {
        let (whole_reference, [name]) = captures.extract();
        env::var(name).unwrap_or_else(|_| whole_reference.into())
    });
    let path = PathBuf::from(&*expanded);
    match path.strip_prefix("~") {
        Ok(rest) => Some(user_home().join(rest)),
        Err(_) => Some(path),
    }
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

/// Returns the folder that holds the token and the cache by default, which is usually `~/.cache/huggingface`.
fn hf_home() -> PathBuf {
    if let Some(folder) = path_variable(&["HF_HOME"]) {
        return folder;
    }
    let user_cache = path_variable(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home().join(".cache"));
    user_cache.join("huggingface")
}

/// Returns the root of the cache, which has a folder for each repository.
pub(super) fn cache_folder() -> PathBuf {
    path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| hf_home().join("hub"))
}

/// Returns the name of the variable that forbids using the network, if one does.
pub(super) fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| is_enabled(name))
}

/// Returns the access token, from a variable or else from the file that logging in writes.
#[cfg(feature = "hub")]
pub(super) fn token() -> Option<String> {
    let token = match variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        Some(token) => token,
        None => {
            let path = path_variable(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hf_home().join("token"));
            std::fs::read_to_string(path).ok()?
        }
    };
    let token = token.trim();
    if token.is_empty() || is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    Some(token.to_owned())
}

/// Returns how long the Hub may send nothing before a request times out. The variable `name` gives it in seconds.
#[cfg(feature = "hub")]
pub(super) fn read_timeout(name: &str) -> std::time::Duration {
    const DEFAULT_SECONDS: u32 = 10;
    let seconds = variable(&[name]).and_then(|seconds| seconds.trim().parse::<u32>().ok());
    std::time::Duration::from_secs(seconds.unwrap_or(DEFAULT_SECONDS).max(1).into())
}

/// Whether snapshots are to hold plain files even on a file system that has links.
#[cfg(feature = "hub")]
pub(super) fn symlinks_disabled() -> bool {
    is_enabled("HF_HUB_DISABLE_SYMLINKS")
}
