//! The checkpoint from which an interrupted calibration resumes, when the same command is run again.
//!
//! The journal is the folder `OUTPUT.ggmill-resume`, with a file for each record:
//!
//! | File | Contents |
//! |---|---|
//! | `samples` | The tokens that were sampled from the model |
//! | `hessians-N` | The Hessians of the outputs of layer N's matrices, from the backward pass |
//! | `tensors-N` | The finished tensors of layer N, for each output in turn |
//! | `state-N` | What later layers need, such as the residual streams after layer N. Only the newest is kept |
//! | `lock` | Nothing. It is locked while a process uses the folder |
//!
//! Each record ends in a SHA-256 digest of the job's fingerprint, the record's name and its contents. A record that is
//! truncated, damaged or from another job is therefore never used, and records need no temporary names. `layerwise.rs`
//! decides what a layer's records hold.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use sha2::{Digest, Sha256};

use super::fingerprint::Fingerprint;
use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::Progress;
use crate::sys::bytes::Bytes;
use crate::sys::sync;
use crate::tokenizer::Token;

// These are the names of the journal's files. A prefix is followed by the index of a layer.
const SAMPLES: &str = "samples";
const LOCK: &str = "lock";
const HESSIANS_PREFIX: &str = "hessians-";
const TENSORS_PREFIX: &str = "tensors-";
const STATE_PREFIX: &str = "state-";

fn hessians_name(layer: usize) -> String {
    format!("{HESSIANS_PREFIX}{layer}")
}

fn tensors_name(layer: usize) -> String {
    format!("{TENSORS_PREFIX}{layer}")
}

fn state_name(layer: usize) -> String {
    format!("{STATE_PREFIX}{layer}")
}

/// An open journal. Dropping it keeps the records for a later run, and [`Journal::discard`] deletes them.
pub(crate) struct Journal {
    folder: PathBuf,
    /// Identifies the job. Records that were written with another fingerprint fail their digest.
    fingerprint: Fingerprint,
    /// The number of layers that an earlier run had finished when the journal was opened.
    finished_layers: usize,
    /// The thread that flushes the last layer's records to the disk, while the next layer is calibrated.
    sync_thread: Option<JoinHandle<Result<()>>>,
    /// The lock file, which is held from when the folder exists. The folder is created only once there is something to
    /// save.
    lock: Option<File>,
}

/// A cursor over the contents of a record whose digest has been verified.
pub(super) struct RecordReader {
    path: PathBuf,
    /// The bytes that have not been read yet.
    bytes: Bytes,
}

impl RecordReader {
    /// Reads the next `len` bytes.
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

    /// Fills each of `buffers` in turn with the next bytes.
    pub fn fill(mut self, buffers: Vec<&mut [u8]>) -> Result<()> {
        for buffer in buffers {
            let saved = self.take(buffer.len())?;
            buffer.copy_from_slice(&saved);
        }
        Ok(())
    }
}

impl Journal {
    /// Opens the journal of `output`. Records from an earlier run of the same job are kept, and any others are deleted.
    pub(super) fn open(output: &Path, fingerprint: Fingerprint, progress: &dyn Progress) -> Result<Self> {
        let folder = output.with_added_extension("ggmill-resume");
        let mut journal = Self {
            folder,
            fingerprint,
            finished_layers: 0,
            sync_thread: None,
            lock: None,
        };
        if !journal.folder.exists() {
            return Ok(journal);
        }
        journal.create_and_lock()?;

        let folder = journal.folder.display().to_string();
        if journal.samples().is_some() {
            journal.finished_layers = journal.count_finished_layers();
            progress.note(&format!(
                "resuming from {folder}, which has the samples and {} finished layers",
                journal.finished_layers
            ));
        } else {
            progress.note(&format!(
                "{folder} is from other inputs or settings, or is damaged; starting over"
            ));
            journal.delete_records();
        }
        Ok(journal)
    }

    /// Counts the layers that need not be calibrated again: the last of them must have a valid state, and it and all
    /// the layers before it must have valid tensors.
    fn count_finished_layers(&self) -> usize {
        let layers_with_tensors = (0..).take_while(|&layer| self.tensors(layer).is_ok()).count();
        let last_with_state = (0..layers_with_tensors).rev().find(|&layer| self.state(layer).is_ok());
        last_with_state.map_or(0, |last| last + 1)
    }

