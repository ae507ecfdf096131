//! Access to the files of a checkpoint or an adapter, whether they are in a local folder or on the Hugging Face Hub.
//!
//! The readers in `checkpoint` and `adapter` ask a [`Folder`] for files by name and need not know which it is. For a
//! Hub repository, the folder is a snapshot in the cache, and a file that it lacks is fetched through [`Remote`] on
//! demand.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::de::DeserializeOwned;

use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::sys::bytes::Bytes;

/// The size limit on a file that is read whole, such as a config, and on the header of a weight file. The largest real
/// ones are tokenizers of about 40 MB.
pub(super) const MAX_SMALL_FILE_BYTES: u64 = 64 << 20;

/// A repository from which a [`Folder`] fetches the files that it does not have yet.
pub(super) trait Remote {
    /// Returns the names of all files in the repository. A name includes its subfolders, separated by `/`.
    fn file_names(&self) -> &[String];

    /// Downloads a small file, such as a config or a tokenizer, into the folder.
    fn download_small_file(&self, name: &str, progress: &dyn Progress) -> Result<()>;

    /// Fetches only the header of a weight file, and returns bytes of the file's full length in which the weights are
    /// zeros. The file's download is then pending until [`Remote::finish_downloads`] is called.
    fn fetch_header(&self, name: &str, progress: &dyn Progress) -> Result<Bytes>;

    /// Whether there is a file of which only the header has been fetched.
    fn has_pending_downloads(&self) -> bool;

    /// Downloads the rest of every file of which only the header has been fetched.
    fn finish_downloads(&self, progress: &dyn Progress) -> Result<()>;
}

/// A local folder or a Hub snapshot. It records which of its files are read, so that no output replaces them.
pub(super) struct Folder<'a> {
    /// Where the folder is on this machine.
    pub root: PathBuf,
    /// The path or Hub name as the caller wrote it, which is what messages show.
    pub given_path: PathBuf,
    /// The repository behind a Hub snapshot. It is `None` for a local folder, and for a snapshot that is used offline.
    remote: Option<Rc<dyn Remote>>,
    progress: &'a dyn Progress,
    /// The path and size of each file that has been read.
    files_read: RefCell<BTreeMap<PathBuf, u64>>,
}

impl<'a> Folder<'a> {
    pub fn new(root: PathBuf, given_path: &Path, remote: Option<Rc<dyn Remote>>, progress: &'a dyn Progress) -> Self {
        Self {
            root,
            given_path: given_path.into(),
            remote,
            progress,
            files_read: RefCell::default(),
        }
    }

    /// Returns the local path for the file `name`, whether or not it exists.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Whether the folder has only the files that are already on this machine.
    pub fn is_local(&self) -> bool {
        self.remote.is_none()
    }

    /// Returns the path and size of each file that has been read.
    pub fn files_read(&self) -> BTreeMap<PathBuf, u64> {
        self.files_read.borrow().clone()
    }

    /// Lists the files directly in `subfolder`, which is empty or ends in `/`. The names are sorted, and are relative
    /// to the root.
    pub fn list_files(&self, subfolder: &str) -> Vec<String> {
        let mut names = self.list_nested_files(subfolder);
        names.retain(|name| !name[subfolder.len()..].contains('/'));
        names
    }

    /// Lists the files in `subfolder` as [`Self::list_files`] does, and also those in the folders inside it. A local
    /// folder is searched only one level down.
    pub fn list_nested_files(&self, subfolder: &str) -> Vec<String> {
        let mut names = Vec::new();
        if let Some(remote) = &self.remote {
            let in_subfolder = remote.file_names().iter().filter(|name| name.starts_with(subfolder));
            names.extend(in_subfolder.cloned());
        } else {
            for name in self.local_entries(subfolder) {
                if self.path(&name).is_dir() {
                    names.extend(self.local_entries(&format!("{name}/")));
                } else {
                    names.push(name);
                }
            }
        }
        // Hidden files are skipped, because macOS leaves a `._` file beside each one that it copies.
        names.retain(|name| !name.split('/').any(|component| component.starts_with('.')));
        names.sort();
        names
    }

    /// Lists the files and folders in `subfolder` on disk, skipping any that cannot be read or whose name is not UTF-8.
    fn local_entries(&self, subfolder: &str) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(self.path(subfolder)) else {
            return Vec::new();
        };
        let mut names = Vec::new();
        for entry in entries.flatten() {
            if let Some(name) = entry.file_name().to_str() {
                names.push(format!("{subfolder}{name}"));
            }
        }
        names
    }

    /// Whether the folder has the file `name`. A dangling symlink counts, so that it causes an error when it is read
    /// and is not silently skipped.
    pub fn has(&self, name: &str) -> bool {
        match &self.remote {
            Some(remote) => remote.file_names().iter().any(|listed| listed == name),
            None => self.path(name).symlink_metadata().is_ok(),
        }
    }

    /// Returns the local path of a small file, after downloading it if necessary and checking its size. It returns
    /// `None` if the folder has no such file.
    pub fn small_file(&self, name: &str) -> Result<Option<PathBuf>> {
        if !self.has(name) {
            return Ok(None);
        }
        let path = self.path(name);
        if let Some(remote) = &self.remote
            && !path.exists()
        {
            remote.download_small_file(name, self.progress)?;
        }
        let metadata = path.metadata().io_context("open", &path)?;
        if !metadata.is_file() {
            return Err(Error::file(&path, "not a regular file"));
        }
        if metadata.len() > MAX_SMALL_FILE_BYTES {
            return Err(Error::file(
                &path,
                format!("larger than the limit of {}", text::size(MAX_SMALL_FILE_BYTES)),
            ));
        }
        self.files_read.borrow_mut().insert(path.clone(), metadata.len());
        Ok(Some(path))
    }

    /// Reads a small text file, or returns `None` if the folder has no such file.
    pub fn read_text(&self, name: &str) -> Result<Option<String>> {
        match self.small_file(name)? {
            Some(path) => Ok(Some(text::read(&path)?)),
            None => Ok(None),
        }
    }

    /// Parses a small JSON file, or returns `None` if the folder has no such file.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match self.small_file(name)? {
            Some(path) => Ok(Some(text::read_json(&path)?)),
            None => Ok(None),
        }
    }

    /// Memory-maps a weight file. If it is still on the Hub, only its header is fetched, and its weights read as zeros.
    pub fn map_weights(&self, name: &str) -> Result<Bytes> {
        let path = self.path(name);
        let bytes = match &self.remote {
            Some(remote) if !path.exists() => remote.fetch_header(name, self.progress)?,
            _ => Bytes::map(&path)?,
        };
        self.files_read.borrow_mut().insert(path, bytes.len() as u64);
        Ok(bytes)
    }
}
