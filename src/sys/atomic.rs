//! Files that appear whole or not at all: written under a temporary name, synced, then renamed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use file_id::get_file_id;
use tempfile::TempPath;

use super::bytes;
use super::os::{self, Claim};
use crate::common::error::{Doing, Error, Result};
use crate::common::text;

/// Of a temporary file's name.
const PREFIX: &str = ".ggmill-";
const RANDOM_LETTERS: usize = 6;
const SUFFIX: &str = ".partial";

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

/// Removes the temporary files that killed runs left, and no other kind of file.
fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let middle = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
        if middle.is_some_and(|middle| middle.len() == RANDOM_LETTERS) {
            let _in_use_or_anothers = fs::remove_file(entry.path());
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// The file that `path` leads to through symbolic links, which need not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    /// As in Linux.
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
    os::take_turn(&follow_links(path)?).doing("open", path)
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
    let Ok(existing) = output.metadata() else { return Ok(()) };
    if !existing.is_file() {
        return Err(Error::file(output, "the output exists and is not a regular file"));
    }
    let identity = get_file_id(output).doing("open", output)?;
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
    let free = || os::free_space(folder_of(&target)).doing("find the free space for", output);
    // What a killed run left may be all that is in the way.
    if free()?.is_some_and(|free| free < needed) {
        drop(PendingFile::create(output));
    }
    if let Some(free) = free()?.filter(|&free| free < needed) {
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

/// A file under a temporary name. Dropping it removes it. It is not held open, since a model may have more shards
/// than a process may have open files.
pub(crate) struct PendingFile {
    /// First, since its claim must end before the file can be removed.
    listed: Listed,
    temporary: TempPath,
    /// With any links followed, so that they stay links.
    target: PathBuf,
}

struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().remove(&self.0);
    }
}

impl PendingFile {
    pub fn create(target: &Path) -> Result<Self> {
        let target = follow_links(target)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).rand_bytes(RANDOM_LETTERS).suffix(SUFFIX);
        let mut options = File::options();
        options.write(true).create_new(true);
        // Until it takes an older file's permissions, only its owner may read it.
        if target.exists() {
            os::keep_private(&mut options);
        }
        let folder = folder_of(&target);
        let create = || Ok(builder.make_in(folder, |path| options.open(path))?.into_temp_path());
        let mut files = unfinished();
        let (temporary, claim) = Claim::new(folder, || sweep(folder), create).doing("create", &target)?;
        files.insert(temporary.to_path_buf(), claim);
        Ok(Self {
            listed: Listed(temporary.to_path_buf()),
            temporary,
            target,
        })
    }

    pub fn write_whole(target: &Path, contents: &[u8]) -> Result<()> {
        let pending = Self::create(target)?;
        pending.open()?.write_all(contents).doing("write", target)?;
        Self::commit(vec![pending])
    }

    pub fn open(&self) -> Result<File> {
        File::options()
            .write(true)
            .open(&self.temporary)
            .doing("write", &self.target)
    }

    /// Waits until what has been written is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.open()?.sync_data().doing("write", &self.target)
    }

    pub fn temporary_path(&self) -> &Path {
        &self.temporary
    }

    /// Makes it take another name in the same folder, and returns its path.
    pub fn rename_target(&mut self, name: &std::ffi::OsStr) -> &Path {
        self.target.set_file_name(name);
        &self.target
    }

    /// Gives the files their names, once all of them are on the disk.
    pub fn commit(files: Vec<Self>) -> Result<()> {
        for pending in &files {
            let file = pending.open()?;
            if let Ok(older) = pending.target.metadata() {
                let _some_file_systems_have_no_modes = file.set_permissions(older.permissions());
            }
            file.sync_all().doing("write", &pending.target)?;
        }
        let (renames, listed): (Vec<_>, Vec<_>) = files
            .into_iter()
            .map(|file| ((file.temporary, file.target), file.listed))
            .unzip();
        // While this is held, no signal comes between two shards.
        let mut claims = unfinished();
        for Listed(file) in &listed {
            claims.get_mut(file).map(Claim::let_go);
        }
        // Shards open only through their first. With the older first gone and the new one last to come, a kill can
        // never leave a mixture of the two that opens.
        if let [(_, first), _, ..] = &renames[..]
            && first.exists()
        {
            fs::remove_file(first).doing("replace", first)?;
        }
        renames.into_iter().rev().try_for_each(|(mut temporary, target)| {
            fs::rename(&temporary, &target).doing("create", &target)?;
            temporary.disable_cleanup(true);
            Ok(())
        })
    }
}