    /// Creates the folder and locks it against other processes, unless that has been done already.
    fn create_and_lock(&mut self) -> Result<()> {
        if self.lock.is_some() {
            return Ok(());
        }
        fs::create_dir_all(&self.folder).io_context("create the folder", &self.folder)?;
        let lock = File::create(self.folder.join(LOCK)).io_context("write", &self.folder)?;
        // Any other error, as from a file system without locks, does not stop the job.
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::file(
                &self.folder,
                "another ggmill is calibrating the same output now",
            ));
        }
        self.lock = Some(lock);
        Ok(())
    }

    /// The number of layers that an earlier run finished, which is also the index of the layer to resume at.
    pub(super) fn finished_layers(&self) -> usize {
        self.finished_layers
    }

    /// Starts the digest of the record `name`. The caller adds the contents.
    fn hasher(&self, name: &str) -> Sha256 {
        Sha256::new_with_prefix(self.fingerprint).chain_update(name)
    }

    /// Writes the record `name`, which holds all `parts` and then the digest. Returns the file and its path, so that
    /// the caller can flush it to the disk.
    fn write(&self, name: &str, parts: &[&[u8]]) -> Result<(File, PathBuf)> {
        let path = self.folder.join(name);
        // There is usually no older record to remove. If one cannot be removed, creating the file reports that.
        let _ = fs::remove_file(&path);
        let mut file = File::create_new(&path).io_context("create", &path)?;
        let (digest, written) = rayon::join(
            || parts.iter().fold(self.hasher(name), Sha256::chain_update).finalize(),
            || parts.iter().try_for_each(|part| file.write_all(part)),
        );
        written.io_context("write", &path)?;
        file.write_all(&digest).io_context("write", &path)?;
        Ok((file, path))
    }

    /// Maps the record `name` into memory, and verifies its digest.
    fn read(&self, name: &str) -> Result<RecordReader> {
        let path = self.folder.join(name);
        let file = Bytes::map(&path)?;
        let bytes = file.slice(0..file.len().saturating_sub(Sha256::output_size()));
        let stored_digest = &file[bytes.len()..];
        if self.hasher(name).chain_update(&*bytes).finalize()[..] != *stored_digest {
            return Err(Error::file(&path, "it has changed; run the command again"));
        }
        Ok(RecordReader { path, bytes })
    }

    /// The tokens of all the saved samples, concatenated, or `None` if there is no valid record of them.
    pub(super) fn samples(&self) -> Option<Vec<Token>> {
        let record = self.read(SAMPLES).ok()?;
        Some(bytemuck::pod_collect_to_vec(&record.bytes))
    }

    /// Saves the concatenated samples, which are the first record of every journal.
    pub(super) fn save_samples(&mut self, tokens: &[Token]) -> Result<()> {
        self.create_and_lock()?;
        let (file, path) = self.write(SAMPLES, &[bytemuck::cast_slice(tokens)])?;
        sync::to_disk(&file).io_context("write", &path)
    }

    /// Saves the Hessians of the outputs of `layer`. They are not flushed, since a run that finds them damaged only has
    /// to repeat the backward pass.
    pub(super) fn save_output_hessians(&mut self, layer: usize, parts: &[&[u8]]) -> Result<()> {
        self.write(&hessians_name(layer), parts)?;
        Ok(())
    }

    /// Reads what [`Journal::save_output_hessians`] was given for `layer`.
    pub(super) fn output_hessians(&self, layer: usize) -> Result<RecordReader> {
        self.read(&hessians_name(layer))
    }

    /// The journal's folder, which exists once the samples have been saved.
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Reads the `tensors` that [`Journal::save_layer`] was given for `layer`.
    pub(super) fn tensors(&self, layer: usize) -> Result<RecordReader> {
        self.read(&tensors_name(layer))
    }

    /// Reads the `state` that [`Journal::save_layer`] was given for `layer`.
    pub(super) fn state(&self, layer: usize) -> Result<RecordReader> {
        self.read(&state_name(layer))
    }

    /// Saves a finished layer, and flushes it to the disk in the background. The previous layer's state is deleted only
    /// after that, so that a power cut always leaves a state to resume from.
    pub(super) fn save_layer(&mut self, layer: usize, tensors: &[&[u8]], state: &[&[u8]]) -> Result<()> {
        self.wait_for_sync()?;
        let written = [
            self.write(&tensors_name(layer), tensors)?,
            self.write(&state_name(layer), state)?,
        ];
        let folder = self.folder.clone();
        self.sync_thread = Some(std::thread::spawn(move || {
            for (file, path) in &written {
                sync::to_disk(file).io_context("write", path)?;
            }
            sync::directory_to_disk(&folder);
            if layer > 0 {
                // An old state that cannot be removed only takes up space.
                let _ = fs::remove_file(folder.join(state_name(layer - 1)));
            }
            Ok(())
        }));
        Ok(())
    }

    /// Waits until the last saved layer is on the disk.
    fn wait_for_sync(&mut self) -> Result<()> {
        match self.sync_thread.take() {
            Some(thread) => thread.join().expect("syncing does not panic"),
            None => Ok(()),
        }
    }

    /// Deletes all records, and leaves any other file in the folder alone. Errors are ignored, since nothing is being
    /// kept, and a record that stays is harmless.
    fn delete_records(&mut self) {
        let _ = self.wait_for_sync();
        let Ok(entries) = fs::read_dir(&self.folder) else {
            return;
        };
        for entry in entries.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let without_layer = name.trim_end_matches(|c: char| c.is_ascii_digit());
            if [SAMPLES, HESSIANS_PREFIX, TENSORS_PREFIX, STATE_PREFIX].contains(&without_layer) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// The entry point for fuzzing. It writes a journal in `folder` whose records all hold `contents`, followed by the
    /// right digests if `has_digests` is set, and then reads it back. Returns whether the records were accepted.
    #[cfg(any(test, fuzzing))]
    pub fn try_records(folder: &Path, contents: &[u8], has_digests: bool) -> Result<bool> {
        let open = || Self::open(&folder.join("output"), Fingerprint::default(), &());
        let mut journal = open()?;
        journal.create_and_lock()?;
        for name in [SAMPLES.into(), tensors_name(0), state_name(0)] {
            if has_digests {
                journal.write(&name, &[contents])?;
            } else {
                let path = journal.folder.join(&name);
                fs::write(&path, contents).io_context("write", &path)?;
            }
        }
        drop(journal);
        let journal = open()?;
        let mut record = journal.state(0)?;
        // The same bytes serve as arbitrary lengths to read.
        for &len in contents {
            record.take(len.into())?;
        }
        Ok(journal.samples().is_some())
    }

    /// Deletes the journal. Call this once the outputs have their final names.
    pub fn discard(mut self) {
        self.delete_records();
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // A failed flush needs no report, because each record is verified when it is read.
        let _ = self.wait_for_sync();
        if self.lock.take().is_some() {
            let _ = fs::remove_file(self.folder.join(LOCK));
            // This fails, as it should, if the folder still holds records.
            let _ = fs::remove_dir(&self.folder);
        }
    }
}
