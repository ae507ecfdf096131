//! Models from the Hugging Face Hub, kept in the cache that the Hub's own clients use.

#[cfg(feature = "hub")]
mod client;
mod companions;
#[cfg(feature = "hub")]
mod download;
mod environment;
#[cfg(feature = "hub")]
mod headers;
mod name;
#[cfg(feature = "hub")]
mod repository;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::folder::{Folder, Remote};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
pub(super) use name::Name;

/// A commit's folder in the cache, and where to get what it lacks.
type Snapshot = (PathBuf, Option<Rc<dyn Remote>>);

/// The repositories that one model draws on. Each is asked for its commit only once.
pub(super) struct Hub<'a> {
    progress: &'a dyn Progress,
    /// By repository and revision.
    snapshots: RefCell<BTreeMap<(String, String), Snapshot>>,
}

impl<'a> Hub<'a> {
    pub fn new(progress: &'a dyn Progress) -> Self {
        Self {
            progress,
            snapshots: RefCell::default(),
        }
    }

    /// `given` is the name as the caller wrote it.
    pub fn folder(&self, name: &Name, given: &Path) -> Result<Folder<'a>> {
        let known = self.snapshots.borrow().get(&name.key()).cloned();
        let (root, remote) = known.map_or_else(|| self.snapshot(name, given), Ok)?;
        self.snapshots
            .borrow_mut()
            .insert(name.key(), (root.clone(), remote.clone()));
        Ok(Folder::new(root, given, remote, self.progress))
    }

    fn snapshot(&self, name: &Name, given: &Path) -> Result<Snapshot> {
        let cache = environment::cache().join(format!("models--{}", name.repository.replace('/', "--")));
        let cached = || {
            let commit =
                std::fs::read_to_string(cache.join("refs").join(name.revision)).unwrap_or(name.revision.into());
            Some(cache.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
        };
        let missing = |reason: &str| Error::file(given, format!("no such file or folder, and as a Hub name: {reason}"));
        if let Some(variable) = environment::offline_by() {
            return Ok((
                cached().ok_or_else(|| missing(&format!("it is not in the cache, and {variable} is set")))?,
                None,
            ));
        }
        #[cfg(feature = "hub")]
        let reason = match repository::Repository::list(name, &cache, cached().is_some(), self.progress) {
            Ok(repository) => return Ok((repository.snapshot(), Some(Rc::new(repository)))),
            Err(reason) => reason,
        };
        #[cfg(not(feature = "hub"))]
        let reason = "this ggmill was built without network code".to_owned();
        let folder = cached().ok_or_else(|| missing(&reason))?;
        self.progress
            .note(&format!("using the cached copy of {}, since {reason}", given.display()));
        Ok((folder, None))
    }

    fn remotes(&self, only: Option<&Name>) -> Vec<Rc<dyn Remote>> {
        let snapshots = self.snapshots.borrow();
        let wanted = snapshots
            .iter()
            .filter(|(key, _)| only.is_none_or(|name| name.key() == **key));
        wanted.filter_map(|(_, (_, remote))| remote.clone()).collect()
    }

    /// Whether any file was read by its header alone.
    pub fn has_previews(&self) -> bool {
        self.remotes(None).iter().any(|remote| remote.has_previews())
    }

    /// Fetches the rest of those files, of one repository or of all. Returns whether there were any.
    pub fn complete(&self, only: Option<&Name>) -> Result<bool> {
        let remotes = self.remotes(only);
        let had_previews = remotes.iter().any(|remote| remote.has_previews());
        remotes.iter().try_for_each(|remote| remote.complete(self.progress))?;
        Ok(had_previews)
    }
}
