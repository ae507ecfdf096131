//! Files that appear whole or not at all: written under a temporary name, synced, then renamed.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

use crate::common::error::{Doing, Error, Result};
use crate::common::text;

/// The temporary files that exist now. A process that is told to stop runs no destructors, so it needs this list.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all temporary files, then calls `exit`. Meanwhile no other thread can create or rename one.
pub(crate) fn abandon_all(exit: impl FnOnce()) {
    let files = unfinished();
    for file in files.iter() {
        let _already_gone = std::fs::remove_file(file);
    }
    exit();
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Refuses an output that would replace one of `inputs`, under whatever name, or something that is not a file.
pub(crate) fn check_target(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let folder = folder_of(output);
    if !folder.is_dir() {
        return Err(Error::file(
            output,
            format!("the folder {} does not exist", folder.display()),
        ));
    }
    let Ok(existing) = output.metadata() else { return Ok(()) };
    if !existing.is_file() {
        return Err(Error::file(output, "the output exists and is not a regular file"));
    }
    let same = |input: &&PathBuf| {
        input
            .metadata()
            .is_ok_and(|input| (input.dev(), input.ino()) == (existing.dev(), existing.ino()))
    };
    match inputs.iter().find(same) {
        Some(input) => Err(Error::file(
            output,
            format!(
                "the output is the same file as the input {}; choose another name",
                input.display()
            ),
        )),
        None => Ok(()),
    }
}

pub(crate) fn check_free_space(output: &Path, needed: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(folder_of(output)).doing("find the free space for", output)?;
    // Root may also use the reserved blocks. Some network file systems report no blocks at all.
    let free = if rustix::process::geteuid().is_root() {
        disk.f_bfree
    } else {
        disk.f_bavail
    }
    .saturating_mul(disk.f_frsize);
    if disk.f_blocks > 0 && free < needed {
        return Err(Error::file(
            output,
            format!(
                "it needs {}, but the disk has {} free",
                text::size(needed),
                text::size(free)
            ),
        ));
    }
    Ok(())
}

/// A file under a temporary name. Dropping it removes it.
pub(crate) struct PendingFile {
    temporary: NamedTempFile,
    pub target: PathBuf,
    _listed: Listed,
}

struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|file| *file != self.0);
    }
}

impl PendingFile {
    pub fn create(target: &Path) -> Result<Self> {
        let usual = Permissions::from_mode(0o666);
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".ggmill-")
            .suffix(".partial")
            .permissions(target.metadata().map_or(usual, |older| older.permissions()));
        let mut files = unfinished();
        let temporary = builder
            .tempfile_in(folder_of(target))
            .map_err(|error| error.kind())
            .doing("create", target)?;
        files.push(temporary.path().into());
        Ok(Self {
            _listed: Listed(temporary.path().into()),
            temporary,
            target: target.into(),
        })
    }

    pub fn write_whole(target: &Path, contents: &[u8]) -> Result<()> {
        let pending = Self::create(target)?;
        pending.file().write_all(contents).doing("write", target)?;
        Self::commit(vec![pending])
    }

    pub fn file(&self) -> &File {
        self.temporary.as_file()
    }

    pub fn temporary_path(&self) -> &Path {
        self.temporary.path()
    }

    /// Gives the files their names, once all of them are on the disk.
    pub fn commit(files: Vec<Self>) -> Result<()> {
        for pending in &files {
            pending.file().sync_all().doing("write", &pending.target)?;
        }
        let (renames, _listed): (Vec<_>, Vec<_>) = files
            .into_iter()
            .map(|file| ((file.temporary, file.target), file._listed))
            .unzip();
        let _no_signal_between_shards = unfinished();
        renames
            .into_iter()
            .try_for_each(|(temporary, target)| temporary.persist(&target).map(drop).doing("create", &target))
    }
}
