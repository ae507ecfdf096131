//! The generator as a module, for tests.

pub mod checkpoint;
mod layout;
mod vocabulary;

/// One of the configurations in `testdata/configs`.
pub fn config(name: &str) -> serde_json::Value {
    serde_json::from_str(&std::fs::read_to_string(format!("testdata/configs/{name}.json")).unwrap()).unwrap()
}
