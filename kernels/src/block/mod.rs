//! What block formats are made of: their sizes, their unpacked form, and the ways in which they pack bits.

pub(crate) mod bits;
pub(crate) mod codebook;
mod codes;
mod layout;
pub(crate) mod strip;

pub use codes::Codes;
pub use layout::Layout;
pub(crate) use layout::Record;
