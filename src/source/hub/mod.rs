//! Models on the Hugging Face Hub, downloaded into the same cache that the `huggingface_hub` library uses.
//!
//! `open` parses a [`HubName`] and asks the [`Hub`] for a [`Folder`], through which files are fetched as they are read.
//! Without the `hub` feature there is no network code, and only models that are already in the cache can be opened.
//!
//! Each repository has a folder `models--OWNER--NAME` in the cache, with this layout:
//!
//! | Path | Contents |
//! |---|---|
//! | `refs/REVISION` | The commit hash that a branch or tag had when it was last fetched |
//! | `snapshots/COMMIT/FILE` | The files of that commit, as links to blobs |
//! | `blobs/DIGEST` | The contents of each file, under its digest |

#[cfg(feature = "hub")]
mod client;
mod companions;
#[cfg(feature = "hub")]
mod download;
mod environment;
#[cfg(feature = "hub")]
mod header_only;
mod name;
#[cfg(feature = "hub")]
mod proxy;
#[cfg(feature = "hub")]
mod repository;
#[cfg(feature = "hub")]
mod retry;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::folder::{Folder, Remote};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
pub(super) use name::HubName;

/// One commit of a repository in the cache.
#[derive(Clone)]
struct Snapshot {
    folder: PathBuf,
    /// Where to fetch the files that the folder lacks. It is `None` if the Hub is not being used.
    remote: Option<Rc<dyn Remote>>,
}

/// The Hub repositories that one model and its adapters come from. Each revision is resolved to a commit only once, so
/// all files come from the same commit.
pub(super) struct Hub<'a> {
    progress: &'a dyn Progress,
    /// The snapshots that have been resolved, by repository and revision.
    snapshots: RefCell<BTreeMap<(String, String), Snapshot>>,
}

impl<'a> Hub<'a> {
    pub fn new(progress: &'a dyn Progress) -> Self {
        Self {
            progress,
            snapshots: RefCell::default(),
        }
    }

    /// Returns the folder of a repository's snapshot. `given_path` is the name as the caller wrote it, for messages.
    pub fn folder(&self, name: &HubName, given_path: &Path) -> Result<Folder<'a>> {
        let key = name.repository_and_revision();
        let known = self.snapshots.borrow().get(&key).cloned();
        let snapshot = match known {
            Some(snapshot) => snapshot,
            None => self.resolve(name, given_path)?,
        };
        self.snapshots.borrow_mut().insert(key, snapshot.clone());
        Ok(Folder::new(snapshot.folder, given_path, snapshot.remote, self.progress))
    }

    /// Asks the Hub for the commit that `name` refers to. If the Hub cannot be used, it falls back on the cache.
    fn resolve(&self, name: &HubName, given_path: &Path) -> Result<Snapshot> {
        let cache = environment::cache_folder().join(format!("models--{}", name.repository.replace('/', "--")));
        let not_found = |reason: &str| {
            Error::file(
                given_path,
                format!("no such file or folder, and as a Hub name: {reason}"),
            )
        };
        if let Some(variable) = environment::offline_variable() {
            return cached_snapshot(&cache, name.revision)
                .ok_or_else(|| not_found(&format!("it is not in the cache, and {variable} is set")));
        }

        #[cfg(feature = "hub")]
        let reason = {
            let is_cached = cached_snapshot(&cache, name.revision).is_some();
            match repository::Repository::resolve(name, &cache, is_cached, self.progress) {
                Ok(repository) => {
                    return Ok(Snapshot {
                        folder: repository.snapshot_folder(),
                        remote: Some(Rc::new(repository)),
                    });
                }
                Err(reason) => reason,
            }
        };
        #[cfg(not(feature = "hub"))]
        let reason = "this ggmill was built without network code".to_owned();

        let snapshot = cached_snapshot(&cache, name.revision).ok_or_else(|| not_found(&reason))?;
        self.progress.note(&format!(
            "using the cached copy of {}, since {reason}",
            given_path.display()
        ));
        Ok(snapshot)
    }

    /// Returns the remote of the repository `only`, or those of all repositories if that is `None`.
    fn remotes(&self, only: Option<&HubName>) -> Vec<Rc<dyn Remote>> {
        let mut remotes = Vec::new();
        for (key, snapshot) in self.snapshots.borrow().iter() {
            if only.is_none_or(|name| name.repository_and_revision() == *key)
                && let Some(remote) = &snapshot.remote
            {
                remotes.push(remote.clone());
            }
        }
        remotes
    }

    /// Whether there is a weight file of which only the header has been fetched.
    pub fn has_pending_downloads(&self) -> bool {
        // `None` selects every repository.
        self.remotes(None).iter().any(|remote| remote.has_pending_downloads())
    }

    /// Downloads the rest of every weight file of which only the header has been fetched, in the repository `only` or
    /// else in all of them. Returns whether there was any such file.
    pub fn finish_downloads(&self, only: Option<&HubName>) -> Result<bool> {
        let remotes = self.remotes(only);
        let had_pending_downloads = remotes.iter().any(|remote| remote.has_pending_downloads());
        for remote in remotes {
            remote.finish_downloads(self.progress)?;
        }
        Ok(had_pending_downloads)
    }
}

/// Looks for `revision` in a repository's `cache` folder. A revision with no file in `refs` is taken as a commit hash.
fn cached_snapshot(cache: &Path, revision: &str) -> Option<Snapshot> {
    let commit = std::fs::read_to_string(cache.join("refs").join(revision)).unwrap_or(revision.into());
    let folder = cache.join("snapshots").join(commit.trim());
    if !folder.is_dir() {
        return None;
    }
    Some(Snapshot { folder, remote: None })
}
