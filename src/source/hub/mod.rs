//! Checkpoints from the Hugging Face Hub, kept in the cache that the Hub's own clients use.

#[cfg(feature = "hub")]
mod download;

use std::env;
use std::path::{Path, PathBuf};

use crate::common::error::{Error, Result};
use crate::common::progress::Progress;

/// `path` as a Hub name, unless it exists or looks like a mistyped path.
pub(super) fn name_in(path: &Path) -> Option<&str> {
    let name = path.to_str()?;
    let (owner, model) = name.split_once('/')?;
    let well_formed = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let names_a_file = [".gguf", ".safetensors", ".bin", ".json"]
        .iter()
        .any(|ending| model.to_lowercase().ends_with(ending));
    (well_formed(owner) && well_formed(model) && !names_a_file && !Path::new(owner).exists()).then_some(name)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn hf_home() -> PathBuf {
    let user_cache =
        || variable("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

/// The folder that holds the checkpoint, up to date if the Hub can be reached.
pub(super) fn snapshot(name: &str, progress: &dyn Progress) -> Result<PathBuf> {
    let cache = variable("HF_HUB_CACHE").map_or_else(|| hf_home().join("hub"), PathBuf::from);
    let repository = cache.join(format!("models--{}", name.replace('/', "--")));
    let cached = || {
        let commit = std::fs::read_to_string(repository.join("refs/main")).ok()?;
        Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    };
    let missing = |reason: &str| {
        Error::file(
            Path::new(name),
            format!("no such file or folder, and as a Hub name: {reason}"),
        )
    };

    if variable("HF_HUB_OFFLINE").is_some_and(|flag| ["1", "on", "true", "yes"].contains(&flag.to_lowercase().as_str()))
    {
        return cached().ok_or_else(|| missing("it is not in the cache, and HF_HUB_OFFLINE is set"));
    }
    #[cfg(feature = "hub")]
    let reason = match download::Client::new(name).list() {
        Ok(listing) => return listing.fetch(&repository, progress),
        Err(reason) => reason,
    };
    #[cfg(not(feature = "hub"))]
    let reason = "this ggmill was built without network code".to_owned();

    let folder = cached().ok_or_else(|| missing(&reason))?;
    progress.note(&format!("using the cached copy of {name}, since {reason}"));
    Ok(folder)
}
