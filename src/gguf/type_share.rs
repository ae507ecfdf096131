//! How much of a model each tensor type holds.

use std::collections::BTreeMap;

use serde::Serialize;

use super::TensorType;

/// The tensors of one type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeShare {
    /// The type's name.
    #[serde(rename = "type")]
    pub name: String,
    /// How many tensors have it.
    pub tensors: usize,
    /// The number of weights in them.
    pub weights: u64,
    /// Their size.
    pub bytes: u64,
}

impl TypeShare {
    /// From each tensor's type, weights and bytes. The largest share comes first.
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

    /// The weights and the bytes of all shares.
    pub(crate) fn totals(shares: &[Self]) -> (u64, u64) {
        shares.iter().fold((0, 0), |(weights, bytes), share| {
            (weights.saturating_add(share.weights), bytes.saturating_add(share.bytes))
        })
    }
}
