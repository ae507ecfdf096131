//! Atomic file output: a file appears under its name either complete or not at all.
//!
//! A [`PendingFile`] is written under a temporary name in its target's folder, synced to disk, and then renamed. If a
//! job fails, dropping the `PendingFile` removes the temporary file. On Ctrl-C, [`abandon_all`] removes it. After `kill
//! -9` or a crash, the next run that writes in that folder does.
//!
//! The checks that come before writing an output are here too: [`check_target`] and [`check_free_space`].

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use file_id::get_file_id;
use tempfile::TempPath;

use super::os::{self, InUseGuard};
use super::rename_log::{self, RenameLog};
use super::{bytes, sync};
use crate::common::error::{Error, IoContext, Result};

// These three make up the name of a temporary file, such as `.ggmill-a1B2c3.partial`.
const TEMPORARY_PREFIX: &str = ".ggmill-";
const RANDOM_CHARS: usize = 6;
pub(super) const PARTIAL_SUFFIX: &str = ".partial";

/// The registry of this process's temporary files, each with the guard that keeps other processes from removing it.
/// A process that a signal ends runs no destructors, so its signal handler needs this list to clean up.
static REGISTRY: Mutex<BTreeMap<PathBuf, InUseGuard>> = Mutex::new(BTreeMap::new());

fn lock_registry() -> MutexGuard<'static, BTreeMap<PathBuf, InUseGuard>> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all of this process's temporary files, and then calls `exit`, which should end the process. Until that
/// returns, no other thread can create or rename a temporary file.
pub(crate) fn abandon_all(exit: impl FnOnce()) {
    let mut registry = lock_registry();
    for (path, guard) in registry.iter_mut() {
        guard.release();
        // The file may be gone already.
        let _ = fs::remove_file(path);
    }
    exit();
}

/// Returns a builder of files whose names are ggmill's prefix, random characters and `suffix`.
pub(super) fn temporary_file_builder(suffix: &str) -> tempfile::Builder<'_, '_> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX).rand_bytes(RANDOM_CHARS).suffix(suffix);
    builder
}

/// Returns whether [`temporary_file_builder`] could have made the file name `name` with this `suffix`.
pub(super) fn is_temporary_name(name: &OsStr, suffix: &str) -> bool {
    if let Some(name) = name.to_str()
        && let Some(rest) = name.strip_prefix(TEMPORARY_PREFIX)
        && let Some(random) = rest.strip_suffix(suffix)
    {
        return random.len() == RANDOM_CHARS && random.chars().all(char::is_alphanumeric);
    }
    false
}

