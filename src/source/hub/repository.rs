//! One commit of a repository on the Hub, and its snapshot in the cache.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::Deserialize;
use ureq::http::Method;

use super::client::{Client, Outlook, retrying};
use super::download::{Download, create_parent, is_hash};
use super::headers;
use super::name::{Name, stays_inside};
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::source::folder::{MAX_TEXT_FILE, Remote};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;

pub(super) struct Repository {
    client: Rc<Client>,
    name: String,
    revision: String,
    commit: String,
    files: Vec<String>,
    /// Its folder in the cache.
    cache: PathBuf,
    /// The files of which only the headers have been fetched, by name.
    previews: RefCell<BTreeMap<String, Download>>,
}

/// For a URL's path.
fn escaped(text: &str, keeps_slashes: bool) -> String {
    let is_plain =
        |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) || (keeps_slashes && byte == b'/');
    text.bytes()
        .map(|byte| {
            if is_plain(byte) {
                char::from(byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect()
}

impl Repository {
    /// Asks which commit the revision is now, and which files that has.
    pub fn list(name: &Name, cache: &Path, is_cached: bool, progress: &dyn Progress) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        let client = Client::new()?;
        let path = format!(
            "api/models/{}/revision/{}",
            name.repository,
            escaped(name.revision, false)
        );
        // Neither a copy that will do, nor a mistyped path on a machine with no network, is worth a wait.
        let is_worth = |outlook| !is_cached && outlook != Outlook::Unreachable;
        let answer = retrying(progress, is_worth, || {
            Ok(client.request(Method::GET, &path, None)?.body_mut().read_to_vec()?)
        })?;
        let listing = serde_json::from_slice::<Listing>(&answer)
            .ok()
            .filter(|listing| is_hash(&listing.sha));
        let listing = listing.ok_or_else(|| format!("{} did not answer with a list of files", client.endpoint))?;
        Ok(Self {
            client: Rc::new(client),
            name: name.repository.into(),
            revision: name.revision.into(),
            commit: listing.sha,
            files: listing
                .siblings
                .into_iter()
                .map(|sibling| sibling.rfilename)
                .filter(|name| stays_inside(name))
                .collect(),
            cache: cache.into(),
            previews: RefCell::default(),
        })
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    fn download(&self, name: &str, progress: &dyn Progress) -> Result<Download> {
        let label = Path::new(&self.name).join(name);
        if !self.files.iter().any(|own| own == name) {
            return Err(Error::file(&label, "the model has no such file on the Hub"));
        }
        let url = format!("{}/resolve/{}/{}", self.name, self.commit, escaped(name, true));
        let pointer = self.snapshot().join(name);
        Download::new(self.client.clone(), url, label, &self.cache, pointer, progress)
    }
}

impl Remote for Repository {
    fn names(&self) -> &[String] {
        &self.files
    }

    fn fetch(&self, name: &str, progress: &dyn Progress) -> Result<()> {
        let download = self.download(name, progress)?;
        if download.len > MAX_TEXT_FILE {
            return Err(Error::file(
                &download.label,
                format!("larger than the limit of {}", text::size(MAX_TEXT_FILE)),
            ));
        }
        download.complete(progress)
    }

    fn preview(&self, name: &str, progress: &dyn Progress) -> Result<Bytes> {
        let download = self.download(name, progress)?;
        // An earlier commit may have had the same file.
        let preview = if download.cached().is_some() {
            None
        } else {
            headers::preview(&download, name, progress)?
        };
        let Some(preview) = preview else {
            atomic::check_free_space(&self.cache, download.remaining())?;
            download.complete(progress)?;
            return Bytes::map(&download.pointer);
        };
        self.previews.borrow_mut().insert(name.into(), download);
        Ok(preview)
    }

    fn has_previews(&self) -> bool {
        !self.previews.borrow().is_empty()
    }

    fn complete(&self, progress: &dyn Progress) -> Result<()> {
        let previews = self.previews.take();
        if !previews.is_empty() {
            let needed = previews.values().map(Download::remaining).fold(0, u64::saturating_add);
            atomic::check_free_space(&self.cache, needed)?;
        }
        for download in previews.values() {
            download.complete(progress)?;
        }
        // Written last, so that a cache with this reference has all that the model needs.
        let reference = self.cache.join("refs").join(&self.revision);
        if self.revision != self.commit && fs::read_to_string(&reference).ok().as_ref() != Some(&self.commit) {
            create_parent(&reference)?;
            PendingFile::write_whole(&reference, self.commit.as_bytes())?;
        }
        Ok(())
    }
}
