//! The files that are mapped now, so that one which another program changes can be named.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::hash::BuildHasher;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

use memmap2::Mmap;
use rustc_hash::FxBuildHasher;

use crate::common::error::{Error, Result};

const CHANGED: &str = "it was cut short or overwritten while it was being read";

/// By the address of the mapping.
static FILES: Mutex<BTreeMap<usize, Arc<Entry>>> = Mutex::new(BTreeMap::new());

fn files() -> MutexGuard<'static, BTreeMap<usize, Arc<Entry>>> {
    FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The list is a copy, so that no other thread waits while a file is read.
fn entries_of(paths: &[PathBuf]) -> Vec<Arc<Entry>> {
    files()
        .values()
        .filter(|entry| paths.contains(&entry.path))
        .cloned()
        .collect()
}

/// A file's length and its time of modification.
type State = (u64, Option<SystemTime>);

fn state(facts: &Metadata) -> State {
    (facts.len(), facts.modified().ok())
}

struct Entry {
    path: PathBuf,
    identity: Option<file_id::FileId>,
    /// As it was when the file was mapped.
    state: State,
    map: Weak<Mmap>,
    contents: Mutex<Option<Contents>>,
}

/// What tells a file that was only touched from one that was written to.
struct Contents {
    checksum: u64,
    /// The state in which the file was last compared with the checksum.
    compared_in: State,
    was_same: bool,
}

impl Entry {
    /// `None` for a file that has lost its name to another, and so keeps its bytes.
    fn current_state(&self) -> Option<State> {
        if file_id::get_file_id(&self.path).ok() != self.identity {
            return None;
        }
        Some(state(&self.path.metadata().ok()?))
    }

    /// This guards against accidents, so it is chosen for speed.
    fn checksum(&self) -> Option<u64> {
        Some(FxBuildHasher.hash_one(&self.map.upgrade()?[..]))
    }

    fn has_changed(&self) -> bool {
        let mut contents = self.contents.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(current) = self.current_state() else {
            return contents.as_ref().is_some_and(|contents| !contents.was_same);
        };
        let Some(contents) = &mut *contents else {
            return current != self.state;
        };
        if current != contents.compared_in {
            // The length comes first, since reading past the end of a shortened file would stop the program.
            contents.was_same = current.0 == self.state.0 && self.checksum() == Some(contents.checksum);
            contents.compared_in = current;
        }
        !contents.was_same
    }
}

#[derive(Debug)]
pub(super) struct Mapping(pub Arc<Mmap>);

impl Mapping {
    #[allow(unsafe_code)]
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        let identity = file_id::get_file_id(path).ok();
        let state = state(&file.metadata()?);
        // SAFETY: the mapping is read-only, and ggmill writes into no file while it borrows those bytes of it.
        // As with any mapped file, another program must not change it meanwhile; this module can only tell afterwards.
        let map = Arc::new(unsafe { Mmap::map(file) }?);
        let entry = Entry {
            path: path.into(),
            identity,
            state,
            map: Arc::downgrade(&map),
            contents: Mutex::new(None),
        };
        files().insert(map.as_ptr().addr(), Arc::new(entry));
        Ok(Self(map))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        files().remove(&self.0.as_ptr().addr());
    }
}

/// Reads all of `inputs` for their checksums. From then on, a new time of modification alone is not a change.
pub(crate) fn remember_contents(inputs: &[PathBuf]) {
    for entry in entries_of(inputs) {
        let mut contents = entry.contents.lock().unwrap_or_else(PoisonError::into_inner);
        if contents.is_none() && entry.current_state() == Some(entry.state) {
            *contents = entry.checksum().map(|checksum| Contents {
                checksum,
                compared_in: entry.state,
                was_same: true,
            });
        }
    }
}

/// Refuses a result that came from any of `inputs`, if that has changed since it was mapped.
pub(crate) fn check_unchanged(inputs: &[PathBuf]) -> Result<()> {
    match entries_of(inputs).iter().find(|entry| entry.has_changed()) {
        Some(entry) => Err(Error::file(&entry.path, CHANGED)),
        None => Ok(()),
    }
}

/// Why the page at `address` could not be read. `None` if it is of no file.
pub(crate) fn explain_lost_page(address: usize) -> Option<Error> {
    let files = files();
    let (start, entry) = files.range(..=address).next_back()?;
    let problem = if entry.current_state().is_some_and(|current| current != entry.state) {
        CHANGED
    } else {
        "a part of it can no longer be read"
    };
    ((address - start) as u64 <= entry.state.0).then(|| Error::file(&entry.path, problem))
}
