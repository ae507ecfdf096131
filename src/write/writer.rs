//! The one writer. Offsets are known from the plan, so threads encode runs of rows and write them in place.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use rayon::prelude::*;

use super::transfer::{self, Buffers};
use super::{Plan, Shard};
use crate::common::error::{IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::source::{Source, shards};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::sys::{mapped, os};

/// Written between one sync and the next, at least.
const SYNC_BYTES: usize = 8 << 20;

/// The files of a plan, while they are written.
pub(crate) struct Staged<'a> {
    plan: &'a Plan,
    shards: Vec<Shard>,
    pub files: StagedFiles,
}

/// Files that are still under temporary names. Dropping this removes them.
pub(crate) struct StagedFiles {
    /// The names that they are to have.
    pub paths: Vec<PathBuf>,
    pub pending: Vec<PendingFile>,
}

impl Plan {
    /// Writes everything, but leaves any older files in place.
    pub(crate) fn stage(&self, path: &Path, stage: &str, progress: &dyn Progress) -> Result<StagedFiles> {
        let staged = Staged::create(self, path)?;
        staged.fill(stage, progress)?;
        Ok(staged.files)
    }
}

impl<'a> Staged<'a> {
    /// Checks all that can be checked before the work starts, and writes the headers.
    pub fn create(plan: &'a Plan, path: &Path) -> Result<Self> {
        plan.tensors.iter().try_for_each(transfer::check)?;
        let mut shards = plan.shards(path)?;
        atomic::check_free_space(&shards[0].path, shards.iter().map(|shard| shard.layout.file_len).sum())?;
        let begin = |shard: &mut Shard| {
            let pending = PendingFile::create(&shard.path)?;
            let file = pending.open()?;
            file.set_len(shard.layout.file_len).io_context("write", &shard.path)?;
            os::write_at(&file, &std::mem::take(&mut shard.layout.header), 0).io_context("write", &shard.path)?;
            Ok(pending)
        };
        let pending = shards.iter_mut().map(begin).collect::<Result<_>>()?;
        let paths = shards.iter().map(|shard| shard.path.clone()).collect();
        Ok(Self {
            plan,
            shards,
            files: StagedFiles { paths, pending },
        })
    }

    fn shard_of(&self, tensor: usize) -> usize {
        self.shards.partition_point(|shard| shard.tensors.end <= tensor)
    }

    /// Writes `bytes` at `offset` within the plan's tensor number `tensor`.
    pub fn put(&self, tensor: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() as u64 <= self.plan.tensors[tensor].byte_len());
        let index = self.shard_of(tensor);
        let shard = &self.shards[index];
        let start = shard.layout.offsets[tensor - shard.tensors.start];
        os::write_at(&self.files.pending[index].open()?, bytes, start + offset).io_context("write", &shard.path)
    }

    /// Fills the tensors from their origins, on the current rayon pool. The disk works meanwhile, so that the last sync
    /// has little left to do.
    pub fn fill(&self, stage: &str, progress: &dyn Progress) -> Result<()> {
        let (nudge, nudges) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            let syncing = scope.spawn(|| {
                nudges
                    .into_iter()
                    .try_for_each(|shard: usize| self.files.pending[shard].sync())
            });
            let filled = self.encode_all(stage, progress, nudge);
            mapped::check_unchanged(&self.plan.inputs)?;
            // The system reports a failed write only once.
            filled.and(syncing.join().expect("syncing does not panic"))
        })
    }

    /// Now and then, `nudge` gets the shard that is being written.
    fn encode_all(&self, stage: &str, progress: &dyn Progress, nudge: mpsc::SyncSender<usize>) -> Result<()> {
        let total = AtomicUsize::new(0);
        let tensors = self.plan.tensors.iter().enumerate();
        progress.begin(stage, self.plan.tensor_bytes(), Unit::Bytes);
        // Taking the pieces in order keeps reading and writing close to sequential, which disks reward.
        let pieces = tensors.flat_map(|(index, tensor)| transfer::pieces(tensor).map(move |piece| (index, piece)));
        let written = pieces
            .par_bridge()
            .try_for_each_init(Buffers::default, |buffers, (index, piece)| {
                piece.produce(
                    &self.plan.tensors[index],
                    self.plan.checks_copies,
                    buffers,
                    |offset, bytes| {
                        progress.step(bytes.len() as u64)?;
                        let before = total.fetch_add(bytes.len(), Ordering::Relaxed);
                        if before % SYNC_BYTES + bytes.len() >= SYNC_BYTES {
                            let _one_is_waiting_already = nudge.try_send(self.shard_of(index));
                        }
                        self.put(index, offset, bytes)
                    },
                )
            });
        progress.end();
        written
    }
}

impl StagedFiles {
    /// A single file that is no GGUF.
    pub fn with_contents(path: &Path, contents: &[u8]) -> Result<Self> {
        Ok(Self {
            paths: vec![path.into()],
            pending: vec![PendingFile::with_contents(path, contents)?],
        })
    }

    /// The model as the files hold it now, and as they will after any later write. The caller must not read bytes of a
    /// tensor while they are written.
    pub fn as_source(&self) -> Result<Source> {
        let maps = self.pending.iter().map(|pending| Bytes::map(pending.temporary_path()));
        shards::assemble(
            self.paths
                .iter()
                .cloned()
                .zip(maps.collect::<Result<Vec<_>>>()?)
                .collect(),
        )
    }

    /// Makes the files take other names, in the same folder.
    pub fn retarget(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        for (pending, path) in self.pending.iter_mut().zip(&paths) {
            pending.retarget(path)?;
        }
        self.paths = paths;
        Ok(())
    }
}
