//! The files of a checkpoint or an adapter: in a local folder, or on the Hub and fetched as they are asked for.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::de::DeserializeOwned;

use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::sys::bytes::Bytes;

/// The largest real files of this kind are tokenizers of about 40 MB.
pub(super) const MAX_TEXT_FILE: u64 = 64 << 20;

/// Where the files are that a folder does not have yet.
pub(super) trait Remote {
    /// Of all files, with `/` after each subfolder.
    fn names(&self) -> &[String];

    /// Puts a small file into the folder.
    fn fetch(&self, name: &str, progress: &dyn Progress) -> Result<()>;

    /// A file of weights, with only its header filled in. It joins those that [`Remote::complete`] fetches.
    fn preview(&self, name: &str, progress: &dyn Progress) -> Result<Bytes>;

    fn has_previews(&self) -> bool;

    /// Fetches the rest of each file that was previewed.
    fn complete(&self, progress: &dyn Progress) -> Result<()>;
}

pub(super) struct Folder<'a> {
    pub root: PathBuf,
    /// The folder or Hub name as the caller wrote it.
    pub given: PathBuf,
    remote: Option<Rc<dyn Remote>>,
    progress: &'a dyn Progress,
    /// Each file that was read, with its size.
    used: RefCell<BTreeMap<PathBuf, u64>>,
}

impl<'a> Folder<'a> {
    pub fn new(root: PathBuf, given: &Path, remote: Option<Rc<dyn Remote>>, progress: &'a dyn Progress) -> Self {
        Self {
            root,
            given: given.into(),
            remote,
            progress,
            used: RefCell::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Whether it has no more files than are on this machine.
    pub fn is_local(&self) -> bool {
        self.remote.is_none()
    }

    pub fn used(&self) -> BTreeMap<PathBuf, u64> {
        self.used.borrow().clone()
    }

    /// The files right in `subfolder`, which is empty or ends in `/`.
    pub fn names_in(&self, subfolder: &str) -> Vec<String> {
        let mut names = self.names_below(subfolder);
        names.retain(|name| !name[subfolder.len()..].contains('/'));
        names
    }

    /// The same, and those one level down as well.
    pub fn names_below(&self, subfolder: &str) -> Vec<String> {
        let entries = |subfolder: &str| {
            let entries = std::fs::read_dir(self.path(subfolder)).into_iter().flatten().flatten();
            Vec::from_iter(entries.filter_map(|entry| Some(format!("{subfolder}{}", entry.file_name().to_str()?))))
        };
        let mut names =
            match &self.remote {
                Some(remote) => remote
                    .names()
                    .iter()
                    .filter(|name| name.starts_with(subfolder))
                    .cloned()
                    .collect(),
                None => Vec::from_iter(entries(subfolder).into_iter().flat_map(
                    |name| match self.path(&name).is_dir() {
                        true => entries(&format!("{name}/")),
                        false => vec![name],
                    },
                )),
            };
        // macOS leaves a `._` file beside each one that it copies.
        names.retain(|name| !name.split('/').any(|part| part.starts_with('.')));
        names.sort();
        names
    }

    /// A link that leads nowhere counts, so that reading it fails aloud.
    pub fn has(&self, name: &str) -> bool {
        match &self.remote {
            Some(remote) => remote.names().iter().any(|own| own == name),
            None => self.path(name).symlink_metadata().is_ok(),
        }
    }

    /// The path of a small file, if it is there.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        if !self.has(name) {
            return Ok(None);
        }
        let path = self.path(name);
        if let Some(remote) = self.remote.as_ref().filter(|_| !path.exists()) {
            remote.fetch(name, self.progress)?;
        }
        let file = path.metadata().io_context("open", &path)?;
        if !file.is_file() {
            return Err(Error::file(&path, "not a regular file"));
        } else if file.len() > MAX_TEXT_FILE {
            return Err(Error::file(
                &path,
                format!("larger than the limit of {}", text::size(MAX_TEXT_FILE)),
            ));
        }
        self.used.borrow_mut().insert(path.clone(), file.len());
        Ok(Some(path))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.find(name)?.map(|path| text::read(&path)).transpose()
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.find(name)?.map(|path| text::read_json(&path)).transpose()
    }

    /// A file of weights. Of one that is still on the Hub, only the header is there.
    pub fn map(&self, name: &str) -> Result<Bytes> {
        let path = self.path(name);
        let bytes = match &self.remote {
            Some(remote) if !path.exists() => remote.preview(name, self.progress)?,
            _ => Bytes::map(&path)?,
        };
        self.used.borrow_mut().insert(path, bytes.len() as u64);
        Ok(bytes)
    }
}
