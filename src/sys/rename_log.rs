//! A write-ahead log for replacing all the shards of a model, so that a crash or `kill -9` at any moment leaves either
//! the old set or a new set that can be completed. `PendingFile::commit` uses it for several files in one folder.
//!
//! No operating system renames several files atomically. So the renames are first written to a log in the shards'
//! folder. Until the log is on the disk, the old set is untouched. From then on, any later run that finds the log can
//! finish the renames, since the new shards are complete under their temporary names.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::atomic::{self, is_temporary_name};
use super::sync;

/// A log has a name such as `.ggmill-a1B2c3.renames`. It holds a JSON array of [`Rename`] records.
const LOG_SUFFIX: &str = ".renames";

/// A file's length and modification time, which distinguish it from another file that takes its name later.
pub(crate) type FileState = (u64, Option<SystemTime>);

/// Returns the state of the file at `path`, or `None` if there is no such file.
pub(crate) fn file_state(path: &Path) -> Option<FileState> {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()))
}

/// One record of the log: the file `temporary` is to be renamed to `target`. Both are file names in the log's own
/// folder.
#[derive(Serialize, Deserialize)]
struct Rename {
    temporary: OsString,
    target: OsString,
    /// The state of the file that was at `target` when the log was written, or `None` if there was none.
    older: Option<FileState>,
}

impl Rename {
    /// Returns whether this renames one of ggmill's temporary files to a plain file name. A log can arrive in a
    /// downloaded folder, so it must not be able to name files anywhere else.
    fn stays_in_folder(&self) -> bool {
        is_temporary_name(&self.temporary, atomic::PARTIAL_SUFFIX)
            && Path::new(&self.target).file_name() == Some(&self.target)
    }
}

/// One atomic operation on the file system. A run may be killed between any two steps.
enum Step {
    /// Removes a file if it exists.
    Remove(PathBuf),
    Rename {
        from: PathBuf,
        to: PathBuf,
    },
}

impl Step {
    fn run(&self) -> io::Result<()> {
        match self {
            Self::Remove(path) if !path.exists() => Ok(()),
            Self::Remove(path) => fs::remove_file(path),
            Self::Rename { from, to } => fs::rename(from, to),
        }
    }
}

/// A log that is on the disk, and that this process has locked.
pub(super) struct RenameLog {
    path: PathBuf,
    /// The records are in the order of the shards.
    renames: Vec<Rename>,
    /// The open log file. Its lock tells other runs that this one is still carrying out the renames.
    _lock: File,
}

impl RenameLog {
    /// Writes a log of renames and syncs it to disk, but renames nothing yet. `files` has a temporary file and its
    /// target for each shard, and all of them must be in one folder.
    pub fn begin(files: &[(&Path, &Path)]) -> io::Result<Self> {
        let name = |path: &Path| path.file_name().unwrap_or_default().to_owned();
        let mut renames = Vec::new();
        for (temporary, target) in files {
            renames.push(Rename {
                temporary: name(temporary),
                target: name(target),
                older: file_state(target),
            });
        }
        let folder = atomic::folder_of(files[0].1);
        let mut log = atomic::temporary_file_builder(LOG_SUFFIX).tempfile_in(folder)?;
        // Some file systems have no locks.
        let _ = log.as_file().lock();
        log.write_all(&serde_json::to_vec(&renames)?)?;
        sync::to_disk(log.as_file())?;
        sync::directory_to_disk(folder);
        let (file, path) = log.keep()?;
        Ok(Self {
            path,
            renames,
            _lock: file,
        })
    }

    /// Opens and locks a log that another run has left at `path`. Returns `None` if it cannot be opened, or if that run
    /// is still alive. A log that must not be replayed is returned with no records, so finishing only removes it.
    fn recover(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            return None;
        }
        // A log that was cut short counts as empty, because its run had not touched the old set yet.
        let renames = serde_json::from_reader(BufReader::new(&file)).unwrap_or_default();
        let mut log = Self {
            path,
            renames,
            _lock: file,
        };
        if !log.renames.iter().all(Rename::stays_in_folder) || !log.can_be_finished() {
            log.renames.clear();
        }
        Some(log)
    }

    /// Returns the path of the file `name` in the log's folder.
    fn in_folder(&self, name: &OsString) -> PathBuf {
        self.path.with_file_name(name)
    }

    /// Returns whether it is still safe to replay the log. Since its run was killed, someone may have put other files
    /// under the shards' names, or removed some of the temporary files.
    fn can_be_finished(&self) -> bool {
        self.renames.iter().all(|rename| {
            let current = file_state(&self.in_folder(&rename.target));
            if self.in_folder(&rename.temporary).exists() {
                // This rename is still to be done, and may replace only the file that it was meant to.
                current.is_none() || current == rename.older
            } else {
                // The temporary file is gone, so it must have been renamed already.
                current.is_some() && current != rename.older
            }
        })
    }

    /// Returns the steps that are still to be done, in order.
    fn remaining_steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        // A set of shards is opened through its first. The old first shard is removed before any rename, and the new
        // one is renamed last, so no program can ever open a mixture of the two sets.
        if let Some(first) = self.renames.first()
            && self.in_folder(&first.temporary).exists()
        {
            steps.push(Step::Remove(self.in_folder(&first.target)));
        }
        for rename in self.renames.iter().rev() {
            let temporary = self.in_folder(&rename.temporary);
            if temporary.exists() {
                steps.push(Step::Rename {
                    from: temporary,
                    to: self.in_folder(&rename.target),
                });
            }
        }
        steps.push(Step::Remove(self.path.clone()));
        steps
    }

    /// Does the renames, and removes the log. After a failure the log stays, for the next run to finish.
    pub fn finish(self) -> io::Result<()> {
        for step in self.remaining_steps() {
            step.run()?;
        }
        Ok(())
    }
}

