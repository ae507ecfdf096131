//! What a calibration has finished so far, in a folder beside its output, so that the same command can go on from there.
//!
//! Each record ends in a digest of the job, the record's name and its contents. So one that is cut short, damaged or from
//! another job is never used, and records need no temporary names.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use sha2::{Digest, Sha256};

use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::Progress;
use crate::sys::bytes::Bytes;
use crate::sys::sync;
use crate::tokenizer::Token;

const SAMPLES: &str = "samples";
const LOCK: &str = "lock";
const TENSORS: &str = "tensors-";
const STATE: &str = "state-";

/// Of all that decides the bytes of the output.
pub(super) type Fingerprint = [u8; 32];

pub(crate) struct Journal {
    folder: PathBuf,
    fingerprint: Fingerprint,
    finished_layers: usize,
    /// Takes the last layer's records to the disk, while the next layer is worked on.
    syncing: Option<JoinHandle<Result<()>>>,
    /// Held from when the folder exists. It is made only once there is something to keep.
    lock: Option<File>,
}

/// The rest of a record.
pub(super) struct Record {
    path: PathBuf,
    bytes: Bytes,
}

impl Record {
    pub fn take(&mut self, len: usize) -> Result<Bytes> {
        if len > self.bytes.len() {
            return Err(Error::file(
                &self.path,
                "it is too short for this job; remove its folder",
            ));
        }
        let taken = self.bytes.slice(0..len);
        self.bytes = self.bytes.slice(len..self.bytes.len());
        Ok(taken)
    }
}

impl Journal {
    /// Keeps what an earlier run of the same job left, and removes what any other did.
    pub(super) fn open(output: &Path, fingerprint: Fingerprint, progress: &dyn Progress) -> Result<Self> {
        let folder = output.with_added_extension("ggmill-resume");
        let mut journal = Self {
            folder,
            fingerprint,
            finished_layers: 0,
            syncing: None,
            lock: None,
        };
        if !journal.folder.exists() {
            return Ok(journal);
        }
        journal.claim()?;

        let folder = journal.folder.display().to_string();
        if journal.samples().is_some() {
            let whole = (0..)
                .take_while(|index| journal.read(&format!("{TENSORS}{index}")).is_ok())
                .count();
            let last = (0..whole).rev().find(|&index| journal.state(index).is_ok());
            journal.finished_layers = last.map_or(0, |last| last + 1);
            progress.note(&format!(
                "resuming from {folder}, which has the samples and {} finished layers",
                journal.finished_layers
            ));
        } else {
            progress.note(&format!(
                "{folder} is from other inputs or settings, or is damaged; starting over"
            ));
            journal.clear();
        }
        Ok(journal)
    }

    fn claim(&mut self) -> Result<()> {
        if self.lock.is_none() {
            fs::create_dir_all(&self.folder).io_context("create the folder", &self.folder)?;
            let lock = File::create(self.folder.join(LOCK)).io_context("write", &self.folder)?;
            if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
                return Err(Error::file(
                    &self.folder,
                    "another ggmill is calibrating the same output now",
                ));
            }
            self.lock = Some(lock);
        }
        Ok(())
    }

    pub(super) fn finished_layers(&self) -> usize {
        self.finished_layers
    }

    fn digest(&self, name: &str) -> Sha256 {
        Sha256::new_with_prefix(self.fingerprint).chain_update(name)
    }

    fn write(&self, name: &str, parts: &[&[u8]]) -> Result<(File, PathBuf)> {
        let path = self.folder.join(name);
        let _may_be_new = fs::remove_file(&path);
        let mut file = File::create_new(&path).io_context("create", &path)?;
        let (digest, written) = rayon::join(
            || parts.iter().fold(self.digest(name), Sha256::chain_update).finalize(),
            || parts.iter().try_for_each(|part| file.write_all(part)),
        );
        written
            .and_then(|()| file.write_all(&digest))
            .io_context("write", &path)?;
        Ok((file, path))
    }

    fn read(&self, name: &str) -> Result<Record> {
        let path = self.folder.join(name);
        let whole = Bytes::map(&path)?;
        let bytes = whole.slice(0..whole.len().saturating_sub(size_of::<Fingerprint>()));
        if self.digest(name).chain_update(&*bytes).finalize()[..] != whole[bytes.len()..] {
            return Err(Error::file(&path, "it has changed; run the command again"));
        }
        Ok(Record { path, bytes })
    }

    /// One after another.
    pub(super) fn samples(&self) -> Option<Vec<Token>> {
        Some(bytemuck::pod_collect_to_vec(&self.read(SAMPLES).ok()?.bytes))
    }

    pub(super) fn save_samples(&mut self, tokens: &[Token]) -> Result<()> {
        self.claim()?;
        let (file, path) = self.write(SAMPLES, &[bytemuck::cast_slice(tokens)])?;
        sync::to_disk(&file).io_context("write", &path)
    }

    pub(super) fn tensors(&self, layer: usize) -> Result<Record> {
        self.read(&format!("{TENSORS}{layer}"))
    }

    pub(super) fn state(&self, layer: usize) -> Result<Record> {
        self.read(&format!("{STATE}{layer}"))
    }

    /// The state before it stays until this one is on the disk.
    pub(super) fn save_layer(&mut self, layer: usize, tensors: &[&[u8]], state: &[&[u8]]) -> Result<()> {
        self.wait()?;
        let written = [
            self.write(&format!("{TENSORS}{layer}"), tensors)?,
            self.write(&format!("{STATE}{layer}"), state)?,
        ];
        let folder = self.folder.clone();
        self.syncing = Some(std::thread::spawn(move || {
            written
                .iter()
                .try_for_each(|(file, path)| sync::to_disk(file).io_context("write", path))?;
            sync::names_to_disk(&folder);
            let _the_first_has_none = layer
                .checked_sub(1)
                .map(|older| fs::remove_file(folder.join(format!("{STATE}{older}"))));
            Ok(())
        }));
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.syncing
            .take()
            .map_or(Ok(()), |thread| thread.join().expect("syncing does not panic"))
    }

    fn clear(&mut self) {
        let _nothing_is_kept_anyway = self.wait();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if [SAMPLES, TENSORS, STATE].contains(&name.trim_end_matches(|c: char| c.is_ascii_digit())) {
                let _is_harmless_if_it_stays = fs::remove_file(entry.path());
            }
        }
    }

    /// Opens a journal in `folder` whose records all have `contents`, with the right digests or without. Returns whether
    /// any was used.
    #[cfg(any(test, fuzzing))]
    pub fn try_records(folder: &Path, contents: &[u8], has_digests: bool) -> Result<bool> {
        let open = || Self::open(&folder.join("output"), Fingerprint::default(), &());
        let mut journal = open()?;
        journal.claim()?;
        for name in [SAMPLES.into(), format!("{TENSORS}0"), format!("{STATE}0")] {
            let path = journal.folder.join(&name);
            match has_digests {
                true => drop(journal.write(&name, &[contents])?),
                false => fs::write(&path, contents).io_context("write", &path)?,
            }
        }
        drop(journal);
        let journal = open()?;
        let mut record = journal.state(0)?;
        contents.iter().try_for_each(|&len| record.take(len.into()).map(drop))?;
        Ok(journal.samples().is_some())
    }

    /// For when the outputs have their names.
    pub fn discard(mut self) {
        self.clear();
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let _each_record_is_checked_when_read = self.wait();
        if self.lock.take().is_some() {
            let _may_not_be_there = fs::remove_file(self.folder.join(LOCK));
            let _stays_unless_empty = fs::remove_dir(&self.folder);
        }
    }
}
