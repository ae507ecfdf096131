//! A digest of all that decides the bytes of a calibration's output.

use ggmill_kernels::Isa;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::journal::Fingerprint;
use super::{Output, Settings};
use crate::common::error::Result;
use crate::gguf::Layout;
use crate::source::{Source, Tensor};

/// Goes up with every change to the method or to the journal's records.
const REVISION: u32 = 2;

fn of_weights(tensor: &Tensor) -> Fingerprint {
    let mut digest = Sha256::new_with_prefix(format!("{} {:?} {}", tensor.name, tensor.shape, tensor.ty));
    for rows in tensor.runs_of_rows() {
        match tensor.is_patched() {
            true => digest.update(bytemuck::cast_slice(&tensor.values(rows.clone()))),
            false => digest.update(&*tensor.encoded_rows(rows.clone())),
        }
        tensor.release(rows);
    }
    digest.finalize().into()
}

/// It reads every weight, since neither a name nor a date tells one fine-tune from the next.
pub(super) fn of(source: &Source, outputs: &[Output], settings: &Settings) -> Result<Fingerprint> {
    let program = (env!("CARGO_PKG_VERSION"), REVISION, Isa::best().name());
    let mut digest = Sha256::new_with_prefix(format!("{program:?} {settings:?}"));
    let keys = Layout::new(&source.metadata, std::iter::empty());
    digest.update(keys.map(|layout| layout.header).unwrap_or_default());
    digest.update(Vec::from_par_iter(source.tensors.par_iter().map(of_weights)).concat());
    for Output { plan, path } in outputs {
        plan.shards(path)?
            .iter()
            .for_each(|shard| digest.update(&shard.layout.header));
    }
    Ok(digest.finalize().into())
}
