//! Files that appear whole or not at all: written under a temporary name, synced, then renamed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use file_id::get_file_id;
use tempfile::TempPath;

use super::os::{self, Claim};
use super::rename_log::{self, RenameLog};
use super::{bytes, sync};
use crate::common::error::{Error, IoContext, Result};

// A temporary file has a name such as `.ggmill-a1B2c3.partial`.
const PREFIX: &str = ".ggmill-";
const RANDOM_LETTERS: usize = 6;
pub(super) const SUFFIX: &str = ".partial";

/// The temporary files that exist now. A process that is told to stop runs no destructors, so it needs this list.
static UNFINISHED: Mutex<BTreeMap<PathBuf, Claim>> = Mutex::new(BTreeMap::new());

fn unfinished() -> MutexGuard<'static, BTreeMap<PathBuf, Claim>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all temporary files, then calls `exit`. Meanwhile no other thread can create or rename one.
pub(crate) fn abandon_all(exit: impl FnOnce()) {
    let mut files = unfinished();
    for (file, claim) in files.iter_mut() {
        claim.let_go();
        let _already_gone = std::fs::remove_file(file);
    }
    exit();
}

pub(super) fn temporary_names(suffix: &str) -> tempfile::Builder<'_, '_> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(PREFIX).rand_bytes(RANDOM_LETTERS).suffix(suffix);
    builder
}

pub(super) fn is_temporary_name(name: &OsStr, suffix: &str) -> bool {
    let letters = name
        .to_str()
        .and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(suffix));
    letters.is_some_and(|letters| letters.len() == RANDOM_LETTERS && letters.chars().all(char::is_alphanumeric))
}

/// Removes the temporary files that killed runs left, and no other kind of file.
fn sweep(folder: &Path) {
    // Some of them may be finished shards that only lack their names.
    if !rename_log::finish_interrupted(folder) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_temporary_name(&entry.file_name(), SUFFIX) {
            let _in_use_or_anothers = fs::remove_file(entry.path());
        }
    }
}

/// If a run was killed while it gave names to a set of shards in the folder of `path`, completes that set.
pub(crate) fn finish_interrupted(path: &Path) {
    if let Ok(target) = follow_links(path) {
        rename_log::finish_interrupted(folder_of(&target));
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// The file that `path` leads to through symbolic links, which need not exist yet.
pub(crate) fn follow_links(path: &Path) -> Result<PathBuf> {
    /// Linux gives up after the same number.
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

/// Keeps others who ask for the same from replacing the file at `path`, for as long as the result lives.
pub(crate) fn lock(path: &Path) -> Result<File> {
    bytes::check_regular(path)?;
    os::take_turn(&follow_links(path)?).io_context("open", path)
}

/// Refuses an output that would replace one of `inputs`, under whatever name, or something that is not a file.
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
        found => found.io_context("create", output)?,
    };
    if !existing.is_file() {
        return Err(Error::file(output, "the output exists and is not a regular file"));
    }
    let identity = get_file_id(output).io_context("open", output)?;
    let same = |input: &&PathBuf| get_file_id(input).is_ok_and(|input| input == identity);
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
    let target = follow_links(output)?;
    let free = || os::free_space(folder_of(&target)).io_context("find the free space for", output);
    // What a killed run left may be all that is in the way.
    if free()?.is_some_and(|free| free < needed) {
        drop(PendingFile::create(output));
    }
    if let Some(free) = free()?.filter(|&free| free < needed) {
        return Err(Error::DiskFull {
            path: output.into(),
            needed,
            free,
        });
    }
    Ok(())
}

/// A file under a temporary name. Dropping it removes it. It is not held open, since a model may have more shards
/// than a process may have open files.
pub(crate) struct PendingFile {
    /// This field is dropped first, since Windows removes no file that is still claimed.
    listed: Listed,
    temporary: TempPath,
    /// The name that the file will get, with any symbolic links followed, so that they stay links.
    target: PathBuf,
}

/// An entry in [`UNFINISHED`], which is removed when this is dropped.
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().remove(&self.0);
    }
}

impl PendingFile {
    pub fn create(target: &Path) -> Result<Self> {
        let target = follow_links(target)?;
        let builder = temporary_names(SUFFIX);
        let mut options = File::options();
        options.write(true).create_new(true);
        // Until it takes an older file's permissions, only its owner may read it.
        if target.exists() {
            os::keep_private(&mut options);
        }
        let folder = folder_of(&target);
        let create = || Ok(builder.make_in(folder, |path| options.open(path))?.into_temp_path());
        let mut files = unfinished();
        let (temporary, claim) = Claim::new(folder, || sweep(folder), create).io_context("create", &target)?;
        files.insert(temporary.to_path_buf(), claim);
        Ok(Self {
            listed: Listed(temporary.to_path_buf()),
            temporary,
            target,
        })
    }

    pub fn with_contents(target: &Path, contents: &[u8]) -> Result<Self> {
        let pending = Self::create(target)?;
        pending.open()?.write_all(contents).io_context("write", target)?;
        Ok(pending)
    }

    /// For a file of the Hub's cache, which is no job's output.
    #[cfg(feature = "hub")]
    pub fn write_whole(target: &Path, contents: &[u8]) -> Result<()> {
        Self::commit(vec![Self::with_contents(target, contents)?])
    }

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

    pub fn temporary_path(&self) -> &Path {
        &self.temporary
    }

    /// Makes the file take another name than it was created for, in the same folder.
    pub fn retarget(&mut self, target: &Path) -> Result<()> {
        self.target = follow_links(target)?;
        Ok(())
    }

    /// Gives the files their names, once all of them are on the disk.
    pub fn commit(files: Vec<Self>) -> Result<()> {
        for pending in &files {
            let file = pending.open()?;
            if let Ok(older) = pending.target.metadata() {
                let _some_file_systems_have_no_modes = file.set_permissions(older.permissions());
            }
            sync::to_disk(&file).io_context("write", &pending.target)?;
        }
        let (mut renames, listed): (Vec<_>, Vec<_>) = files
            .into_iter()
            .map(|file| ((file.temporary, file.target), file.listed))
            .unzip();
        // While this is held, no signal comes between two shards.
        let mut claims = unfinished();
        for Listed(file) in &listed {
            claims.get_mut(file).map(Claim::let_go);
        }
        let paths: Vec<(&Path, &Path)> = renames.iter().map(|(from, to)| (&**from, &**to)).collect();
        let first = paths[0].1.to_owned();
        // Only symbolic links can spread a set over several folders, which one log cannot cover.
        if paths.len() > 1 && paths.iter().all(|(_, target)| folder_of(target) == folder_of(&first)) {
            let log = RenameLog::begin(&paths).io_context("replace", &first)?;
            // From here on the files belong to the log, and must outlive even a failure.
            for (temporary, _) in &mut renames {
                temporary.disable_cleanup(true);
            }
            return log.finish().io_context("replace", &first);
        }
        if renames.len() > 1 && first.exists() {
            fs::remove_file(&first).io_context("replace", &first)?;
        }
        for (mut temporary, target) in renames.into_iter().rev() {
            fs::rename(&temporary, &target).io_context("create", &target)?;
            temporary.disable_cleanup(true);
        }
        Ok(())
    }
}
