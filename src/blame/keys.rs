//! Finds the metadata keys that make a model compute something else than its base, such as another RoPE base.

use crate::arch::Hyperparameters;
use crate::common::error::Result;
use crate::gguf::Metadata;
use crate::inspect::differing_keys;

use super::pair::Pair;
use super::report::BlamedKey;

/// Returns `metadata` with each of `keys` as the base has it.
pub(super) fn with_restored(metadata: &Metadata, keys: &[BlamedKey]) -> Metadata {
    let mut restored = metadata.clone();
    for key in keys {
        match &key.base_value {
            Some(value) => restored.replace(&key.key, value.clone()),
            None => drop(restored.remove(&key.key)),
        }
    }
    restored
}

/// Lists the keys that change what the model computes. Their divergences are not measured yet.
pub(super) fn changed_keys(pair: &Pair) -> Result<Vec<BlamedKey>> {
    let (of_model, of_base) = (pair.model.hyperparameters()?, pair.base.hyperparameters()?);
    if of_model.computes_same_as(&of_base) {
        return Ok(Vec::new());
    }
    let prefix = format!("{}.", pair.model.metadata.architecture().unwrap_or_default());
    let mut keys = Vec::new();
    for (key, difference) in differing_keys(&pair.model.metadata, &pair.base.metadata) {
        if key.starts_with(&prefix) {
            keys.push(BlamedKey {
                key,
                value: difference.a,
                base_value: difference.b,
                kld_removed: None,
            });
        }
    }
    // Keys can act together, as a type of RoPE scaling and its factor do. So a key is dropped from the list only if
    // restoring all the others is enough.
    for index in (0..keys.len()).rev() {
        let key = keys.remove(index);
        let restored = Hyperparameters::read(&with_restored(&pair.model.metadata, &keys));
        if !restored.is_ok_and(|restored| restored.computes_same_as(&of_base)) {
            keys.insert(index, key);
        }
    }
    Ok(keys)
}