/// Removes the temporary files that killed runs have left in `folder`, and no other kind of file.
fn remove_stale_files(folder: &Path) {
    // While a rename log remains, some of the temporary files may be finished shards that only lack their names.
    if !rename_log::finish_interrupted(folder) {
        return;
    }
    let Ok(entries) = fs::read_dir(folder) else { return };
    for entry in entries.flatten() {
        if is_temporary_name(&entry.file_name(), PARTIAL_SUFFIX) {
            // This fails for a file of another user, and on Windows for one that is in use. Those should stay.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// If a run was killed while it renamed a set of shards in the folder of `path`, completes those renames.
pub(crate) fn finish_interrupted(path: &Path) {
    if let Ok(target) = follow_links(path) {
        rename_log::finish_interrupted(folder_of(&target));
    }
}

/// Returns the folder that contains `path`, which is `.` for a bare file name.
pub(crate) fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// Returns the path that `path` leads to through symbolic links. Unlike with `canonicalize`, the file need not exist.
pub(crate) fn follow_links(path: &Path) -> Result<PathBuf> {
    /// Linux gives up after the same number of links.
    const MAX_LINKS: usize = 40;
    let mut target = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = fs::read_link(&target) else {
            return Ok(target);
        };
        target = folder_of(&target).join(next);
    }
    Err(Error::file(path, "its symbolic links go round in a circle"))
}

/// Waits for an exclusive lock on the file at `path`, and holds it until the result is dropped. The lock is advisory:
/// it keeps two runs that both take it from editing or replacing the file at the same time.
pub(crate) fn lock(path: &Path) -> Result<File> {
    bytes::check_regular_file(path)?;
    os::lock_exclusively(&follow_links(path)?).io_context("open", path)
}

/// Checks that `output` may be written. Its folder must exist, and anything that it would replace must be a regular
/// file that is none of `inputs`, under whatever name.
pub(crate) fn check_target(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let target = follow_links(output)?;
    let folder = folder_of(&target);
    if !folder.is_dir() {
        return Err(Error::file(
            output,
            format!("the folder {} does not exist", folder.display()),
        ));
    }
    let existing = match output.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        result => result.io_context("create", output)?,
    };
    if !existing.is_file() {
        return Err(Error::file(output, "the output exists and is not a regular file"));
    }
    // File ids are compared instead of paths, because links give one file several names.
    let output_id = get_file_id(output).io_context("open", output)?;
    for input in inputs {
        if get_file_id(input).is_ok_and(|input_id| input_id == output_id) {
            let problem = format!(
                "the output is the same file as the input {}; choose another name",
                input.display()
            );
            return Err(Error::file(output, problem));
        }
    }
    Ok(())
}

/// Fails if the file system of `output` is known to have fewer than `needed` bytes free.
pub(crate) fn check_free_space(output: &Path, needed: u64) -> Result<()> {
    let target = follow_links(output)?;
    let free_space = || os::free_space(folder_of(&target)).io_context("find the free space for", output);
    if free_space()?.is_some_and(|free| free < needed) {
        // The files of a killed run may be all that is in the way, and creating a temporary file removes those.
        drop(PendingFile::create(output));
    }
    if let Some(free) = free_space()?
        && free < needed
    {
        return Err(Error::DiskFull {
            path: output.into(),
            needed,
            free,
        });
    }
    Ok(())
}

/// An output file that still has a temporary name. [`Self::commit`] gives it its real name, and dropping it removes it.
///
/// The file is not held open for writing, because a model may have more shards than a process may have open files.
pub(crate) struct PendingFile {
    /// This field must be dropped before `temporary`, because Windows cannot remove a file that its guard holds open.
    registration: Registration,
    temporary: TempPath,
    /// The name that the file will get. Any symbolic links have been followed, so that the rename does not replace
    /// them.
    target: PathBuf,
}

/// Removes the entry for a path from the [`REGISTRY`] when it is dropped, so the registry must not be locked then.
struct Registration(PathBuf);

impl Drop for Registration {
    fn drop(&mut self) {
        lock_registry().remove(&self.0);
    }
}

impl PendingFile {
    /// Creates an empty temporary file that will become `target`. This first cleans up after killed runs in that
    /// folder.
    pub fn create(target: &Path) -> Result<Self> {
        let target = follow_links(target)?;
        let builder = temporary_file_builder(PARTIAL_SUFFIX);
        let mut options = File::options();
        options.write(true).create_new(true);
        // The file to be replaced may be private. So until `commit` copies its permissions, only the owner has access.
        if target.exists() {
            os::restrict_to_owner(&mut options);
        }
        let folder = folder_of(&target);
        let create_file = || Ok(builder.make_in(folder, |path| options.open(path))?.into_temp_path());
        // The registry is locked before the file exists, so that `abandon_all` cannot miss the file.
        let mut registry = lock_registry();
        let (temporary, guard) =
            InUseGuard::new(folder, || remove_stale_files(folder), create_file).io_context("create", &target)?;
        registry.insert(temporary.to_path_buf(), guard);
        Ok(Self {
            registration: Registration(temporary.to_path_buf()),
            temporary,
            target,
        })
    }

    /// Creates a temporary file that will become `target`, and writes `contents` to it.
    pub fn with_contents(target: &Path, contents: &[u8]) -> Result<Self> {
        let pending = Self::create(target)?;
        pending.open()?.write_all(contents).io_context("write", target)?;
        Ok(pending)
    }

    /// Writes `contents` to `target` atomically, in one step. This is for the files of the Hugging Face cache, which
    /// are not a job's output, and so need none of the checks against overwriting.
    #[cfg(feature = "hub")]
    pub fn write_whole(target: &Path, contents: &[u8]) -> Result<()> {
        Self::commit(vec![Self::with_contents(target, contents)?])
    }

    /// Opens the temporary file for writing, without truncating it.
    pub fn open(&self) -> Result<File> {
        File::options()
            .write(true)
            .open(&self.temporary)
            .io_context("write", &self.target)
    }

    /// Waits until what has been written is on the disk.
    pub fn sync(&self) -> Result<()> {
        sync::to_disk(&self.open()?).io_context("write", &self.target)
    }

    /// Returns the path at which the file can be read before it is committed.
    pub fn temporary_path(&self) -> &Path {
        &self.temporary
    }

    /// Changes the name that the file will get to `target`, which must be in the same folder.
    pub fn retarget(&mut self, target: &Path) -> Result<()> {
        self.target = follow_links(target)?;
        Ok(())
    }

    /// Gives the file the permissions of any file that it will replace, and syncs it to disk.
    fn prepare_for_rename(&self) -> Result<()> {
        let file = self.open()?;
        if let Ok(replaced) = self.target.metadata() {
            // Some file systems have no permissions.
            let _ = file.set_permissions(replaced.permissions());
        }
        sync::to_disk(&file).io_context("write", &self.target)
    }

    /// Syncs all of `files` to disk, and then renames them to their targets. There must be at least one. Several files
    /// are treated as the shards of one model, of which the first shard must come first.
    pub fn commit(files: Vec<Self>) -> Result<()> {
        for file in &files {
            file.prepare_for_rename()?;
        }
        let mut renames = Vec::new();
        let mut registrations = Vec::new();
        for file in files {
            renames.push((file.temporary, file.target));
            registrations.push(file.registration);
        }

        // While the registry is locked, no signal can end the process between two shards. This lock is declared after
        // `registrations`, so that it is released before their destructors take it.
        let mut registry = lock_registry();
        for Registration(path) in &registrations {
            if let Some(guard) = registry.get_mut(path) {
                guard.release();
            }
        }
        // Only symbolic links can spread a set of shards over several folders, which one log cannot cover.
        let first_folder = folder_of(&renames[0].1);
        let is_one_folder = renames.iter().all(|(_, target)| folder_of(target) == first_folder);
        if renames.len() > 1 && is_one_folder {
            rename_with_log(&mut renames)
        } else {
            rename_without_log(renames)
        }
    }
}

/// Renames each temporary file to its target through a write-ahead log, so that a later run can finish after a crash.
fn rename_with_log(renames: &mut [(TempPath, PathBuf)]) -> Result<()> {
    let first_target = renames[0].1.clone();
    let paths: Vec<(&Path, &Path)> = renames.iter().map(|(from, to)| (&**from, &**to)).collect();
    let log = RenameLog::begin(&paths).io_context("replace", &first_target)?;
    // From here on the files belong to the log, and must survive even a failure.
    for (temporary, _) in renames {
        temporary.disable_cleanup(true);
    }
    log.finish().io_context("replace", &first_target)
}

/// Renames each temporary file to its target directly.
///
/// A set of shards is opened through its first. So the old first shard is removed before any rename, and the new one is
/// renamed last, which keeps anybody from opening a mixture of old and new shards.
fn rename_without_log(renames: Vec<(TempPath, PathBuf)>) -> Result<()> {
    let (_, first_target) = &renames[0];
    if renames.len() > 1 && first_target.exists() {
        fs::remove_file(first_target).io_context("replace", first_target)?;
    }
    for (mut temporary, target) in renames.into_iter().rev() {
        fs::rename(&temporary, &target).io_context("create", &target)?;
        temporary.disable_cleanup(true);
    }
    Ok(())
}
