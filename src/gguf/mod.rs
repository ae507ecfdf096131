//! Reads GGUF, the file format in which llama.cpp stores a model.
//!
//! [`Gguf::open`] maps a file of any architecture into memory and checks its structure. It then gives access to the
//! [`Metadata`] and to each tensor's bytes, without interpreting either. A file has these parts, all little-endian:
//!
//! ```text
//! "GGUF", version (u32), tensor count (u64), key count (u64)
//! for each key:     name, value type (u32), value
//! for each tensor:  name, dimension count (u32), dimensions (u64 each), tensor type (u32), data offset (u64)
//! the tensors' data, each padded to the alignment, which is 32 bytes unless `general.alignment` gives another
//! ```
//!
//! Everything before the tensors' data is called the *header* here.

pub(crate) mod cursor;
pub(crate) mod file_type;
mod header;
mod metadata;
mod reader;
pub(crate) mod tensor_type;
#[cfg(test)]
mod tests;
mod type_share;
mod value;

pub(crate) use file_type::FileType;
pub(crate) use header::{DEFAULT_ALIGNMENT, Layout, alignment};
pub use metadata::Metadata;
pub use reader::{Gguf, TensorInfo};
pub(crate) use tensor_type::TensorType;
pub use type_share::TypeShare;
pub use value::{Array, Value};
pub(crate) use value::{FromValue, ValueType};

/// The metadata keys of a model that is split into several files (shards), as by llama-gguf-split.
pub(crate) mod split_keys {
    /// The index of this shard, counted from 0.
    pub const NUMBER: &str = "split.no";
    /// The number of shards.
    pub const COUNT: &str = "split.count";
    /// The number of tensors in all shards together.
    pub const TENSORS: &str = "split.tensors.count";
    /// Says that the tensor types are meant to change from one shard to the next, which would otherwise suggest that
    /// the shards come from different files. Only ggmill reads this key.
    pub const TYPES_CHANGE: &str = "split.types_change";
}
