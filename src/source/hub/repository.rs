//! One commit of a model repository on the Hub, as the [`Remote`] behind a snapshot folder in the cache.
//!
//! It lists the commit's files through the Hub's API, and starts a [`Download`] for each one that is read. Small files
//! are downloaded at once. A weight file gets only its header at first, and the rest when the model has been checked.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::Deserialize;
use ureq::http::Method;

use super::client::Client;
use super::download::{Download, create_parent_folder, is_hex_hash};
use super::header_only;
use super::name::{HubName, is_safe_relative_path};
use super::retry::{Retry, with_retries};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::source::folder::{MAX_SMALL_FILE_BYTES, Remote};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;

/// A repository whose revision has been resolved to a commit.
pub(super) struct Repository {
    client: Rc<Client>,
    /// The repository's id, `owner/name`.
    id: String,
    /// The branch, tag or commit that the user asked for.
    revision: String,
    /// The hash of the commit that the revision refers to.
    commit: String,
    /// The paths of all files in the commit.
    files: Vec<String>,
    /// The repository's own folder in the cache.
    cache: PathBuf,
    /// The files of which only the header has been fetched, by name.
    pending_downloads: RefCell<BTreeMap<String, Download>>,
}

/// The members that we need of the Hub's answer to `api/models/ID/revision/REVISION`.
#[derive(Deserialize)]
struct ModelInfo {
    /// The hash of the commit.
    sha: String,
    /// The files of the commit.
    siblings: Vec<Sibling>,
}

/// One file in a [`ModelInfo`].
#[derive(Deserialize)]
struct Sibling {
    /// The file's path, relative to the root of the repository.
    rfilename: String,
}

impl Repository {
    /// Asks the Hub which commit the revision in `name` refers to, and which files that commit has.
    ///
    /// `cache` is the repository's folder in the cache, and `is_cached` says whether that has a copy of the revision.
    pub fn resolve(name: &HubName, cache: &Path, is_cached: bool, progress: &dyn Progress) -> Result<Self, String> {
        let client = Client::new()?;
        let path = format!(
            "api/models/{}/revision/{}",
            name.repository,
            percent_encode(name.revision)
        );
        // The user should not wait for retries if a cached copy will do, or if the name may be only a mistyped path on
        // a machine with no network.
        let should_retry = |retry| !is_cached && retry != Retry::Unreachable;
        let body = with_retries(progress, should_retry, || {
            // `None` means that no byte range is asked for.
            let mut response = client.request(Method::GET, &path, None)?;
            Ok(response.body_mut().read_to_vec()?)
        })?;
        let info = match serde_json::from_slice::<ModelInfo>(&body) {
            Ok(info) if is_hex_hash(&info.sha) => info,
            _ => return Err(format!("{} did not answer with a list of files", client.endpoint)),
        };
        let files = info.siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(Self {
            client: Rc::new(client),
            id: name.repository.into(),
            revision: name.revision.into(),
            commit: info.sha,
            files: files.filter(|name| is_safe_relative_path(name)).collect(),
            cache: cache.into(),
            pending_downloads: RefCell::default(),
        })
    }

    /// Returns the folder in the cache for this commit's files.
    pub fn snapshot_folder(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// Asks the Hub for the size and digest of the file `name`, without fetching any of it.
    fn prepare_download(&self, name: &str, progress: &dyn Progress) -> Result<Download> {
        let display_path = Path::new(&self.id).join(name);
        if !self.files.iter().any(|listed| listed == name) {
            return Err(Error::file(&display_path, "the model has no such file on the Hub"));
        }
        let components: Vec<String> = name.split('/').map(percent_encode).collect();
        let url_path = format!("{}/resolve/{}/{}", self.id, self.commit, components.join("/"));
        let snapshot_path = self.snapshot_folder().join(name);
        Download::new(
            self.client.clone(),
            url_path,
            display_path,
            &self.cache,
            snapshot_path,
            progress,
        )
    }

    /// Records in `refs/REVISION` which commit the revision refers to, so that the snapshot can be found offline.
    fn write_ref(&self) -> Result<()> {
        let path = self.cache.join("refs").join(&self.revision);
        if self.revision == self.commit || fs::read_to_string(&path).is_ok_and(|commit| commit == self.commit) {
            return Ok(());
        }
        create_parent_folder(&path)?;
        PendingFile::write_whole(&path, self.commit.as_bytes())
    }
}

impl Remote for Repository {
    fn file_names(&self) -> &[String] {
        &self.files
    }

    fn download_small_file(&self, name: &str, progress: &dyn Progress) -> Result<()> {
        let download = self.prepare_download(name, progress)?;
        if download.len > MAX_SMALL_FILE_BYTES {
            return Err(Error::file(
                &download.display_path,
                format!("larger than the limit of {}", text::size(MAX_SMALL_FILE_BYTES)),
            ));
        }
        download.finish(progress)
    }

    fn fetch_header(&self, name: &str, progress: &dyn Progress) -> Result<Bytes> {
        let download = self.prepare_download(name, progress)?;
        if download.cached_path().is_none()
            && let Some(header) = header_only::fetch(&download, name, progress)?
        {
            self.pending_downloads.borrow_mut().insert(name.into(), download);
            return Ok(header);
        }
        // Either the cache has the whole file from an earlier commit, or its header cannot be fetched by itself.
        atomic::check_free_space(&self.cache, download.remaining_bytes())?;
        download.finish(progress)?;
        Bytes::map(&download.snapshot_path)
    }

    fn has_pending_downloads(&self) -> bool {
        !self.pending_downloads.borrow().is_empty()
    }

    fn finish_downloads(&self, progress: &dyn Progress) -> Result<()> {
        let downloads = self.pending_downloads.take();
        if !downloads.is_empty() {
            let sizes = downloads.values().map(Download::remaining_bytes);
            atomic::check_free_space(&self.cache, sizes.fold(0, u64::saturating_add))?;
        }
        for download in downloads.values() {
            download.finish(progress)?;
        }
        // The ref is written last, so that a cache that has it also has every file that the model needs.
        self.write_ref()
    }
}

/// Percent-encodes one component of a URL's path, including any slash in it.
fn percent_encode(component: &str) -> String {
    let mut encoded = String::new();
    for byte in component.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) {
            encoded.push(char::from(byte));
        } else {
            encoded.push_str(&format!("%{byte:02X}"));
        }
    }
    encoded
}
