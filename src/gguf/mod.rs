//! The GGUF container: typed metadata, followed by aligned tensors.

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

/// The keys that number the shards of a split model.
pub(crate) mod split_keys {
    pub const NUMBER: &str = "split.no";
    pub const COUNT: &str = "split.count";
    pub const TENSORS: &str = "split.tensors.count";
    /// Says that the layers' types are meant to change from one shard to the next. Only ggmill reads it.
    pub const TYPES_CHANGE: &str = "split.types_change";
}
