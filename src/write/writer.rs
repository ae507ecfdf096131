//! Writes the files of a [`Plan`] under temporary names. This is called staging, and every GGUF output goes through it.
//!
//! The plan fixes the offset of every tensor, so the files are created at their full length, and threads encode pieces
//! of the tensors and write them in place. The caller then hands the [`StagedFiles`] to the overwrite guard, which
//! renames them to their final paths.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use rayon::prelude::*;

use super::encode::{self, Buffers};
use super::{Plan, Shard};
use crate::common::error::{IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::source::{Source, shards};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::sys::{mapped, os};

/// A background sync to disk is requested each time that this many more bytes have been written.
const SYNC_INTERVAL_BYTES: usize = 8 << 20;

/// A writer for the temporary files of one plan. Calibration keeps it open, to overwrite tensors as it improves them.
pub(crate) struct StagedWriter<'a> {
    plan: &'a Plan,
    /// The layout of each file, in the same order as `files`.
    shards: Vec<Shard>,
    pub files: StagedFiles,
}

/// The files of one output while they still have temporary names. Dropping this removes them.
pub(crate) struct StagedFiles {
    /// The final path of each file.
    pub paths: Vec<PathBuf>,
    /// The temporary files, in the same order as `paths`.
    pub pending: Vec<PendingFile>,
}

impl Plan {
    /// Writes the whole output under temporary names, and leaves any existing files at `path` untouched.
    /// `progress_label` names the work in the progress display.
    pub(crate) fn stage(&self, path: &Path, progress_label: &str, progress: &dyn Progress) -> Result<StagedFiles> {
        let staged = StagedWriter::create(self, path)?;
        staged.fill(progress_label, progress)?;
        Ok(staged.files)
    }
}

impl<'a> StagedWriter<'a> {
    /// Checks that every tensor can be converted and that the disk has room, and then creates the temporary files with
    /// their headers. The tensor data is not written yet.
    pub fn create(plan: &'a Plan, path: &Path) -> Result<Self> {
        for tensor in &plan.tensors {
            encode::check_convertible(tensor)?;
        }
        let mut shards = plan.shards(path)?;
        let total_bytes = shards.iter().map(|shard| shard.layout.file_len).sum();
        atomic::check_free_space(&shards[0].path, total_bytes)?;

        let mut files = StagedFiles {
            paths: Vec::new(),
            pending: Vec::new(),
        };
        for shard in &mut shards {
            let pending = PendingFile::create(&shard.path)?;
            let file = pending.open()?;
            file.set_len(shard.layout.file_len).io_context("write", &shard.path)?;
            // The header holds the whole vocabulary, so it is freed as soon as it has been written.
            let header = std::mem::take(&mut shard.layout.header);
            os::write_at(&file, &header, 0).io_context("write", &shard.path)?;
            files.paths.push(shard.path.clone());
            files.pending.push(pending);
        }
        Ok(Self { plan, shards, files })
    }

    /// Returns the index of the shard that holds the plan's tensor number `tensor_index`.
    fn shard_of(&self, tensor_index: usize) -> usize {
        self.shards.partition_point(|shard| shard.tensors.end <= tensor_index)
    }

    /// Writes `bytes` at the byte `offset` within the data of the plan's tensor number `tensor_index`.
    pub fn write_at(&self, tensor_index: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() as u64 <= self.plan.tensors[tensor_index].byte_len());
        let shard_index = self.shard_of(tensor_index);
        let shard = &self.shards[shard_index];
        let tensor_start = shard.layout.offsets[tensor_index - shard.tensors.start];
        let file = self.files.pending[shard_index].open()?;
        os::write_at(&file, bytes, tensor_start + offset).io_context("write", &shard.path)
    }

    /// Writes the data of every tensor, on the current rayon pool. A background thread syncs the files meanwhile, so
    /// that the final sync before they are renamed has little left to do.
    pub fn fill(&self, progress_label: &str, progress: &dyn Progress) -> Result<()> {
        let (sync_sender, sync_receiver) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            let sync_thread = scope.spawn(|| self.sync_on_request(sync_receiver));
            let write_result = self.write_tensors(progress_label, progress, sync_sender);
            // An input that changed meanwhile may have caused any other error, so it is reported first.
            mapped::check_unchanged(&self.plan.inputs)?;
            // The operating system reports a failed write only once, so the final sync would not repeat this error.
            let sync_result = sync_thread.join().expect("syncing does not panic");
            write_result.and(sync_result)
        })
    }

    /// Syncs each shard whose index arrives on `requests`, until the sender is dropped.
    fn sync_on_request(&self, requests: Receiver<usize>) -> Result<()> {
        for shard_index in requests {
            self.files.pending[shard_index].sync()?;
        }
        Ok(())
    }

    /// Encodes and writes all tensors in parallel. After every [`SYNC_INTERVAL_BYTES`], it sends the index of the shard
    /// that is being written to `sync_requests`.
    fn write_tensors(
        &self,
        progress_label: &str,
        progress: &dyn Progress,
        sync_requests: SyncSender<usize>,
    ) -> Result<()> {
        let plan = self.plan;
        let bytes_written = AtomicUsize::new(0);
        let write_piece = |tensor_index: usize, offset: u64, bytes: &[u8]| {
            progress.step(bytes.len() as u64)?;
            let written_before = bytes_written.fetch_add(bytes.len(), Ordering::Relaxed);
            if written_before % SYNC_INTERVAL_BYTES + bytes.len() >= SYNC_INTERVAL_BYTES {
                // If the channel is full, a sync is already due, and this request can be dropped.
                let _ = sync_requests.try_send(self.shard_of(tensor_index));
            }
            self.write_at(tensor_index, offset, bytes)
        };

        progress.begin(progress_label, plan.tensor_bytes(), Unit::Bytes);
        // `par_bridge` hands out the pieces in order, which keeps disk access close to sequential.
        let tensors = plan.tensors.iter().enumerate();
        let pieces = tensors.flat_map(|(index, tensor)| encode::pieces(tensor).map(move |piece| (index, piece)));
        let result = pieces
            .par_bridge()
            .try_for_each_init(Buffers::default, |buffers, (index, piece)| {
                piece.produce(
                    &plan.tensors[index],
                    plan.checks_copies_for_nan,
                    buffers,
                    |offset, bytes| write_piece(index, offset, bytes),
                )
            });
        progress.end();
        result
    }
}

impl StagedFiles {
    /// Stages a single file with the given contents, for an output that is not a GGUF.
    pub fn with_contents(path: &Path, contents: &[u8]) -> Result<Self> {
        Ok(Self {
            paths: vec![path.into()],
            pending: vec![PendingFile::with_contents(path, contents)?],
        })
    }

    /// Opens the temporary files as a model, under their final paths. The files are mapped, so the model also reflects
    /// any later write. The caller must not read a tensor's bytes while they are being written.
    pub fn as_source(&self) -> Result<Source> {
        let mut mapped_files = Vec::new();
        for (path, pending) in self.paths.iter().zip(&self.pending) {
            mapped_files.push((path.clone(), Bytes::map(pending.temporary_path())?));
        }
        shards::assemble(mapped_files)
    }

    /// Changes the final paths of the files. The new paths must be in the same folder as the old ones.
    pub fn retarget(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        for (pending, path) in self.pending.iter_mut().zip(&paths) {
            pending.retarget(path)?;
        }
        self.paths = paths;
        Ok(())
    }
}
