//! Memory-maps input files, and detects when another program changes one of them.
//!
//! A mapping shows whatever is in its file at the moment, so overwriting a file silently changes the weights that a job
//! reads, and truncating it raises SIGBUS. That cannot be prevented. Instead, every mapping is kept in a registry. A
//! job calls [`check_unchanged`] before it trusts its result, and the SIGBUS handler calls [`explain_sigbus`] to
//! name the file.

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

const CHANGED_MESSAGE: &str = "it was cut short or overwritten while it was being read";

/// All the files that are mapped at present. The key is the address at which a file's mapping starts.
static REGISTRY: Mutex<BTreeMap<usize, Arc<MappedFile>>> = Mutex::new(BTreeMap::new());

fn lock_registry() -> MutexGuard<'static, BTreeMap<usize, Arc<MappedFile>>> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the registry's entries for `paths`. They are copied out, so that the registry is not locked while the caller
/// reads the files.
fn mapped_files_at(paths: &[PathBuf]) -> Vec<Arc<MappedFile>> {
    lock_registry()
        .values()
        .filter(|file| paths.contains(&file.path))
        .cloned()
        .collect()
}

/// The part of a file's metadata that changes when the file is written to.
#[derive(Clone, Copy, PartialEq)]
struct FileStat {
    len: u64,
    modified: Option<SystemTime>,
}

impl FileStat {
    fn of(metadata: &Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }
}

/// What the registry knows about one mapping.
struct MappedFile {
    path: PathBuf,
    /// The id of the file that was mapped, such as its inode. It tells whether `path` still names that file.
    file_id: Option<file_id::FileId>,
    /// The file's length and modification time when it was mapped.
    original_stat: FileStat,
    map: Weak<Mmap>,
    /// This is set by [`record_checksums`]. Without it, any new modification time counts as a change.
    content_check: Mutex<Option<ContentCheck>>,
}

/// A checksum that tells a file that was only touched from one whose bytes have changed.
struct ContentCheck {
    original_checksum: u64,
    /// The file's length and modification time at the latest comparison. It is read again only once they differ.
    checked_at: FileStat,
    /// Whether the file had its original bytes at the latest comparison.
    matched: bool,
}

impl MappedFile {
    /// Returns the mapped file's present length and modification time. It is `None` if the file has been deleted or had
    /// another renamed over it, in which case the mapping keeps its bytes.
    fn current_stat(&self) -> Option<FileStat> {
        if file_id::get_file_id(&self.path).ok() != self.file_id {
            return None;
        }
        Some(FileStat::of(&self.path.metadata().ok()?))
    }

    /// Hashes the whole mapping, unless it has been unmapped. This only guards against accidents, so the hash is a fast
    /// one and not a cryptographic one.
    fn checksum(&self) -> Option<u64> {
        let map = self.map.upgrade()?;
        Some(FxBuildHasher.hash_one(&map[..]))
    }

    /// Returns whether the mapping may have other bytes than when it was made.
    fn has_changed(&self) -> bool {
        let mut content_check = self.content_check.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(current) = self.current_stat() else {
            // Nobody can write to the file through this path any more, so the latest verdict stands.
            return content_check.as_ref().is_some_and(|check| !check.matched);
        };
        let Some(check) = &mut *content_check else {
            return current != self.original_stat;
        };
        if current != check.checked_at {
            // The length is compared first, because reading past the end of a truncated file would raise SIGBUS.
            check.matched = current.len == self.original_stat.len && self.checksum() == Some(check.original_checksum);
            check.checked_at = current;
        }
        !check.matched
    }
}

/// A read-only mapping of a whole file, which is in the registry until it is dropped.
#[derive(Debug)]
pub(super) struct Mapping(pub Arc<Mmap>);

impl Mapping {
    /// Maps `file`, which was opened from `path`.
    #[allow(unsafe_code)]
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        let file_id = file_id::get_file_id(path).ok();
        let original_stat = FileStat::of(&file.metadata()?);
        // SAFETY: the mapping is read-only, and ggmill writes into no file while it borrows those bytes of it.
        // As with any mapped file, another program must not change it meanwhile; this module can only tell afterwards.
        let map = Arc::new(unsafe { Mmap::map(file) }?);
        let entry = MappedFile {
            path: path.into(),
            file_id,
            original_stat,
            map: Arc::downgrade(&map),
            content_check: Mutex::new(None),
        };
        lock_registry().insert(map.as_ptr().addr(), Arc::new(entry));
        Ok(Self(map))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        lock_registry().remove(&self.0.as_ptr().addr());
    }
}

/// Reads the mapped files at `inputs` in full, and records their checksums. From then on, a new modification time
/// alone, as from `touch`, does not count as a change. That is worth the time for a process that runs long, such as the
/// server.
pub(crate) fn record_checksums(inputs: &[PathBuf]) {
    for file in mapped_files_at(inputs) {
        let mut content_check = file.content_check.lock().unwrap_or_else(PoisonError::into_inner);
        // If the file has been modified already, its present bytes may not be the original ones.
        if content_check.is_none() && file.current_stat() == Some(file.original_stat) {
            *content_check = file.checksum().map(|original_checksum| ContentCheck {
                original_checksum,
                checked_at: file.original_stat,
                matched: true,
            });
        }
    }
}

/// Fails if any of the files at `inputs` has changed since it was mapped. Whatever was computed from it is then
/// suspect.
pub(crate) fn check_unchanged(inputs: &[PathBuf]) -> Result<()> {
    for file in mapped_files_at(inputs) {
        if file.has_changed() {
            return Err(Error::file(&file.path, CHANGED_MESSAGE));
        }
    }
    Ok(())
}

/// Makes the error for a SIGBUS at `address`, which names the mapped file and says why it could not be read. Returns
/// `None` if the address is in no mapped file.
pub(crate) fn explain_sigbus(address: usize) -> Option<Error> {
    let registry = lock_registry();
    let (start, file) = registry.range(..=address).next_back()?;
    if (address - start) as u64 > file.original_stat.len {
        return None;
    }
    let problem = if file.current_stat().is_some_and(|current| current != file.original_stat) {
        CHANGED_MESSAGE
    } else {
        "a part of it can no longer be read"
    };
    Some(Error::file(&file.path, problem))
}
