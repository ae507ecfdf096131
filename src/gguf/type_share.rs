//! Sums a model's tensors by type, for the tables and JSON reports that say how much of a model each type holds.

use std::collections::BTreeMap;

use serde::Serialize;

use super::TensorType;

/// The totals over all of a model's tensors that have one type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeShare {
    /// The name of the type, such as `Q4_K`.
    #[serde(rename = "type")]
    pub name: String,
    /// The number of tensors of this type.
    pub tensors: usize,
    /// The number of weights in those tensors.
    pub weights: u64,
    /// The size of those tensors' data, in bytes.
    pub bytes: u64,
}

impl TypeShare {
    /// Sums tensors by type. Each is given as `(type, weights, bytes)`, and the type with the most bytes comes first.
    pub(crate) fn tally(tensors: impl Iterator<Item = (TensorType, usize, u64)>) -> Vec<Self> {
        let mut shares = BTreeMap::new();
        for (ty, weights, bytes) in tensors {
            let share = shares.entry(ty).or_insert_with(|| Self {
                name: ty.to_string(),
                tensors: 0,
                weights: 0,
                bytes: 0,
            });
            share.tensors += 1;
            share.weights = share.weights.saturating_add(weights as u64);
            share.bytes = share.bytes.saturating_add(bytes);
        }
        let mut shares: Vec<_> = shares.into_values().collect();
        shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        shares
    }

    /// Returns `(weights, bytes)`, summed over all `shares`.
    pub(crate) fn totals(shares: &[Self]) -> (u64, u64) {
        let mut weights = 0u64;
        let mut bytes = 0u64;
        for share in shares {
            weights = weights.saturating_add(share.weights);
            bytes = bytes.saturating_add(share.bytes);
        }
        (weights, bytes)
    }
}