/// Replays every log that a killed run has left in `folder`. Returns false if any log remains, because its run is still
/// alive or because a step failed.
pub(super) fn finish_interrupted(folder: &Path) -> bool {
    let Ok(entries) = fs::read_dir(folder) else { return true };
    let mut are_all_done = true;
    for entry in entries.flatten() {
        if !is_temporary_name(&entry.file_name(), LOG_SUFFIX) || !entry.path().is_file() {
            continue;
        }
        let is_done = match RenameLog::recover(entry.path()) {
            Some(log) => log.finish().is_ok(),
            None => false,
        };
        are_all_done &= is_done;
    }
    are_all_done
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::atomic::PendingFile;

    const NAMES: [&str; 3] = ["first", "second", "third"];
    /// The steps are the removal of the old first shard, a rename for each shard, and the removal of the log.
    const STEPS: usize = NAMES.len() + 2;

    /// Makes a folder in which a run that was replacing three files was killed after `steps` steps.
    fn killed_after(steps: usize) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let paths = NAMES.map(|name| {
            let temporary = folder.path().join(format!(".ggmill-{name:x<6}.partial"));
            let target = folder.path().join(name);
            fs::write(&temporary, "the new one").unwrap();
            fs::write(&target, "old").unwrap();
            (temporary, target)
        });
        let log = RenameLog::begin(&paths.each_ref().map(|(from, to)| (&**from, &**to))).unwrap();
        assert_eq!(log.remaining_steps().len(), STEPS);
        for step in &log.remaining_steps()[..steps] {
            step.run().unwrap();
        }
        // A child that another test forks at this moment shares the lock, so closing the file would not release it.
        log._lock.unlock().unwrap();
        folder
    }

    fn contents(folder: &tempfile::TempDir) -> [Option<String>; 3] {
        NAMES.map(|name| fs::read_to_string(folder.path().join(name)).ok())
    }

    /// Starts another output in the folder, which recovers from any killed run as a real job would.
    fn run_again(folder: &tempfile::TempDir) {
        drop(PendingFile::create(&folder.path().join("another")).unwrap());
    }

    #[test]
    fn after_a_kill_at_any_step_no_mixture_opens_and_the_next_run_completes_the_new_set() {
        for steps in 0..=STEPS {
            let folder = killed_after(steps);
            let [first, second, third] = contents(&folder);
            assert!(first.is_none() || (first == second && first == third), "{steps}");
            run_again(&folder);
            assert_eq!(contents(&folder), NAMES.map(|_| Some("the new one".into())), "{steps}");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), NAMES.len(), "{steps}");
        }
    }

    #[test]
    fn a_log_replaces_no_file_that_came_after_the_kill_and_needs_all_its_shards() {
        let folder = killed_after(1);
        fs::write(folder.path().join("first"), "from a backup").unwrap();
        run_again(&folder);
        assert_eq!(
            contents(&folder),
            ["from a backup", "old", "old"].map(|text| Some(text.into()))
        );

        let folder = killed_after(0);
        fs::remove_file(folder.path().join(".ggmill-second.partial")).unwrap();
        run_again(&folder);
        assert_eq!(contents(&folder), NAMES.map(|_| Some("old".into())));
    }

    #[test]
    fn a_log_cannot_name_a_file_outside_its_folder() {
        let outer = tempfile::tempdir().unwrap();
        let folder = outer.path().join("downloaded");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(".ggmill-aaaaaa.partial"), "planted").unwrap();
        let rename = Rename {
            temporary: ".ggmill-aaaaaa.partial".into(),
            target: "../outside".into(),
            older: None,
        };
        fs::write(
            folder.join(".ggmill-aaaaaa.renames"),
            serde_json::to_vec(&[rename]).unwrap(),
        )
        .unwrap();
        assert!(finish_interrupted(&folder));
        assert!(!outer.path().join("outside").exists());
    }
}
