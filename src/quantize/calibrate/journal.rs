//! The checkpoint from which an interrupted calibration resumes, when the same command is run again.
//!
//! The journal is the folder `OUTPUT.ggmill-resume`, with a file for each record:
//!
//! | File | Contents |
//! |---|---|
//! | `hessians-N` | The Hessians of the outputs of layer N's matrices, from the backward pass |
//! | `hessian` | The Hessian of the token embedding, from the same pass |
//! | `prices` | What each type would cost each tensor, if the job has a target size |
//! | `samples` | The tokens that were sampled from the model |
//! | `tensors-N` | The finished tensors of layer N, for each output in turn |
//! | `state-N` | What later layers need, such as the residual streams after layer N. Only the newest is kept |
//! | `lock` | Nothing. It is locked while a process uses the folder |
//!
//! Each record ends in a SHA-256 digest of the job's fingerprint, the record's name and its contents. A record that is
//! truncated, damaged or from another job is therefore never used, and records need no temporary names. `layerwise.rs`
//! decides what a layer's records hold.
//!
//! The backward pass comes before the outputs' types are known, so the fingerprint of the first three kinds of record
//! covers only the job's inputs. That of the others covers its outputs too.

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
const EMBEDDING_HESSIAN: &str = "hessian";
const PRICES: &str = "prices";
const LOCK: &str = "lock";
const HESSIANS_PREFIX: &str = "hessians-";
const TENSORS_PREFIX: &str = "tensors-";
const STATE_PREFIX: &str = "state-";
/// The records that depend only on the job's inputs, and those that depend on its outputs too.
const INPUT_RECORDS: [&str; 3] = [HESSIANS_PREFIX, EMBEDDING_HESSIAN, PRICES];
const OUTPUT_RECORDS: [&str; 3] = [SAMPLES, TENSORS_PREFIX, STATE_PREFIX];

