//! Removes whole layers from a planned model and renumbers the rest, for the `prune_layers` option.
//!
//! An output tensor's `origin` is the tensor of the source model from which it is made.

use crate::arch::{Hyperparameters, Keys, Layer, layer_of};
use crate::gguf::{Metadata, Value};
use crate::write::Plan;

/// Removes the tensors of the layers `pruned` from `plan`, and renames those of the other layers so that no gap
/// remains.
///
/// The plan's metadata is left as it is. The entries that have to change are returned instead, because the caller sets
/// them only after it has chosen the tensor types, which go by the original number of layers.
pub(super) fn prune_layers(plan: &mut Plan, pruned: &[usize]) -> Result<Vec<(String, Value)>, String> {
    if pruned.is_empty() {
        return Ok(Vec::new());
    }
    let keys = Keys::new(&plan.metadata)?;
    let layer_count = keys.layer_count()?;
    if let Some(layer) = pruned.iter().find(|&&layer| layer >= layer_count) {
        return Err(format!(
            "there is no layer {layer} to prune; the layers are 0 to {}",
            layer_count - 1
        ));
    }
    // `kept[new]` is the original number of the layer that gets the number `new`.
    let kept: Vec<usize> = (0..layer_count).filter(|layer| !pruned.contains(layer)).collect();
    if kept.is_empty() {
        return Err("pruning would leave no layer".into());
    }

    plan.tensors.retain_mut(|tensor| {
        let Some((old_layer, name_in_layer)) = layer_of(&tensor.origin.name) else {
            return true;
        };
        let Ok(new_layer) = kept.binary_search(&old_layer) else {
            return false;
        };
        tensor.name = format!("blk.{new_layer}.{name_in_layer}");
        true
    });

    let mut changes = pruned_per_layer_arrays(&plan.metadata, &keys.full_name(""), layer_count, &kept);
    if let Some(dense_count) = keys.optional::<usize>("leading_dense_block_count")? {
        let kept_dense_count = kept.partition_point(|&layer| layer < dense_count);
        if kept_dense_count != dense_count {
            let key = keys.full_name("leading_dense_block_count");
            changes.push((key, Value::U32(kept_dense_count as u32)));
        }
    }
    changes.push((keys.full_name("block_count"), Value::U32(kept.len() as u32)));
    check_layers_keep_their_kind(&plan.metadata, &changes, &kept)?;
    Ok(changes)
}

/// Finds the arrays under `architecture_prefix` that have one element for each layer, and returns them with only the
/// elements of the `kept` layers.
fn pruned_per_layer_arrays(
    metadata: &Metadata,
    architecture_prefix: &str,
    layer_count: usize,
    kept: &[usize],
) -> Vec<(String, Value)> {
    let mut arrays = Vec::new();
    for (key, value) in metadata.iter() {
        // An array of RoPE settings is not indexed by layer, even if it happens to have that length.
        if !key.starts_with(architecture_prefix) || key.contains(".rope.") {
            continue;
        }
        if let Value::Array(array) = value
            && array.len() == layer_count
        {
            let elements = array
                .iter()
                .enumerate()
                .filter(|(layer, _)| kept.contains(layer))
                .map(|(_, element)| element);
            arrays.push((key.to_owned(), Value::array(array.element, elements)));
        }
    }
    arrays
}

/// Fails if renumbering would change how some layer is run. In some architectures, a layer's number decides whether it
/// has attention, a sliding window or RoPE, so a layer cannot move to just any position.
fn check_layers_keep_their_kind(
    metadata: &Metadata,
    changes: &[(String, Value)],
    kept: &[usize],
) -> Result<(), String> {
    let mut pruned_metadata = metadata.clone();
    for (key, value) in changes {
        pruned_metadata.set(key, value.clone());
    }
    // An architecture that ggmill does not run cannot be checked.
    let (Ok(before), Ok(after)) = (Hyperparameters::read(metadata), Hyperparameters::read(&pruned_metadata)) else {
        return Ok(());
    };
    let kind = |layer: &Layer| {
        let attention = layer.attention()?;
        Some((attention.window, attention.rope.is_some()))
    };
    for (new, &old) in kept.iter().enumerate() {
        if before.layers.get(old).map(kind) != after.layers.get(new).map(kind) {
            return Err(format!(
                "layer {old} would become layer {new}, which in a {} model is of another kind; prune whole groups of layers",
                before.family.name
            ));
        }
    }
    Ok(())
}
