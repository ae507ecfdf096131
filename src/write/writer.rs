//! The one writer. Offsets are known from the plan, so threads encode runs of rows and write them in place.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::transfer::{self, Buffers};
use super::{Plan, Shard};
use crate::common::error::{Doing, Result};
use crate::common::progress::{Progress, Unit};
use crate::gguf::Gguf;
use crate::source::{Source, shards};
use crate::sys::atomic::{self, PendingFile};

/// The files of a plan, still under temporary names.
pub(crate) struct Staged<'a> {
    plan: &'a Plan,
    shards: Vec<(Shard, PendingFile)>,
}

impl Plan {
    /// Writes everything, and returns the files' names.
    pub(crate) fn write(&self, path: &Path, stage: &str, progress: &dyn Progress) -> Result<Vec<PathBuf>> {
        let staged = Staged::create(self, path)?;
        staged.fill(stage, progress)?;
        staged.commit()
    }
}

impl<'a> Staged<'a> {
    /// Checks all that can be checked before the work starts, and writes the headers.
    pub fn create(plan: &'a Plan, path: &Path) -> Result<Self> {
        plan.tensors.iter().try_for_each(transfer::check)?;
        let shards = plan.shards(path)?;
        shards
            .iter()
            .try_for_each(|shard| atomic::check_target(&shard.path, &plan.inputs))?;
        atomic::check_free_space(path, shards.iter().map(|shard| shard.layout.file_len).sum())?;
        let begin = |mut shard: Shard| {
            let pending = PendingFile::create(&shard.path)?;
            pending
                .file()
                .set_len(shard.layout.file_len)
                .doing("write", &shard.path)?;
            pending
                .file()
                .write_all_at(&std::mem::take(&mut shard.layout.header), 0)
                .doing("write", &shard.path)?;
            Ok((shard, pending))
        };
        Ok(Self {
            plan,
            shards: shards.into_iter().map(begin).collect::<Result<_>>()?,
        })
    }

    /// Writes `bytes` at `offset` within the plan's tensor number `tensor`.
    pub fn put(&self, tensor: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() as u64 <= self.plan.tensors[tensor].byte_len());
        let (shard, pending) = &self.shards[self.shards.partition_point(|(shard, _)| shard.tensors.end <= tensor)];
        pending
            .file()
            .write_all_at(bytes, shard.layout.offsets[tensor - shard.tensors.start] + offset)
            .doing("write", &shard.path)
    }

    /// Fills the tensors from their origins, on the current rayon pool.
    pub fn fill(&self, stage: &str, progress: &dyn Progress) -> Result<()> {
        let tensors = self.plan.tensors.iter().enumerate();
        progress.begin(
            stage,
            tensors.clone().map(|(_, tensor)| tensor.byte_len()).sum(),
            Unit::Bytes,
        );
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
                        progress.advance(bytes.len() as u64);
                        self.put(index, offset, bytes)
                    },
                )
            });
        progress.end();
        written
    }

    /// The model as the files hold it now, and as they will after any later write. The caller must not hold bytes of a
    /// tensor while that tensor is written.
    pub fn as_source(&self) -> Result<Source> {
        let files = Vec::from_iter(
            self.shards
                .iter()
                .map(|(_, pending)| pending.temporary_path().to_owned()),
        );
        let mut source = shards::assemble(Gguf::open(&files[0])?, files)?;
        source.path.clone_from(&self.shards[0].0.path);
        Ok(source)
    }

    pub fn commit(self) -> Result<Vec<PathBuf>> {
        let (paths, files) = self
            .shards
            .into_iter()
            .map(|(shard, pending)| (shard.path, pending))
            .unzip();
        PendingFile::commit(files)?;
        Ok(paths)
    }
}
