//! Replaces a set of shards so that a kill at any moment loses neither the old set nor the new one.
//!
//! No system renames several files at once. So the renames are first written to a log in the shards' folder, as a
//! database writes ahead. Until the log is on the disk, the old set is whole. From then on, any later run that finds
//! the log can finish the renames, since the new shards are complete under their temporary names.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::atomic::{self, is_temporary_name};
use super::sync;

pub(super) const SUFFIX: &str = ".renames";

/// A file's length and the time of its last change, which tell it from one that took its name later.
pub(crate) type FileState = (u64, Option<SystemTime>);

/// The state of the file at `path`, or `None` if there is none.
pub(crate) fn file_state(path: &Path) -> Option<FileState> {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()))
}

/// One line of the log. Both names are of files in the log's own folder.
#[derive(Serialize, Deserialize)]
struct Rename {
    temporary: OsString,
    target: OsString,
    /// The file that the run meant to replace.
    older: Option<FileState>,
}

impl Rename {
    /// A log can arrive with a downloaded folder, so it must not be able to name any other folder's files.
    fn stays_in_folder(&self) -> bool {
        is_temporary_name(&self.temporary, atomic::SUFFIX) && Path::new(&self.target).file_name() == Some(&self.target)
    }
}

enum Step {
    Remove(PathBuf),
    Rename(PathBuf, PathBuf),
}

impl Step {
    fn run(&self) -> io::Result<()> {
        match self {
            Self::Remove(path) if !path.exists() => Ok(()),
            Self::Remove(path) => fs::remove_file(path),
            Self::Rename(temporary, target) => fs::rename(temporary, target),
        }
    }
}

/// A log that is on the disk, and that this process has locked.
pub(super) struct RenameLog {
    path: PathBuf,
    /// The first shard comes first.
    renames: Vec<Rename>,
    _lock: File,
}

impl RenameLog {
    /// Logs the renames from each temporary file to its target. All of those files are in one folder.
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
        let mut log = atomic::temporary_names(SUFFIX).tempfile_in(folder)?;
        let _some_file_systems_have_no_locks = log.as_file().lock();
        log.write_all(&serde_json::to_vec(&renames)?)?;
        sync::to_disk(log.as_file())?;
        sync::names_to_disk(folder);
        let (_lock, path) = log.keep()?;
        Ok(Self { path, renames, _lock })
    }

    /// Opens the log at `path`, unless the run that wrote it is still at work.
    fn take_over(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            return None;
        }
        // A log that was cut short counts as empty: its run had not touched the old set yet.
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

    fn in_folder(&self, name: &OsString) -> PathBuf {
        self.path.with_file_name(name)
    }

    /// Whether finishing is still right. Since a kill, someone may have put other files under the shards' names, or
    /// removed some of the temporary files.
    fn can_be_finished(&self) -> bool {
        self.renames.iter().all(|rename| {
            let now = file_state(&self.in_folder(&rename.target));
            if self.in_folder(&rename.temporary).exists() {
                now.is_none() || now == rename.older
            } else {
                now.is_some() && now != rename.older
            }
        })
    }

    /// The steps that are still to be done, in order.
    fn remaining_steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        // Shards open only through their first. With the old first gone and the new one last to come, no program can
        // ever open a mixture of the two sets.
        if let Some(first) = self.renames.first()
            && self.in_folder(&first.temporary).exists()
        {
            steps.push(Step::Remove(self.in_folder(&first.target)));
        }
        for rename in self.renames.iter().rev() {
            let temporary = self.in_folder(&rename.temporary);
            if temporary.exists() {
                steps.push(Step::Rename(temporary, self.in_folder(&rename.target)));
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

/// Finishes the renames of every run that was killed in `folder`. Returns false if a log remains.
pub(super) fn finish_interrupted(folder: &Path) -> bool {
    let mut are_all_done = true;
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_temporary_name(&entry.file_name(), SUFFIX) && entry.path().is_file() {
            are_all_done &= RenameLog::take_over(entry.path()).is_some_and(|log| log.finish().is_ok());
        }
    }
    are_all_done
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::atomic::PendingFile;

    const NAMES: [&str; 3] = ["first", "second", "third"];
    /// One removal, a rename for each shard, and the removal of the log.
    const STEPS: usize = NAMES.len() + 2;

    /// A folder in which a run that was replacing three files was killed after so many steps.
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