/// Whether the record `name` is of one of the `kinds`, once the index of its layer is taken away.
fn is_one_of(kinds: &[&str], name: &str) -> bool {
    kinds.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit()))
}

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
    /// Identifies the job's inputs. Records that were written with another fingerprint fail their digest.
    inputs: Fingerprint,
    /// Identifies its outputs, once [`Journal::resume`] has been called.
    outputs: Fingerprint,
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
    /// Opens the journal of `output`, for a job whose inputs have the fingerprint `inputs`.
    pub(super) fn open(output: &Path, inputs: Fingerprint) -> Result<Self> {
        let mut journal = Self {
            folder: output.with_added_extension("ggmill-resume"),
            inputs,
            outputs: Fingerprint::default(),
            finished_layers: 0,
            sync_thread: None,
            lock: None,
        };
        if journal.folder.exists() {
            journal.create_folder()?;
        }
        Ok(journal)
    }

    /// Keeps the samples and the layers that an earlier run made for the same `outputs`, and deletes any others.
    pub(super) fn resume(&mut self, outputs: Fingerprint, progress: &dyn Progress) {
        self.outputs = outputs;
        let folder = self.folder.display().to_string();
        if self.samples().is_some() {
            self.finished_layers = self.count_finished_layers();
            progress.note(&format!(
                "resuming from {folder}, which has the samples and {} finished layers",
                self.finished_layers
            ));
        } else if self.delete_records(&OUTPUT_RECORDS) > 0 {
            progress.note(&format!(
                "{folder} is from other inputs or settings, or is damaged; starting over"
            ));
        }
    }

    /// Counts the layers that need not be calibrated again: the last of them must have a valid state, and it and all
    /// the layers before it must have valid tensors.
    fn count_finished_layers(&self) -> usize {
        let layers_with_tensors = (0..).take_while(|&layer| self.tensors(layer).is_ok()).count();
        let last_with_state = (0..layers_with_tensors).rev().find(|&layer| self.state(layer).is_ok());
        last_with_state.map_or(0, |last| last + 1)
    }

    /// Creates the folder and locks it against other processes, unless that has been done already, and returns it.
    pub(super) fn create_folder(&mut self) -> Result<&Path> {
        if self.lock.is_some() {
            return Ok(&self.folder);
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
        Ok(&self.folder)
    }

    /// The number of layers that an earlier run finished, which is also the index of the layer to resume at.
    pub(super) fn finished_layers(&self) -> usize {
        self.finished_layers
    }

    /// Starts the digest of the record `name`. The caller adds the contents.
    fn hasher(&self, name: &str) -> Sha256 {
        let mut hasher = Sha256::new_with_prefix(self.inputs);
        if is_one_of(&OUTPUT_RECORDS, name) {
            hasher.update(self.outputs);
        }
        hasher.chain_update(name)
    }

    /// Writes the record `name`, which holds all `parts` and then the digest. Returns the file and its path, so that
    /// the caller can flush it to the disk.
    fn write(&self, name: &str, parts: &[impl AsRef<[u8]> + Sync]) -> Result<(File, PathBuf)> {
        let path = self.folder.join(name);
        // There is usually no older record to remove. If one cannot be removed, creating the file reports that.
        let _ = fs::remove_file(&path);
        let mut file = File::create_new(&path).io_context("create", &path)?;
        let (digest, written) = rayon::join(
            || parts.iter().fold(self.hasher(name), Sha256::chain_update).finalize(),
            || parts.iter().try_for_each(|part| file.write_all(part.as_ref())),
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

    /// Saves the concatenated samples, which come before any finished layer.
    pub(super) fn save_samples(&mut self, tokens: &[Token]) -> Result<()> {
        self.create_folder()?;
        let (file, path) = self.write(SAMPLES, &[bytemuck::cast_slice::<_, u8>(tokens)])?;
        sync::to_disk(&file).io_context("write", &path)
    }

    /// Saves the Hessians of the outputs of `layer`. They are not flushed, since a run that finds them damaged only has
    /// to repeat the backward pass.
    pub(super) fn save_output_hessians(&mut self, layer: usize, parts: &[&mut [u8]]) -> Result<()> {
        self.write(&hessians_name(layer), parts)?;
        Ok(())
    }

    /// Reads what [`Journal::save_output_hessians`] was given for `layer`.
    pub(super) fn output_hessians(&self, layer: usize) -> Result<RecordReader> {
        self.read(&hessians_name(layer))
    }

    /// Saves the Hessian of the token embedding, which is not flushed either.
    pub(super) fn save_embedding_hessian(&mut self, parts: &[&mut [u8]]) -> Result<()> {
        self.write(EMBEDDING_HESSIAN, parts)?;
        Ok(())
    }

    /// Reads what [`Journal::save_embedding_hessian`] was given.
    pub(super) fn embedding_hessian(&self) -> Result<RecordReader> {
        self.read(EMBEDDING_HESSIAN)
    }

    /// Saves the prices of a target size's types. Like the Hessians, they are not flushed.
    pub(super) fn save_prices(&mut self, contents: &[u8]) -> Result<()> {
        self.write(PRICES, &[contents])?;
        Ok(())
    }

    /// Reads what [`Journal::save_prices`] was given, or returns `None` if there is no valid record of it.
    pub(super) fn prices(&self) -> Option<Bytes> {
        Some(self.read(PRICES).ok()?.bytes)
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

    /// Deletes all records of these `kinds`, and returns their number. Any other file in the folder is left alone. Errors
    /// are ignored, since nothing is being kept, and a record that stays is harmless.
    fn delete_records(&mut self, kinds: &[&str]) -> usize {
        let _ = self.wait_for_sync();
        let mut count = 0;
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if is_one_of(kinds, &entry.file_name().to_string_lossy()) {
                let _ = fs::remove_file(entry.path());
                count += 1;
            }
        }
        count
    }

    /// The entry point for fuzzing. It writes a journal in `folder` whose records all hold `contents`, followed by the
    /// right digests if `has_digests` is set, and then reads it back. Returns whether the records were accepted.
    #[cfg(any(test, fuzzing))]
    pub fn try_records(folder: &Path, contents: &[u8], has_digests: bool) -> Result<bool> {
        let open = || Self::open(&folder.join("output"), Fingerprint::default());
        let mut journal = open()?;
        journal.create_folder()?;
        for name in [SAMPLES.into(), tensors_name(0), state_name(0)] {
            if has_digests {
                journal.write(&name, &[contents])?;
            } else {
                let path = journal.folder.join(&name);
                fs::write(&path, contents).io_context("write", &path)?;
            }
        }
        drop(journal);
        let mut journal = open()?;
        journal.resume(Fingerprint::default(), &());
        let mut record = journal.state(0)?;
        // The same bytes serve as arbitrary lengths to read.
        for &len in contents {
            record.take(len.into())?;
        }
        Ok(journal.samples().is_some())
    }

    /// Deletes the journal. Call this once the outputs have their final names.
    pub fn discard(mut self) {
        self.delete_records(&OUTPUT_RECORDS);
        self.delete_records(&INPUT_RECORDS);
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
