//! Drops whole layers and renumbers the rest.

use crate::arch::{Hyperparameters, Keys, Layer, layer_of};
use crate::gguf::{Metadata, Value};
use crate::write::Plan;

/// Renames the tensors, and returns the keys that change with the number of layers.
pub(super) fn prune(plan: &mut Plan, dropped: &[usize]) -> Result<Vec<(String, Value)>, String> {
    if dropped.is_empty() {
        return Ok(Vec::new());
    }
    let keys = Keys::new(&plan.metadata)?;
    let count = keys.layer_count()?;
    if let Some(layer) = dropped.iter().find(|&&layer| layer >= count) {
        return Err(format!(
            "there is no layer {layer} to prune; the layers are 0 to {}",
            count - 1
        ));
    }
    let kept: Vec<_> = (0..count).filter(|layer| !dropped.contains(layer)).collect();
    if kept.is_empty() {
        return Err("pruning would leave no layer".into());
    }
    plan.tensors.retain_mut(|tensor| {
        let Some((layer, rest)) = layer_of(&tensor.origin.name) else {
            return true;
        };
        kept.binary_search(&layer)
            .map(|new| tensor.name = format!("blk.{new}.{rest}"))
            .is_ok()
    });

    let mut changes = Vec::new();
    for (key, value) in plan
        .metadata
        .iter()
        .filter(|(key, _)| key.starts_with(&keys.full_name("")) && !key.contains(".rope."))
    {
        if let Value::Array(array) = value
            && array.len() == count
        {
            let entries = array
                .iter()
                .enumerate()
                .filter(|(layer, _)| kept.contains(layer))
                .map(|(_, entry)| entry);
            changes.push((key.to_owned(), Value::array(array.element, entries)));
        }
    }
    if let Some(leading) = keys.optional::<usize>("leading_dense_block_count")? {
        let left = kept.partition_point(|&layer| layer < leading);
        changes
            .extend((left != leading).then(|| (keys.full_name("leading_dense_block_count"), Value::U32(left as u32))));
    }
    changes.push((keys.full_name("block_count"), Value::U32(kept.len() as u32)));
    check_kinds(&plan.metadata, &changes, &kept)?;
    Ok(changes)
}

/// In some families a layer's number decides its kind, so it cannot move to just any other.
fn check_kinds(metadata: &Metadata, changes: &[(String, Value)], kept: &[usize]) -> Result<(), String> {
    let mut pruned = metadata.clone();
    changes.iter().for_each(|(key, value)| pruned.set(key, value.clone()));
    let [Ok(before), Ok(after)] = [metadata, &pruned].map(Hyperparameters::read) else {
        return Ok(());
    };
    let kind = |layer: &Layer| {
        layer
            .attention()
            .map(|attention| (attention.window, attention.rope.is_some()))
    };
    let changes_kind =
        |&(new, &old): &(usize, &usize)| before.layers.get(old).map(kind) != after.layers.get(new).map(kind);
    match kept.iter().enumerate().find(changes_kind) {
        Some((new, old)) => Err(format!(
            "layer {old} would become layer {new}, which in a {} model is of another kind; prune whole groups of layers",
            before.family.name
        )),
        None => Ok(()),
    }
}
