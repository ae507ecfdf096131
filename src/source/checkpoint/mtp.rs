//! Adds a checkpoint's block for multi-token prediction (MTP) to its GGUF model.
//!
//! The block is one more layer, with a few tensors that feed it the model's state and the next token. llama.cpp uses it
//! to draft tokens. GGUF stores it as the last layer, and counts it in both `block_count` and `nextn_predict_layers`.

use super::tensor_names::TensorsByTarget;
use crate::arch::{Hyperparameters, KeyWriter};
use crate::common::error::{Error, InFile, Result};
use crate::common::text;
use crate::source::{Source, Tensor};

/// Returns `model` with the block whose tensors are `stored`. `hyperparameters` are those of the model without it.
pub(super) fn with_block(model: &Source, hyperparameters: &Hyperparameters, stored: Vec<Tensor>) -> Result<Source> {
    let index = hyperparameters.layers.len();
    let mut renamed = Vec::new();
    for tensor in stored {
        let (_, rest) = tensor.name.split_once("mtp.").unwrap_or(("", &tensor.name));
        let name = match rest.strip_prefix("layers.0.") {
            Some(in_layer) => format!("model.layers.{index}.{in_layer}"),
            None => format!("model.layers.{index}.nextn.{rest}"),
        };
        renamed.push(Tensor { name, ..tensor });
    }
    let block = TensorsByTarget::new(hyperparameters.family, renamed)?.into_gguf_tensors(hyperparameters)?;

    let mut metadata = model.metadata.clone();
    let mut keys = KeyWriter::new(&mut metadata, hyperparameters.family.name);
    keys.replace("block_count", index as u32 + 1);
    keys.set("nextn_predict_layers", 1u32);
    let source = model.with_contents(metadata, [model.tensors.clone(), block].concat())?;
    let faults = Hyperparameters::with_vocabulary(&source.metadata, 1)
        .in_file(&model.path)?
        .mtp_faults(source.shapes());
    if !faults.is_empty() {
        return Err(Error::file(&model.path, text::abbreviated_list(&faults)));
    }
    Ok(source)
}
