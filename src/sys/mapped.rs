//! The files that are mapped now, so that one which another program changes can be named.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::common::error::{Error, Result};

const CHANGED: &str = "it was cut short or overwritten while it was being read";

/// By the address of the mapping.
static FILES: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());

fn files() -> MutexGuard<'static, BTreeMap<usize, Entry>> {
    FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Entry {
    path: PathBuf,
    identity: Option<file_id::FileId>,
    state: (u64, Option<SystemTime>),
}

fn state(facts: &Metadata) -> (u64, Option<SystemTime>) {
    (facts.len(), facts.modified().ok())
}

impl Entry {
    /// A file that only lost its name to another keeps its bytes.
    fn has_changed(&self) -> bool {
        let is_same_file = file_id::get_file_id(&self.path).ok() == self.identity;
        is_same_file && self.path.metadata().is_ok_and(|facts| state(&facts) != self.state)
    }
}

#[derive(Debug)]
pub(super) struct Mapping(pub Mmap);

impl Mapping {
    #[allow(unsafe_code)]
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        let entry = Entry {
            path: path.into(),
            identity: file_id::get_file_id(path).ok(),
            state: state(&file.metadata()?),
        };
        // SAFETY: the mapping is read-only, and ggmill writes into no file while it borrows those bytes of it.
        // As with any mapped file, another program must not change it meanwhile; this module can only tell afterwards.
        let map = unsafe { Mmap::map(file) }?;
        files().insert(map.as_ptr().addr(), entry);
        Ok(Self(map))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        files().remove(&self.0.as_ptr().addr());
    }
}

/// Refuses a result that came from any of `inputs`, if that has changed since it was mapped.
pub(crate) fn check_unchanged(inputs: &[PathBuf]) -> Result<()> {
    let files = files();
    match files
        .values()
        .find(|entry| inputs.contains(&entry.path) && entry.has_changed())
    {
        Some(entry) => Err(Error::file(&entry.path, CHANGED)),
        None => Ok(()),
    }
}

/// Why the page at `address` could not be read. `None` if it is of no file.
pub(crate) fn explain_lost_page(address: usize) -> Option<Error> {
    let files = files();
    let (start, entry) = files.range(..=address).next_back()?;
    let problem = if entry.has_changed() {
        CHANGED
    } else {
        "a part of it can no longer be read"
    };
    ((address - start) as u64 <= entry.state.0).then(|| Error::file(&entry.path, problem))
}
